"""The ways in which a derived model may lay out the same values."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from nodewise.engine.ir.graph import DType, Shape
from nodewise.engine.ir.values import Array, ArrayModule

BLOCK_SIZES = (16, 8, 4)
MAX_PERMUTED_RANK = 5


@dataclass(frozen=True)
class View:
    """Turns the derived tensor into the original's. The default leaves it as it is."""

    shape: Shape | None = None
    order: tuple[int, ...] = ()  # Of the axes that are longer than 1.
    block: int = 0  # onnxruntime's NCHWc: [N, C / block, H, W, block], with C padded, under the shape [N, C, H, W].
    eight_bit: DType | None = None  # Quantised values move between int8 and uint8, with their zero point, by 128.

    def __call__(self, xp: ArrayModule, x: Array) -> Array:
        if self.block and self.shape:
            batch, channels, *sizes = x.shape
            x = xp.moveaxis(x.reshape(batch, channels // self.block, *sizes, self.block), -1, 2)
            x = x.reshape(batch, channels, *sizes)[:, : self.shape[1]]
        if self.order:
            x = x.reshape(long_axes(x.shape)).transpose(self.order)
        if self.eight_bit is not None:
            x = (x.view(xp.uint8) ^ 128).view(self.eight_bit)
        return x if self.shape is None else x.reshape(self.shape)


AS_IT_IS = View()


def long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def views(have: Shape, want: Shape, blocked: bool = False, eight_bit: DType | None = None) -> Iterator[View]:
    """Every view that gives the wanted shape, the plainest first."""
    if blocked and len(have) == len(want) == 4 and (have[0], *have[2:]) == (want[0], *want[2:]):
        fitting = (block for block in BLOCK_SIZES if have[1] % block == 0 and 0 <= have[1] - want[1] < block)
        yield from (View(want, block=block) for block in fitting)
    if math.prod(have) != math.prod(want):
        return
    yield View(None if have == want else want, eight_bit=eight_bit)
    sizes, wanted = long_axes(have), long_axes(want)
    if len(sizes) == len(wanted) <= MAX_PERMUTED_RANK:
        for order in itertools.islice(itertools.permutations(range(len(sizes))), 1, None):
            if tuple(sizes[axis] for axis in order) == wanted:
                yield View(want, order, eight_bit=eight_bit)
