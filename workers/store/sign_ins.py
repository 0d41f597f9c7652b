"""The browsers that are signed in, each known by a digest of its cookie."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from nodewise.workers.store import keys
from nodewise.workers.store.connection import commit

LIFE = timedelta(days=30)


@dataclass(frozen=True)
class SignIns:
    redis: Any

    def begin(self, digest: str) -> None:
        """A full Redis takes this too, since it is by signing in that jobs get deleted."""
        commit(self.redis, [("SET", keys.sign_in(digest), 1, "EX", int(LIFE.total_seconds()))])

    def holds(self, digest: str) -> bool:
        return bool(self.redis.exists(keys.sign_in(digest)))

    def end(self, digest: str) -> None:
        self.redis.delete(keys.sign_in(digest))
