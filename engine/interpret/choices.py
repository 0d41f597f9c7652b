"""Which elements of a result depend on a random draw, or on an answer that the specification leaves open.

The open elements are given very different values, and whatever then changes depends on them. The rest is still held.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.perturb import Keep
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers
from nodewise.engine.ops.registry import Result, tensor_of

Key = TypeVar("Key")
Where = Callable[[Result], Array | None]  # The open elements of one result.

# NaN passes through arithmetic, and a large value of either sign through maxima and comparisons.
FLOATS = (math.nan, 1e30, -1e30)
# A loop that ends on its values may never end on those. It gets this many times the steps of the plain run.
PATIENCE = 4


def left_open(xp: ArrayModule, result: Result, second_answers: bool = True) -> Array | None:
    """Without `second_answers`, an element that has just two allowed values does not count."""
    if result.support is not None:
        return xp.asarray(True)
    where = None
    for latitude in result.latitudes():
        if not latitude.quiet and (second_answers or latitude.other is None):
            where = latitude.where if where is None else where | latitude.where
    return where


def second_answer(xp: ArrayModule, result: Result) -> Tensor:
    """The result with the other allowed value wherever there are two."""
    tensor = tensor_of(result)
    for latitude in result.latitudes() if holds_numbers(tensor.data) else ():
        if latitude.other is not None and not latitude.quiet:
            tensor = Tensor(
                xp.where(latitude.where, latitude.other, tensor.data).astype(tensor.data.dtype), tensor.dtype
            )
    return tensor


def _spoilt(xp: ArrayModule, tensor: Tensor, where: Array, turn: int) -> Tensor:
    x = tensor.data
    if not holds_numbers(x):
        raise Unsupported("Only numbers can be varied.")
    if x.dtype.kind == "f":
        return Tensor(xp.where(where, FLOATS[turn], x.astype(xp.float64)), tensor.dtype)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 1:  # A quantised code, whose small changes later rounding may hide.
        limits = np.iinfo(x.dtype)
        return Tensor(xp.where(where, x.dtype.type((limits.min, limits.max, 1)[turn]), x), tensor.dtype)
    # An index stays in range if it becomes 0 or another of its tensor's values.
    others = (~x,) * 3 if x.dtype.kind == "b" else ((x == 0).astype(x.dtype), xp.roll(x, 1), xp.full_like(x, 0))
    return Tensor(xp.where(where, others[turn], x), tensor.dtype)


def open_elements(xp: ArrayModule, run: Callable[[Keep], Mapping[Key, Array]], where_open: Where) -> dict[Key, Array]:
    """For each array that `run` gives. If a varied run fails or changes a shape, all of that array is open."""
    allowed_steps = 0

    def counted(result: Result) -> Tensor:
        nonlocal allowed_steps
        allowed_steps += PATIENCE
        return tensor_of(result)

    def varied(turn: int) -> Mapping[Key, Array]:
        steps = iter(range(allowed_steps))

        def keep(result: Result) -> Tensor:
            if next(steps, None) is None:
                raise Unsupported("The varied run does not end.")
            where = where_open(result)
            return tensor_of(result) if where is None else _spoilt(xp, tensor_of(result), where, turn)

        try:
            return run(keep)
        except (Misfit, Unsupported):
            return {}

    with np.errstate(all="ignore"):
        plain = run(counted)
        found = {key: xp.zeros(values.shape, dtype=bool) for key, values in plain.items()}
        for others in map(varied, range(len(FLOATS))):
            for key, values in plain.items():
                other = others.get(key)
                if other is None or other.shape != values.shape or not holds_numbers(values):
                    found[key] = xp.ones(values.shape, dtype=bool)
                else:
                    found[key] |= (other != values) & ((other == other) | (values == values))
    return found
