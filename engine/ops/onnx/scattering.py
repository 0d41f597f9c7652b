"""Operators that write updates into a copy of a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from numpy.lib.array_utils import normalize_axis_index

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import QUOTIENT, unless_nan, unless_overflow, within_float64
from nodewise.engine.ops.onnx.indexing import element_coordinates, positions, tuple_coordinates
from nodewise.engine.ops.registry import Latitude, Result, op

Join = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Writes:
    """The data as a matrix, and the rows written to it, sorted by their places and otherwise in the order given."""

    xp: ArrayModule
    shape: tuple[int, ...]
    data: Array
    places: Array
    updates: Array

    def fold(self, join: Join, prepare: Callable[[Array], Array] = lambda x: x) -> Array:
        """The data, with each row joined to all that are written to it."""
        xp, places, y, totals = self.xp, self.places, prepare(self.data).copy(), prepare(self.updates)
        if not places.size:
            return y.reshape(self.shape)
        # A scan that doubles its reach. CuPy's `ufunc.at` lacks most types, and gives sums no fixed order.
        reach = 1
        while (same := places[reach:] == places[:-reach]).any():
            joined = xp.where(same[:, None], join(totals[:-reach], totals[reach:]), totals[reach:])
            totals, reach = xp.concatenate([totals[:reach], joined]), 2 * reach
        last = xp.concatenate([places[1:] != places[:-1], xp.ones(1, dtype=bool)])
        y[places[last]] = join(y[places[last]], totals[last])
        return y.reshape(self.shape)

    def counts(self) -> Array:
        """How many updates each element of the result gets."""
        edges = self.xp.searchsorted(self.places, self.xp.arange(len(self.data) + 1))
        return self.xp.broadcast_to((edges[1:] - edges[:-1])[:, None], self.data.shape).reshape(self.shape)


def _writes(xp: ArrayModule, x: Array, coordinates: Sequence[Array], layout: Sequence[int], updates: Array) -> Writes:
    """`coordinates` address the first axes of `x`, and broadcast to `layout`."""
    addressed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    if updates.shape != (*layout, *rest):
        raise ValueError(f"these indices need updates of the shape {[*layout, *rest]}")
    places = xp.zeros(layout, dtype=xp.int64)
    for size, coordinate in zip(addressed, coordinates, strict=True):
        places = places * size + coordinate
    places = places.reshape(-1)
    order = xp.argsort(places, kind="stable")
    data = x.reshape(math.prod(addressed), math.prod(rest)).astype(xp.promote_types(x.dtype, updates.dtype), copy=False)
    return Writes(xp, x.shape, data, places[order], updates.reshape(places.size, math.prod(rest))[order])


def _replaced(xp: ArrayModule, writes: Writes) -> Result:
    y = writes.fold(lambda earlier, later: later)

    def accept(outputs: Sequence[Array | None]) -> Array:
        (got,) = outputs
        assert got is not None
        got = got.reshape(writes.data.shape)
        kept = got[writes.places]
        stayed = (kept == writes.updates) | ((kept != kept) & (writes.updates != writes.updates))
        marks = replace(writes, data=xp.zeros(got.shape, dtype=bool), updates=stayed)
        return xp.where(marks.fold(xp.logical_or), got.reshape(y.shape), y)

    reason = "Several updates go to one element, and the specification does not say which of them stays."
    return Result(y, latitude=lambda: Latitude(writes.counts() > 1, reason, accept=accept))


def _accumulated(xp: ArrayModule, writes: Writes, adding: bool) -> Result:
    join = xp.add if adding else xp.multiply
    y = writes.fold(join, lambda x: x.astype(xp.float64) if x.dtype.kind == "f" else x)
    if y.dtype.kind == "b":
        return Result(y)
    if y.dtype.kind != "f":
        return unless_overflow(xp, y, lambda: writes.fold(join, lambda x: x.astype(xp.float64)))

    def bound(p: Precision) -> Array:
        # Each update is joined to the output where it lies, so each rounds in the output's type, however narrow.
        share = (writes.counts() + 1) * p.unit
        if adding:
            error = share * writes.fold(join, lambda x: abs(x).astype(xp.float64))
        else:
            growth = writes.fold(join, lambda x: xp.maximum(abs(x).astype(xp.float64), 1.0))
            error = kernels.product_error(xp, y, growth, share, p.floor, p.largest)
        return xp.where(writes.counts() > 0, error, 0.0)

    return within_float64(xp, Result(y, bound), writes.data, writes.updates)


def _mean(xp: ArrayModule, writes: Writes) -> Result:
    terms = writes.counts() + 1
    if writes.data.dtype.kind == "f":
        total = _accumulated(xp, writes, adding=True)
        y, bound = total.value / terms, total.bound
        assert bound is not None
        return Result(y, lambda p: bound(p) / terms + xp.where(terms > 1, QUOTIENT * p.unit * abs(y), 0.0))
    mean, _ = kernels.floored_mean(xp, lambda part: writes.fold(xp.add, part), terms)
    return Result(mean.astype(writes.data.dtype))


def _scatter(xp: ArrayModule, writes: Writes, reduction: str) -> Result:
    match reduction:
        case "none":
            return _replaced(xp, writes)
        case "add" | "mul":
            return _accumulated(xp, writes, adding=reduction == "add")
        case "max" | "min":
            return unless_nan(xp, writes.fold(getattr(xp, f"{reduction}imum")), f"the {reduction}imum")
        case "mean":
            return _mean(xp, writes)
    raise ValueError(f'there is no reduction "{reduction}"')


@op("Scatter", since=9, widen=False)
@op("ScatterElements", since=11, widen=False)
def scatter_elements(
    xp: ArrayModule, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Result:
    return _scatter(xp, _writes(xp, x, element_coordinates(xp, x, indices, axis), indices.shape, updates), reduction)


@op("ScatterND", since=11, widen=False)
def scatter_nd(xp: ArrayModule, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Result:
    return _scatter(xp, _writes(xp, x, tuple_coordinates(xp, indices, x.shape), indices.shape[:-1], updates), reduction)


@op("TensorScatter", since=24, widen=False)
def tensor_scatter(
    xp: ArrayModule, cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = normalize_axis_index(axis, cache.ndim)
    layout, size = update.shape[: axis + 1], cache.shape[axis]
    *leading, steps = (positions(xp, layout, a) for a in range(axis + 1))
    steps = steps if starts is None else steps + starts.reshape(leading[0].shape)
    if mode != "circular" and ((steps < 0) | (steps >= size)).any():
        raise IndexError(f"the update reaches outside a cache of {size}")
    y = cache.astype(xp.promote_types(cache.dtype, update.dtype))
    y[(*leading, steps % max(size, 1))] = update
    return y
