"""Steps of a fused operator. Each takes results that are already inexact, and adds its own rounding to theirs."""

from collections.abc import Callable

from engine.device import Array, ArrayModule
from engine.ops import kernels
from engine.ops.bounds import ARITHMETIC
from engine.ops.registry import Result
from engine.precision import Precision


def error(step: Result, p: Precision) -> Array:
    return 0.0 if step.bound is None else step.bound(p)


def add(*terms: Result | Array | None) -> Result:
    """The sum, in any order, of the terms that are given. A bare array is exact."""
    given = [term if isinstance(term, Result) else Result(term) for term in terms if term is not None]
    if len(given) == 1:
        return given[0]

    def bound(p: Precision) -> Array:
        return sum(error(term, p) + (len(given) * p.unit) * abs(term.value) for term in given)

    return Result(sum((term.value for term in given[1:]), given[0].value), bound)


def multiply(a: Result, b: Result) -> Result:
    y = a.value * b.value

    def bound(p: Precision) -> Array:
        slack = (ARITHMETIC * p.unit) * abs(y)
        if a.bound is not None:
            slack = slack + a.bound(p) * abs(b.value)
        return slack if b.bound is None else slack + b.bound(p) * abs(a.value)

    return Result(y, bound)


def through(function: Callable[[Array], Result | Array], x: Result, slope: float = 1.0) -> Result:
    """An elementwise function of `x`, which nowhere rises or falls faster than `slope`."""
    returned = function(x.value)
    y = returned if isinstance(returned, Result) else Result(returned)
    if x.bound is None:
        return y
    return Result(y.value, lambda p: error(y, p) + slope * error(x, p), latitude=y.latitude)


def moved(xp: ArrayModule, x: Result, move: Callable[[Array], Array]) -> Result:
    """`x` after any selection or rearrangement of its elements, with its bound moved alike."""
    if x.bound is None:
        return Result(move(x.value))
    return Result(move(x.value), lambda p: move(xp.broadcast_to(xp.asarray(error(x, p)), x.value.shape)))


def dot(xp: ArrayModule, a: Result, b: Result) -> Result:
    """The product of two stacks of matrices. A bound that they have must have their whole shape."""
    y = kernels.matmul(xp, a.value, b.value)

    def bound(p: Precision) -> Array:
        slack = error(y, p)
        if a.bound is not None:
            slack = slack + xp.matmul(a.bound(p), abs(b.value))
        return slack if b.bound is None else slack + xp.matmul(abs(a.value), b.bound(p))

    return Result(y.value, bound)
