"""Conversion rules for primitives that take or give positions, which CNTK holds as floats."""

from collections.abc import Sequence

from nodewise.engine.cntk.convert.builder import FLOAT32, FLOAT64, INT64, Operand, Region, Value, rule
from nodewise.engine.cntk.ops import axes, windows
from nodewise.engine.cntk.ops.indexing import ENDLESS_BOX, NO_OFFSETS
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, Shape


def marked(region: Region, indices: Operand, count: Operand, dtype: DType) -> str:
    """A new last axis of `count` cells, with a 1 at each index and none for an index outside it."""
    return region.as_type(region.emit("Equal", region.emit("Unsqueeze", indices, [-1]), region.count_to(count)), dtype)


@rule("Gather")
def gather(region: Region, indices: Value, table: Value) -> Value:
    """A negative index gives a row of zeros."""
    if table.lead:
        raise ValueError("CNTK gathers only from a table with no dynamic axes")
    emit, zero = region.emit, region.constant(0, table.dtype)
    rows = emit("Max", region.as_type(indices, INT64), 0)
    if region.source.dynamic_ranks[0] == 2:  # The gaps of a sequence may hold anything.
        rows = emit("Min", rows, emit("Sub", region.size(table, 0), 1))
    negative = emit("Less", region.reshape(indices, (*indices.shape, *[1] * (len(table.shape) - 1))), zero)
    return indices.become(
        emit("Where", negative, zero, emit("Gather", table, rows)), (*indices.shape, *table.shape[1:])
    )


@rule("OneHot")
def one_hot(region: Region, x: Value, *, numClass: int, onehotAxis: Axis, oneHotOutputSparse: bool = False) -> Value:
    position = axes.static_axis(onehotAxis, len(x.shape) + 1)
    name = marked(region, region.as_type(region.emit("Floor", x), INT64), numClass, x.dtype)
    if position < len(x.shape):
        order = list(range(x.lead + len(x.shape)))
        order.insert(x.lead + position, len(order))
        name = region.emit("Transpose", name, perm=order)
    return x.become(name, (*x.shape[:position], numClass, *x.shape[position:]))


@rule("TopK")
def top_k(region: Region, x: Value, *, axis: Axis, numItems: int) -> tuple[Value, Value]:
    position = axes.static_axis(axis, len(x.shape))
    values, indices = region.emit_all("TopK", 2, x, [numItems], axis=x.lead + position)
    shape = (*x.shape[:position], numItems, *x.shape[position + 1 :])
    return x.become(values, shape), x.become(region.as_type(indices, x.dtype), shape)


@rule("EyeLikeOp")
def eye_like(region: Region, x: Value, *, OutputSparse: bool = False) -> Value:
    return x.become(marked(region, region.count_to(region.size(x, 0)), region.size(x, 1), x.dtype))


@rule("Crop")
def crop(region: Region, x: Value, like: Value, *ancestors: Value, offset: Sequence[int] = ()) -> Value:
    if not offset:
        raise Unsupported(NO_OFFSETS)
    starts, sizes = [int(offset[1]), int(offset[0])], like.shape[-2:]
    ends: Operand = [start + size for start, size in zip(starts, sizes, strict=True)]
    if any(isinstance(size, Free) for size in sizes):
        ends = region.emit("Add", region.emit("Gather", region.emit("Shape", like), [-2, -1]), starts)
    return x.become(region.emit("Slice", x, starts, ends, [-2, -1]), (*x.shape[:-2], *sizes))


def _starts_before_image(region: Region, corners: str, corner: int, count: int) -> str:
    """[boxes, count]: whether a bin starts before the image. CNTK leaves it empty, where ONNX clips it."""
    emit = region.emit
    first, last = (emit("Gather", corners, [index], axis=1) for index in (corner, corner + 2))
    # Bin i starts at first + floor(i * extent / count), which is negative just when this is.
    extent = emit("Max", emit("Add", emit("Sub", last, first), 1), 1)
    return emit("Less", emit("Add", emit("Mul", first, count), emit("Mul", extent, list(range(count)))), 0)


@rule("ROIPooling")
def roi_pooling(
    region: Region, x: Value, boxes: Value, *, roiOutputShape: Shape, spatialScale: float = 1 / 16, poolingType: int = 0
) -> Value:
    if poolingType != windows.MAX_POOLING:
        raise Unsupported("CNTK defines ROI pooling only for the maximum.")
    emit, (height, width) = region.emit, roiOutputShape
    images = region.as_batch(region.narrowed(x, "MaxRoiPool"), x.shape)
    # CNTK scales the corners in float64, and rounds halves away from zero.
    scaled = emit("Mul", emit("Reshape", region.cast(boxes, FLOAT64), [-1, 4]), region.constant(spatialScale, FLOAT64))
    nudged = emit("Add", scaled, emit("Mul", emit("Sign", scaled), region.constant(0.5, FLOAT64)))
    first, last = (emit("Gather", region.as_type(nudged, INT64), pair, axis=1) for pair in ([0, 1], [2, 3]))
    last = emit("Where", emit("Less", emit("Add", last, 1), first), emit("Add", first, ENDLESS_BOX - 1), last)
    corners = emit("Concat", first, last, axis=1)
    total = region.size(corners, 0)
    owners = emit("Div", region.count_to(total), emit("Div", total, region.size(images, 0)))
    rois = region.as_type(emit("Concat", emit("Unsqueeze", owners, [1]), corners, axis=1), FLOAT32)
    y = emit("MaxRoiPool", region.cast(images, FLOAT32), rois, pooled_shape=[height, width])
    rows = emit("Reshape", _starts_before_image(region, corners, 1, height), [-1, 1, height, 1])
    columns = emit("Reshape", _starts_before_image(region, corners, 0, width), [-1, 1, 1, width])
    y = emit("Where", emit("Or", rows, columns), region.constant(0, FLOAT32), y)
    count = (
        boxes.shape[0]
        if len(boxes.shape) == 2 and boxes.shape[1] == 4
        else axes.reshaped(boxes.shape, (-1, 4), None, None)[0]
    )
    shape = (count, x.shape[0], height, width)
    return region.cast(Value(emit("Reshape", y, region.shape_of(x, shape)), x.lead, shape, FLOAT32), x.dtype)
