"""Error bounds that several operators share. docs/method.md derives them.

Constants count unit roundoffs, u. One unit in the last place is at most 2u.
"""

import math
from collections.abc import Callable

from engine.device import Array, ArrayModule
from engine.ops.registry import Bound, Latitude, Result

# IEEE 754 allows 1u for +, -, * and rounding; twice that leaves room for one double rounding.
ARITHMETIC = 2
# A quotient or root may be taken through a reciprocal, and CUDA's fast forms are good to 2 ulp.
QUOTIENT = 6
# Vectorised and CUDA maths libraries are good to about 4 ulp.
LIBRARY = 16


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


def dot_bound(y: Array, norms: Callable[[], Array], count: int) -> Bound:
    """For dot products of length `count`. `norms` is at least the sum of the products' magnitudes.

    Roundings of products with mixed signs add up like a random walk. When the products have one sign they can
    all lean one way, but then the result does not cancel, and the term in |y| covers them.
    """
    walk = 4 + 2 * math.sqrt(count)
    return lambda p: (walk * p.sum_unit) * norms() + (count * p.sum_unit + ARITHMETIC * p.unit) * abs(y)


def unless_nan(xp: ArrayModule, y: Array, what: str) -> Result:
    """An exact choice among inputs. ONNX does not say whether NaN wins such a choice."""
    if y.dtype.kind != "f":
        return Result(y)
    return Result(y, latitude=lambda: Latitude(xp.isnan(y), f"The specification does not define {what} of NaN."))


def unless_overflow(xp: ArrayModule, y: Array, estimate: Callable[[], Array]) -> Result:
    """Integers that are exact modulo their type's range. They have wrapped if far from `estimate`, taken in float64."""

    def latitude() -> Latitude:
        wrapped = ~(abs(y.astype(xp.float64) - estimate()) < 2.0 ** (8 * y.dtype.itemsize - 1))
        return Latitude(wrapped, f"The result overflows {y.dtype.name}.")

    return Result(y, latitude=latitude)
