"""How a request that comes again gets the job that it started before."""

from dataclasses import dataclass
from datetime import timedelta

from nodewise.workers.jobs import Job


class KeyReused(Exception):
    """An idempotency key came again with another request."""


@dataclass(frozen=True)
class Once:
    """A header by which a request that comes again finds its job."""

    header: str
    value: str
    life: timedelta
    request_sha256: str | None = None  # What tells one request from another. Without it, the order does.

    def reused(self, job: Job) -> KeyReused:
        return KeyReused(f"This {self.header} belongs to job {job.id}, which was another request.")
