"""Clients that stall, wait or leave, and hosts from which the hook cannot get its files."""

import contextlib
import hashlib
import json
import select
import time

import pytest

from nodewise.workers import outbound
from nodewise.workers.files import FileStore
from nodewise.workers.settings import Settings
from tests.support.models import TINY
from tests.support.network import head, sent, slow_server
from tests.support.service import eventually, signed

MANY = 60  # More than the front end has threads.
FORM = {"content_type": "multipart/form-data; boundary=b", "content_length": 9999}


def test_stalled_uploads_and_downloads_hold_up_nobody_and_leave_nothing(service, receiver):
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(slow_server(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n", b"x"))
        body = json.dumps({"model": source.url})
        for number in range(MANY):
            hook = head("POST", "/api/v1/hooks/ci", content_length=len(body), **signed(body, f"stalled-{number}"))
            put = head("PUT", f"/api/v1/files/{'0' * 64}", content_length=9999)
            for text in (hook + body, put + "x", head("POST", "/api/v1/jobs", **FORM) + "--b\n", "GET / HT"):
                stack.enter_context(sent(service.url, text))
        eventually(lambda: len(source.calls) > MANY / 2 and len(list(service.data.glob("files/incoming-*"))) > MANY)
        assert (service.get("/healthz").ok, service.get("/").ok) == (True, True)
        job = service.hook("beside the stalled", model=receiver.offer("/m.onnx", TINY)).json()
        assert service.job(job["id"], wait=60)["verdict"] == "pass"
    eventually(lambda: not list(service.data.glob("files/incoming-*")))


def test_a_client_that_has_stalled_is_cut_off_and_one_that_is_slow_or_waits_is_not(idle):
    def asking(*request, **headers):
        return head(*request, authorization="Bearer secret", **headers)

    slow_bytes, job_id = b"x" * 14, idle.submit(wait=0).json()["id"]
    (idle.data / "files" / ("f" * 64)).write_bytes(bytes(32 << 20))  # More than the sockets' buffers hold.
    with contextlib.ExitStack() as stack:
        silent, headers, body, form, reader, slow, waiting = (
            stack.enter_context(sent(idle.url, text))
            for text in (
                "",
                "GET / HTTP/1.1\nX: ",
                asking("PUT", f"/api/v1/files/{'0' * 64}", content_length=99) + "x",
                asking("POST", "/api/v1/jobs", **FORM),
                asking("GET", f"/api/v1/files/{'f' * 64}"),
                asking("PUT", f"/api/v1/files/{hashlib.sha256(slow_bytes).hexdigest()}", content_length=14),
                asking("GET", f"/api/v1/jobs/{job_id}?wait=80"),
            )
        )
        for _ in slow_bytes:
            time.sleep(0.25)
            slow.sendall(b"x")
            with contextlib.suppress(OSError):
                headers.sendall(b"x")
        assert slow.recv(12) == b"HTTP/1.1 201"
        stalled = [silent, headers, body, form]
        eventually(lambda: len(select.select(stalled, [], [], 0)[0]) == len(stalled))
        assert [silent.recv(1), body.recv(1), form.recv(1)] == [b""] * 3
        assert sum(map(len, iter(lambda: reader.recv(1 << 20), b""))) < 32 << 20
        idle.request("POST", f"/api/v1/jobs/{job_id}/cancel")
        assert waiting.recv(12) == b"HTTP/1.1 200"
    assert not list(idle.data.glob("files/incoming-*"))


def test_waiting_costs_redis_nothing_and_ends_when_the_client_leaves(idle):
    def waiting():
        return idle.metrics()["nodewise_requests_waiting"]

    def commands():
        return idle.store.redis.info("stats")["total_commands_processed"]

    path = f"/api/v1/jobs/{idle.submit(wait=0).json()['id']}"
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(sent(idle.url, head("GET", path + way, authorization="Bearer secret")))
            for way in ("?wait=3600", "/events") * 150
        ]
        eventually(lambda: waiting() == 300)

        def quiet():
            before = commands()
            time.sleep(0.5)
            return commands() - before < 5

        eventually(quiet)
        for client in clients[2:]:
            client.close()
        eventually(lambda: waiting() == 2)
        idle.request("POST", f"{path}/cancel")
        eventually(lambda: b'"cancelled"' in clients[0].recv(9999))
        eventually(lambda: b"event: ended" in clients[1].recv(9999))


@pytest.mark.parametrize(
    "opening", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["headers", "a body of no stated length"]
)
def test_a_download_that_drips_meets_its_deadline_and_is_not_taken_for_whole(tmp_path, opening):
    files, settings = FileStore(tmp_path), Settings(outbound_hosts="127.0.0.1", job_timeout_seconds=0.3)
    with slow_server(opening, b"x") as source, pytest.raises(outbound.Unreachable, match=r"longer than 0\.3 seconds"):
        outbound.download(source.url, files.add, settings)
    assert not any(files.folder.iterdir())
