"""Operators that pick elements by index or by position. All are exact."""

from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.onnx.movement import blank, in_range
from nodewise.engine.ops.registry import Call, Latitude, Result, op


def positions(xp: ArrayModule, shape: Sequence[int], axis: int) -> Array:
    """0, 1, 2, ... along one axis of `shape`, ready to broadcast against the others."""
    return xp.arange(shape[axis]).reshape([-1 if a == axis else 1 for a in range(len(shape))])


def element_coordinates(xp: ArrayModule, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Each index's own coordinates, with the one along `axis` replaced by its value."""
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
        raise ValueError("the indices must have the data's rank, and be no larger on the other axes")
    chosen = in_range(xp, indices, x.shape[axis])
    return tuple(chosen if a == axis else positions(xp, indices.shape, a) for a in range(x.ndim))


def tuple_coordinates(xp: ArrayModule, indices: Array, sizes: Sequence[int]) -> tuple[Array, ...]:
    """The coordinates that the last axis of `indices` lists, into the first axes of `sizes`."""
    if indices.shape[-1] > len(sizes):
        raise ValueError(f"tuples of {indices.shape[-1]} indices cannot address {len(sizes)} axes")
    return tuple(in_range(xp, indices[..., a], sizes[a]) for a in range(indices.shape[-1]))


@op("GatherElements", since=11, widen=False)
def gather_elements(xp: ArrayModule, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[element_coordinates(xp, x, indices, axis)]


@op("GatherND", since=11, widen=False)
def gather_nd(xp: ArrayModule, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the data and the indices must agree on their first {batch_dims} axes")
    batch = [positions(xp, indices.shape[:-1], axis) for axis in range(batch_dims)]
    return x[(*batch, *tuple_coordinates(xp, indices, x.shape[batch_dims:]), ...)]


@op("NonZero", since=9, widen=False)
def non_zero(xp: ArrayModule, x: Array) -> Result:
    found = x != blank(x)
    if x.ndim:
        return Result(xp.stack(xp.nonzero(found)).astype(xp.int64))
    return Result(xp.zeros((0, int(found)), dtype=xp.int64))


@op("Compress", since=9, widen=False)
def compress(xp: ArrayModule, x: Array, condition: Array, *, axis: int | None = None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return xp.take(x, xp.flatnonzero(condition[: x.shape[axis]]), axis=axis)


@op("OneHot", since=9, widen=False)
def one_hot(xp: ArrayModule, indices: Array, depth: Array, values: Array, *, axis: int = -1, call: Call) -> Result:
    classes = int(depth.item())
    axis = normalize_axis_index(axis, indices.ndim + 1)
    chosen = xp.expand_dims(indices.astype(xp.int64), axis)
    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    hot = xp.where(chosen < 0, chosen + classes, chosen) == positions(xp, shape, axis)
    y = values.reshape(2)[hot.astype(xp.int8)]
    reason = "Before opset 11, the specification gives a negative index no one meaning."
    return Result(
        y,
        dtype=call.types[2],
        latitude=lambda: Latitude(hot & (chosen < 0) & (call.node.opset < 11), reason, values[0]),
    )


@op("ReverseSequence", since=10, widen=False)
def reverse_sequence(xp: ArrayModule, x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if ((lengths < 0) | (lengths > x.shape[time_axis])).any():
        raise ValueError(f"a sequence length is outside a time axis of {x.shape[time_axis]}")
    batch, time = (positions(xp, x.shape[:2], axis) for axis in (batch_axis, time_axis))
    length = lengths.reshape(batch.shape)
    source = xp.where(time < length, length - 1 - time, time)
    return x[(source, batch) if time_axis == 0 else (batch, source)]


def _diagonals(xp: ArrayModule, x: Array) -> Array:
    """How far above the main diagonal each cell of the last two axes lies."""
    return xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]


@op("Trilu", since=14, widen=False)
def trilu(xp: ArrayModule, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    edge = 0 if k is None else k.item()
    kept = _diagonals(xp, x) >= edge if upper else _diagonals(xp, x) <= edge
    return xp.where(kept, x, xp.full((), blank(x), dtype=x.dtype))


@op("EyeLike", since=9, widen=False)
def eye_like(xp: ArrayModule, x: Array, *, dtype: int | None = None, k: int = 0, call: Call) -> Result:
    target = tensor_dtype_to_np_dtype(dtype) if dtype else call.types[0]
    assert target is not None
    return Result((_diagonals(xp, x) == k).astype(xp.float64 if is_float(target) else target), dtype=target)
