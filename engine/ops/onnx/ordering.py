"""Operators that sort: TopK and Unique."""

from collections.abc import Callable, Sequence

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Latitude, Result, op


def _ranked(xp: ArrayModule, x: Array, k: int, largest: int) -> Array:
    """The indices of the best k along the last axis. Ties go to the lower index, and NaN comes last."""
    # The complement reverses integers' order where negation would overflow.
    key = (-x if x.dtype.kind == "f" else ~x) if largest else x
    return xp.argsort(key, axis=-1, kind="stable")[..., :k].astype(xp.int64)


def _allowed(xp: ArrayModule, x: Array, best: Array, got: Array, any_order: bool) -> Array:
    """`got` in the rows of the last axis where it is a right choice of indices, and `best` in the others."""
    chosen = xp.sort(got, axis=-1)
    same = (chosen == xp.sort(best, axis=-1)).all(axis=-1, keepdims=True)
    possible = (chosen[..., :1] >= 0) & (chosen[..., -1:] < x.shape[-1])
    possible = possible & (chosen[..., 1:] != chosen[..., :-1]).all(axis=-1, keepdims=True)
    # NaN breaks the comparisons that a sort is built on, and can then misplace the numbers around it too.
    return xp.where((same & any_order) | (possible & (x != x).any(axis=-1, keepdims=True)), got, best)


@op("TopK", widen=False)
def top_k_1(
    xp: ArrayModule, x: Array, *, k: int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Result, Result]:
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"an axis of {x.shape[axis]} has no {k} elements to choose")
    rows = xp.moveaxis(x, axis, -1)
    best = _ranked(xp, rows, k, largest)
    indices, any_order = xp.moveaxis(best, -1, axis), not sorted and k > 1
    where = xp.ones(indices.shape, dtype=bool)
    reason = "With sorted = 0, the elements may come in any order." if any_order else "NaN has no specified rank."

    def accepted(outputs: Sequence[Array | None]) -> Array:
        got = outputs[1] if len(outputs) > 1 and outputs[1] is not None else indices
        return xp.moveaxis(_allowed(xp, rows, best, xp.moveaxis(got, axis, -1), any_order), -1, axis)

    def result(pick: Callable[[Array], Array]) -> Result:
        def latitude() -> Latitude:
            free = where & (any_order | (x != x).any(axis=axis, keepdims=True))
            return Latitude(free, reason, accept=lambda outputs: pick(accepted(outputs)))

        return Result(pick(indices), latitude=latitude)

    return result(lambda chosen: xp.take_along_axis(x, chosen, axis)), result(lambda chosen: chosen)


@op("TopK", since=10, widen=False)
def top_k(
    xp: ArrayModule, x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Result, Result]:
    return top_k_1(xp, x, k=k.item(), axis=axis, largest=largest, sorted=sorted)


@op("Unique", since=11, widen=False, host=True)
def unique(xp: ArrayModule, x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if (x != x).any():
        raise Unsupported("The specification does not say whether one NaN equals another, nor where it ranks.")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    # Ranks stand in for the elements, so that slices of any type compare alike.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, return_index=True, return_inverse=True, return_counts=True, axis=axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return np.take(x, first[order], axis=axis), *(numbers.astype(np.int64) for numbers in places)
