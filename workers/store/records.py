"""The job record is the truth. Each change to one also brings every index into line with it, in one step."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from nodewise.workers.jobs import Job
from nodewise.workers.store import keys, search
from nodewise.workers.store.connection import Write, clock, commit

CHANGES_KEPT = 1000

# Alters the job in place, given Redis's time, and says whether it did.
Change = Callable[[Job, datetime], bool]


def _places(job: Job) -> dict[str, float]:
    """The sorted sets that hold the job, each with its score there."""
    places: dict[str, float] = {}
    if not job.deleted:
        places |= dict.fromkeys([keys.HISTORY, *map(keys.users_of, job.files)], job.number)
    if job.order.series and not job.deleted:
        places[keys.series(job.order.series)] = job.number
    if job.order.series and job.pinned_at:
        places[keys.pinned_in(job.order.series)] = job.pinned_at.timestamp()
    if job.state == "queued":
        places |= dict.fromkeys([keys.QUEUE, keys.queue_for(job.order.options.need)], job.number)
    if job.lease_until:
        places[keys.LEASES] = job.lease_until.timestamp()
    if job.deliver_at:
        places |= dict.fromkeys([keys.OUTBOX, keys.outbox_for(job.order.receiver)], job.deliver_at.timestamp())
    return places


def index_writes(before: Job | None, job: Job) -> Iterator[Write]:
    old, new = _places(before) if before else {}, _places(job)
    moved = {key for key in old | new if old.get(key) != new.get(key)}
    for key in moved:
        yield ("ZADD", key, new[key], job.id) if key in new else ("ZREM", key, job.id)
    if keys.QUEUE in moved:
        need = job.order.options.need
        yield "LOWEST", keys.NEEDS, json.dumps(vars(need)), keys.queue_for(need)
    if (series := job.order.series) and keys.series(series) in moved:
        yield "LOWEST", keys.SERIES, series, keys.series(series)
    if keys.OUTBOX in moved:
        yield "LOWEST", keys.RECEIVERS, job.order.receiver, keys.outbox_for(job.order.receiver)
    if before is None or search.entry(before) != search.entry(job):
        yield search.entry(job)


def writes(before: Job | None, job: Job) -> Iterator[Write]:
    gone = job.deleted and job.deliver_at is None  # Its webhook is still owed until then.
    yield ("DEL", keys.job(job.id)) if gone else ("SET", keys.job(job.id), job.model_dump_json())
    yield from index_writes(before, job)
    if before is None:
        return
    counted = before.totals()
    for name, amount in job.totals().items():
        if amount := amount - counted.get(name, 0):
            yield "HINCRBYFLOAT", keys.TOTALS, name, amount
    if (before.state, before.progress) != (job.state, job.progress):
        yield "XADD", keys.CHANGES, "MAXLEN", "~", CHANGES_KEPT, "*", "job", job.id


def change(client: Any, job_id: str, alter: Change, also: Callable[[Job], list[Write]] = lambda job: []) -> Job | None:
    """The job after the change, or None if it is gone or the change did not apply."""
    while True:
        record, time = client.pipeline(transaction=False).get(keys.job(job_id)).time().execute()
        if record is None or not alter(job := Job.model_validate_json(record), clock(time)):
            return None
        before = Job.model_validate_json(record)
        if commit(client, [*writes(before, job), *also(job)], unchanged=(keys.job(job_id), record)):
            return job
