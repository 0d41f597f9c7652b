"""Jobs and reports in Redis. This module owns every key.

The job record is the truth. Each change to one is a transaction that also puts the job into, or takes it out of,
the queue, the leases and the webhook outbox, so those can never disagree with it.
"""

import hashlib
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import redis

from nodewise.workers.jobs import Attempt, Delivery, Job, Order, Progress
from nodewise.workers.once import Once

COUNTER, HISTORY, QUEUE, LEASES, OUTBOX = (f"nodewise:{key}" for key in ("count", "jobs", "queue", "leases", "outbox"))
TOTALS, WORKERS = "nodewise:totals", "nodewise:workers"
WAKE_UPS = "nodewise:wake-ups"  # Celery's list of messages.
MAX_ATTEMPTS = 3
PAGE = 200
PRESENCE_SECONDS = 10

# Alters the job in place, given Redis's time, and says whether it did.
Change = Callable[[Job, datetime], bool]


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class Census:
    stored: int
    queued: int
    running: int
    webhooks: int
    workers: int
    wait_seconds: float
    totals: dict[str, float]


def _job_key(job_id: str) -> str:
    return f"nodewise:job:{job_id}"


def _report_key(job_id: str) -> str:
    return f"nodewise:report:{job_id}"


def _once_key(once: Once) -> str:
    return f"nodewise:{once.header.lower()}:{hashlib.sha256(once.value.encode()).hexdigest()}"


def _end(job: Job, now: datetime, **fields: Any) -> bool:
    for name, value in fields.items():
        setattr(job, name, value)
    job.ended_at, job.lease_until = now, None
    if job.order.webhook_url:
        job.delivery, job.deliver_at = Delivery(), now
    return True


def _holds(job: Job, claim: Job) -> bool:
    return job.state == "running" and job.attempt == claim.attempt


def _requeue(job: Job) -> bool:
    job.state, job.lease_until, job.progress = "queued", None, Progress()
    return True


def _lose_worker(job: Job, now: datetime) -> bool:
    job.workers_lost += 1
    if job.workers_lost < MAX_ATTEMPTS:
        return _requeue(job)
    error = f"The job lost its worker {job.workers_lost} times. It may be using up the worker's memory."
    return _end(job, now, state="error", error=error, error_code="worker_lost")


class JobStore:
    def __init__(self, url: str, lease_seconds: float, max_queued: float = math.inf) -> None:
        self.redis: Any = redis.Redis.from_url(url, decode_responses=True)
        self._lease = timedelta(seconds=lease_seconds)
        self._max_queued, self._submitting = max_queued, threading.Lock()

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

    def report_bytes(self, job_id: str) -> int:
        return int(self.redis.strlen(_report_key(job_id)))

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
            if (job := self.get(job_id)) is None:
                return None
            counted = job.totals()
            if not change(job, self.now()):
                return None
            pipe.multi()
            self._write(pipe, job)
            for name, amount in job.totals().items():
                if amount := amount - counted.get(name, 0):
                    pipe.hincrbyfloat(TOTALS, name, amount)
            if report is not None:
                pipe.set(_report_key(job_id), report)
            return job

        changed: Job | None = self.redis.transaction(attempt, _job_key(job_id), value_from_callable=True)
        return changed

    def earlier(self, once: Once | None) -> Job | None:
        job_id = self.redis.get(_once_key(once)) if once else None
        return self.get(job_id) if job_id else None

    def require_place(self) -> None:
        if (queued := self.redis.zcard(QUEUE)) >= self._max_queued:
            raise QueueFull(f"The queue is full, with {queued} jobs waiting. Try again later.")

    def submit(self, order: Order, site: str, once: Once | None = None) -> Job:
        job_id, digest = secrets.token_hex(8), once.request_sha256 if once else None

        def attempt(pipe: Any) -> Job:
            if stored := self.get(job_id):  # The last try went through, and only its answer was lost.
                return stored
            if once and (earlier := self.earlier(once)):
                if earlier.request_sha256 != digest if digest else earlier.order != order:
                    raise once.reused(earlier)
                return earlier
            self.require_place()
            number = pipe.incr(COUNTER)
            job = Job(id=job_id, number=number, order=order, site=site, request_sha256=digest, created_at=self.now())
            pipe.multi()
            self._write(pipe, job)
            if once:
                pipe.set(_once_key(once), job.id, ex=once.life)
            return job

        with self._submitting:  # Requests take turns, so that they cannot all take the queue's last place.
            job: Job = self.redis.transaction(
                attempt, _once_key(once) if once else _job_key(job_id), value_from_callable=True
            )
        return job

    def claim(self, worker: str = "") -> Job | None:
        """Take the oldest queued job, under a lease."""

        def start(job: Job, now: datetime) -> bool:
            if job.state != "queued":
                return False
            job.state, job.attempt, job.lease_until = "running", job.attempt + 1, now + self._lease
            job.worker, job.started_at = worker, now
            return True

        return next(filter(None, (self._change(job_id, start) for job_id in self.redis.zrange(QUEUE, 0, 63))), None)

    def renew(self, claim: Job, progress: Progress) -> bool:
        """False once the job is no longer this attempt's: it was cancelled, or its lease ran out."""

        def extend(job: Job, now: datetime) -> bool:
            job.lease_until, job.progress = now + self._lease, progress
            return _holds(job, claim)

        job = self.get(claim.id)
        if job is None or job.lease_until is None or not _holds(job, claim):
            return False
        # Each write goes to the disk, so none is made without news or need.
        fresh = job.progress == progress and job.lease_until - self.now() > self._lease * 0.8
        return fresh or self._change(claim.id, extend) is not None

    def release(self, claim: Job) -> bool:
        """Put the job back in its place in the queue. This attempt is not held against it."""
        return self._change(claim.id, lambda job, now: _holds(job, claim) and _requeue(job)) is not None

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
            return job.lease_until is not None and job.lease_until <= now and _lose_worker(job, now)

        for job_id in self._due(LEASES):
            self._change(job_id, expire)

    def requeue_held_by(self, worker: str) -> None:
        """For a worker that is known to be dead, there is no need to wait for its lease."""

        def expire(job: Job, now: datetime) -> bool:
            return job.state == "running" and job.worker == worker and _lose_worker(job, now)

        for job_id in self.redis.zrange(LEASES, 0, -1):
            self._change(job_id, expire)

    def show_presence(self, worker: str) -> None:
        now = self.now().timestamp()
        self.redis.zadd(WORKERS, {worker: now + 3 * PRESENCE_SECONDS})
        self.redis.zremrangebyscore(WORKERS, "-inf", now)

    def census(self) -> Census:
        now = self.now()
        stored, queued, running, webhooks = (self.redis.zcard(index) for index in (HISTORY, QUEUE, LEASES, OUTBOX))
        oldest = next(filter(None, map(self.get, self.redis.zrange(QUEUE, 0, 0))), None)
        wait_seconds = (now - oldest.created_at).total_seconds() if oldest else 0
        workers = self.redis.zcount(WORKERS, now.timestamp(), "+inf")
        totals = defaultdict(float, {name: float(amount) for name, amount in self.redis.hgetall(TOTALS).items()})
        return Census(stored, queued, running, webhooks, workers, wait_seconds, totals)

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
