"""Reading images at scattered points."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import interpolation
from nodewise.engine.ops.interpolation import Filter, Shifts, Taps

# The taps for points along an axis of some size. Their cells all lie inside it.
Rule = Callable[[Array, int], Taps]

# Far beyond any image, and still an exact integer.
FARTHEST = 2.0**40


def zero_outside(xp: ArrayModule, taps: Taps, size: int) -> Taps:
    return [(xp.clip(cells, 0, size - 1), weights * ((cells >= 0) & (cells < size))) for cells, weights in taps]


class Images:
    """A [count, channels, ...] array, held so that all the channels of a cell are read at once."""

    def __init__(self, xp: ArrayModule, x: Array) -> None:
        self.xp, self.sizes = xp, x.shape[2:]
        self.table = xp.moveaxis(x, 1, -1).reshape(len(x) * math.prod(self.sizes), x.shape[1])
        self.finite = bool(xp.isfinite(x).all())

    @functools.cached_property
    def magnitudes(self) -> Array:
        return abs(interpolation.finite_part(self.xp, self.table))


@dataclass(frozen=True)
class Sampling:
    """`image`, and each axis' `points` and `slack`, broadcast together. Results have the channels as a last axis."""

    images: Images
    image: Array
    points: Sequence[Array]
    slack: Sequence[Array]
    rule: Rule
    join: str = "add"  # How the weighted cells around a point make one value.

    @functools.cached_property
    def value(self) -> Array:
        return self.read([0] * len(self.points))

    def read(self, shifts: Shifts) -> Array:
        return self._gather(self.images.table, self._taps(shifts), self.join)

    def error(self, kernel: Filter, unit: float) -> Array:
        """What rounding by `unit` in the weights and their sum, and the slack of the points, can cost."""
        xp, rank = self.images.xp, len(self.points)
        own = 2 * kernel.radius + 2  # Roundings for each axis. A weight's own error is absolute, and comes on top.
        taps = [[(cells, abs(w) + kernel.units / own) for cells, w in axis] for axis in self._taps([0] * rank)]
        moved = interpolation.wobble(xp, self.value, self.read, [bool(slack.any()) for slack in self.slack])
        return (rank * own * unit) * self._gather(self.images.magnitudes, taps, "add") + moved

    def near_non_finite(self) -> Array:
        xp, rank = self.images.xp, len(self.points)
        sides = zip(self._taps([-1] * rank), self._taps([1] * rank), strict=True)
        taps = [[(cells, xp.ones(cells.shape)) for cells, _ in low + high] for low, high in sides]
        return self._gather((~xp.isfinite(self.images.table)).astype(xp.float64), taps, "add") > 0

    def _taps(self, shifts: Shifts) -> list[Taps]:
        xp = self.images.xp
        moved = (
            points + shift * slack if shift else points
            for points, slack, shift in zip(self.points, self.slack, shifts, strict=True)
        )
        return [
            self.rule(xp.clip(xp.where(xp.isnan(points), FARTHEST, points), -FARTHEST, FARTHEST), size)
            for points, size in zip(moved, self.images.sizes, strict=True)
        ]

    def _gather(self, table: Array, taps: Sequence[Taps], join: str) -> Array:
        xp = self.images.xp

        def term(corner: Sequence[tuple[Array, Array]]) -> Array:
            row = self.image
            for (cells, _), size in zip(corner, self.images.sizes, strict=True):
                row = row * size + cells
            weights = functools.reduce(xp.multiply, (weights for _, weights in corner))
            return interpolation.weighted(xp, xp.take(table, row, axis=0), weights[..., None], self.images.finite)

        return functools.reduce(getattr(xp, join), map(term, itertools.product(*taps)))
