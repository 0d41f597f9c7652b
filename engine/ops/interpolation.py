"""Reading an array between its cells, and what rounding in the coordinates and weights can cost.

Kernels compute coordinates in float32. Each coordinate therefore has a slack, and its cost is measured by reading
again that far to either side: on smooth data it costs little, however large the coordinate is.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Latitude, Result

SINGLE_UNIT = 2.0**-24
# A coordinate takes about four operations, each of which rounds at the size of the largest term.
COORDINATE = 4
# A weight is a difference or a polynomial that cancels, so its error is absolute. This is per weight and axis.
WEIGHT = 2
# Cubic weights are polynomials with terms of up to 15.
CUBIC_WEIGHT = 32

Taps = list[tuple[Array, Array]]  # Cell indices, and their weights.
Shifts = Sequence[int]  # For each axis -1, 0 or 1: the side of its slack at which a coordinate is taken.


@dataclass(frozen=True)
class Filter:
    weight: Callable[[Array], Array]  # Of the distance from the point to a cell.
    radius: int
    units: float


def triangle(xp: ArrayModule) -> Filter:
    return Filter(lambda d: xp.maximum(1 - d, 0.0), 1, WEIGHT)


def cubic(xp: ArrayModule, a: float) -> Filter:
    """Keys' cubic convolution."""

    def weight(d: Array) -> Array:
        return xp.where(d <= 1, (d - 1) * ((a + 2) * d * d - d - 1), xp.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0.0))

    return Filter(weight, 2, CUBIC_WEIGHT * max(1.0, abs(a)))


def taps_around(xp: ArrayModule, points: Array, kernel: Filter, stretch: float = 1.0) -> Taps:
    """The cells that the filter, widened by `stretch`, can reach from each point. They may lie outside the data."""
    reach, base = math.ceil(kernel.radius * stretch), xp.floor(points)
    cells = base.astype(xp.int64)
    return [(cells + k, kernel.weight(abs(points - base - k) / stretch)) for k in range(1 - reach, reach + 1)]


def weighted(xp: ArrayModule, values: Array, weights: Array, finite: bool) -> Array:
    """A cell of no weight does not count, even if it is infinite."""
    if weights.dtype.kind != "f":  # A choice among cells, which keeps every bit.
        return xp.where(weights == 0, xp.zeros((), values.dtype), values)
    return values * weights if finite else xp.where(weights == 0, 0.0, values * weights)


def finite_part(xp: ArrayModule, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def wobble(xp: ArrayModule, y: Array, read: Callable[[Shifts], Array], moves: Sequence[bool]) -> Array:
    """How far `y` can move while the coordinates of each axis that `moves` stay within their slack."""
    total = xp.zeros(y.shape)
    for axis in (axis for axis, moving in enumerate(moves) if moving):
        low, high = (abs(read([side * (a == axis) for a in range(len(moves))]) - y) for side in (-1, 1))
        total += finite_part(xp, xp.maximum(low, high))
    return total


def corners(moves: Sequence[bool]) -> Iterable[Shifts]:
    return itertools.product(*((-1, 1) if moving else (0,) for moving in moves))


def closest(xp: ArrayModule, got: Array, answers: Iterable[Array]) -> Array:
    """For each element, the allowed answer that `got` is nearest to."""

    def pick(best: Array, other: Array) -> Array:
        taken = (got == other) | ((got != got) & (other != other))
        if got.dtype.kind == "f":
            taken = taken | (abs(got - other) < abs(got - best)) | ((got == got) & (best != best))
        return xp.where(taken, other, best)

    return reduce(pick, answers)


def nan_spreads(xp: ArrayModule, y: Array, near_non_finite: Array) -> Latitude:
    """A kernel may multiply an infinite neighbour by its weight of zero."""
    return Latitude(near_non_finite, "An infinite value has no weight.", xp.full(y.shape, math.nan), quiet=True)


def as_integers(
    xp: ArrayModule, real: Array, dtype: DType, slack: Callable[[Array | None], tuple[Array, Array]]
) -> Result:
    """An interpolated value in an integer type, which may be rounded either way.

    `slack` is given the kernel's result, and returns the real value that it is to be held to and that value's bound.
    """
    limits = np.iinfo(dtype)

    def stored(values: Array) -> Array:
        return xp.clip(values, limits.min, limits.max).astype(dtype)

    def accept(outputs: Sequence[Array]) -> Array:
        centre, bound = slack(outputs[0])
        allowed = (outputs[0] >= stored(xp.floor(centre - bound))) & (outputs[0] <= stored(xp.ceil(centre + bound)))
        return xp.where(allowed, outputs[0], stored(xp.rint(centre)))

    reason = "The specification does not say how an interpolated integer is rounded."
    return Result(
        stored(xp.rint(real)), latitude=lambda: Latitude(xp.ones(real.shape, bool), reason, quiet=True, accept=accept)
    )


def weight_unit(p: Precision) -> float:
    """Some kernels keep their weights in float32 whatever the data's type."""
    return max(p.sum_unit, SINGLE_UNIT)
