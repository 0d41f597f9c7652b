"""Jobs and reports in Redis. This module owns every key.

The job record is the truth. Each change to one is a transaction that also puts the job into, or takes it out of,
the queue, the leases and the webhook outbox, so those can never disagree with it.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import redis

from workers.jobs import Attempt, Delivery, Job, Order, Progress

COUNTER, HISTORY, QUEUE, LEASES, OUTBOX = (f"nodewise:{key}" for key in ("count", "jobs", "queue", "leases", "outbox"))
WAKE_UPS = "nodewise:wake-ups"  # Celery's list of messages.
MAX_ATTEMPTS = 3
PAGE = 200
IDEMPOTENCY_KEY_LIFE = timedelta(days=1)

# Alters the job in place, given Redis's time, and says whether it did.
Change = Callable[[Job, datetime], bool]


class KeyReused(Exception):
    """An idempotency key came again with another request."""


def _job_key(job_id: str) -> str:
    return f"nodewise:job:{job_id}"


def _report_key(job_id: str) -> str:
    return f"nodewise:report:{job_id}"


def _end(job: Job, now: datetime, **fields: Any) -> bool:
    for name, value in fields.items():
        setattr(job, name, value)
    job.ended_at, job.lease_until = now, None
    if job.order.webhook_url:
        job.delivery, job.deliver_at = Delivery(), now
    return True


def _holds(job: Job, claim: Job) -> bool:
    return job.state == "running" and job.attempt == claim.attempt


class JobStore:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self.redis: Any = redis.Redis.from_url(url, decode_responses=True)
        self._lease = timedelta(seconds=lease_seconds)

    def now(self) -> datetime:
        """Redis's clock is the only one that workers on different machines share."""
        seconds, microseconds = self.redis.time()
        return datetime.fromtimestamp(seconds, UTC) + timedelta(microseconds=microseconds)

    def get(self, job_id: str) -> Job | None:
        record = self.redis.get(_job_key(job_id))
        return Job.model_validate_json(record) if record else None

    def report(self, job_id: str) -> str | None:
        report: str | None = self.redis.get(_report_key(job_id))
        return report

    def newest_first(self, before: int | None = None) -> Iterator[Job]:
        below = "+inf" if before is None else f"({before}"
        while page := self.redis.zrevrangebyscore(HISTORY, below, "-inf", 0, PAGE, withscores=True):
            records = self.redis.mget(_job_key(job_id) for job_id, _ in page)
            yield from map(Job.model_validate_json, filter(None, records))
            below = f"({page[-1][1]}"

    def history(self, count: int, before: int | None = None, query: str = "", verdict: str | None = None) -> list[Job]:
        """The newest jobs that match, of those whose number is below `before`."""
        return list(islice((job for job in self.newest_first(before) if job.matches(query, verdict)), count))

    def _write(self, pipe: Any, job: Job) -> None:
        pipe.set(_job_key(job.id), job.model_dump_json())
        scores = {
            HISTORY: job.number,
            QUEUE: job.number if job.state == "queued" else None,
            LEASES: job.lease_until and job.lease_until.timestamp(),
            OUTBOX: job.deliver_at and job.deliver_at.timestamp(),
        }
        for index, score in scores.items():
            if score is None:
                pipe.zrem(index, job.id)
            else:
                pipe.zadd(index, {job.id: score})

    def _change(self, job_id: str, change: Change, report: str | None = None) -> Job | None:
        """The job after the change, or None if it is gone or the change did not apply."""

        def attempt(pipe: Any) -> Job | None:
            job = self.get(job_id)
            if job is None or not change(job, self.now()):
                return None
            pipe.multi()
            self._write(pipe, job)
            if report is not None:
                pipe.set(_report_key(job_id), report)
            return job

        changed: Job | None = self.redis.transaction(attempt, _job_key(job_id), value_from_callable=True)
        return changed

    def submit(self, order: Order, site: str, idempotency_key: str | None = None) -> Job:
        job_id = secrets.token_hex(8)
        key = f"nodewise:idempotency:{hashlib.sha256((idempotency_key or job_id).encode()).hexdigest()}"

        def attempt(pipe: Any) -> Job:
            if earlier := self.get(pipe.get(key) or job_id):
                if earlier.order != order:
                    raise KeyReused(earlier.id)
                return earlier
            job = Job(id=job_id, number=pipe.incr(COUNTER), order=order, site=site, created_at=self.now())
            pipe.multi()
            self._write(pipe, job)
            if idempotency_key:
                pipe.set(key, job.id, ex=IDEMPOTENCY_KEY_LIFE)
            return job

        job: Job = self.redis.transaction(attempt, key, value_from_callable=True)
        return job

    def claim(self) -> Job | None:
        """Take the oldest queued job, under a lease."""

        def start(job: Job, now: datetime) -> bool:
            if job.state != "queued":
                return False
            job.state, job.attempt, job.lease_until = "running", job.attempt + 1, now + self._lease
            return True

        return next(filter(None, (self._change(job_id, start) for job_id in self.redis.zrange(QUEUE, 0, 63))), None)

    def renew(self, claim: Job, progress: Progress) -> bool:
        """False once the job is no longer this attempt's: it was cancelled, or its lease ran out."""

        def extend(job: Job, now: datetime) -> bool:
            job.lease_until, job.progress = now + self._lease, progress
            return _holds(job, claim)

        return self._change(claim.id, extend) is not None

    def finish(self, claim: Job, report: str | None = None, **fields: Any) -> bool:
        """End the job, store its report and queue its webhook, all at once, unless this attempt has lost the job."""
        return (
            self._change(claim.id, lambda job, now: _holds(job, claim) and _end(job, now, **fields), report) is not None
        )

    def cancel(self, job_id: str) -> Job | None:
        return self._change(job_id, lambda job, now: not job.ended and _end(job, now, state="cancelled"))

    def delete(self, job_id: str) -> None:
        with self.redis.pipeline() as pipe:
            pipe.delete(_job_key(job_id), _report_key(job_id))
            for index in (HISTORY, QUEUE, LEASES, OUTBOX):
                pipe.zrem(index, job_id)
            pipe.execute()

    def _due(self, index: str) -> list[str]:
        return list(self.redis.zrangebyscore(index, "-inf", self.now().timestamp()))

    def requeue_expired(self) -> None:
        def expire(job: Job, now: datetime) -> bool:
            if job.lease_until is None or job.lease_until > now:
                return False
            if job.attempt >= MAX_ATTEMPTS:
                error = f"The job lost its worker {job.attempt} times. It may be using up the worker's memory."
                return _end(job, now, state="error", error=error, error_code="worker_lost")
            job.state, job.lease_until, job.progress = "queued", None, Progress()
            return True

        for job_id in self._due(LEASES):
            self._change(job_id, expire)

    def unannounced(self) -> int:
        """How many queued jobs have no wake-up call waiting for a worker."""
        with self.redis.pipeline() as pipe:
            queued, calls = pipe.zcard(QUEUE).llen(WAKE_UPS).execute()
        return int(max(queued - calls, 0))

    def claim_delivery(self, hold: timedelta) -> Job | None:
        """Take a webhook that is due. It stays in the outbox, and falls due again after `hold` unless it is settled."""

        def take(job: Job, now: datetime) -> bool:
            if job.delivery is None or job.deliver_at is None or job.deliver_at > now:
                return False
            job.delivery.attempts += 1
            job.deliver_at = now + hold
            return True

        return next(filter(None, (self._change(job_id, take) for job_id in self._due(OUTBOX))), None)

    def settle_delivery(
        self, job_id: str, error: str | None, retry_in: timedelta | None = None, status: int | None = None
    ) -> None:
        def settle(job: Job, now: datetime) -> bool:
            if job.delivery is None or job.delivery.state != "pending":
                return False
            job.deliver_at = now + retry_in if error and retry_in is not None else None
            job.delivery.state = "pending" if job.deliver_at else "failed" if error else "delivered"
            job.delivery.last_error = error
            job.delivery.log.append(Attempt(time=now, status=status, error=error))
            return True

        self._change(job_id, settle)
