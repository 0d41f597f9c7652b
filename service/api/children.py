"""The child processes of a program that uses the API. Each serves one call at a time, and then stays warm."""

import atexit
import contextlib
import os
from collections.abc import Iterator

from nodewise.workers.child import Child

KEPT_BYTES = 2 << 30  # A child that holds more after a call gives it back by ending.

_all: list[Child] = []
_idle: list[Child] = []  # Threads share it with no lock, since `pop` and `append` are atomic.


@contextlib.contextmanager
def borrowed_child() -> Iterator[Child]:
    try:
        child = _idle.pop()
    except IndexError:
        _all.append(child := Child(embedded=True))
    try:
        yield child
    finally:
        if child.memory_bytes() > KEPT_BYTES:
            child.stop()
        _idle.append(child)


@atexit.register
def _stop_all() -> None:
    for child in _all:
        child.stop()


def _disown_all() -> None:
    for child in _all:
        child.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
