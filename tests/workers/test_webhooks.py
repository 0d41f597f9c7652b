import hashlib
import json
from datetime import timedelta
from email.utils import format_datetime

import pytest

from nodewise.workers import outbound
from nodewise.workers.files import FileStore
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.settings import Settings
from nodewise.workers.webhooks import SENDERS_FOR_ONE, Courier, deliver
from tests.support.network import slow_server
from tests.support.service import PATIENCE_SECONDS, SECRET, eventually, receiving

ALLOWED = {"webhook_secret": SECRET, "outbound_hosts": "127.0.0.1"}


@pytest.mark.parametrize("url", ["ci.example/hook", "ftp://ci.example/", "http://", "http://[oops/"])
def test_a_webhook_url_that_is_none_is_refused(url):
    with pytest.raises(outbound.Refused, match="no valid"):
        outbound.vet(url, Settings())


def owed(store, url):
    """The id of a job whose webhook is due."""
    return store.cancel(store.submit(Order(model=Upload(name="m", sha256="0" * 64), webhook_url=url), "/").id).id


def tried_once(store, url, **settings):
    job = store.get(owed(store, url))
    deliver(store.outbox.claim(job.order.receiver, timedelta(hours=1)), store.outbox, Settings(**ALLOWED, **settings))
    return store.get(job.id)


def test_slow_receivers_get_their_share_of_the_senders_and_hold_up_no_other(store, receiver):
    with slow_server() as silent, slow_server(b"HTTP/1.1 200 OK\r\nX: ", b"x") as dripping:
        stuck = [owed(store, slow.url) for slow in (silent, dripping) for _ in range(24)]
        courier = Courier(store.outbox, Settings(**ALLOWED, webhook_timeout_seconds=3600))
        prompt = {owed(store, receiver.url) for _ in range(10)}
        courier.nudge()
        assert {json.loads(receiver.next()[0])["data"]["id"] for _ in prompt} == prompt
        eventually(lambda: len(silent.calls) == len(dripping.calls) == SENDERS_FOR_ONE)
        assert sum(job.delivery.attempts for job in store.jobs(stuck)) == 2 * SENDERS_FOR_ONE
        store.redis.flushall()
    courier.end(PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("scheme", "opening", "drip"),
    [("http", b"", b""), ("http", b"HTTP/1.1 200 OK\r\nX: ", b"x"), ("https", b"\x16\x03\x03\x30\x00", b"x")],
    ids=["silent", "headers", "handshake"],
)
def test_a_delivery_has_a_deadline_however_the_receiver_drags_it_out(store, scheme, opening, drip):
    with slow_server(opening, drip) as slow:
        job = tried_once(store, slow.url.replace("http", scheme), webhook_timeout_seconds=0.3)
    assert (job.delivery.state, job.delivery.last_error) == ("pending", "127.0.0.1 took longer than 0.3 seconds.")


@pytest.mark.parametrize("status", [200, 307])
def test_the_body_of_an_answer_is_not_awaited(store, status):
    with slow_server(b"HTTP/1.1 %d OK\r\nLocation: /\r\n\r\n" % status, b"x") as endless:
        assert tried_once(store, endless.url).delivery.log[0].status == status


@pytest.mark.parametrize(
    ("status", "retry_after", "seconds"),
    [(410, "5", None), (429, "120", 120), (503, timedelta(hours=1), 3600), (503, "0", 2), (500, "soon", 2)],
)
def test_gone_ends_the_attempts_and_retry_after_puts_the_next_off(store, receiver, status, retry_after, seconds):
    if isinstance(retry_after, timedelta):
        retry_after = format_datetime(store.now() + retry_after, usegmt=True)
    receiver.statuses, receiver.headers = [status], {"Retry-After": retry_after}
    job = tried_once(store, receiver.url)
    wait = job.deliver_at and (job.deliver_at - job.delivery.log[0].time).total_seconds()
    assert (job.delivery.state, wait) == (
        "pending" if seconds else "failed",
        seconds and pytest.approx(seconds, rel=0.01),
    )


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_authority_serves_webhooks_the_hook_and_workers(store, certificates, tmp_path, monkeypatch, variable):
    files, sha256 = FileStore(tmp_path), hashlib.sha256(b"model").hexdigest()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with receiving(certificates.context()) as receiver:
        assert "REQUESTS_CA_BUNDLE" in tried_once(store, receiver.url).delivery.last_error
        monkeypatch.setenv(variable, str(certificates.authority))
        assert tried_once(store, receiver.url).delivery.state == "delivered"
        other_name = receiver.url.replace("127.0.0.1", "localhost")
        with pytest.raises(outbound.Unreachable, match="SSLError"):
            outbound.post(other_name, "{}", {}, Settings(outbound_hosts="localhost"))
        source = receiver.offer(f"/api/v1/files/{sha256}", b"model")
        outbound.fetch_upload(sha256, files, Settings(server_url=receiver.url.removesuffix("/hook")))
        assert list(files.sizes()) == [outbound.download(source, files.add, Settings(**ALLOWED))]
