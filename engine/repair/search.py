"""Finding few items that are enough, where each try is costly."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def fewest(ranked: Sequence[Item], enough: Callable[[list[Item]], bool], tries: int) -> list[Item]:
    """The shortest prefix that is enough, less all that `tries` more runs show to be needless. All must be enough."""
    reach = 1
    while reach < len(ranked) and not enough(list(ranked[:reach])):
        reach *= 4
    count = bisect.bisect_left(
        range(len(ranked)), True, reach // 4 + 1, min(reach, len(ranked)), key=lambda n: enough(list(ranked[:n]))
    )
    kept = list(ranked[:count])
    step = len(kept) // 2
    while step and tries:
        for start in reversed(range(0, len(kept), step)):
            if tries and (rest := kept[:start] + kept[start + step :]):
                tries -= 1
                kept = rest if enough(rest) else kept
        step //= 2
    return kept
