"""`nodewise check --server` against a real service."""

import hashlib
import importlib
import json
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest

from nodewise.engine.errors import NO_VERDICT_CODES, NodewiseError, Unsupported
from nodewise.service.api import connection
from tests.support.command import nodewise, started
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, noise, parse, write_case
from tests.support.service import PATIENCE_SECONDS, Service, eventually

FORMS = ("json", "html", "junit", "markdown", "bundle")


def written(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def test_a_server_gives_the_files_the_words_and_the_status_of_a_local_run(service, tmp_path):
    case = write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    runs = {}
    for place, options in (("here", []), ("there", ["--server", f"{service.url}/", "--label", "größe 1"])):
        (tmp_path / place / "bundle/test_1_kernel").mkdir(parents=True)
        (tmp_path / place / "bundle/test_1_kernel/model.onnx").write_text("the user's own")
        files = [word for form in FORMS for word in (f"--{form}", tmp_path / place / form)]
        done = nodewise("check", *case, "--optimization-level", "basic", *files, *options)
        runs[place] = done.returncode, done.stderr, done.stdout.replace(str(tmp_path / place), "")
    job = service.get("/api/v1/jobs").json()["jobs"][0]
    assert (job["label"], runs["there"]) == (
        "größe 1",
        (1, f"Following {job['page_url']}\n", f"{runs['here'][2]}  report: {job['page_url']}\n"),
    )
    here, there = written(tmp_path / "here"), written(tmp_path / "there")
    assert here.keys() == there.keys()
    assert {files["bundle/test_1_kernel/model.onnx"].read_text() for files in (here, there)} == {"the user's own"}
    for form in FORMS[:-1]:
        unlabelled = there[form].read_text().replace(" <small>größe 1</small>", "").replace(", größe 1", "")
        assert here[form].read_text().strip() == unlabelled.strip(), form
    script = [sys.executable, there["bundle/test_1_kernel_2/reproduce.py"]]
    assert subprocess.run(script, capture_output=True, text=True).stdout.startswith("WRONG")


def test_external_data_travels_with_its_model_and_is_sent_once(service, tmp_path):
    proto = parse("(float[2, 64] x) => (float[2, 64] y) { y = MatMul (x, w) }", w=noise(64, 64, seed=7))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    np.save(tmp_path / "some.npy", noise(2, 64))
    stored = []
    for _ in range(2):
        model, inputs = tmp_path / "m.onnx", f"x={tmp_path / 'some.npy'}"
        done = nodewise("check", model, inputs, "--against", model, "--server", service.url)
        assert (done.returncode, done.stdout[:12]) == (0, "PASS m.onnx:"), done.stderr
        # A file that is sent again replaces the one that was there.
        stored.append({path.name: path.stat().st_ino for path in (service.data / "files").iterdir()})
    assert stored[0] == stored[1]
    assert hashlib.sha256((tmp_path / "some.npy").read_bytes()).hexdigest() in stored[0]


def test_an_equals_sign_in_a_files_name_names_no_tensor(service, tmp_path):
    inputs = shutil.copy(TINY_INPUTS, tmp_path / "lr=0.1.npz")
    done = nodewise("check", TINY, inputs, "--server", service.url, "--bundle", tmp_path / "bundle")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("content", [b"", b"no model"])
def test_a_wrong_file_gets_the_message_and_the_status_of_a_local_run(service, tmp_path, content):
    (model := tmp_path / "m.onnx").write_bytes(content)
    here, there = nodewise("check", model), nodewise("check", model, "--server", service.url)
    assert (there.returncode, there.stdout, there.stderr.splitlines()[1:]) == (2, "", here.stderr.splitlines())


def test_an_unreachable_server_exits_3():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        done = nodewise("check", TINY, "--server", url)
    assert (done.returncode, done.stderr) == (3, f"nodewise: Cannot reach the server at {url}: Connection refused.\n")


@pytest.mark.parametrize(("token", "advice"), [("", "Set NODEWISE_TOKEN"), ("hunter2", "is not its token")])
def test_a_missing_or_wrong_token_exits_2(idle, token, advice):
    done = nodewise("check", TINY, "--server", idle.url, NODEWISE_TOKEN=token)
    assert (done.returncode, advice in done.stderr, "hunter2" in done.stderr) == (2, True, False)


def test_a_file_over_the_servers_limit_exits_3(idle, tmp_path):
    np.savez(tmp_path / "large.npz", image=np.zeros(1 << 21))
    done = nodewise("check", TINY, tmp_path / "large.npz", "--server", idle.url, NODEWISE_TOKEN="secret")
    assert (done.returncode, "answered 413" in done.stderr) == (3, True)


def queued(service, label):
    return eventually(lambda: [job for job in service.get("/api/v1/jobs").json()["jobs"] if job["label"] == label])[0]


def test_a_cancelled_build_cancels_its_job(idle):
    with started("check", TINY, "--server", idle.url, "--label", "build", NODEWISE_TOKEN="secret") as process:
        job = queued(idle, "build")
        assert job["id"] in process.stderr.readline()
        process.terminate()
    assert (process.returncode, idle.job(job["id"])["state"]) == (128 + signal.SIGTERM, "cancelled")


def test_a_job_that_someone_else_cancels_exits_3(idle):
    with started("check", TINY, "--server", idle.url, "--label", "other", NODEWISE_TOKEN="secret") as process:
        idle.request("DELETE", f"/api/v1/jobs/{queued(idle, 'other')['id']}")
        assert (process.wait(PATIENCE_SECONDS), "was cancelled" in process.stderr.read()) == (3, True)


def test_a_check_outlasts_a_restart_of_the_service_and_gives_up_on_one_that_stays_away(tmp_path, monkeypatch):
    with Service(tmp_path / "data", "--workers", "0") as first:
        process = started("check", TINY, "--server", first.url, "--json", tmp_path / "r.json")
        process.stderr.readline()
    with process, Service(tmp_path / "data", "--port", first.url.rpartition(":")[2]):
        assert process.wait(PATIENCE_SECONDS) == 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (server := connection.Connection(first.url)).call("GET", "jobs")
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "pass"
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(NodewiseError, match="Cannot reach"):
        server.call("GET", "jobs")


def test_every_kind_of_unsupported_model_is_no_verdict_on_a_server_too():
    importlib.import_module("nodewise.engine.check")
    assert {kind.code for kind in (Unsupported, *Unsupported.__subclasses__())} <= set(NO_VERDICT_CODES)
