"""The GitHub action: its check, as action.yml starts it, against a stand-in for GitHub's API."""

import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from tests.support.command import DIRECT
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, ROOT, TINY, parse, write_case
from tests.support.service import NODEWISE, Receiver, need_program, serving

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
(WORKFLOW, _) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
(STEP,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "check")
BOT, PERSON = {"login": "github-actions[bot]", "type": "Bot"}, {"login": "someone", "type": "User"}


class GitHub(http.server.BaseHTTPRequestHandler):
    """The comments of pull request 7, as a workflow's token sees them. Only the token `write` may write."""

    def answer(self):
        comments, url = self.server.comments, urlsplit(self.path)
        route, sent = url.path.removeprefix("/repos/team/models/issues/"), self.headers["content-length"]
        body = json.loads(self.rfile.read(int(sent))) if sent else {}
        status, result = 200, {}
        if route == "/user" or (self.command != "GET" and self.headers["authorization"] != "Bearer write"):
            status = 403
        elif (self.command, route) == ("GET", "7/comments"):
            size, page = (int(parse_qs(url.query)[key][0]) for key in ("per_page", "page"))
            result = comments[size * (page - 1) : size * page]
        elif (self.command, route) == ("POST", "7/comments"):
            comments.append({"id": len(comments), "user": BOT, **body})
        else:
            comments[int(route.removeprefix("comments/"))].update(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(result).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def github():
    with serving(Receiver(handler=GitHub)) as server:
        server.comments = [{"id": number, "user": BOT, "body": "Another workflow's."} for number in range(120)]
        yield server


@pytest.fixture
def run(github, tmp_path):
    write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    (programs := tmp_path / "nodewise/bin").mkdir(parents=True)  # As the step before leaves it.
    for name, command in {"nodewise": NODEWISE, "python": [sys.executable]}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (programs / name).chmod(0o755)

    def step(repository="team/models", **inputs):
        head = {"sha": "c0ffee" * 6, "repo": {"full_name": repository}}
        (tmp_path / "event").write_text(json.dumps({"pull_request": {"number": 7, "head": head}}))
        given = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | {"github-token": "write"}
        given |= {name.replace("_", "-"): value for name, value in inputs.items()}
        context = {
            "action_path": ROOT,
            "api_url": github.url.removesuffix("/hook"),
            "server_url": "https://github.example",
            "repository": "team/models",
            "workflow": "Model",
            "job": "nodewise",
            "run_id": 1,
            "event_path": "event",
            "output": "output",
            "step_summary": "summary",
        }
        environment = {name: given[value.split()[1].removeprefix("inputs.")] for name, value in STEP["env"].items()}
        environment |= {f"GITHUB_{name.upper()}": str(value) for name, value in context.items()}
        environment |= {"RUNNER_TEMP": str(tmp_path)} | DIRECT
        command = ["bash", "-eo", "pipefail", "-c", STEP["run"]]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.stderr == ""
        return done, dict(line.split("=", 1) for line in (tmp_path / "output").read_text().splitlines())

    return step


def test_actionlint_accepts_the_workflow_with_the_actions_own_inputs(tmp_path):
    for folder in (".git", ".github/workflows"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path)

    def complaints(workflow):
        (tmp_path / ".github/workflows/model.yml").write_text(workflow.replace("your-org/nodewise@main", "./"))
        return subprocess.run([need_program("actionlint")], cwd=tmp_path, capture_output=True, text=True).stdout

    assert complaints(WORKFLOW) == ""
    assert '"arguments" is not defined' in complaints(WORKFLOW.replace("args:", "arguments:"))


def test_each_model_keeps_one_comment_and_nobody_elses_is_touched(run, github, service, tmp_path):
    before, inputs = list(map(dict, github.comments)), yaml.safe_load(WORKFLOW)["jobs"]["nodewise"]["steps"][-1]["with"]
    done, outputs = run(**inputs, server=service.url, series="sums")
    assert (done.returncode, outputs["verdict"]) == (1, "fail")
    assert sorted(os.listdir(outputs["reports"])) == ["junit.xml", "report.html", "report.json", "report.md"]  # noqa: PTH208
    assert service.get("/api/v1/jobs?series=sums").json()["jobs"][0]["label"] == "c0ffeec0ffee"
    (ours,) = github.comments[120:]
    assert "computes total (ReduceSum) wrongly" in ours["body"]
    github.comments[0] = before[0] = {"id": 0, "user": PERSON, "body": ours["body"]}  # A quotation, marker and all.

    assert run(model=str(TINY), server=service.url)[0].returncode == 0
    assert run(model="model.onnx", args="'no such.npz'", server=service.url)[0].returncode == 2
    assert github.comments[:120] == before
    assert [comment["body"].splitlines()[1] for comment in github.comments[120:]] == [
        "### ⚠️ No verdict: `model.onnx`",
        "### ✅ Pass: tiny.onnx",
    ]


def test_a_forks_pull_request_is_checked_on_the_runner_and_passes_without_a_comment(run, github, idle, tmp_path):
    done, outputs = run("fork/models", model=str(TINY), server=idle.url, series="tiny", github_token="read")
    assert (done.returncode, outputs["verdict"], len(github.comments)) == (0, "pass", 120)
    assert "::warning::No comment was written (status 403)" in done.stdout
    assert (tmp_path / "summary").read_text().startswith("### ✅ Pass")
