"""Arithmetic that ONNX and CNTK define alike, each piece with its bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import (
    ARITHMETIC,
    LIBRARY,
    QUOTIENT,
    dot_bound,
    rounded,
    scaled,
    summed,
    wider_on_cuda,
    within_float64,
)
from nodewise.engine.ops.registry import Latitude, Result, WhereNotFinite

Axes = tuple[int, ...]

# From this many terms on, a bound that holds in any order lets an error of 1/1000 pass.
LONG_SUM = 1 << 14
LANES = (1, 2, 4, 8, 16, 24, 32, 64)
# A block of CUDA's sum over rows takes this many terms or more, from as many columns as a warp is wide or fewer.
BLOCK_TERMS, WARP, MOST_BLOCKS = 2048, 32, 512


def exact_function(name: str) -> Callable[[ArrayModule, Array], Array]:
    """The array module's function of that name, as an operator that rounds nothing."""
    return lambda xp, x: getattr(xp, name)(x)


def library_function(name: str) -> Callable[[ArrayModule, Array], Result]:
    """The array module's function of that name, as an operator that a maths library approximates."""
    return lambda xp, x: rounded(getattr(xp, name)(x), LIBRARY)


def erf(xp: ArrayModule, x: Array) -> Array:
    if xp is np:
        from scipy import special
    else:
        from cupyx.scipy import special
    return special.erf(x)


def sigmoid(xp: ArrayModule, x: Array) -> Result:
    y = xp.exp(-xp.logaddexp(0.0, -x))
    # Kernels compute 1/2 plus an odd function, so the tail near 0 is only as good as the one near 1.
    return Result(y, lambda p: LIBRARY * p.unit)


def softplus(xp: ArrayModule, x: Array, gain: float = 1.0) -> Result:
    y = xp.logaddexp(x, 0.0)
    # The specification's log(exp(x) + 1) rounds a number near 1, which costs the tail an absolute error.
    return scaled(gain * y, lambda: abs(gain) * (y + 1), LIBRARY)


def elu(xp: ArrayModule, x: Array, alpha: float = 1.0, gamma: float = 1.0) -> Result:
    y = gamma * xp.where(x > 0, x, alpha * xp.expm1(x))
    # Kernels take exp(x) - 1, which cancels near 0.
    return scaled(y, lambda: xp.where(x > 0, abs(y), abs(gamma * alpha)), LIBRARY)


def power(xp: ArrayModule, x: Array, exponent: Array) -> Result:
    if xp.asarray(exponent == 0.5).any():  # NumPy then takes the root, which unlike the power is NaN at -infinity.
        x = xp.where(xp.isinf(x) & (exponent == 0.5), math.inf, x)
    y = xp.power(x, exponent)
    # Taken as exp(exponent * log x), the rounding of that product, log |y|, becomes a relative error.
    return scaled(y, lambda: abs(y) * (1 + abs(xp.log(xp.where(y == 0, 1.0, abs(y)))) / 4), LIBRARY)


