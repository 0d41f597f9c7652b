"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

from numpy.lib.array_utils import normalize_axis_index

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import (
    LIBRARY,
    QUOTIENT,
    as_integers,
    either_neighbour,
    unless_nan,
    unless_overflow,
    wider_on_cuda,
)
from nodewise.engine.ops.kernels import Axes
from nodewise.engine.ops.onnx.movement import ints
from nodewise.engine.ops.registry import Latitude, Result, op

Reduction = Callable[[ArrayModule, Array, Axes, bool], Result]


def reduction(name: str, axes_input_since: int = 18) -> Callable[[Reduction], Reduction]:
    """Register both forms of a reduction: with its axes as an attribute, and later as an input."""

    def register(reduce: Reduction) -> Reduction:
        @op(name)
        def by_attribute(xp: ArrayModule, x: Array, *, axes: Sequence[int] = (), keepdims: int = 1) -> Result:
            chosen = {normalize_axis_index(axis, x.ndim) for axis in axes or range(x.ndim)}
            return reduce(xp, x, tuple(sorted(chosen)), bool(keepdims))

        @op(name, since=axes_input_since)
        def by_input(
            xp: ArrayModule, x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Result:
            chosen = [] if axes is None else ints(axes)
            if noop_with_empty_axes and not chosen:
                return reduce(xp, x[..., None], (x.ndim,), False)
            return by_attribute(xp, x, axes=chosen, keepdims=keepdims)

        return reduce

    return register


def _integer_sum(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    y = x.sum(axis=axes, keepdims=keepdims, dtype=x.dtype)
    return unless_overflow(xp, y, lambda: x.astype(xp.float64).sum(axis=axes, keepdims=keepdims))


def _overflows(xp: ArrayModule, terms: Array, axes: Axes, keepdims: bool, like: Array) -> Array:
    """Where a sum of these float64 terms is beyond the integer type of `like`."""
    total, limits = terms.sum(axis=axes, keepdims=keepdims), xp.iinfo(like.dtype)
    return (total < float(limits.min)) | (total > float(limits.max))


@reduction("ReduceSum", axes_input_since=13)
def reduce_sum(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    return (kernels.total if x.dtype.kind == "f" else _integer_sum)(xp, x, axes, keepdims)


@reduction("ReduceL1")
def reduce_l1(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    return reduce_sum(xp, abs(x), axes, keepdims)


@reduction("ReduceSumSquare")
def reduce_sum_square(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    if x.dtype.kind == "f":
        # CUDA's kernel stores the squares in the input's type, where each may underflow.
        return wider_on_cuda(kernels.total(xp, x * x, axes, keepdims), lambda p: kernels.extent(x, axes) * p.floor)
    y = (x * x).sum(axis=axes, keepdims=keepdims, dtype=x.dtype)
    return unless_overflow(xp, y, lambda: (x.astype(xp.float64) ** 2).sum(axis=axes, keepdims=keepdims))


@reduction("ReduceL2")
def reduce_l2(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    squares = x.astype(xp.float64, copy=False) ** 2
    y = xp.sqrt(squares.sum(axis=axes, keepdims=keepdims))
    if x.dtype.kind != "f":
        return as_integers(xp, y, x.dtype, lambda: _overflows(xp, squares, axes, keepdims, x))
    count = kernels.extent(x, axes)

    def bound(p: Precision) -> Array:
        # The squares can underflow or overflow where their root does not.
        rounding = (count * p.sum_unit + QUOTIENT * p.unit) * y + math.sqrt(count * p.sum_floor)
        return xp.where(y * y < p.sum_largest, rounding, math.inf)

    return Result(y, bound)


def _integer_mean(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    count = kernels.extent(x, axes)
    below, rest = kernels.floored_mean(xp, lambda part: part(x).sum(axis=axes, keepdims=keepdims), max(count, 1))
    return either_neighbour(
        xp,
        below.astype(x.dtype),
        rest != 0,
        lambda: _overflows(xp, x.astype(xp.float64), axes, keepdims, x) | (not count),
    )


@reduction("ReduceMean")
def reduce_mean(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    if x.dtype.kind != "f":
        return _integer_mean(xp, x, axes, keepdims)
    result = kernels.total(xp, x, axes, keepdims, divisor=kernels.extent(x, axes))
    if x.size:
        return result
    return Result(result.value, latitude=lambda: Latitude(xp.isnan(result.value), "The mean of nothing is undefined."))


@reduction("ReduceProd")
def reduce_prod(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    result = kernels.product(xp, x, axes, keepdims)
    if x.dtype.kind == "f":
        return result
    return unless_overflow(xp, result.value, lambda: x.astype(xp.float64).prod(axis=axes, keepdims=keepdims))


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    result = kernels.log_sum_exp(xp, x.astype(xp.float64, copy=False), axes, keepdims)
    return result if x.dtype.kind == "f" else as_integers(xp, result.value, x.dtype)


@reduction("ReduceLogSum")
def reduce_log_sum(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    real = x.astype(xp.float64, copy=False)
    total = kernels.total(xp, real, axes, keepdims)
    y = xp.log(total.value)
    if x.dtype.kind != "f":
        return as_integers(xp, y, x.dtype, lambda: _overflows(xp, real, axes, keepdims, x))

    def bound(p: Precision) -> Array:
        # The sum's relative error becomes an absolute one. A sum that may reach zero, or overflow, has any logarithm.
        assert total.bound is not None
        share = (total.bound(p) + p.sum_floor) / total.value
        held = abs(real).sum(axis=axes, keepdims=keepdims) < p.sum_largest
        return xp.where((share < 1) & held, LIBRARY * p.unit * abs(y) - xp.log1p(-share), math.inf)

    return Result(y, bound, latitude=total.latitude)


def _of_nothing(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool, lowest: bool) -> Result:
    if x.dtype.kind in "iu":
        fill = xp.iinfo(x.dtype).min if lowest else xp.iinfo(x.dtype).max
    else:
        fill = (-math.inf if lowest else math.inf) if x.dtype.kind == "f" else not lowest
    return Result(xp.full(x.sum(axis=axes, keepdims=keepdims).shape, fill, dtype=x.dtype))


@reduction("ReduceMax")
def reduce_max(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    if not x.size:
        return _of_nothing(xp, x, axes, keepdims, lowest=True)
    return unless_nan(xp, x.max(axis=axes, keepdims=keepdims), "the maximum")


@reduction("ReduceMin")
def reduce_min(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    if not x.size:
        return _of_nothing(xp, x, axes, keepdims, lowest=False)
    return unless_nan(xp, x.min(axis=axes, keepdims=keepdims), "the minimum")


def _register_position(name: str) -> None:
    @op(name, widen=False)
    def position(xp: ArrayModule, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Result:
        y = getattr(xp, name.lower())(xp.flip(x, axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        y = (x.shape[axis] - 1 - y if select_last_index else y).astype(xp.int64)
        reason = f"The specification does not define {name} of NaN."
        return Result(y, latitude=lambda: Latitude((x != x).any(axis=axis, keepdims=bool(keepdims)), reason))


_register_position("ArgMax")
_register_position("ArgMin")
