"""Jobs and reports in Redis. This package owns every key."""

import json
import math
import secrets
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any

from nodewise.engine.errors import NodewiseError
from nodewise.workers.jobs import Delivery, Job, Order, Progress
from nodewise.workers.offers import Need
from nodewise.workers.once import Once
from nodewise.workers.store import keys, records, search
from nodewise.workers.store.connection import Write, clock, commit, connect
from nodewise.workers.store.outbox import Outbox
from nodewise.workers.store.roster import Roster
from nodewise.workers.store.series import Series
from nodewise.workers.store.sign_ins import SignIns
from nodewise.workers.store.uses import Uses

MAX_ATTEMPTS = 3
PAGE = 64  # Jobs that are read at once.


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
        self.redis, self._raw = connect(url), connect(url, as_text=False)
        self.outbox, self.roster, self.uses = Outbox(self.redis), Roster(self.redis), Uses(self.redis)
        self.series, self.sign_ins = Series(self.redis), SignIns(self.redis)
        self._change = partial(records.change, self.redis)
        self._lease = timedelta(seconds=lease_seconds)
        self._max_queued, self._submitting = max_queued, threading.Lock()

    def now(self) -> datetime:
        """Redis's clock is the only one that workers on different machines share."""
        return clock(self.redis.time())

    def get(self, job_id: str) -> Job | None:
        return next(iter(self.jobs([job_id])), None)

    def jobs(self, ids: Sequence[str]) -> list[Job]:
        found = map(Job.model_validate_json, filter(None, self.redis.mget(map(keys.job, ids)) if ids else ()))
        return [job for job in found if not job.deleted]

    def running(self) -> list[Job]:
        return self.jobs(self.redis.zrange(keys.LEASES, 0, -1))

    def report(self, job_id: str) -> str | None:
        stored: bytes | None = self._raw.get(keys.report(job_id))
        if stored is None:
            return None
        return (stored if stored.startswith(b"{") else zlib.decompress(stored)).decode()  # The first release's: plain.

    def report_bytes(self, job_id: str) -> int:
        return int(self.redis.strlen(keys.report(job_id)))

    def newest_first(self, before: int | None = None, series: str | None = None) -> Iterator[Job]:
        below, index = "+inf" if before is None else f"({before}", keys.series(series) if series else keys.HISTORY
        while page := self.redis.zrevrangebyscore(index, below, "-inf", 0, PAGE, withscores=True):
            yield from self.jobs([job_id for job_id, _ in page])
            below = f"({page[-1][1]}"

    def matching(self, before: int | None, query: str, verdict: str | None) -> Iterator[Job]:
        """Newest first, of the jobs whose number is below `before`."""
        asking, below = self.redis.pipeline(transaction=False), "+inf" if before is None else f"({before}"
        asking.zrevrangebyscore(keys.HISTORY, below, "-inf", 0, 1, withscores=True)
        ends = [int(end[0][1]) for end in asking.zrange(keys.HISTORY, 0, 0, withscores=True).execute() if end]
        numbers = search.numbers(self.redis, ends[0], ends[1], query, verdict) if len(ends) == 2 else iter(())
        while page := list(islice(numbers, PAGE)):
            for number in page:
                asking.zrangebyscore(keys.HISTORY, number, number)
            jobs = self.jobs([job_id for found in asking.execute() for job_id in found])
            yield from (job for job in jobs if job.matches(query, verdict))

    def history(
        self,
        count: int,
        before: int | None = None,
        query: str = "",
        verdict: str | None = None,
        series: str | None = None,
    ) -> list[Job]:
        if (query or verdict) and not series:
            return list(islice(self.matching(before, query, verdict), count))
        jobs = (job for job in self.newest_first(before, series) if job.matches(query, verdict))
        return list(islice(jobs, count))

    def changes(self) -> Iterator[set[str] | None]:
        """The jobs whose state or progress changes from now on. None says that any may have."""
        last = next((entry for entry, _ in self.redis.xrevrange(keys.CHANGES, count=1)), "0")
        block_ms = int(500 * self.redis.connection_pool.connection_kwargs["socket_timeout"]) + 1
        yield None
        while True:
            for _, entries in self.redis.xread({keys.CHANGES: last}, block=block_ms) or ():
                last = entries[-1][0]
                yield {fields["job"] for _, fields in entries} if len(entries) < records.CHANGES_KEPT else None

    def earlier(self, once: Once | None) -> Job | None:
        job_id = self.redis.get(keys.once(once)) if once else None
        return self.get(job_id) if job_id else None

    def require_place(self) -> None:
        if (queued := self.redis.zcard(keys.QUEUE)) >= self._max_queued:
            raise QueueFull(f"The queue is full, with {queued} jobs waiting. Try again later.")

    def submit(self, order: Order, site: str, once: Once | None = None) -> Job:
        job_id, digest = secrets.token_hex(8), once.request_sha256 if once else None
        key = keys.once(once) if once else keys.job(job_id)
        with self._submitting:  # Requests take turns, so that they cannot all take the queue's last place.
            while True:
                if (known := self.redis.get(key)) and not once:  # It went through, and only its answer was lost.
                    return Job.model_validate_json(known)
                if once and known and (earlier := self.get(known)):
                    if earlier.request_sha256 != digest if digest else earlier.order != order:
                        raise once.reused(earlier)
                    return earlier
                self.require_place()
                number, now = self.redis.incr(keys.COUNTER), self.now()
                job = Job(id=job_id, number=number, order=order, site=site, request_sha256=digest, created_at=now)
                writes = list(records.writes(None, job))
                writes += [("SET", key, job.id, "EX", int(once.life.total_seconds()))] if once else []
                if commit(self.redis, writes, unchanged=(key, known), when_full=False):
                    return job

    def needs(self) -> list[Need]:
        """Those of the queued jobs, the oldest job's first."""
        return [Need(**json.loads(need)) for need in self.redis.zrange(keys.NEEDS, 0, -1)]

    def _queued(self, need: Need) -> list[str]:
        return list(self.redis.zrange(keys.queue_for(need), 0, PAGE - 1))

    def claim(self, worker: str = "", meets: Sequence[Need] = (Need(),)) -> Job | None:
        """Take the oldest queued job of those that the worker can do, under a lease."""

        def start(job: Job, now: datetime) -> bool:
            if job.state != "queued":
                return False
            job.state, job.attempt, job.lease_until = "running", job.attempt + 1, now + self._lease
            job.worker, job.started_at = worker, now
            return True

        ids = (job_id for need in self.needs() if need in meets for job_id in self._queued(need))
        return next(filter(None, (self._change(job_id, start) for job_id in ids)), None)

    def turn_away(self, need: Need, error: NodewiseError) -> None:
        """End the oldest of the queued jobs that have this need."""
        end = partial(_end, state="error", error=str(error), error_code=error.code)
        for job_id in self._queued(need):
            self._change(job_id, lambda job, now: job.state == "queued" and end(job, now))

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
        also: list[Write] = [] if report is None else [("SET", keys.report(claim.id), zlib.compress(report.encode()))]
        ended = self._change(claim.id, lambda job, now: _holds(job, claim) and _end(job, now, **fields), lambda _: also)
        return ended is not None

    def cancel(self, job_id: str) -> Job | None:
        return self._change(job_id, lambda job, now: not job.ended and _end(job, now, state="cancelled"))

    def delete(self, job_id: str, *, with_files: bool = True) -> bool:
        """For a job that has ended and is not pinned. Its webhook is still sent."""

        def hide(job: Job, now: datetime) -> bool:
            job.deleted = True
            return job.ended and job.pinned_at is None

        def rest(job: Job) -> list[Write]:
            writes: list[Write] = [("DEL", keys.report(job.id))]
            for file in job.files if with_files else ():
                # A client can be quicker to delete than the worker is to end its reservation.
                writes += [("SADD", keys.RELEASED, file), ("SREM", keys.reservations_of(file), job.attempt_id)]
            return writes

        return self._change(job_id, hide, rest) is not None

    def requeue_expired(self) -> None:
        def expire(job: Job, now: datetime) -> bool:
            return job.lease_until is not None and job.lease_until <= now and _lose_worker(job, now)

        for job_id in self.redis.zrangebyscore(keys.LEASES, "-inf", self.now().timestamp()):
            self._change(job_id, expire)

    def requeue_held_by(self, worker: str) -> None:
        """For a worker that is known to be dead, there is no need to wait for its lease."""

        def expire(job: Job, now: datetime) -> bool:
            return job.state == "running" and job.worker == worker and _lose_worker(job, now)

        for job_id in self.redis.zrange(keys.LEASES, 0, -1):
            self._change(job_id, expire)

    def census(self) -> Census:
        indexes = keys.HISTORY, keys.QUEUE, keys.LEASES, keys.OUTBOX
        stored, queued, running, webhooks = map(self.redis.zcard, indexes)
        oldest = self.jobs(self.redis.zrange(keys.QUEUE, 0, 0))
        wait_seconds = (self.now() - oldest[0].created_at).total_seconds() if oldest else 0
        workers = sum(worker.state != "away" for worker in self.roster.workers())
        totals = defaultdict(float, {name: float(amount) for name, amount in self.redis.hgetall(keys.TOTALS).items()})
        return Census(stored, queued, running, webhooks, workers, wait_seconds, totals)

    def unannounced(self, need: Need, workers: int) -> int:
        """How many wake-up calls are missing. A worker that is woken goes on until the queue is empty."""
        asking = self.redis.pipeline(transaction=False)
        queued, calls = asking.zcard(keys.queue_for(need)).llen(keys.wake_ups(need)).execute()
        return int(max(min(queued, workers) - calls, 0))
