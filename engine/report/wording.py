"""Phrases that several findings share."""

from collections.abc import Sequence
from typing import Protocol

NAMED = 3


class Operation(Protocol):
    """A graph's node, or its entry in the report."""

    @property
    def name(self) -> str: ...
    @property
    def op(self) -> str: ...


def title(node: Operation) -> str:
    return f"{node.name} ({node.op})"


def listed(names: Sequence[str]) -> str:
    more = len(names) - NAMED
    return ", ".join(names[:NAMED]) + (f" and {more} more" if more > 0 else "")


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
