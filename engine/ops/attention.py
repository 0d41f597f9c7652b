"""Scaled dot-product attention and rotary embedding, which the standard and com.microsoft operators share.

Queries, keys and values are laid out as [batch, head, position, feature], and scores as [batch, head, query, key].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, dot_bound, rounded
from nodewise.engine.ops.kernels import norm
from nodewise.engine.ops.registry import Latitude, Result

LARGEST_EXPONENT = 600.0  # Sums of such exponentials stay finite in float64.


def split_heads(xp: ArrayModule, x: Result, heads: int) -> Result:
    """From [batch, position, head * feature]. Four axes are already split."""
    if x.value.ndim == 4:
        return x
    batch, length, width = x.value.shape
    if heads <= 0 or width % heads:
        raise ValueError(f"{width} features do not make {heads} equal heads")
    return fusion.moved(xp, x, lambda v: v.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3))


def merge_heads(xp: ArrayModule, x: Result) -> Result:
    batch, heads, length, width = x.value.shape
    return fusion.moved(xp, x, lambda v: v.transpose(0, 2, 1, 3).reshape(batch, length, heads * width))


def after_past(xp: ArrayModule, past: Array | None, new: Result) -> Result:
    return new if past is None else fusion.joined(xp, [Result(past), new], 2)


def _for_each_query_head(xp: ArrayModule, x: Result, heads: int) -> Result:
    group, rest = divmod(heads, x.value.shape[1])
    if rest:
        raise ValueError(f"{heads} query heads cannot share {x.value.shape[1]} key heads equally")
    return x if group == 1 else fusion.moved(xp, x, lambda v: xp.repeat(v, group, axis=1))


def scores(xp: ArrayModule, q: Result, k: Result, scale: float | None) -> Result:
    factor = 1 / math.sqrt(q.value.shape[-1]) if scale is None else scale
    keys = fusion.moved(xp, _for_each_query_head(xp, k, q.value.shape[1]), lambda v: xp.swapaxes(v, -1, -2))
    products = fusion.dot(xp, q, keys)
    y = factor * products.value

    def bound(p: Precision) -> Array:
        # The factor, or its root, is rounded, and may be applied to each query and key before they are multiplied.
        scaling = (ARITHMETIC * p.unit) * norm(xp, q.value, -1) * norm(xp, keys.value, -2)
        return abs(factor) * (fusion.error(products, p) + scaling) + (QUOTIENT * p.unit) * abs(y)

    return Result(y, bound)


def capped(xp: ArrayModule, logits: Result, softcap: float) -> Result:
    if not softcap:
        return logits
    return fusion.through(xp, lambda x: rounded(softcap * xp.tanh(x / softcap), LIBRARY + QUOTIENT), logits)


def visible(xp: ArrayModule, queries: int, keys: int, offset: Array, left: int = -1, right: int = -1) -> Array:
    """Which keys lie in each query's window. Query i stands at `offset` + i, and -1 leaves a side open."""
    ahead = xp.arange(keys) - xp.arange(queries)[:, None] - xp.asarray(offset).reshape(-1, 1, 1, 1)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def as_bias(xp: ArrayModule, allowed: Array, penalty: float = -math.inf) -> Array:
    return xp.where(allowed, 0.0, penalty)


@dataclass(frozen=True)
class Weights:
    """The softmax of scores. Its bound leaves out the sum in the denominator, which moves a whole row alike."""

    each: Result

    def result(self) -> Result:
        y = self.each.value
        return Result(y, lambda p: fusion.error(self.each, p) + (y.shape[-1] * p.sum_unit) * y)


def softmax(xp: ArrayModule, logits: Result, named: Precision | None = None) -> Weights:
    """A row that is all -inf gives zeros. `named` is the type in which the model asks for this step."""
    peak = _row_peak(xp, logits.value)
    powers = xp.exp(logits.value - peak)
    y = powers / xp.maximum(powers.sum(axis=-1, keepdims=True), 1.0)

    def bound(p: Precision) -> Array:
        coarse = named if named is not None and named.unit > p.unit else p
        # The scores are stored, and their distance from the peak is rounded before the exponential.
        # Under a large mask these roundings are the whole error, and equal keys share them: `mix` must not thin them.
        stored = (fusion.LEAN / 2) * coarse.unit * (abs(logits.value) + peak - logits.value)
        slack = fusion.error(logits, p) + stored
        slack = xp.where(xp.isfinite(logits.value), slack, 0.0)
        own = ((LIBRARY + QUOTIENT) * coarse.unit) * y + 4 * coarse.floor
        fits = abs(peak) < coarse.largest * (1 - QUOTIENT * coarse.unit)  # Otherwise a whole row may be infinite.
        return xp.where(fits, _reach(xp, logits.value - peak, slack, y) + own, p.sum_largest)

    return Weights(Result(y, bound))


