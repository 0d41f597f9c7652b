"""Delivering the outbox: one signed `job.ended` message for each job that asked for it, at least once."""

import json
from datetime import UTC, datetime, timedelta

from standardwebhooks import Webhook

from nodewise.workers import outbound
from nodewise.workers.jobs import Job
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore

RETRY_SECONDS = (2, 10, 60, 300, 1800, 7200, 21600, 43200)
# Longer than a request can take, so that only a worker's death makes another repeat it.
HOLD = timedelta(seconds=30)


def deliver_due(store: JobStore, settings: Settings) -> None:
    while job := store.claim_delivery(HOLD):
        assert job.delivery is not None
        try:
            status = _send(job, settings)
        except outbound.Refused as error:
            store.settle_delivery(job.id, str(error))
        except outbound.Unreachable as error:
            waits = RETRY_SECONDS[job.delivery.attempts - 1 :]
            store.settle_delivery(job.id, str(error), timedelta(seconds=waits[0]) if waits else None, error.status)
        else:
            store.settle_delivery(job.id, None, status=status)


def _send(job: Job, settings: Settings) -> int:
    assert job.order.webhook_url is not None
    if settings.webhook_secret is None:
        raise outbound.Unreachable("The worker cannot sign it, since it has no NODEWISE_WEBHOOK_SECRET.")
    data = job.view().model_dump(mode="json")
    body = json.dumps({"type": "job.ended", "timestamp": data["ended_at"], "data": data})
    # Receivers refuse an old signature, so each attempt is signed afresh. The id stays, and lets them drop a repeat.
    message_id, now = f"msg_{job.id}", datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.webhook_secret.get_secret_value()).sign(message_id, now, body),
    }
    return outbound.post(job.order.webhook_url, body, headers, settings)
