"""Finding few items that are enough, where each try is costly."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def _shortest_prefix(ranked: list[Item], enough: Callable[[list[Item]], bool]) -> list[Item]:
    reach = 1
    while reach < len(ranked) and not enough(ranked[:reach]):
        reach *= 4
    bounds = reach // 4 + 1, min(reach, len(ranked))
    return ranked[: bisect.bisect_left(range(len(ranked)), True, *bounds, key=lambda n: enough(ranked[:n]))]


def fewest(ranked: Sequence[Item], enough: Callable[[list[Item]], bool], tries: int) -> list[Item]:
    """The shortest prefix that is enough, less all that `tries` more runs show to be needless. All must be enough."""
    kept = _shortest_prefix(list(ranked), enough)
    # The prefix ends in an item that it needs. If that was ranked too low, most of those before it are not needed.
    while tries and len(kept) > 8 and enough(shorter := [kept[-1], *kept[: len(kept) * 3 // 4]]):
        kept = _shortest_prefix(shorter, enough)
    step = len(kept) // 2
    while step and tries:
        for start in reversed(range(0, len(kept), step)):
            if tries and (rest := kept[:start] + kept[start + step :]):
                tries -= 1
                kept = rest if enough(rest) else kept
        step //= 2
    return kept
