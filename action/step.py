"""The GitHub action's work: one check, its summary and outputs, and its one comment on the pull request."""

import hashlib
import itertools
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import requests

FILES = {"json": "report.json", "html": "report.html", "markdown": "report.md", "junit": "junit.xml"}
COMMENTS_AT_ONCE = 100


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper()}", "").strip()


def append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text)


def server_flags(pull_request: dict[str, Any] | None) -> list[str]:
    if not given("server"):
        return []
    head = pull_request["head"] if pull_request else {}
    is_fork = bool(head) and (head["repo"] or {}).get("full_name") != os.environ["GITHUB_REPOSITORY"]
    if not given("token") and (is_fork or os.environ.get("GITHUB_ACTOR") == "dependabot[bot]"):
        print("::notice::This run gets no secrets, so the check runs on the runner, without the series' baseline.")
        return []
    label = (head.get("sha") or os.environ["GITHUB_SHA"])[:12]
    return ["--server", given("server"), "--label", label, *(["--series", given("series")] if given("series") else [])]


def check(reports: Path, pull_request: dict[str, Any] | None) -> int:
    files = [word for form, name in FILES.items() for word in (f"--{form}", str(reports / name))]
    command = ["nodewise", "check", given("model"), *server_flags(pull_request), *shlex.split(given("args")), *files]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("INPUT_")}
    environment |= {"NODEWISE_TOKEN": given("token")} if given("token") else {}
    # The runner takes some lines of a log for commands, and a model's names are anybody's text.
    print(f"::stop-commands::{(resume := secrets.token_hex(16))}", flush=True)
    status = subprocess.run(command, env=environment, stderr=subprocess.STDOUT).returncode
    print(f"::{resume}::")
    return status


def comment(number: int, marker: str, text: str) -> None:
    """Edits the comment that begins with the marker, if we wrote it. Anyone can quote a marker."""
    api, session = os.environ["GITHUB_API_URL"], requests.Session()
    session.headers.update(
        {"Authorization": f"Bearer {given('github_token')}", "Accept": "application/vnd.github+json"}
    )
    issues = f"{api}/repos/{os.environ['GITHUB_REPOSITORY']}/issues"

    def call(method: str, url: str, **request: Any) -> Any:
        (response := session.request(method, url, timeout=30, **request)).raise_for_status()
        return response.json()

    person = session.get(f"{api}/user", timeout=30)  # A workflow's own token is no user's.
    login = person.json()["login"] if person.ok else None
    for page in itertools.count(1):
        comments = call("GET", f"{issues}/{number}/comments", params={"per_page": COMMENTS_AT_ONCE, "page": page})
        for each in comments:
            author = each["user"] or {}
            is_ours = author.get("login") == login if login else author.get("type") == "Bot"
            if is_ours and each["body"].startswith(marker):
                call("PATCH", f"{issues}/comments/{each['id']}", json={"body": marker + text})
                return
        if len(comments) < COMMENTS_AT_ONCE:
            break
    call("POST", f"{issues}/{number}/comments", json={"body": marker + text})


def main() -> int:
    if not given("model"):
        print("::error::The action needs a model.")
        return 2
    pull_request = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_text("utf-8")).get("pull_request")
    name, reports = given("name") or given("model"), Path(tempfile.mkdtemp(dir=os.environ["RUNNER_TEMP"]))
    key = hashlib.sha256(json.dumps([os.environ["GITHUB_WORKFLOW"], os.environ["GITHUB_JOB"], name]).encode())
    slug = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[-60:]
    try:
        status = check(reports, pull_request)
    except ValueError as error:
        print(f"::error::The action's args cannot be read: {error}.")
        return 2
    # Without a report, the last comment must not go on saying that all is well.
    verdict, text = "", f"### ⚠️ No verdict: `{slug}`\n\nThe check ended with status {status}. See the run's log.\n"
    if (reports / FILES["markdown"]).exists():
        verdict = json.loads((reports / FILES["json"]).read_text("utf-8"))["verdict"]
        text = (reports / FILES["markdown"]).read_text("utf-8")
    append("GITHUB_STEP_SUMMARY", text)
    append("GITHUB_OUTPUT", f"verdict={verdict}\nreports={reports}\nartifact=nodewise-{slug}-{key.hexdigest()[:6]}\n")
    if pull_request and given("comment").lower() != "false":
        run = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
        foot = f"\n`{slug}` at {pull_request['head']['sha'][:12]}. [The run]({run}) has the full report.\n"
        try:
            comment(pull_request["number"], f"<!-- nodewise {key.hexdigest()[:16]} -->\n", text + foot)
        except requests.RequestException as error:
            why = f"status {error.response.status_code}" if error.response is not None else "no answer"
            print(f"::warning::No comment was written ({why}). That needs pull-requests: write, which forks lack.")
    return status


if __name__ == "__main__":
    sys.exit(main())
