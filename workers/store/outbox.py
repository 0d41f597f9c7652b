"""The webhooks that are owed, in a queue for each receiver."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from nodewise.workers.jobs import Attempt, Job
from nodewise.workers.store import keys, records
from nodewise.workers.store.connection import clock

RIVALS = 16  # A webhook that another worker takes first is passed over for the next, so many times.


@dataclass(frozen=True)
class Outbox:
    redis: Any

    def _due(self, index: str, most: int = -1) -> list[str]:
        return list(self.redis.zrangebyscore(index, "-inf", clock(self.redis.time()).timestamp(), 0, most))

    def receivers(self) -> list[str]:
        """Those to whom a webhook is due, the longest waiting first."""
        return self._due(keys.RECEIVERS)

    def claim(self, receiver: str, hold: timedelta) -> Job | None:
        """Take a webhook that is due. It stays in the outbox, and falls due again after `hold` unless it is settled."""

        def take(job: Job, now: datetime) -> bool:
            if job.delivery is None or job.deliver_at is None or job.deliver_at > now:
                return False
            job.delivery.attempts += 1
            job.deliver_at = now + hold
            return True

        due = self._due(keys.outbox_for(receiver), RIVALS)
        return next(filter(None, (records.change(self.redis, job_id, take) for job_id in due)), None)

    def settle(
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

        records.change(self.redis, job_id, settle)
