"""Real processes that are killed, stopped and started again."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.models import CNTK, parse, write_case
from tests.support.service import (
    NODEWISE,
    PATIENCE_SECONDS,
    SECRET,
    Service,
    alive,
    descendants,
    eventually,
    need_program,
    stored_job,
)

LEASE = 2


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("data"), lease_seconds=LEASE) as running:
        yield running


def test_the_child_stays_warm_between_jobs_and_is_replaced_when_it_has_died(own):
    own.submit()
    (child,) = own.pids("nodewise.workers.child_main")
    assert (own.submit().json()["verdict"], own.pids("nodewise.workers.child_main")) == ("pass", [child])
    os.kill(child, signal.SIGKILL)
    eventually(lambda: not alive([child]))
    assert own.submit().json()["verdict"] == "pass"


def hold_child(service):
    """Stops the warm child, so that the next job stays at its start."""
    service.submit()
    (child,) = service.pids("nodewise.workers.child_main")
    os.kill(child, signal.SIGSTOP)
    return child


def test_a_kernel_that_brings_the_child_down_is_named(own, tmp_path):
    text = '(float[3, 0] a) => (float[3, 3] y) { [product] y = Einsum <equation = "ij,kj->ik"> (a, a) }'
    model, inputs = write_case(tmp_path, parse(text), a=np.zeros((3, 0), "float32"))
    (finding,) = own.get(own.submit(model, [inputs]).json()["report_url"]).json()["findings"]
    assert (finding["kind"], finding["nodes"], "SIGFPE" in finding["message"]) == ("crash", ["product"], True)
    assert own.submit().json()["verdict"] == "pass"


@pytest.mark.parametrize(("blow", "end"), [(signal.SIGSEGV, (None, "process_died")), (signal.SIGKILL, ("pass", None))])
def test_a_signal_from_outside_is_never_blamed_on_the_model(own, blow, end):
    child, job_id = hold_child(own), own.start()
    eventually(lambda: own.record(job_id).lease_until > own.record(job_id).started_at + timedelta(seconds=LEASE))
    os.kill(child, blow)
    if blow != signal.SIGKILL:
        os.kill(child, signal.SIGCONT)
    job = own.job(job_id, wait=PATIENCE_SECONDS)
    assert (job["verdict"], job["error_code"]) == end


def test_a_job_whose_child_keeps_being_killed_ends_with_an_error_and_blocks_no_other(own, endless):
    job_id = own.start(**endless)

    def killed():
        for child in own.pids("nodewise.workers.child_main"):
            os.kill(child, signal.SIGKILL)
        return own.job(job_id, wait=0.5)["error"]

    assert "SIGKILL" in eventually(killed)
    assert own.submit().json()["verdict"] == "pass"


def test_cancelling_a_running_job_frees_the_worker(own, endless):
    job_id = own.start(**endless)
    assert own.request("DELETE", f"/api/v1/jobs/{job_id}").json()["state"] == "cancelled"
    assert own.submit().json()["verdict"] == "pass"


def test_a_killed_worker_leaves_no_file_and_its_successor_takes_its_job_at_once(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with Service(tmp_path / "data", lease_seconds=3600) as service:
        child, job_id = hold_child(service), service.start()
        scratch = Path(psutil.Process(child).environ()["TMPDIR"])
        (scratch / "weights").touch()
        os.kill(*service.pids("nodewise.workers.main"), signal.SIGKILL)
        assert service.job(job_id, wait=PATIENCE_SECONDS)["verdict"] == "pass"
        assert (alive([child]), service.metrics()["nodewise_workers_lost_total"]) == ([], 1)
        assert not scratch.parent.exists()
    assert not any(temporary.iterdir())


def test_a_job_outlasts_the_front_end(own):
    child, job_id = hold_child(own), own.start()
    (front_end,) = own.pids("nodewise.service.app")
    os.kill(front_end, signal.SIGKILL)
    eventually(lambda: not alive([front_end]))
    os.kill(child, signal.SIGCONT)
    assert own.job(job_id, wait=PATIENCE_SECONDS)["verdict"] == "pass"


def test_a_redis_outage_answers_503_and_costs_a_running_job_nothing(own):
    child, job_id = hold_child(own), own.start()
    (server,) = own.pids("redis-server") or own.pids("valkey-server")
    os.kill(own.process.pid, signal.SIGSTOP)  # So that Redis is not started again just yet.
    try:
        os.kill(server, signal.SIGKILL)
        eventually(lambda: not alive([server]))
        os.kill(child, signal.SIGCONT)
        answers = [own.submit(), own.get("/healthz"), own.get("/")]
        time.sleep(LEASE + 1)
    finally:
        os.kill(own.process.pid, signal.SIGCONT)
    assert [answer.status_code for answer in answers] == [503] * 3
    eventually(lambda: own.get("/healthz").ok)
    assert (own.job(job_id, wait=PATIENCE_SECONDS)["verdict"], own.record(job_id).attempt) == ("pass", 1)
    assert own.submit().json()["verdict"] == "pass"


REDIS_DIES_AT_THE_FIRST_CLAIM = """
from nodewise.service.cli import main
from nodewise.workers.store import JobStore

def claim(store, worker, meets, real=JobStore.claim):
    JobStore.claim = real
    store.redis.shutdown()
    return real(store, worker, meets)

