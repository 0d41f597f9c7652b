"""Running sums and products along an axis."""

import math
from collections.abc import Callable

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, unless_overflow
from nodewise.engine.ops.registry import Result, op
from nodewise.engine.ops.sliding import resize_ends


def _running(
    xp: ArrayModule,
    scan: Callable[[ArrayModule, Array], Result],
    x: Array,
    axis: int,
    neutral: int,
    exclusive: int,
    reverse: int,
) -> Result:
    """Apply a forward, inclusive scan of the last axis in the form that the attributes ask for."""
    step = -1 if reverse else 1
    x = xp.moveaxis(x, axis, -1)[..., ::step]
    if exclusive and x.size:
        x = resize_ends(xp, x, [(1, -1)], neutral)
    return kernels.rearranged(scan(xp, x), lambda y: xp.moveaxis(y[..., ::step], -1, axis))


def _sums(xp: ArrayModule, x: Array) -> Result:
    y = xp.cumsum(x, axis=-1, dtype=x.dtype)
    if y.dtype.kind != "f":
        return unless_overflow(xp, y, lambda: xp.cumsum(x, axis=-1, dtype=xp.float64))

    def bound(p: Precision) -> Array:
        # In order or in parallel, each addition rounds a sum of consecutive terms, which is a difference of two
        # running sums. Kernels keep those in the output's type.
        return (ARITHMETIC * p.unit) * xp.cumsum(kernels.running(xp, xp.maximum, abs(y)), axis=-1)

    return Result(y, bound)


def _products(xp: ArrayModule, x: Array) -> Result:
    y = xp.cumprod(x, axis=-1, dtype=x.dtype)
    if y.dtype.kind != "f":
        return unless_overflow(xp, y, lambda: xp.cumprod(x, axis=-1, dtype=xp.float64))

    def bound(p: Precision) -> Array:
        # What an underflow has lost is magnified by the later factors. After an overflow, nothing is left.
        least, most = (kernels.running(xp, join, abs(y)) for join in (xp.minimum, xp.maximum))
        error = abs(y) * (p.unit * xp.arange(2, x.shape[-1] + 2) + p.floor / xp.where(least > 0, least, 1.0))
        return xp.where(most < p.largest, error, math.inf)

    return Result(y, bound)


def _log_sums(xp: ArrayModule, x: Array) -> Result:
    y = kernels.running(xp, xp.logaddexp, x)

    def bound(p: Precision) -> Array:
        # Each step rounds its own logarithm. A later sum inherits that in proportion to the earlier one's share of
        # it, and a share times the distance between their logarithms stays below 1.
        steps = xp.arange(1, x.shape[-1] + 1)
        return (steps * ARITHMETIC + LIBRARY) * p.sum_unit * (2 + abs(y)) + ARITHMETIC * p.unit * abs(y)

    return Result(y, bound)


@op("CumSum", since=11)
def cum_sum(xp: ArrayModule, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Result:
    return _running(xp, _sums, x, axis.item(), 0, exclusive, reverse)


@op("CumProd", since=26)
def cum_prod(xp: ArrayModule, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Result:
    return _running(xp, _products, x, axis.item(), 1, exclusive, reverse)


@op("LogCumSumExp", since=29)
def log_cum_sum_exp(xp: ArrayModule, x: Array, *, axis: int = 0) -> Result:
    return _running(xp, _log_sums, x, axis, 0, exclusive=0, reverse=0)
