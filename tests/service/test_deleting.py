"""Cancelling and deleting: what must still happen, and what must be gone."""

import hashlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nodewise.engine.request import Request, Source
from nodewise.service.api import remote
from nodewise.service.api.connection import Connection
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, TINY, parse, write_case
from tests.support.service import eventually

JOBS = "/api/v1/jobs"


def held(service, sha256):
    return service.get(f"/api/v1/files/{sha256}").ok


def test_cancelling_is_safe_to_repeat_and_spares_a_job_that_has_ended(service, endless):
    done, running = service.submit().json(), service.start(**endless)
    for _ in range(2):
        assert service.request("POST", f"{JOBS}/{running}/cancel").json()["state"] == "cancelled"
        assert service.request("POST", f"{JOBS}/{done['id']}/cancel").json() == done
    assert service.request("POST", f"{JOBS}/none/cancel").status_code == 404


def test_a_deleted_jobs_webhook_is_still_sent_and_then_nothing_is_left_of_it(service, receiver):
    receiver.statuses = [500]
    job = service.submit(webhook_url=receiver.url, label="short-lived").json()
    assert [service.request("DELETE", f"{JOBS}/{job['id']}").status_code for _ in range(2)] == [204, 404]
    assert service.get(JOBS, params={"query": "short-lived"}).json()["jobs"] == []
    assert [json.loads(receiver.next()[0])["data"]["verdict"] for _ in range(2)] == ["pass"] * 2
    redis = service.store.redis
    eventually(lambda: not redis.keys(f"*{job['id']}*") + redis.keys(f"*:{receiver.server_port}"))
    assert not any("short-lived" in redis.get(page) for page in redis.keys("nodewise:search:*"))


def test_deleting_a_job_removes_the_files_that_no_other_job_uses(service, tmp_path):
    (proto := parse(FAULTY_SUM)).doc_string = "to be deleted"
    model, inputs = write_case(tmp_path, proto, x=FAULTY_SUM_INPUT, private=np.arange(3))
    first, second = (service.record(service.submit(model, given).json()["id"]) for given in ([inputs], []))
    assert (len(first.files), first.files & second.files) == (3, {first.order.model.sha256})
    service.request("DELETE", f"{JOBS}/{first.id}")
    assert {file for file in first.files if held(service, file)} == {first.order.model.sha256}
    service.request("DELETE", f"{JOBS}/{second.id}")
    assert not any((service.data / "files" / file).exists() for file in first.files | second.files)


def test_builds_that_delete_their_jobs_do_not_take_each_others_files(service, tmp_path):
    model, inputs = write_case(tmp_path, parse("(float[1] x) => (float[1] y) { y = Neg (x) }"), x=np.ones(1, "float32"))

    def build(_):
        job = service.submit(model, [inputs]).json()
        return job.get("verdict", job), service.request("DELETE", f"{JOBS}/{job.get('id')}").status_code

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(build, range(18))) == [("pass", 204)] * 18
    assert not held(service, hashlib.sha256(model.read_bytes()).hexdigest())


def test_the_command_sends_a_file_again_that_went_with_a_deleted_job(service, tmp_path, monkeypatch):
    (model := tmp_path / "m.onnx").write_bytes(b"sent twice")
    doomed = [service.submit(model).json()["id"]]

    def show(stage, done, total):
        while stage == f"Reading {TINY.name}" and doomed:  # The model has been found on the server by now.
            service.request("DELETE", f"{JOBS}/{doomed.pop()}")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    request = Request(Source.local(model), against=Source.local(TINY))
    job = remote._submit(Connection(service.url), request, {}, show)
    assert (doomed, service.job(job.id, wait=60)["error_code"]) == ([], "not_a_model")


def test_no_other_user_can_read_the_data(service):
    service.submit()
    paths = [path for name in ("redis", "files") for path in (service.data / name, *(service.data / name).rglob("*"))]
    assert any(path.suffix == ".aof" for path in paths)
    assert [path for path in paths if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []
