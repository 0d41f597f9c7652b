"""Webhooks, from a job's end to its receiver."""

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from nodewise.workers import outbound
from nodewise.workers.settings import Settings
from tests.support.models import TINY_INPUTS
from tests.support.service import SECRET, eventually


def test_the_end_of_a_job_is_announced_with_a_signature_that_verifies(service, receiver):
    job = service.submit(webhook_url=receiver.url, label="größe").json()
    body, headers = receiver.next()
    message = Webhook(SECRET).verify(body, headers)
    assert message["type"] == "job.ended"
    assert message["data"] | {"webhook": None} == job | {"webhook": None}
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b'"pass"', b'"fail"'), headers)
    eventually(lambda: service.job(job["id"])["webhook"]["state"] == "delivered")


def test_a_job_that_ends_in_an_error_is_announced_too(service, receiver):
    service.submit(model=TINY_INPUTS, webhook_url=receiver.url)
    assert Webhook(SECRET).verify(*receiver.next())["data"]["state"] == "error"


def test_a_redirect_is_not_followed_and_the_delivery_is_retried_under_the_same_id(service, receiver):
    receiver.statuses = [307]
    job = service.submit(webhook_url=receiver.url).json()
    (_, first), (body, second) = receiver.next(), receiver.next()
    assert first["webhook-id"] == second["webhook-id"]
    assert (
        Webhook(SECRET).verify(body, second)["data"]["webhook"]["last_error"] == "127.0.0.1 answered with status 307."
    )
    eventually(lambda: service.job(job["id"])["webhook"]["state"] == "delivered")
    log = service.job(job["id"])["webhook"]["log"]
    assert [(entry["status"], bool(entry["error"])) for entry in log] == [(307, True), (204, False)]
    assert job["ended_at"] <= log[0]["time"] < log[1]["time"]


def test_a_private_host_that_the_operator_did_not_allow_is_refused(service, receiver):
    answer = service.submit(webhook_url=receiver.url.replace("127.0.0.1", "localhost"))
    assert (answer.status_code, "NODEWISE_OUTBOUND_HOSTS" in answer.json()["detail"]) == (422, True)
    # This spelling of the receiver's own address is known for private only once it is resolved.
    with pytest.raises(outbound.Refused, match="private"):
        outbound.post(receiver.url.replace("127.0.0.1", "127.1"), "{}", {}, Settings())
    assert receiver.received.empty()