JobStore.claim = claim
main()
"""


def test_a_worker_goes_on_after_redis_died_before_a_call_was_acknowledged(tmp_path):
    with Service(tmp_path, "--workers", "0") as service:
        job_id, (server,) = service.submit(wait=0).json()["id"], service.pids("-server")
        with service.worker(REDIS_DIES_AT_THE_FIRST_CLAIM):
            eventually(lambda: not alive([server]) and service.get("/healthz").ok)
            assert service.job(job_id, wait=PATIENCE_SECONDS)["verdict"] == "pass"


def test_sigterm_lets_the_running_job_end_and_leaves_the_next_queued(tmp_path, receiver):
    with Service(tmp_path, webhook_secret=SECRET, outbound_hosts="127.0.0.1", drain_seconds=80) as service:
        child, running = hold_child(service), service.start(webhook_url=receiver.url)
        queued = service.submit(wait=0).json()["id"]
        for pid in (service.process.pid, *service.pids("workers.")):
            os.kill(pid, signal.SIGTERM)
        os.kill(child, signal.SIGCONT)
        assert service.process.wait(PATIENCE_SECONDS) == 0
    ended = json.loads(receiver.next()[0])["data"]
    assert (ended["id"], ended["verdict"]) == (running, "pass")
    assert stored_job(tmp_path, queued).state == "queued"


def test_a_job_that_outlasts_the_drain_goes_back_to_the_queue(tmp_path, endless):
    with Service(tmp_path / "data", drain_seconds=0) as service:
        job_id = service.start(**endless)
        events = service.get(f"/api/v1/jobs/{job_id}/events", stream=True)
    assert "event: progress" in events.text  # The stream was ended in good order.
    job = stored_job(tmp_path / "data", job_id)
    assert (job.state, job.workers_lost) == ("queued", 0)


def test_a_stop_leaves_no_process_and_loses_no_job(tmp_path):
    ids = []
    for stop, status in ((signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)):
        with Service(tmp_path, "--workers", "0") as stopped:
            ids.append(stopped.submit(wait=0).json()["id"])
            parts = descendants(stopped.process.pid)
            stopped.process.send_signal(stop)
            assert (stopped.process.wait(PATIENCE_SECONDS), len(parts)) == (status, 2)
            eventually(lambda: not alive(parts))  # noqa: B023
    with Service(tmp_path) as last:
        assert [last.job(job_id, wait=PATIENCE_SECONDS)["verdict"] for job_id in ids] == ["pass"] * 2
        parts = descendants(last.process.pid)
    assert (len(parts), alive(parts), last.process.returncode) == (5, [], 0)


def test_with_no_server_on_the_path_the_embedded_one_runs_and_the_systems_opens_its_folder(tmp_path, monkeypatch):
    data = tmp_path / "a folder, größe 100%" / ("long" * 30)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        service = Service(data)
    with service:
        job = service.submit().json()
        assert (job["verdict"], len(service.pids("valkey-server"))) == ("pass", 1)
        service.store.redis.bgrewriteaof()
        eventually(lambda: not list(data.glob("redis/appendonlydir/*.1.base.*")))
    need_program("redis-server")
    assert stored_job(data, job["id"]).verdict == "pass"


def test_a_worker_with_a_disk_of_its_own_fetches_an_upload_once_and_hands_back_the_conversion(tmp_path):
    case = CNTK / "convnet/model.cntk", [CNTK / "convnet/inputs.npz"]
    with Service(tmp_path / "front", "--workers", "0", token="sesame") as service:
        with service.worker(NODEWISE_SERVER_URL=service.url, NODEWISE_DATA=str(tmp_path / "elsewhere")) as worker:
            job = service.submit(*case).json()
            copy = tmp_path / "elsewhere/files" / hashlib.sha256(case[0].read_bytes()).hexdigest()
            first = copy.stat().st_ino
            again = service.submit(*case).json()
        assert (job["verdict"], again["verdict"], worker.returncode) == ("pass", "pass", 0)
        assert copy.stat().st_ino == first  # A second fetch would have put another file in its place.
        assert service.get(f"/api/v1/jobs/{job['id']}/model.onnx").ok


@pytest.mark.skipif(sys.platform != "linux", reason="the workers' environment is read from /proc")
def test_each_gpu_gets_a_worker_and_jobs_spread_over_them(tmp_path, endless, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "70,71")
    with Service(tmp_path / "data") as service:
        busy = service.start(**endless)
        assert service.submit().json()["verdict"] == "pass"
        assert service.job(busy)["state"] == "running"
        environments = [Path(f"/proc/{pid}/environ").read_text() for pid in service.pids("nodewise.workers.child_main")]
        assert sorted(re.search(r"CUDA_VISIBLE_DEVICES=(\w+)", text)[1] for text in environments) == ["70", "71"]
        service.request("DELETE", f"/api/v1/jobs/{busy}")


def test_a_second_service_on_the_same_folder_or_port_is_refused(own):
    for arguments, cause in (
        (["--port", "0", "--data", own.data], "Another nodewise serve is using"),
        (["--port", own.url.rpartition(":")[2], "--data", own.data], "Address already in use"),
    ):
        done = subprocess.run(
            [*NODEWISE, "serve", *arguments], capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
