"""Resampling an array on a regular grid, one axis at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import interpolation
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.interpolation import COORDINATE, SINGLE_UNIT, Filter, Shifts, Taps

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda points: np.ceil(points - 0.5),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5),
}


@dataclass(frozen=True)
class Line:
    """`count` points on an axis of `size` cells. Point i lies at (i + lead) * over / under + offset.

    Its arrays are on the host.
    """

    axis: int
    size: int
    count: int
    lead: float = 0.0
    over: float = 1.0
    under: float = 1.0
    offset: float = 0.0
    spread: float = 0.0  # The size of any terms that cancelled in `over` or `offset`, in cells.
    stretch: float = 1.0  # How much the filter is widened against aliasing.
    rounding: str = "floor"

    @functools.cached_property
    def points(self) -> Array:
        points = (np.arange(self.count) + self.lead) * self.over / self.under + self.offset
        # A ratio such as 7/3 is inexact in float64 too, and that must not decide a tie.
        halves = np.rint(2 * points) / 2
        return np.where(abs(points - halves) <= 2.0**-50 * (abs(points) + 1), halves, points)

    @functools.cached_property
    def slack(self) -> Array:
        """How far float32 can put each point off. Where it rounds nothing, even a tie has one right answer."""
        terms = (self.lead, self.over, self.under, self.offset)
        lead, over, under, offset = single = np.array(terms, np.float32)
        steps = np.arange(self.count, dtype=np.float32) + lead
        exact = (steps * over / under + offset == self.points) & (steps * (over / under) + offset == self.points)
        exact &= single.tolist() == list(terms)
        return np.where(exact, 0.0, COORDINATE * SINGLE_UNIT * (abs(self.points) + abs(self.offset) + self.spread))

    @property
    def copies(self) -> bool:
        return self.count == self.size and self.stretch == 1 and bool((self.points == np.arange(self.size)).all())

    def nearest(self, shift: int) -> Array:
        return np.clip(ROUNDINGS[self.rounding](self.points + shift * self.slack), 0, self.size - 1).astype(np.int64)

    def outside(self, shift: int) -> Array:
        points = self.points + shift * self.slack
        return (points < 0) | (points > self.size - 1)


@dataclass(frozen=True)
class Resampling:
    """With no `kernel`, each point takes the nearest cell. With a `fill`, points outside the data take that."""

    xp: ArrayModule
    x: Array
    lines: Sequence[Line]
    kernel: Filter | None
    exclude_outside: bool = False
    fill: float | None = None

    @functools.cached_property
    def value(self) -> Array:
        return self._filled(self._unfilled, [0] * len(self.lines))

    @functools.cached_property
    def finite(self) -> bool:
        return bool(self.xp.isfinite(self.x).all())

    @functools.cached_property
    def _unfilled(self) -> Array:
        return self._read([0] * len(self.lines))

    def ties(self) -> list[bool]:
        """The axes on which rounding can move a point to another cell, or over the data's edge."""
        return [
            (self.kernel is None and bool((line.nearest(-1) != line.nearest(1)).any()))
            or (self.fill is not None and bool((line.outside(-1) != line.outside(1)).any()))
            for line in self.lines
        ]

    def nearest_to(self, got: Array) -> Array:
        """The value, with each tie decided as in `got`."""
        ties = self.ties()
        if not any(ties):
            return self.value
        reads = (self._unfilled if self.kernel else self._read(shifts) for shifts in interpolation.corners(ties))
        fills = list(interpolation.corners(ties if self.fill is not None else [False] * len(ties)))
        return interpolation.closest(self.xp, got, (self._filled(y, shifts) for y in reads for shifts in fills))

    def bound(self, p: Precision) -> Array:
        assert self.kernel is not None
        xp, magnitude, units = self.xp, abs(interpolation.finite_part(self.xp, self.x)), 0.0
        for line in self.lines:
            taps = self._taps(line, 0)
            # Each weight's absolute error, as a share of the roundings that the sum and the normalising make.
            own = 2 * len(taps) + ARITHMETIC
            magnitude = self._along(
                magnitude, line, [(i, abs(w) + self.kernel.units / own / line.stretch) for i, w in taps]
            )
            units += own
        moved = interpolation.wobble(xp, self._unfilled, self._read, [bool(line.slack.any()) for line in self.lines])
        own_rounding = (ARITHMETIC * p.unit) * abs(interpolation.finite_part(xp, self.value))
        share = units * interpolation.weight_unit(p)
        if p.cuda_half and self.kernel.radius == 1:
            # CUDA's linear kernels compute in half. A term rounds as a weight, as a product, and in each addition.
            share += (2 ** max(len(self.lines), 2) + 1) * p.unit
        return share * magnitude + moved + own_rounding

    def near_non_finite(self) -> Array:
        """Kernels also read the next cell along axes that they only copy."""
        xp, taint = self.xp, (~self.xp.isfinite(self.x)).astype(self.xp.float64)
        resized = {line.axis: line for line in self.lines}
        for axis, size in enumerate(self.x.shape):
            line = resized.get(axis, Line(axis, size, size))
            taps = self._taps(line, -1) + self._taps(line, 1)
            taint = self._along(taint, line, [(cells, xp.ones(line.count)) for cells, _ in taps])
        return taint > 0

    def _read(self, shifts: Shifts) -> Array:
        y = self.x
        # Shrinking axes first keeps the later ones cheap.
        for line, shift in sorted(zip(self.lines, shifts, strict=True), key=lambda pair: pair[0].count > pair[0].size):
            if self.kernel is None:
                y = self.xp.take(y, self.xp.asarray(line.nearest(shift)), axis=line.axis)
            else:
                y = self._along(y, line, self._taps(line, shift))
        return y

    def _taps(self, line: Line, shift: int) -> Taps:
        assert self.kernel is not None
        xp = self.xp
        taps = interpolation.taps_around(xp, xp.asarray(line.points + shift * line.slack), self.kernel, line.stretch)
        if self.exclude_outside:
            taps = [(cells, weights * ((cells >= 0) & (cells < line.size))) for cells, weights in taps]
        total = sum(weights for _, weights in taps)
        return [
            (xp.clip(cells, 0, line.size - 1), weights / xp.where(total == 0, 1.0, total)) for cells, weights in taps
        ]

    def _along(self, x: Array, line: Line, taps: Taps) -> Array:
        terms = (
            interpolation.weighted(self.xp, self.xp.take(x, cells, axis=line.axis), self._upright(w, line), self.finite)
            for cells, w in taps
        )
        return functools.reduce(self.xp.add, terms)

    def _upright(self, vector: Array, line: Line) -> Array:
        return vector.reshape(line.count, *[1] * (self.x.ndim - 1 - line.axis))

    def _filled(self, y: Array, shifts: Shifts) -> Array:
        if self.fill is None:
            return y
        fill = self.xp.asarray(np.array(self.fill).astype(y.dtype))
        for line, shift in zip(self.lines, shifts, strict=True):
            y = self.xp.where(self._upright(self.xp.asarray(line.outside(shift)), line), fill, y)
        return y
