"""Phrases that several findings share."""

from collections.abc import Sequence

from engine.graph import Node
from engine.report import NodeReport

NAMED = 3


def title(node: Node | NodeReport) -> str:
    return f"{node.name} ({node.op})"


def listed(names: Sequence[str]) -> str:
    more = len(names) - NAMED
    return ", ".join(names[:NAMED]) + (f" and {more} more" if more > 0 else "")


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
