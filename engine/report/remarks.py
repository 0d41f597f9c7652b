"""Remarks say what was assumed, converted or left out on the way to a check. They never bear on the verdict.

Like warnings, they are made where the assumption is, and collected by whoever reports to the user.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_collected: ContextVar[list[str]] = ContextVar("remarks")


@contextlib.contextmanager
def collected_remarks() -> Iterator[list[str]]:
    remarks: list[str] = []
    token = _collected.set(remarks)
    try:
        yield remarks
    finally:
        _collected.reset(token)


def remark(*sentences: str) -> None:
    """A remark that several samples repeat is kept once."""
    remarks = _collected.get([])
    remarks += [sentence for sentence in dict.fromkeys(sentences) if sentence not in remarks]
