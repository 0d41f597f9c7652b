"""Error bounds that several operators share. docs/bounds.md lists them.

Constants count unit roundoffs, u. One unit in the last place is at most 2u.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Bound, Latitude, Result, WhereNotFinite

# IEEE 754 allows 1u for +, -, * and rounding; twice that leaves room for one double rounding.
ARITHMETIC = 2
# A quotient or root may be taken through a reciprocal, and CUDA's fast forms are good to 2 ulp.
QUOTIENT = 6
# Vectorised and CUDA maths libraries are good to about 4 ulp.
LIBRARY = 16
# Up to here, float64 holds every integer.
WHOLE_REACH = 2**53
# A tensor core takes 16 terms at a step, so no part of a split dot product is shorter.
SHORTEST_PART, MOST_PARTS = 16, 64


def on_cuda(result: Result) -> Result:
    """The same result, with the bound that holds for the CUDA provider's kernel."""
    bound = result.bound
    return replace(result, bound=bound and (lambda p: bound(replace(p, cuda=True))))


def wider_on_cuda(result: Result, more: Bound) -> Result:
    """`more` is what a CUDA kernel may lose on top of the result's bound."""
    own = result.bound
    return replace(result, bound=own and (lambda p: own(p) + more(p) if p.cuda else own(p)))


def rounded(y: Array, units: float = ARITHMETIC) -> Result:
    """A result whose error is relative to itself."""
    return scaled(y, lambda: abs(y), units)


def scaled(y: Array, magnitude: Callable[[], Array], units: float) -> Result:
    """A result whose error follows `magnitude`, because the result itself may cancel. Integers are exact."""
    if y.dtype.kind != "f":
        return Result(y)
    return Result(y, lambda p: (units * p.unit) * magnitude())


def summed(y: Array, terms: Callable[[], Array], count: int) -> Result:
    """A sum of `count` terms, in any order. `terms` bounds every partial sum, and each addition rounds once."""
    if y.dtype.kind != "f":
        return Result(y)
    return Result(y, lambda p: ((count + ARITHMETIC) * p.sum_unit) * terms() + (ARITHMETIC * p.unit) * abs(y))


def dot_bound(y: Array, norms: Callable[[], Array], count: int, offset: Array = 0.0) -> Bound:
    """For dot products of length `count`. `norms` is at least the sum of the products' magnitudes.

    Roundings of products with mixed signs add up like a random walk. When the products have one sign they can
    all lean one way, but then the result does not cancel, and the term in |y| covers them.

    cuBLAS and cuDNN may split a sum of halves into parts, round each part to half, and add them up in half. The parts'
    magnitudes sum to no more than `norms`. Their running sum rounds at its own size, like a random walk: that is the
    size of y less the bias if they have one sign, and far below `norms` if not. The bias, `offset`, is added to a
    sum that is already rounded, and Gemm's alpha and beta are rounded to half too.
    """
    walk = 4 + 2 * math.sqrt(count)

    def bound(p: Precision) -> Array:
        whole = (count * p.sum_unit + ARITHMETIC * p.unit) * abs(y)
        if not p.cuda_half:
            return (walk * p.sum_unit) * norms() + whole
        parts = min(max(count // SHORTEST_PART, 1), MOST_PARTS)
        joining = (2 * math.sqrt(parts) - 1) * p.unit * (abs(y) + abs(offset)) + parts * p.floor
        return (walk * p.sum_unit + p.unit) * norms() + whole + joining

    return bound


def unless_nan(xp: ArrayModule, y: Array, what: str) -> Result:
    """An exact choice among inputs. ONNX does not say whether NaN wins such a choice."""
    if y.dtype.kind != "f":
        return Result(y)
    reason = f"The specification does not define {what} of NaN."
    return Result(y, latitude=WhereNotFinite(lambda: Latitude(xp.isnan(y), reason)))


def within_float64(xp: ArrayModule, result: Result, *operands: Array) -> Result:
    """A sum or product of these operands. Where even float64 overflows, what comes out depends on the order."""

    def latitude() -> Latitude:
        lost = ~xp.isfinite(result.value)
        if lost.any():
            lost = lost & all(bool(xp.isfinite(operand).all()) for operand in operands)
        return Latitude(lost, "A term overflows even float64, so the result depends on the order of the arithmetic.")

    if result.latitude is None and result.bound is not None:
        return replace(result, latitude=WhereNotFinite(latitude))
    return replace(result, latitude=lambda: [latitude(), *result.latitudes()])


def unless_overflow(xp: ArrayModule, y: Array, estimate: Callable[[], Array]) -> Result:
    """Integers that are exact modulo their type's range. They have wrapped if far from `estimate`, taken in float64."""

    def latitude() -> Latitude:
        wrapped = ~(abs(y.astype(xp.float64) - estimate()) < 2.0 ** (8 * y.dtype.itemsize - 1))
        return Latitude(wrapped, f"The result overflows {y.dtype.name}.")

    return Result(y, latitude=latitude)


def either_neighbour(xp: ArrayModule, below: Array, inexact: Array, void: Callable[[], Array]) -> Result:
    """An integer for a real result that lies above `below` where it is `inexact`. Where `void`, no integer is right.

    ONNX does not say which way such a result rounds. The engine's own answer is truncated, as a cast is.
    """
    above = below + inexact.astype(below.dtype)

    def latitude() -> list[Latitude]:
        reason = "The specification does not say how this result is rounded to an integer."
        unheld = Latitude(void(), f"The result, or a sum on the way to it, has no value in {below.dtype.name}.")
        return [unheld, Latitude(inexact, reason, xp.where(below < 0, below, above))]

    return Result(xp.where(below < 0, above, below), latitude=latitude)


def as_integers(xp: ArrayModule, real: Array, dtype: DType, void: Callable[[], Array] | None = None) -> Result:
    """A float64 result that has to be given in an integer type."""
    limits = np.iinfo(dtype)
    held = (real >= max(limits.min, -WHOLE_REACH)) & (real <= min(limits.max, WHOLE_REACH))
    below = xp.floor(xp.where(held, real, 0.0))
    return either_neighbour(xp, below.astype(dtype), held & (below != real), lambda: ~held | void() if void else ~held)
