"""Memory, the queue's length, retention and the disk."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nodewise.workers.files import FileStore
from tests.support.models import parse, write_case
from tests.support.service import PATIENCE_SECONDS, SECRET, Service, eventually

DISK_BYTES = 16 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_a_job_past_its_memory_limit_ends_with_an_error_and_the_next_one_runs(tmp_path):
    text = "(float[1] x, int64[1] n) => (float[1] y) { a = Expand (x, n)  b = Sin (a)  y = ReduceMax (b) }"
    model, inputs = write_case(tmp_path, parse(text), x=np.ones(1, "float32"), n=np.array([100 << 20]))
    with Service(tmp_path / "data", job_memory_bytes=400 << 20) as service:
        on_cpu = json.dumps({"device": "cpu"})
        assert "memory limit of 400 MiB" in service.submit(model, [inputs], options=on_cpu).json()["error"]
        assert service.submit(options=on_cpu).json()["verdict"] == "pass"


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """A service without workers, and a file that it was sent long ago."""
    files = FileStore(data := tmp_path_factory.mktemp("limited"))
    os.utime(forgotten := files.path(files.add([b"sent long ago"])), (0, 0))
    with Service(data, "--workers", "0", max_queued_jobs=3, retention_days=30) as service:
        yield service, forgotten


def test_a_running_service_applies_retention(limited):
    _, forgotten = limited
    eventually(lambda: not forgotten.exists())


def test_a_full_queue_answers_429_but_still_knows_a_repeated_request(limited):
    service, _ = limited
    repeat = {"wait": 0, "headers": {"Idempotency-Key": "first"}}
    first = service.submit(**repeat).json()["id"]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: service.submit(wait=0), range(8)))
    assert sorted(answer.status_code for answer in answers) == [202] * 2 + [429] * 6
    assert "Retry-After" in service.submit(wait=0).headers
    assert (service.submit(**repeat).json()["id"], service.metrics()["nodewise_jobs_queued"]) == (first, 3)
    service.request("DELETE", f"/api/v1/jobs/{first}")
    assert service.submit(wait=0).status_code == 202


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_on_a_full_disk_uploads_are_refused_and_accepted_jobs_still_end(small_disk, tmp_path, endless, receiver):
    (huge := tmp_path / "huge.onnx").write_bytes(bytes(DISK_BYTES))
    with Service(small_disk / "data", webhook_secret=SECRET, outbound_hosts="127.0.0.1") as service:
        answer = service.submit(huge)
        assert (answer.status_code, "No space left" in answer.json()["detail"]) == (507, True)
        blocker = service.start(**endless)
        accepted = {service.submit(wait=0, webhook_url=receiver.url).json()["id"] for _ in range(3)}
        with contextlib.suppress(OSError):
            (small_disk / "filler").write_bytes(os.urandom(DISK_BYTES))
        eventually(lambda: service.request("DELETE", f"/api/v1/jobs/{blocker}").ok)
        assert accepted == {json.loads(receiver.next()[0])["data"]["id"] for _ in accepted}
        assert {service.job(job_id, wait=PATIENCE_SECONDS)["verdict"] for job_id in accepted} == {"pass"}
        assert (service.submit().status_code, service.get("/healthz").status_code) == (507, 503)
        (small_disk / "filler").unlink()
        assert service.submit().json()["verdict"] == "pass"
