"""CNTK's primitives that take or give positions, which CNTK holds as floats."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nodewise.engine.cntk.ops import axes, windows
from nodewise.engine.cntk.ops.operands import primitive, split_shape
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Call
from nodewise.engine.ops.sliding import resize_ends

# CNTK counts cells without a sign, so a box that ends before it starts reaches far beyond any image.
ENDLESS_BOX = 2**22
NO_OFFSETS = "Its offsets are not stored, and do not follow from the functions before it."


@primitive("Gather", widen=False)
def gather(xp: ArrayModule, indices: Array, table: Array, *, call: Call) -> Array:
    """A negative index gives a row of zeros."""
    if call.node.dynamic_ranks[1]:
        raise ValueError("CNTK gathers only from a table with no dynamic axes")
    rows = indices.astype(np.int64)
    if call.node.dynamic_ranks[0] < 2 and (rows >= len(table)).any():  # The gaps of a sequence may hold anything.
        raise IndexError(f"an index lies beyond the table's {len(table)} rows")
    y = xp.take(table, xp.clip(rows, 0, len(table) - 1), axis=0)
    return xp.where((indices < 0).reshape((*indices.shape, *[1] * (table.ndim - 1))), xp.zeros_like(y), y)


@primitive("OneHot")
def one_hot(
    xp: ArrayModule, x: Array, *, numClass: int, onehotAxis: Axis, oneHotOutputSparse: bool = False, call: Call
) -> Array:
    dynamic, shape = split_shape(call, 0, x)
    y = (xp.floor(x)[..., None] == xp.arange(numClass)).astype(np.float32)
    return xp.moveaxis(y, -1, len(dynamic) + axes.static_axis(onehotAxis, len(shape) + 1))


@primitive("TopK", widen=False)
def top_k(xp: ArrayModule, x: Array, *, axis: Axis, numItems: int, call: Call) -> tuple[Array, Array]:
    dynamic, shape = split_shape(call, 0, x)
    along = len(dynamic) + axes.static_axis(axis, len(shape))
    order = xp.take(xp.argsort(-x, axis=along, kind="stable"), xp.arange(numItems), axis=along)
    return xp.take_along_axis(x, order, axis=along), order.astype(np.float64)


@primitive("EyeLikeOp", widen=False)
def eye_like(xp: ArrayModule, x: Array, *, OutputSparse: bool = False) -> Array:
    rows, columns = x.shape  # A dynamic axis counts as one of the two.
    return xp.eye(rows, columns)


@primitive("Crop", widen=False)
def crop(xp: ArrayModule, x: Array, like: Array, *ancestors: Array, offset: Sequence[int] = ()) -> Array:
    if not offset:
        raise Unsupported(NO_OFFSETS)
    (left, top), (height, width) = map(int, offset), like.shape[-2:]
    if top + height > x.shape[-2] or left + width > x.shape[-1]:
        raise ValueError(f"{height} by {width} cells from ({top}, {left}) do not fit")
    return x[..., top : top + height, left : left + width]


@primitive("Unpooling", widen=False)
def unpooling(
    xp: ArrayModule,
    pooled: Array,
    x: Array,
    *,
    unpoolingWindowShape: Shape,
    poolingType: int = windows.MAX_POOLING,
    call: Call,
    **attributes: Any,
) -> Array:
    """Each value goes to the first maximum of its window in `x`. Where two windows share that, the later wins."""
    dynamic, shape = split_shape(call, 1, x)
    layout = windows.pooling_layout(shape, poolingWindowShape=unpoolingWindowShape, **attributes)
    ends = [(w.before, w.after) for w in layout.windows]
    cells = resize_ends(xp, x.reshape(*dynamic, *layout.sample), ends, -math.inf)
    elements = itertools.product(*(range(w.kernel) for w in layout.windows))
    taps = [(..., *(w.tap(i) for w, i in zip(layout.windows, element, strict=True))) for element in elements]
    winners = xp.stack([cells[tap] for tap in taps]).argmax(axis=0)
    values, y = pooled.reshape(winners.shape), xp.zeros(cells.shape, pooled.dtype)
    for index, tap in reversed(list(enumerate(taps))):  # A later window meets the same cell with an earlier tap.
        y[tap] = xp.where(winners == index, values, y[tap])
    return resize_ends(xp, y, [(-before, -after) for before, after in ends]).reshape(x.shape)


def _bins(xp: ArrayModule, first: Array, last: Array, count: int, size: int, call: Call) -> tuple[Array, Array]:
    """Where each of `count` bins starts and ends. CNTK finds that in the model's type, so the rounding matters."""
    dtype = np.float64 if call.node.result_type == np.float64 else np.float32
    extent = last - first + 1
    share = xp.where(extent < 0, ENDLESS_BOX, xp.maximum(extent, 1)).astype(dtype) / dtype(count)
    edges = share[..., None] * xp.arange(count + 1).astype(dtype)
    start, end = (first[..., None] + cells for cells in (xp.floor(edges[..., :-1]), xp.ceil(edges[..., 1:])))
    # For want of a sign, too, a bin that starts before the image is empty.
    return xp.where(start < 0, size, xp.minimum(start, size)).astype(np.int64), xp.clip(end, 0, size).astype(np.int64)


def _largest_in_bins(xp: ArrayModule, x: Array, start: Array, end: Array, axis: int) -> Array:
    """`start` and `end` have the rank of `x`, with their bins along `axis`."""
    y = xp.full((), -math.inf, x.dtype)
    for tap in range(max(int((end - start).max()), 1)):
        cells = xp.take_along_axis(x, xp.minimum(start + tap, x.shape[axis] - 1), axis=axis)
        y = xp.maximum(y, xp.where(start + tap < end, cells, -math.inf))
    return y


@primitive("ROIPooling", widen=False)
def roi_pooling(
    xp: ArrayModule,
    x: Array,
    boxes: Array,
    *,
    roiOutputShape: Shape,
    spatialScale: float = 1 / 16,
    poolingType: int = windows.MAX_POOLING,
    call: Call,
) -> Array:
    if poolingType != windows.MAX_POOLING:
        raise Unsupported("CNTK defines ROI pooling only for the maximum.")
    dynamic, shape = split_shape(call, 0, x)
    scaled = boxes.reshape(math.prod(dynamic), -1, 4).astype(np.float64) * spatialScale
    corners = xp.sign(scaled) * xp.floor(abs(scaled) + 0.5)
    y, empty = x.reshape(math.prod(dynamic), 1, *shape), xp.zeros((), bool)
    for corner, axis in enumerate((-1, -2)):
        count = roiOutputShape[axis]
        bins = _bins(xp, corners[..., corner], corners[..., corner + 2], count, shape[axis], call)
        start, end = (xp.swapaxes(edge[:, :, None, None], -1, axis) for edge in bins)
        y, empty = _largest_in_bins(xp, y, start, end, axis), empty | (start >= end)
    return xp.where(empty, xp.zeros_like(y), y).reshape(*dynamic, *y.shape[1:])
