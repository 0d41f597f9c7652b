"""The workers, and what each offers."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel

from nodewise.engine.errors import InputError
from nodewise.workers.offers import Need, Offer, unmet
from nodewise.workers.store import keys
from nodewise.workers.store.connection import clock, commit

PRESENCE_SECONDS = 10
SILENCE = timedelta(seconds=3 * PRESENCE_SECONDS)


class Worker(BaseModel):
    name: str
    host: str
    nodewise: str
    state: Literal["starting", "ready", "away"]
    offer: Offer | None  # Not known while it starts.
    seen_at: datetime

    def may_meet(self, need: Need) -> bool:
        return need in self.offer.meets if self.offer else self.state == "starting"


def refusal(need: Need, workers: list[Worker]) -> InputError | None:
    """One that is away may be restarting. And with none at work, nothing is known of those that will come."""
    if need == Need() or all(w.state != "ready" for w in workers) or any(w.may_meet(need) for w in workers):
        return None
    return unmet(need, [worker.offer for worker in workers if worker.offer])


def claimable(offer: Offer, workers: list[Worker]) -> list[Need]:
    """A worker whose runtime does not load can only end a job with that cause, so it leaves what a sound one can do."""
    sound = [w for w in workers if w.state == "starting" or (w.state == "ready" and w.offer and w.offer.version)]
    return [need for need in offer.meets if not any(worker.may_meet(need) for worker in sound)]


@dataclass(frozen=True)
class Roster:
    redis: Any

    def enter(self, name: str, **facts: Any) -> None:
        worker = Worker(name=name, seen_at=clock(self.redis.time()), **facts)
        commit(self.redis, [("HSET", keys.ROSTER, name, worker.model_dump_json())])

    def workers(self) -> list[Worker]:
        entries, time = self.redis.pipeline(transaction=False).hvals(keys.ROSTER).time().execute()
        workers = sorted(map(Worker.model_validate_json, entries), key=lambda worker: (worker.host, worker.name))
        for worker in workers:
            if worker.seen_at < clock(time) - SILENCE:
                worker.state = "away"
        return workers

    def forget(self, absent: timedelta) -> None:
        limit = clock(self.redis.time()) - absent
        if names := [worker.name for worker in self.workers() if worker.state == "away" and worker.seen_at < limit]:
            self.redis.hdel(keys.ROSTER, *names)
