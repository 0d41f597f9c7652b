"""Real processes that are killed, stopped and started again."""

import os
import signal
import subprocess

import numpy as np
import pytest

from tests.support.models import CNTK, parse, write_case
from tests.support.service import NODEWISE, PATIENCE_SECONDS, Service, descendants, eventually

ENDLESS = """(float[1] x, int64 count) => (float[1] y) {
    y = Loop (count, "", x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity (go)  b = Neg (a)
    }>
}"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("data"), lease_seconds=2) as running:
        yield running


@pytest.fixture
def endless(tmp_path):
    model, inputs = write_case(tmp_path, parse(ENDLESS), x=np.ones(1, "float32"), count=np.array(2**62))
    return {"model": model, "inputs": [inputs]}


def start(service, case):
    job_id = service.submit(**case, wait=0).json()["id"]
    eventually(lambda: service.job(job_id)["state"] == "running")
    return job_id


def alive(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(map(str, pids))], capture_output=True, text=True)
    return [state for state in states.stdout.split() if not state.startswith("Z")]


def test_the_child_stays_warm_between_jobs_and_is_replaced_when_it_has_died(own):
    own.submit()
    (child,) = own.pids("workers.child_main")
    assert (own.submit().json()["verdict"], own.pids("workers.child_main")) == ("pass", [child])
    os.kill(child, signal.SIGKILL)
    eventually(lambda: not alive([child]))
    assert own.submit().json()["verdict"] == "pass"


def test_a_crash_in_the_child_costs_one_job(own, endless):
    job_id = start(own, endless)

    def crashed():
        for child in own.pids("workers.child_main"):
            os.kill(child, signal.SIGSEGV)
        return own.job(job_id, wait=2)["error"]

    assert "SIGSEGV" in eventually(crashed)
    assert own.submit().json()["verdict"] == "pass"


def test_cancelling_a_running_job_frees_the_worker(own, endless):
    job_id = start(own, endless)
    assert own.request("DELETE", f"/api/v1/jobs/{job_id}").json()["state"] == "cancelled"
    assert own.submit().json()["verdict"] == "pass"


def test_a_killed_workers_job_is_run_again(own):
    own.submit()
    (child,), (worker,) = own.pids("workers.child_main"), own.pids("workers.main")
    os.kill(child, signal.SIGSTOP)  # This holds the job at its start.
    job_id = start(own, {})
    os.kill(worker, signal.SIGKILL)
    assert own.job(job_id, wait=PATIENCE_SECONDS)["verdict"] == "pass"
    assert not alive([child])


def test_a_job_past_its_time_limit_ends_with_an_error(tmp_path, endless):
    with Service(tmp_path / "data", job_timeout_seconds=1) as service:
        assert service.submit(**endless).json()["error_code"] == "timeout"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stop_leaves_no_process_and_loses_no_job(tmp_path, stop):
    with Service(tmp_path, "--workers", "0") as first:
        job_id = first.submit(wait=0).json()["id"]
        parts = descendants(first.process.pid)
        first.process.send_signal(stop)
        assert first.process.wait(PATIENCE_SECONDS) == (0 if stop == signal.SIGINT else -stop)
        assert len(parts) == 2
        eventually(lambda: not alive(parts))
    with Service(tmp_path) as second:
        assert second.job(job_id, wait=PATIENCE_SECONDS)["verdict"] == "pass"
        parts = descendants(second.process.pid)
    assert (len(parts), alive(parts), second.process.returncode) == (4, [], 0)


def test_redis_is_started_again_with_its_jobs(own):
    job_id = own.submit().json()["id"]
    (server,) = own.pids("redis-server") or own.pids("valkey-server")
    os.kill(server, signal.SIGKILL)
    eventually(lambda: not alive([server]) and own.get("/healthz").ok)
    assert (own.job(job_id)["verdict"], own.submit().json()["verdict"]) == ("pass", "pass")


def test_with_no_server_on_the_path_the_embedded_one_runs(tmp_path, monkeypatch):
    data = tmp_path / "a folder, größe 100%" / ("long" * 30)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        service = Service(data)
    with service:
        assert (service.submit().json()["verdict"], len(service.pids("valkey-server"))) == ("pass", 1)


def test_a_worker_with_a_disk_of_its_own_fetches_uploads_and_hands_back_the_conversion(tmp_path):
    with Service(tmp_path / "front", "--workers", "0", token="sesame") as service:
        settings = {"NODEWISE_REDIS_URL": service.redis_url, "NODEWISE_SERVER_URL": service.url}
        command = [*NODEWISE, "worker", "--data", tmp_path / "elsewhere"]
        with subprocess.Popen(command, env=service.environment | settings) as worker:
            try:
                job = service.submit(CNTK / "convnet/model.cntk", [CNTK / "convnet/inputs.npz"]).json()
            finally:
                worker.terminate()
        assert (job["verdict"], worker.returncode) == ("pass", 0)
        assert service.get(f"/api/v1/jobs/{job['id']}/model.onnx").ok


def test_a_second_service_on_the_same_folder_or_port_is_refused(own):
    for arguments, cause in (
        (["--port", "0", "--data", own.data], "Another nodewise serve is using"),
        (["--port", own.url.rpartition(":")[2], "--data", own.data], "Address already in use"),
    ):
        done = subprocess.run(
            [*NODEWISE, "serve", *arguments], capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
