"""Delivering the outbox: one signed `job.ended` message for each job that asked for it, at least once."""

import contextlib
import json
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

import redis
from standardwebhooks import Webhook

from nodewise.workers import outbound
from nodewise.workers.chores import Chore
from nodewise.workers.jobs import Job
from nodewise.workers.settings import Settings
from nodewise.workers.store.outbox import Outbox

RETRY_SECONDS = (2, 10, 60, 300, 1800, 7200, 21600, 43200)
LONGEST_RETRY_AFTER_SECONDS = 21600
EVERY_SECONDS = 1.0
SENDERS, SENDERS_FOR_ONE = 256, 4


class Courier:
    """Each delivery has a thread and a deadline, and each receiver a share of the threads, so none holds up another."""

    def __init__(self, outbox: Outbox, settings: Settings) -> None:
        self._outbox, self._settings = outbox, settings
        # Longer than a delivery can take, so that only a worker's death makes another repeat it.
        self._hold = timedelta(seconds=settings.webhook_timeout_seconds + settings.lease_seconds)
        self._sending: dict[threading.Thread, str] = {}
        self._chore = Chore(self._dispatch, EVERY_SECONDS)

    def nudge(self) -> None:
        self._chore.nudge()

    def end(self, seconds: float) -> None:
        """Send what is due, and wait this long at most for it."""
        deadline = time.monotonic() + seconds
        while self._sending and time.monotonic() < deadline:  # Those that wait for a sender get their turn.
            time.sleep(0.05)
        self._chore.end(max(deadline - time.monotonic(), 0))
        for sender in list(self._sending):
            sender.join(max(deadline - time.monotonic(), 0))

    def _dispatch(self) -> None:
        receivers = self._outbox.receivers()
        busy = Counter(self._sending.copy().values())
        for share in range(SENDERS_FOR_ONE):
            # Half of the senders are kept for receivers that have none.
            most = SENDERS // 2 if share else SENDERS
            for receiver in receivers:
                if (
                    busy[receiver] == share
                    and busy.total() < most
                    and (job := self._outbox.claim(receiver, self._hold))
                ):
                    busy[receiver] += 1
                    self._sending[sender := threading.Thread(target=self._run, args=(job,), daemon=True)] = receiver
                    sender.start()

    def _run(self, job: Job) -> None:
        try:
            with contextlib.suppress(redis.RedisError):  # It falls due again.
                deliver(job, self._outbox, self._settings)
        finally:
            del self._sending[threading.current_thread()]
            self.nudge()


def deliver(job: Job, outbox: Outbox, settings: Settings) -> None:
    assert job.delivery is not None
    try:
        status = _send(job, settings)
    except outbound.Refused as error:
        outbox.settle(job.id, str(error))
    except outbound.Unreachable as error:
        # The log counts, since an attempt whose worker died says nothing of the receiver.
        waits = RETRY_SECONDS[len(job.delivery.log) :] if error.status != HTTPStatus.GONE else ()
        asked = min(error.retry_after, LONGEST_RETRY_AFTER_SECONDS)
        retry_in = timedelta(seconds=max(waits[0], asked)) if waits else None
        outbox.settle(job.id, str(error), retry_in, error.status)
    else:
        outbox.settle(job.id, None, status=status)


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
