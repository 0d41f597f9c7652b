"""Working on a tensor block by block, so that temporary arrays stay in the processor's cache."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nodewise.engine.ir.values import ArrayModule

Box = tuple[slice, ...]  # Along the leading axes.

# In elements. A few float64 arrays of the first size fit in the last-level cache. Blocks for a core's own cache are
# slower: the check's two threads hand each other the GIL at every NumPy call.
CACHED = 1 << 18
# For work that is quick only in large pieces, such as a matrix product.
LARGE = 1 << 21
# A GPU has the memory for more, and needs more to be kept busy.
ON_DEVICE = 1 << 25


def prefer_short_loops() -> None:
    """For this thread. By default NumPy copies a broadcast operand to lengthen a loop, at thrice the loop's cost."""
    np.setbufsize(256)


def block_size(xp: ArrayModule, each: int = 1, large: bool = False) -> int:
    """How many items of `each` values to take at once."""
    return max((ON_DEVICE if xp is not np else LARGE if large else CACHED) // max(each, 1), 1)


def boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Cut an index space into like boxes of at most `most` cells, in order. The last axes stay whole if they can."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = max(math.ceil(size / max(math.ceil(size / most), 1)), 1)
        cuts.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        most = max(most // max(size, 1), 1)
    return itertools.product(*cuts)


def blocks_of(xp: ArrayModule, shape: Sequence[int]) -> list[Box]:
    """A small tensor is one block, whose box has no axes."""
    most = block_size(xp)
    return [()] if math.prod(shape) <= most else list(boxes(shape, most))


def corner_plus(box: Box, place: int, shape: Sequence[int]) -> list[int]:
    """The index in the whole tensor of an element of a block, given its flat place in a block of that shape."""
    inside = map(int, np.unravel_index(place, shape))
    return [index + (part.start if part else 0) for index, part in itertools.zip_longest(inside, box)]
