"""Steps of a fused operator. Each takes results that are already inexact, and adds its own rounding to theirs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, dot_bound
from nodewise.engine.ops.registry import NEWEST_OPSET, Call, Result, find_operator

# An element's bound is itself several times its error's standard deviation.
WALK = 2
# A bound is a worst case over several roundings, which do not all reach their worst at once.
LEAN = 8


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


def onto(start: Array | None, products: Result, count: int) -> Result:
    """Dot products of length `count` that are accumulated onto `start`, so that each step may round at its size."""
    y = add(products, start)
    if start is None:
        return y
    accumulation = dot_bound(0.0, lambda: abs(start), count)
    return Result(y.value, lambda p: error(y, p) + accumulation(p))


def multiply(a: Result, b: Result) -> Result:
    y = a.value * b.value

    def bound(p: Precision) -> Array:
        slack = (ARITHMETIC * p.unit) * abs(y)
        if a.bound is not None:
            slack = slack + a.bound(p) * abs(b.value)
        return slack if b.bound is None else slack + b.bound(p) * abs(a.value)

    return Result(y, bound)


def through(xp: ArrayModule, function: Callable[[Array], Result], x: Result) -> Result:
    """An elementwise function of `x`. Across the narrow range that `x` may have, it is extreme at the ends."""
    y = function(x.value)
    if x.bound is None:
        return y

    def bound(p: Precision) -> Array:
        slack = error(x, p)
        spread = xp.maximum(*(abs(function(end).value - y.value) for end in (x.value - slack, x.value + slack)))
        return error(y, p) + xp.where(xp.isnan(spread), math.inf, spread)

    return replace(y, bound=bound)


def standard(xp: ArrayModule, call: Call, name: str, *inputs: Array, **attributes: Any) -> Result:
    """A standard operator as a step. Its inputs have the types of the fused operator's first ones."""
    node = Node(call.node.name, name, call.node.inputs[: len(inputs)], call.node.outputs, attributes, "", NEWEST_OPSET)
    operator = find_operator(node)
    extra = {"call": replace(call, node=node)} if "call" in operator.keywords else {}
    returned = operator.function(xp, *inputs, **attributes, **extra)
    return returned if isinstance(returned, Result) else Result(returned)


def swish(xp: ArrayModule, x: Result, alpha: Array = 1.0) -> Result:
    """x * sigmoid(alpha * x)."""
    return multiply(x, through(xp, lambda z: kernels.sigmoid(xp, z), multiply(x, Result(alpha))))


def _whole_error(xp: ArrayModule, x: Result, p: Precision) -> Array:
    return xp.broadcast_to(xp.asarray(error(x, p)), x.value.shape)


def moved(xp: ArrayModule, x: Result, move: Callable[[Array], Array]) -> Result:
    """`x` after any selection or rearrangement of its elements, with its bound moved alike."""
    return Result(move(x.value), x.bound and (lambda p: move(_whole_error(xp, x, p))))


def joined(xp: ArrayModule, parts: Sequence[Result], axis: int) -> Result:
    value = xp.concatenate([part.value for part in parts], axis=axis)
    if all(part.bound is None for part in parts):
        return Result(value)
    return Result(value, lambda p: xp.concatenate([_whole_error(xp, part, p) for part in parts], axis=axis))


def carried(xp: ArrayModule, left: Array, right: Array) -> Array:
    """What a matrix product makes of the errors in one factor, whose bounds stand in that factor's place.

    Elements that were rounded apart have errors that add like a random walk. Equal elements round alike, but then
    the sum of their bounds is still many times the sum of their errors.
    """
    walk = WALK * xp.sqrt(xp.matmul(left * left, right * right))
    return xp.maximum(walk, xp.matmul(abs(left), abs(right)) / LEAN)


def dot(xp: ArrayModule, a: Result, b: Result) -> Result:
    """The product of two stacks of matrices."""
    y = kernels.matmul(xp, a.value, b.value)

    def bound(p: Precision) -> Array:
        slack = error(y, p)
        if a.bound is not None:
            slack = slack + carried(xp, _whole_error(xp, a, p), b.value)
        return slack if b.bound is None else slack + carried(xp, a.value, _whole_error(xp, b, p))

    return Result(y.value, bound)
