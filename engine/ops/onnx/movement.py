"""Operators that move values without changing them. All are exact."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import rounded
from nodewise.engine.ops.registry import Call, Result, op
from nodewise.engine.ops.sliding import resize_ends


def ints(tensor: Array) -> list[int]:
    """A small tensor of sizes or axes, as host numbers."""
    return list(tensor.reshape(-1).tolist())


def blank(x: Array) -> Any:
    """What fills a cell of this tensor that has no value: zero, or the empty string."""
    return "" if x.dtype.kind in "OU" else 0


@op("Identity", widen=False)
def identity(xp: ArrayModule, x: Array) -> Array:
    return x


@op("Shape", widen=False)
def shape_of(xp: ArrayModule, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return xp.asarray(x.shape[start:end], dtype=xp.int64)


@op("Size", widen=False)
def size_of(xp: ArrayModule, x: Array) -> Array:
    return xp.asarray(x.size, dtype=xp.int64)


@op("Reshape", widen=False)
def reshape_1(xp: ArrayModule, x: Array, *, shape: Sequence[int] = ()) -> Array:
    return reshape(xp, x, xp.asarray(shape, dtype=xp.int64))


@op("Reshape", since=5, widen=False)
def reshape(xp: ArrayModule, x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = ints(shape)
    copied = [axis for axis, size in enumerate(sizes) if size == 0 and not allowzero]
    if -1 in sizes and x.size == 0 and copied:  # Copied axes cancel on both sides, even when they are empty.
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        sizes[sizes.index(-1)] = rest // math.prod(size for size in sizes if size > 0)
    return x.reshape([x.shape[axis] if axis in copied else size for axis, size in enumerate(sizes)])


@op("Flatten", widen=False)
def flatten(xp: ArrayModule, x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", widen=False)
def squeeze_1(xp: ArrayModule, x: Array, *, axes: Sequence[int] = ()) -> Array:
    return xp.squeeze(x, axis=tuple({normalize_axis_index(axis, x.ndim) for axis in axes}) or None)


@op("Squeeze", since=13, widen=False)
def squeeze(xp: ArrayModule, x: Array, axes: Array | None = None) -> Array:
    if axes is not None and axes.size == 0 and 1 in x.shape:
        raise Unsupported("The specification does not say whether an empty list of axes squeezes all or none.")
    return squeeze_1(xp, x, axes=() if axes is None else ints(axes))


@op("Unsqueeze", widen=False)
def unsqueeze_1(xp: ArrayModule, x: Array, *, axes: Sequence[int]) -> Array:
    return xp.expand_dims(x, tuple(axes))


@op("Unsqueeze", since=13, widen=False)
def unsqueeze(xp: ArrayModule, x: Array, axes: Array) -> Array:
    return xp.expand_dims(x, tuple(ints(axes)))


@op("Transpose", widen=False)
def transpose(xp: ArrayModule, x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return xp.transpose(x, perm)


@op("Concat", widen=False)
def concat(xp: ArrayModule, *parts: Array, axis: int = 1) -> Array:
    return xp.concatenate(parts, axis=axis)


@op("Split", widen=False)
def split_1(
    xp: ArrayModule, x: Array, sizes: Array | None = None, *, axis: int = 0, split: Sequence[int] = (), call: Call
) -> list[Array]:
    return split_2(xp, x, axis=axis, split=split if sizes is None else [int(size) for size in ints(sizes)], call=call)


@op("Split", since=2, widen=False)
def split_2(xp: ArrayModule, x: Array, *, axis: int = 0, split: Sequence[int] = (), call: Call) -> list[Array]:
    size, count = x.shape[axis], len(call.node.outputs)
    if split and sum(split) != size:
        raise ValueError(f"parts of {list(split)} do not add up to an axis of {size}")
    sizes = split or [-(-size // count)] * count
    return list(xp.split(x, [min(end, size) for end in itertools.accumulate(sizes[:-1])], axis=axis))


@op("Split", since=13, widen=False)
def split(
    xp: ArrayModule, x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> list[Array]:
    return split_2(xp, x, axis=axis, split=() if sizes is None else ints(sizes), call=call)


def _slice(x: Array, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int], steps: Sequence[int]) -> Array:
    index = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        # Going backwards, ONNX clamps a start before the data to its first cell, where Python gives nothing.
        first = max(min(start, size), -size)
        index[axis] = slice(first, max(min(end, size), -size - 1), max(min(step, size + 1), -size - 1))
    return x[tuple(index)]


@op("Slice", widen=False)
def slice_1(
    xp: ArrayModule, x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Array:
    return _slice(x, starts, ends, axes, ())


@op("DynamicSlice", widen=False)
@op("Slice", since=10, widen=False)
def slice_10(
    xp: ArrayModule, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    return _slice(x, ints(starts), ints(ends), () if axes is None else ints(axes), () if steps is None else ints(steps))


def in_range(xp: ArrayModule, indices: Array, size: int) -> Array:
    """Indices into an axis of `size`, all counted from its start."""
    indices = indices.astype(xp.int64, copy=False)
    # CuPy wraps an index that is out of range, where NumPy raises.
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise IndexError(f"the index {indices[outside][0].item()} is outside an axis of {size}")
    return xp.where(indices < 0, indices + size, indices)


@op("Gather", widen=False)
def gather(xp: ArrayModule, x: Array, indices: Array, *, axis: int = 0) -> Array:
    chosen = in_range(xp, indices, x.shape[axis])
    if xp is np and not x.flags.aligned:  # `take` would first copy all of it.
        return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (chosen,)]
    return xp.take(x, chosen, axis=axis)


@op("Expand", since=8, widen=False)
def expand(xp: ArrayModule, x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, tuple(ints(shape))))


@op("Tile", widen=False)
def tile_1(xp: ArrayModule, x: Array, tiles: Array, axis: Array) -> Array:
    repeats = [1] * x.ndim
    repeats[int(axis.item())] = int(tiles.item())
    return xp.tile(x, repeats)


@op("Tile", since=6, widen=False)
def tile(xp: ArrayModule, x: Array, repeats: Array) -> Array:
    return xp.tile(x, ints(repeats))


def _pad(xp: ArrayModule, x: Array, pads: Sequence[int], axes: Sequence[int], mode: str, fill: float) -> Array:
    ends = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        ends[axis] = (before, after)
    if mode == "constant":
        return resize_ends(xp, x, ends, fill)
    cropped = resize_ends(xp, x, [(min(before, 0), min(after, 0)) for before, after in ends])
    return xp.pad(cropped, [(max(before, 0), max(after, 0)) for before, after in ends], mode=mode)


@op("Pad")
def pad_1(xp: ArrayModule, x: Array, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Result:
    return pad_2(xp, x, pads=paddings, mode=mode, value=value)


@op("Pad", since=2)
def pad_2(xp: ArrayModule, x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Result:
    y = _pad(xp, x, pads, range(x.ndim), mode, value)
    return rounded(y, 1) if value else Result(y)  # A narrower kernel has to round the float32 attribute.


@op("Pad", since=11, widen=False)
def pad(
    xp: ArrayModule,
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Array:
    fill = blank(x) if value is None or value.size == 0 else value.item()
    if value is not None:
        x = x.astype(xp.promote_types(x.dtype, value.dtype), copy=False)
    return _pad(xp, x, ints(pads), range(x.ndim) if axes is None else ints(axes), mode, fill)