def _row_peak(xp: ArrayModule, x: Array) -> Array:
    peak = x.max(axis=-1, keepdims=True) if x.size else x.sum(axis=-1, keepdims=True)
    return xp.where(peak == -math.inf, 0.0, peak)


def _reach(xp: ArrayModule, logits: Array, slack: Array, y: Array) -> Array:
    """How far a weight moves when its score goes `slack` one way and all the others go the other way."""
    base = _row_peak(xp, logits - slack)
    low, high = xp.exp(logits - slack - base), xp.exp(xp.minimum(logits + slack - base, LARGEST_EXPONENT))
    low_sum, high_sum = (xp.maximum(powers.sum(axis=-1, keepdims=True), 1.0) for powers in (low, high))
    most, least = high / (low_sum - low + high), low / xp.maximum(high_sum - high + low, low_sum)
    return xp.maximum(most - y, y - least)


def mix(xp: ArrayModule, weights: Weights, v: Result) -> Result:
    """The weighted sums of the values."""
    w, v = weights.each, _for_each_query_head(xp, v, weights.each.value.shape[1])
    y, count = xp.matmul(w.value, v.value), v.value.shape[2]

    def bound(p: Precision) -> Array:
        # Most weights may be near 0, so the terms' magnitudes are summed: the norms would be far larger.
        own = dot_bound(y, lambda: xp.matmul(w.value, abs(v.value)), count)(p) + (count * p.sum_unit) * abs(y)
        carried = 0.0 if v.bound is None else fusion.carried(xp, w.value, v.bound(p))
        return own + carried + fusion.carried(xp, fusion.error(w, p), v.value)

    return Result(y, bound)


def open_where(y: Result, where: Callable[[], Array], reason: str) -> Result:
    return replace(y, latitude=lambda: Latitude(where(), reason))


def rotate(xp: ArrayModule, x: Result, cos: Array, sin: Array, interleaved: int) -> Result:
    """Turn pairs of each head's first features. `cos` and `sin` are [batch, position, pair]."""
    pairs = cos.shape[-1]
    if 2 * pairs > x.value.shape[-1]:
        raise ValueError(f"{pairs} angles need heads of at least {2 * pairs} features")
    # Each feature's own pair, and whether it is the real part or the imaginary one.
    index = xp.arange(2 * pairs)
    pair, imaginary = (index // 2, index % 2) if interleaved else (index % pairs, index // pairs)
    sign = 2 * imaginary - 1
    partner = index - sign * (1 if interleaved else pairs)
    along = fusion.multiply(fusion.moved(xp, x, lambda v: v[..., : 2 * pairs]), Result(cos[:, None][..., pair]))
    across = fusion.multiply(fusion.moved(xp, x, lambda v: v[..., partner]), Result(sign * sin[:, None][..., pair]))
    return fusion.joined(xp, [fusion.add(along, across), fusion.moved(xp, x, lambda v: v[..., 2 * pairs :])], -1)


def rows_of(table: Array, indices: Array) -> Array:
    """Rows of a table. CuPy would wrap an index that is out of range, and NumPy a negative one."""
    if ((indices < 0) | (indices >= table.shape[0])).any():
        raise IndexError(f"an index lies outside a table of {table.shape[0]} rows")
    return table[indices]


def rotate_heads(xp: ArrayModule, x: Array, cos: Array, sin: Array, heads: int, width: int, interleaved: int) -> Result:
    """`rotate` for either layout. `width` counts the features that turn, and 0 stands for all that have angles."""
    if width and width != 2 * cos.shape[-1]:
        raise ValueError(f"turning {width} features takes {width // 2} angles, not {cos.shape[-1]}")
    y = rotate(xp, split_heads(xp, Result(x), heads), cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(xp, y)
