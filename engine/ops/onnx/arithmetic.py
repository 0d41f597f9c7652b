"""Elementwise arithmetic and elementary functions."""

from collections.abc import Callable
from functools import reduce

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, rounded, scaled, unless_nan
from nodewise.engine.ops.registry import Latitude, Result, op


@op("Add", since=7)
def add(xp: ArrayModule, a: Array, b: Array) -> Result:
    return rounded(a + b)


@op("Sub", since=7)
def sub(xp: ArrayModule, a: Array, b: Array) -> Result:
    return rounded(a - b)


@op("Mul", since=7)
def mul(xp: ArrayModule, a: Array, b: Array) -> Result:
    return rounded(a * b)


@op("Div", since=7)
def div(xp: ArrayModule, a: Array, b: Array) -> Result:
    if a.dtype.kind == "f":
        return rounded(a / b, QUOTIENT)
    return _unless_by_zero(xp, truncated_quotient, a, b)


def _unless_by_zero(xp: ArrayModule, divide: Callable[..., Array], a: Array, b: Array) -> Result:
    y = divide(xp, a, xp.where(b == 0, xp.ones_like(b), b))
    return Result(y, latitude=lambda: Latitude(xp.broadcast_to(b == 0, y.shape), "An integer is divided by zero."))


def truncated_quotient(xp: ArrayModule, a: Array, b: Array) -> Array:
    floor = a // b
    return floor + ((floor < 0) & (floor * b != a)).astype(floor.dtype)


@op("Mod", since=10)
def mod(xp: ArrayModule, a: Array, b: Array, *, fmod: int = 0) -> Result:
    def remainder(xp: ArrayModule, a: Array, b: Array) -> Array:
        # CuPy's fmod takes integers through float64.
        truncated = xp.fmod(a, b) if a.dtype.kind == "f" else a - truncated_quotient(xp, a, b) * b
        if fmod:
            return truncated
        # Built on fmod, which is exact, where a - floor(a / b) * b loses every digit of a large quotient.
        floored = xp.where((truncated != 0) & ((truncated < 0) != (b < 0)), truncated + b, truncated)
        return xp.copysign(floored, b) if a.dtype.kind == "f" else floored

    if a.dtype.kind != "f":
        return _unless_by_zero(xp, remainder, a, b)
    return Result(remainder(xp, a, b)) if fmod else rounded(remainder(xp, a, b))


@op("Pow", since=7)
def power(xp: ArrayModule, x: Array, y: Array) -> Result:
    if x.dtype.kind == "f":
        return kernels.power(xp, x, y.astype(x.dtype))
    real = xp.power(x.astype(xp.float64), y.astype(xp.float64))
    whole = (y >= 0) & (y == y // 1)
    exact = xp.power(x, xp.where(whole, y, xp.zeros_like(y)).astype(x.dtype))
    unheld = ~(abs(real) < float(xp.iinfo(x.dtype).max))
    reason = "An integer power does not fit its type."
    return Result(xp.where(whole, exact, real.astype(x.dtype)), latitude=lambda: Latitude(unheld, reason))


@op("Sum")
def sum_of(xp: ArrayModule, *terms: Array) -> Result:
    return scaled(reduce(xp.add, terms), lambda: reduce(xp.add, map(abs, terms)), len(terms))


@op("Mean")
def mean_of(xp: ArrayModule, *terms: Array) -> Result:
    y = reduce(xp.add, terms) / len(terms)
    return scaled(y, lambda: reduce(xp.add, map(abs, terms)) / len(terms), len(terms) + ARITHMETIC)


@op("Max", widen=False)
def max_of(xp: ArrayModule, *candidates: Array) -> Result:
    return unless_nan(xp, reduce(xp.maximum, candidates), "the maximum")


@op("Min", widen=False)
def min_of(xp: ArrayModule, *candidates: Array) -> Result:
    return unless_nan(xp, reduce(xp.minimum, candidates), "the minimum")


@op("Reciprocal")
def reciprocal(xp: ArrayModule, x: Array) -> Result:
    return rounded(1 / x, QUOTIENT)


@op("Sqrt")
def sqrt(xp: ArrayModule, x: Array) -> Result:
    return rounded(xp.sqrt(x), QUOTIENT)


@op("Erf", since=9)
def erf(xp: ArrayModule, x: Array) -> Result:
    # The usual polynomial gives 1 - p(t) exp(-x^2) in float32, which cancels near 0.
    y = kernels.erf(xp, x)
    return Result(y, lambda p: LIBRARY * xp.maximum(p.unit * abs(y), p.sum_unit)) if y.dtype.kind == "f" else Result(y)


@op("Sin", since=7)
def sin(xp: ArrayModule, x: Array) -> Result:
    # Reducing the argument by multiples of pi leaves an absolute error, which shows at every root but 0.
    return scaled(xp.sin(x), lambda: xp.minimum(abs(x), 1.0), LIBRARY)


@op("Cos", since=7)
def cos(xp: ArrayModule, x: Array) -> Result:
    return Result(xp.cos(x), lambda p: LIBRARY * p.unit)


@op("Tan", since=7)
def tan(xp: ArrayModule, x: Array) -> Result:
    y = xp.tan(x)
    # The error of the reduced argument, as for Sin, times the slope.
    return scaled(y, lambda: abs(y) + xp.minimum(abs(x), 1.0) * (1 + y * y), LIBRARY)


@op("Sign", since=9, widen=False)
def sign(xp: ArrayModule, x: Array) -> Result:
    return unless_nan(xp, xp.where(x != x, x, xp.sign(x)), "the sign")


for _name, _function in {"Neg": "negative", "Abs": "abs", "Floor": "floor", "Ceil": "ceil", "Round": "rint"}.items():
    op(_name, widen=False)(kernels.exact_function(_function))
for _name in ("Exp", "Expm1", "Log", "Log1p", "Sinh", "Cosh", "Tanh"):
    op(_name)(kernels.library_function(_name.lower()))
for _name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"):
    op(_name)(kernels.library_function(f"arc{_name[1:]}"))