def extent(x: Array, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def total(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool, divisor: float = 1) -> Result:
    """The sum of floats along `axes`, over `divisor`."""
    y = x.sum(axis=axes, keepdims=keepdims) / divisor
    count = extent(x, axes)

    def partial_sums() -> Array:
        # None exceeds the larger of the positive terms' sum and the negative terms' sum.
        most = (abs(x).sum(axis=axes, keepdims=keepdims) / divisor + abs(y)) / 2
        if count < LONG_SUM:
            return most
        # With more lanes than were tried, or one axis after another, each term meets only this many additions.
        short = count / (2 * max(LANES)) + 2 * max(LANES) + sum(x.shape[axis] for axis in axes) * (len(axes) > 1)
        return xp.fmin(most, _largest_partial_sum(xp, x, axes).reshape(y.shape) / divisor + most * (short / count))

    result = wider_on_cuda(summed(y, partial_sums, count), lambda p: _joined_in_half(xp, x, axes, y, divisor, p))
    return within_float64(xp, result, x)


def _joined_in_half(xp: ArrayModule, x: Array, axes: Axes, y: Array, divisor: float, p: Precision) -> Array:
    """Along leading axes, each block of CUDA's kernel rounds its own sum to half, and adds it to the result in half.

    The blocks' sums together are no larger than the terms' magnitudes. They take rows in turn, so they are alike, and
    the result grows evenly to y: its roundings may all lean one way, at half of y on average. What the running sum
    strays from that line is a random walk of the terms, and rounds like one.
    """
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    reduced = sorted({axis % x.ndim for axis in axes}.intersection(long))
    if not (p.cuda_half and x.size) or reduced != long[: len(reduced)]:
        return 0.0
    blocks = min(extent(x, axes) * min(2 * y.size - 1, WARP) // BLOCK_TERMS, MOST_BLOCKS)
    if blocks < 2:
        return 0.0
    parts = abs(x).sum(axis=axes) + 2 * math.sqrt(blocks) * xp.sqrt((x * x).sum(axis=axes))
    return p.unit * (parts.reshape(y.shape) / divisor + blocks / 2 * abs(y))


def _largest_partial_sum(xp: ArrayModule, x: Array, axes: Axes) -> Array:
    """In the orders that kernels use: in turn, in the lanes of a vector, and either in blocks.

    A sum from the start of a block is the difference of two sums from the start of its lane.
    """
    rows = xp.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, extent(x, axes))
    largest = xp.zeros(len(rows))
    for lanes in LANES:
        whole = rows[:, : rows.shape[1] // lanes * lanes].reshape(len(rows), rows.shape[1] // lanes, lanes)
        largest = xp.maximum(largest, abs(whole.cumsum(axis=1)).max(axis=(1, 2)))
    return 2 * largest


def floored_mean(
    xp: ArrayModule, add_up: Callable[[Callable[[Array], Array]], Array], count: Array
) -> tuple[Array, Array]:
    """A mean of integers, rounded down, and the remainder. `add_up` sums a given function of the terms.

    Their halves are summed apart, since a sum may overflow where the mean cannot.
    """

    def wide(x: Array) -> Array:
        return x.astype(xp.uint64 if x.dtype.kind == "u" else xp.int64)

    high, low = add_up(lambda x: wide(x) >> 32), add_up(lambda x: wide(x) % 2**32)
    count = xp.asarray(count).astype(high.dtype)
    rest = ((high % count) << 32) + low
    return ((high // count) << 32) + rest // count, rest % count


def product_error(xp: ArrayModule, y: Array, growth: Array, share: Array, floor: float, largest: float) -> Array:
    """`growth` is the product of the factors above 1. It bounds every partial product, and magnifies an underflow."""
    return xp.where(growth < largest, share * abs(y) + floor * growth, math.inf)


def product(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    y = x.prod(axis=axes, keepdims=keepdims, dtype=x.dtype)
    if y.dtype.kind != "f":
        return Result(y)

    def growth() -> Array:
        return xp.maximum(abs(x), 1.0).prod(axis=axes, keepdims=keepdims)

    def bound(p: Precision) -> Array:
        return product_error(
            xp, y, growth(), extent(x, axes) * p.sum_unit + ARITHMETIC * p.unit, p.sum_floor, p.sum_largest
        )

    return within_float64(xp, Result(y, bound), x)


def _peak(xp: ArrayModule, x: Array, axes: Axes) -> Array:
    return x.max(axis=axes, keepdims=True) if x.size else x.sum(axis=axes, keepdims=True)


def _beside_infinity(xp: ArrayModule, x: Array, axes: Axes, y: Array) -> WhereNotFinite:
    def latitude() -> Latitude:
        infinite = (x == math.inf).any(axis=axes, keepdims=True)
        infinite = infinite.reshape(y.shape) if infinite.size == y.size else infinite
        reason = "An input is infinite, so the result depends on whether the maximum is subtracted first."
        return Latitude(infinite & xp.isnan(y), reason)

    return WhereNotFinite(latitude)


def log_sum_exp(xp: ArrayModule, x: Array, axes: Axes, keepdims: bool) -> Result:
    peak = _peak(xp, x, axes)
    peak = xp.where(xp.isfinite(peak), peak, 0.0)
    total = xp.exp(x - peak).sum(axis=axes, keepdims=keepdims)
    peak = peak.reshape(total.shape)
    y = xp.log(total) + peak
    # The logarithm turns the sum's relative error into an absolute one.
    return Result(
        y,
        lambda p: extent(x, axes) * p.sum_unit + (LIBRARY * p.unit) * (1 + abs(y) + abs(peak)),
        latitude=_beside_infinity(xp, x, axes, y),
    )


def softmax(xp: ArrayModule, x: Array, axes: Axes) -> Result:
    shifted = x - _peak(xp, x, axes)
    y = xp.exp(shifted)
    y = y / y.sum(axis=axes, keepdims=True)

    def bound(p: Precision) -> Array:
        # The exponential turns the rounding of its argument into a relative error. Kernels clamp that argument
        # near the logarithm of the smallest normal number, so the far tail is only good to a few of those.
        depth = xp.where(y > 0, -shifted, 0.0)
        return y * (extent(x, axes) * p.sum_unit + p.unit * (LIBRARY + QUOTIENT + ARITHMETIC * depth)) + 4 * p.floor

    return Result(y, bound, latitude=_beside_infinity(xp, x, axes, y))


def log_softmax(xp: ArrayModule, x: Array, axes: Axes) -> Result:
    shifted = x - _peak(xp, x, axes)
    # One peak contributes exactly 1. Leaving it out of the sum keeps a log-probability near 0 from rounding to 0.
    rest = xp.where(shifted == 0, 0.0, xp.exp(shifted)).sum(axis=axes, keepdims=True)
    y = shifted - xp.log1p(rest + ((shifted == 0).sum(axis=axes, keepdims=True) - 1))
    result = Result(
        y,
        lambda p: extent(x, axes) * p.sum_unit + (LIBRARY * p.unit) * (1 + abs(y)),
        latitude=_beside_infinity(xp, x, axes, y),
    )
    # CUDA's kernel adds the peak to the logarithm, and subtracts that sum from x. It rounds at the peak's size.
    return wider_on_cuda(result, lambda p: (ARITHMETIC * p.sum_unit) * abs(_peak(xp, x, axes)))


def hardmax(xp: ArrayModule, x: Array) -> Array:
    """1 at the first maximum along the last axis, else 0."""
    return (xp.arange(x.shape[-1]) == x.argmax(axis=-1)[..., None]).astype(x.dtype)


def squares_summed(xp: ArrayModule, x: Array, axis: int) -> Array:
    if xp is not np:
        return (x * x).sum(axis=axis)
    rows = np.moveaxis(x, axis, -1)
    return np.einsum("...i,...i->...", rows, rows)  # NumPy's needs no array of the squares.


def norm(xp: ArrayModule, x: Array, axis: int) -> Array:
    return xp.expand_dims(xp.sqrt(squares_summed(xp, x, axis)), axis)


def matmul(xp: ArrayModule, a: Array, b: Array) -> Result:
    """The product of two stacks of matrices."""
    if b.ndim == 2:  # One large product is much faster than a stack of small ones.
        y = xp.matmul(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    else:
        y = xp.matmul(a, b)
    if y.dtype.kind != "f":
        return Result(y)
    # By Cauchy and Schwarz, the norms bound the sum of the products' magnitudes without a second product.
    result = Result(y, dot_bound(y, lambda: norm(xp, a, -1) * norm(xp, b, -2), a.shape[-1]))
    return within_float64(xp, result, a, b)


def normalise(xp: ArrayModule, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Result:
    """Batch normalisation at inference. `variance` includes epsilon."""
    gain = scale / xp.sqrt(variance)
    y = x - mean
    y *= gain
    y += bias

    def bound(p: Precision) -> Array:
        # Kernels fold this into x * gain + (bias - mean * gain), so x and the mean count apart.
        share = 2 * QUOTIENT * p.unit
        terms = abs(x) * (share * abs(gain))
        terms += share * (abs(mean * gain) + abs(bias))
        return terms

    return Result(y, bound)


def running(xp: ArrayModule, join: Callable[[Array, Array], Array], x: Array) -> Array:
    """Each element of the last axis joined to all before it, in log n steps. CuPy lacks most `accumulate`s."""
    reach = 1
    while reach < x.shape[-1]:
        x = xp.concatenate([x[..., :reach], join(x[..., :-reach], x[..., reach:])], axis=-1)
        reach *= 2
    return x


def rearranged(result: Result, move: Callable[[Array], Array]) -> Result:
    """The result after a reshape or transposition, with its bound and its latitude moved alike."""
    bound, latitude = result.bound, result.latitude

    def moved(before: Latitude) -> Latitude:
        assert before.accept is None
        return replace(before, where=move(before.where), other=None if before.other is None else move(before.other))

    def all_moved() -> list[Latitude]:
        return list(map(moved, result.latitudes()))

    return replace(
        result,
        value=move(result.value),
        bound=None if bound is None else lambda p: move(bound(p)),
        latitude=WhereNotFinite(all_moved) if isinstance(latitude, WhereNotFinite) else latitude and all_moved,
    )
