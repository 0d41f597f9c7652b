"""Operators that sort: TopK and Unique."""

from engine.device import Array, ArrayModule
from engine.ops.registry import Latitude, Result, op


@op("TopK", widen=False)
def top_k_1(
    xp: ArrayModule, x: Array, *, k: int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Result, Result]:
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"an axis of {x.shape[axis]} has no {k} elements to choose")
    # Ties go to the lower index. The complement reverses integers' order where negation would overflow.
    key = (-x if x.dtype.kind == "f" else ~x) if largest else x
    indices = xp.take(xp.argsort(key, axis=axis, kind="stable"), xp.arange(k), axis=axis).astype(xp.int64)

    def latitude() -> Latitude:
        if not sorted and k > 1:
            return Latitude(xp.ones(indices.shape, dtype=bool), "With sorted = 0, the elements may come in any order.")
        unordered = xp.broadcast_to((x != x).any(axis=axis, keepdims=True), indices.shape)
        return Latitude(unordered, "The specification does not say where NaN ranks.")

    return Result(xp.take_along_axis(x, indices, axis), latitude=latitude), Result(indices, latitude=latitude)


@op("TopK", since=10, widen=False)
def top_k(
    xp: ArrayModule, x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Result, Result]:
    return top_k_1(xp, x, k=k.item(), axis=axis, largest=largest, sorted=sorted)
