"""Reaching Redis, and changing several keys at once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import redis
from redis.connection import parse_url

from nodewise.workers.store import keys

DEFAULTS = {"socket_timeout": 5.0, "socket_connect_timeout": 5.0, "max_connections": 1024}

Write = tuple[str | bytes | float, ...]

# A full Redis refuses MULTI, but lets a script go on once it has written, and a DEL is always allowed.
# Beside Redis's commands, it knows two:
#   LOWEST index member set   gives the member the set's lowest score, or removes it if the set is empty;
#   LINE key start line       puts the line in place of the one that has this start, or else at the end.
COMMIT = """
if KEYS[2] and (redis.call('GET', KEYS[2]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '1' then redis.call('DEL', KEYS[1]) end
local own = {}
function own.LOWEST(_, index, member, set)
    local score = redis.call('ZRANGE', set, 0, 0, 'WITHSCORES')[2]
    if score then redis.call('ZADD', index, score, member) else redis.call('ZREM', index, member) end
end
function own.LINE(_, key, start, line)
    local text = redis.call('GET', key) or ''
    local first = text:find(start, 1, true)
    if not first then return line ~= '' and redis.call('APPEND', key, line) end
    local after = text:find('\\n', first + 1, true) or #text + 1
    if after - first == #line then return redis.call('SETRANGE', key, first - 1, line) end
    text = text:sub(1, first - 1) .. line .. text:sub(after)
    if text == '' then redis.call('DEL', key) else redis.call('SET', key, text) end
end
local at = 3
while at <= #ARGV do
    local run, count = own[ARGV[at + 1]] or redis.call, tonumber(ARGV[at])
    run(unpack(ARGV, at + 1, at + count))
    at = at + count + 1
end
return 1
"""


def connection_settings(url: str) -> dict[str, Any]:
    """The URL as redis-py reads it. The store and the broker both connect with these."""
    settings: dict[str, Any] = DEFAULTS | parse_url(url)  # type: ignore[no-untyped-call]
    if settings.get("protocol") == 3:  # It is the default, but naming it gives the answers other shapes.
        del settings["protocol"]
    return settings | {"decode_responses": False, "legacy_responses": True}


def connect(url: str, *, as_text: bool = True) -> Any:
    settings: dict[str, Any] = connection_settings(url) | {"decode_responses": as_text}
    return redis.Redis.from_pool(redis.ConnectionPool(**settings))


def commit(
    client: Any, writes: Iterable[Write], *, unchanged: tuple[str, str | None] | None = None, when_full: bool = True
) -> bool:
    """All of the writes, or none if the key in `unchanged` no longer has that value.

    Work that was accepted goes on when Redis is at its memory limit. Only what takes on more is to be refused there.
    """
    guarded, value = ([unchanged[0]], unchanged[1]) if unchanged else ([], None)
    words = [word for write in writes for word in (len(write), *write)]
    return bool(client.eval(COMMIT, 1 + len(guarded), keys.NOTHING, *guarded, value or "", int(when_full), *words))


def clock(answer: tuple[int, int]) -> datetime:
    seconds, microseconds = answer
    return datetime.fromtimestamp(seconds, UTC) + timedelta(microseconds=microseconds)


def require_writable(client: Any) -> None:
    """Raises if Redis is full, read-only or without its disk. Nothing is written."""
    client.set(keys.NOTHING, "", xx=True)


def hazards(client: Any) -> Iterator[str]:
    """The ways in which this server may lose jobs. Hosted servers forbid CONFIG, so INFO is asked."""
    with suppress(redis.ResponseError):
        facts = client.info()
        if facts.get("aof_enabled") == 0:
            yield "keeps no append-only file, so it loses jobs and reports when it restarts. Set appendonly yes."
        if (policy := facts.get("maxmemory_policy", "noeviction")) != "noeviction" and facts.get("maxmemory"):
            yield f"evicts keys when it is full ({policy}), and jobs with them. Set maxmemory-policy noeviction."
