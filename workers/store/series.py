"""A series is one model's line of versions. One of its jobs can be pinned, as the baseline of those that follow."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from nodewise.workers.jobs import Job
from nodewise.workers.store import keys, records


def _set_pin(pinned: bool, job: Job, now: datetime) -> bool:
    job.pinned_at = now if pinned else None
    return not job.deleted


@dataclass(frozen=True)
class Series:
    redis: Any

    def names(self) -> list[str]:
        return sorted(self.redis.zrange(keys.SERIES, 0, -1), key=str.casefold)

    def count(self, name: str) -> int:
        return int(self.redis.zcard(keys.series(name)))

    def baseline_id(self, name: str) -> str | None:
        return next(iter(self.redis.zrange(keys.pinned_in(name), -1, -1)), None)

    def pin(self, job: Job) -> Job | None:
        """The latest pin counts, so the series has a baseline at every moment, even when two people pin at once."""
        assert job.order.series is not None
        pinned = records.change(self.redis, job.id, partial(_set_pin, True))
        for earlier in self.redis.zrange(keys.pinned_in(job.order.series), 0, -2):
            self.unpin(earlier)
        return pinned

    def unpin(self, job_id: str) -> Job | None:
        return records.change(self.redis, job_id, partial(_set_pin, False))
