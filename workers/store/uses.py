"""Which files are in use: by a job, or by one that is about to be recorded."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import redis

from nodewise.workers.store import keys
from nodewise.workers.store.connection import Write, commit

RESERVED_SECONDS = 3600  # The reservations of a process that was killed last this long.

Use = Literal["used", "reserved", "free"]

SETTLE = """
local use = redis.call('EXISTS', KEYS[3]) == 1 and 'reserved' or 'free'
if redis.call('EXISTS', KEYS[2]) == 1 then use = 'used' end
if use == ARGV[2] then redis.call('SREM', KEYS[1], ARGV[1]) end
"""


@dataclass(frozen=True)
class Reservation:
    """Keeps files from being removed with another job. A file is reserved first, and looked for or stored then."""

    named: Callable[[str], None]
    brought: Callable[[str], None]  # This one is also removed, if no job comes of it.


@dataclass(frozen=True)
class Uses:
    redis: Any

    @contextlib.contextmanager
    def reservation(self, holder: str | None = None) -> Iterator[Reservation]:
        holder, held = holder or secrets.token_hex(8), set()

        def reserve(sha256: str, *also: Write) -> None:
            held.add(key := keys.reservations_of(sha256))
            commit(self.redis, [("SADD", key, holder), ("EXPIRE", key, RESERVED_SECONDS), *also])

        try:
            yield Reservation(reserve, lambda sha256: reserve(sha256, ("SADD", keys.RELEASED, sha256)))
        finally:
            with contextlib.suppress(redis.RedisError):  # They will run out instead.
                if held:
                    commit(self.redis, [("SREM", key, holder) for key in held])

    def of(self, sha256: str) -> Use:
        # In this order, since a reservation ends only after its job is recorded.
        asking = self.redis.pipeline(transaction=False)
        reserved, used = asking.exists(keys.reservations_of(sha256)).exists(keys.users_of(sha256)).execute()
        return "used" if used else "reserved" if reserved else "free"

    def released(self) -> set[str]:
        return set(self.redis.smembers(keys.RELEASED))

    @contextlib.contextmanager
    def deciding(self, sha256: str) -> Iterator[Use]:
        """Then the file no longer counts as released, unless it is reserved or its use has changed meanwhile."""
        yield (use := self.of(sha256))
        if use != "reserved":
            self.redis.eval(SETTLE, 3, keys.RELEASED, keys.users_of(sha256), keys.reservations_of(sha256), sha256, use)
