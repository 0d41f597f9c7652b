"""The incoming hook, with files served from loopback."""

import hashlib
import json
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from nodewise.workers import outbound
from nodewise.workers.files import FileStore
from nodewise.workers.settings import Settings
from tests.support.models import TINY, TINY_INPUTS
from tests.support.service import PATIENCE_SECONDS, SECRET, Service, descendants, receiving, signed


def test_a_signed_message_starts_one_job_however_often_it_comes(service, receiver):
    model = receiver.offer("/builds/gr%C3%B6%C3%9Fe.onnx?key=1", receiver.offer("/store/1", TINY))
    message = {"model": model, "inputs": [receiver.offer("/in.npz", TINY_INPUTS)], "webhook_url": receiver.url}
    with ThreadPoolExecutor(4) as pool:
        (job_id,) = set(pool.map(lambda _: service.hook("build-1", **message).json()["id"], range(4)))
    ended = Webhook(SECRET).verify(*receiver.next())["data"]
    assert (ended["id"], ended["verdict"], ended["model"]["name"]) == (job_id, "pass", "größe.onnx")
    receiver.files.clear()  # The links have expired.
    again = service.hook("build-1", **message)
    assert (again.status_code, again.json()["id"]) == (202, job_id)
    assert service.hook("build-1", **message, label="other").status_code == 409


def test_a_file_with_a_known_hash_is_not_fetched_and_options_reach_the_engine(service, receiver):
    service.submit()
    model = {
        "url": receiver.offer("/m", TINY),
        "name": "net.onnx",
        "sha256": hashlib.sha256(TINY.read_bytes()).hexdigest(),
    }
    job = service.job(service.hook("build-2", model=model, options={"atol": 0}).json()["id"], wait=PATIENCE_SECONDS)
    assert (job["verdict"], job["model"]["name"], receiver.fetched) == ("fail", "net.onnx", [])


def test_a_message_whose_signature_does_not_hold_fetches_nothing(service, receiver):
    body = json.dumps({"model": receiver.offer("/m.onnx", TINY)})
    for headers in (
        {},
        signed(body, "a", secret="whsec_b3RoZXI="),
        signed(body + " ", "b"),
        signed(body, "c", when=datetime.now(UTC) - timedelta(hours=1)),
    ):
        assert service.request("POST", "/api/v1/hooks/ci", data=body, headers=headers).status_code == 401
    assert receiver.fetched == []


def test_a_wrong_message_is_refused_with_its_cause(service, receiver):
    model = receiver.offer("/m.onnx", TINY)
    unlisted = receiver.offer("/unlisted", TINY).replace("127.0.0.1", "localhost")
    for message, status, detail in (
        ({}, 422, "model: Field required"),
        ({"model": model, "input": [model]}, 422, "input: "),
        ({"model": model, "options": {"rtoll": 1}}, 422, "options.rtoll: "),
        ({"model": model, "label": "\ud800"}, 422, "The message: Invalid JSON"),
        ({"model": {"url": model, "sha256": "1" * 64}}, 422, "model: The file's SHA-256 is"),
        ({"model": TINY.as_uri()}, 422, "model: It is no valid http"),
        ({"model": model, "inputs": [model + "x"]}, 424, "inputs: 127.0.0.1 answered with status 404"),
        ({"model": unlisted}, 422, "model: Files are not fetched from localhost"),
        ({"model": unlisted.replace("/unlisted", r"\@127.0.0.1/")}, 422, "model: Files are not fetched from localhost"),
        ({"model": receiver.offer("/away", unlisted)}, 422, "model: Files are not fetched from localhost"),
        ({"model": receiver.offer("/round", "/round")}, 422, "model: It redirects more than"),
    ):
        answer = service.hook(uuid.uuid4().hex, **message)
        assert (answer.status_code, answer.json()["detail"][: len(detail)]) == (status, detail)
    assert "/unlisted" not in receiver.fetched


def test_a_download_keeps_to_the_listed_port_and_the_size_limit(receiver, tmp_path):
    settings = Settings(outbound_hosts=f"ci.example, 127.0.0.1:{receiver.server_port}", max_upload_bytes=10)
    files = FileStore(tmp_path)
    assert files.holds(outbound.download(receiver.offer("/fits", bytes(10)), files.add, settings))
    with pytest.raises(outbound.Refused, match="larger than"):
        outbound.download(receiver.offer("/large", bytes(11)), files.add, settings)
    with receiving() as other, pytest.raises(outbound.Refused, match="not fetched"):
        outbound.download(other.offer("/fits", bytes(10)), files.add, settings)
    assert len(list((tmp_path / "files").iterdir())) == 1


def test_the_hook_needs_no_token_and_secrets_reach_no_log_answer_or_child(tmp_path, receiver):
    token, in_url = "token-sesame", "url-sesame"
    settings = {"token": token, "webhook_secret": SECRET, "outbound_hosts": "127.0.0.1"}
    receiver.statuses = [500]
    with (tmp_path / "log").open("w") as log, Service(tmp_path / "data", log=log, **settings) as service:
        model = receiver.offer(f"/m.onnx?key={in_url}", TINY)
        job = service.hook("a", model=model, webhook_url=f"{receiver.url}?key={in_url}").json()
        seen = [receiver.next()[0].decode(), receiver.next()[0].decode(), service.hook("b", model=model + "x").text]
        seen += [service.get(job["page_url"]).text, service.get("/metrics").text]
        seen += [service.get(f"/api/v1/jobs/{job['id']}{path}").text for path in ("", "/report", "/report.html")]
        seen += descendants(service.process.pid).values()
        (child,) = service.pids("nodewise.workers.child_main")
        seen.append(environment := subprocess.check_output(["ps", "eww", str(child)], text=True, errors="replace"))
    seen.append(logged := (tmp_path / "log").read_text())
    assert (f"job {job['id']}: pass" in logged, "TMPDIR=" in environment) == (True, True)
    assert [secret for secret in (token, in_url, SECRET.removeprefix("whsec_")) if secret in "".join(seen)] == []
