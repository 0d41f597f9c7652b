"""Rules for the v1 nodes that move or reduce values. A stored axis counts from 1, and a v2 axis from 0."""

import math
from collections.abc import Sequence

from nodewise.engine.cntk.v1.builder import (
    BATCH,
    DEFAULT_AXIS,
    DYNAMIC_INDEX,
    FREE,
    STATIC,
    Builder,
    Value,
    broadcast,
    padded,
    rule,
)
from nodewise.engine.cntk.v1.fields import ALL_AXES, ALL_STATIC_AXES, BATCH_AXIS, SEQUENCE_AXIS
from nodewise.engine.cntk.v1.layers import column, flat
from nodewise.engine.cntk.v1.stream import MAX_RANK, Damage
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape

MAX_REPEATS = 2**16
REDUCTIONS = ("Sum", "Mean", "LogSum", "Max", "Min", "Prod", "Argmax", "Argmin")
V2_AXES = {
    ALL_AXES: Axis(2**31 - 5, "AllAxes"),
    SEQUENCE_AXIS: Axis(DYNAMIC_INDEX, DEFAULT_AXIS),
    BATCH_AXIS: Axis(DYNAMIC_INDEX, "defaultBatchAxis"),
}


def _index(axis: int, rank: int = MAX_RANK) -> int:
    if not 1 <= axis <= rank:
        raise Damage(f"there is no axis {axis}")
    return axis - 1


def _with_size(dims: Shape, index: int, size: int) -> Shape:
    return (*dims[:index], size, *dims[index + 1 :])


def _filled(dims: Shape, size: int) -> Shape:
    """A size of 0 takes what the others leave."""
    return tuple(n or size // math.prod(filter(None, dims)) for n in dims)


@rule("Reshape")
def reshape(b: Builder, x: Value, *, begin: int, end: int, dims: Shape) -> Value:
    first, last = max(begin - 1, 0), end - 1 if end > 0 else len(x.dims)
    before, after = x.dims[:first], x.dims[last:]
    if FREE in x.dims and FREE not in x.dims[first:last] and x.dims.count(FREE) == 1:
        return b.reshape(x, (*before, *_filled(dims, math.prod(x.dims[first:last])), *after))
    return b.view(x, _filled((*before, *dims, *after), x.size))


@rule("LegacyReshape")
def legacy_reshape(b: Builder, x: Value, *, rows: int, dims: Shape) -> Value:
    if rows != x.size:
        raise Unsupported("it regroups columns, and so the steps of a sequence")
    return b.view(x, _filled(dims, rows) if any(dims) else (1, rows, 1))


@rule("TransposeDimensions")
def transpose(b: Builder, x: Value, *, pair: tuple[int, int], order: Sequence[int] | None) -> Value:
    if order is None:
        first, second = map(_index, pair)
        order = [{first: second, second: first}.get(n, n) for n in range(max(len(x.dims), *pair))]
    if sorted(order) != list(range(len(order))) or not len(x.dims) <= len(order) <= MAX_RANK:
        raise Damage(f"it has no order for the axes of {list(x.dims)}")
    return b.permute(b.view(x, padded(x.dims, len(order))), order)


@rule("Slice")
def slice_of(b: Builder, x: Value, *, cuts: Sequence[tuple[int, int, int, int]]) -> Value:
    for begin, count, axis, stride in cuts:
        index = _index(axis, len(x.dims))
        if (size := x.dims[index]) == FREE:
            raise Unsupported("it cuts an axis whose size is the length of a sequence")
        first, end = begin + size * (begin < 0), begin + count + size * (begin + count <= 0)
        if not (0 <= first < end <= size and stride):
            raise Damage(f"it cuts {first}:{end}:{stride} from an axis of {size}")
        dims = _with_size(x.dims, index, len(range(first, end, abs(stride))))
        x = b.apply("Slice", [x], dims, axis=Axis(index), beginIndex=first, endIndex=end, sliceStrides=stride)
    return x


@rule("Crop")
def crop(b: Builder, x: Value, like: Value, *equivalent: Value, x_offset: float, y_offset: float) -> Value:
    """Offsets that were derived from the graph are stored like given ones."""
    if not all(0 <= offset < 2**32 for offset in (x_offset, y_offset)):
        raise Unsupported("it was saved without its offsets")
    width, height, *_ = padded(like.dims, 2)
    return slice_of(b, x, cuts=[(int(x_offset), width, 1, 1), (int(y_offset), height, 2, 1)])


@rule("Diagonal")
def diagonal(b: Builder, x: Value) -> Value:
    side = math.prod(x.dims[:1])
    cells = slice_of(b, b.view(x, (side * side,)), cuts=[(0, side * side, 1, side + 1)])
    return b.view(cells, (1, side))


@rule("RowStack")
def row_stack(b: Builder, first: Value, *others: Value, axis: int) -> Value:
    index, parts = _index(axis), (first, *others)
    shapes = [padded(x.dims, axis) for x in parts]
    if any(dims[index] == FREE for dims in shapes):
        raise Unsupported("it joins along an axis whose size is the length of a sequence")
    common = broadcast([_with_size(dims, index, 1) for dims in shapes])
    return b.apply("Splice", parts, _with_size(common, index, sum(dims[index] for dims in shapes)), axis=Axis(index))


@rule("RowRepeat")
def row_repeat(b: Builder, x: Value, *, repeats: int) -> Value:
    """The whole sample is repeated, so it is the last axis that grows."""
    if not 1 <= repeats <= MAX_REPEATS:
        raise Damage(f"it repeats its input {repeats:,} times")
    return row_stack(b, *[column(x)] * repeats, axis=max(len(x.dims), 1))


@rule("Gather")
def gather(b: Builder, indices: Value, table: Value) -> Value:
    return b.apply("Gather", [indices, table], (*table.dims[:-1], *indices.dims))


@rule("SumColumnElements")
def sum_of_column(b: Builder, x: Value) -> Value:
    return b.total(flat(b, x), [0])


@rule("ReduceElements")
def reduce_elements(b: Builder, x: Value, *, axes: Sequence[int], operation: str, keep: bool) -> Value:
    operation = "Sum" if operation == "Plus" else operation  # Its first name.
    if operation not in REDUCTIONS or not axes:
        raise Damage("it names no known reduction")

    def reduced(x: Value, named: Sequence[Axis], dims: Shape, dynamic: int, keep: bool = keep) -> Value:
        along = {"axis": named[0]} if len(named) == 1 else {"axisVec": list(named)}
        return b.apply(
            "ReduceElements", [x], dims, dynamic, reductionOpName=operation, reductionKeepDimensions=keep, **along
        )

    if ALL_AXES in axes:
        return reduced(x, [V2_AXES[ALL_AXES]], (1,) * len(x.dims) * keep, STATIC)
    if ALL_STATIC_AXES in axes:  # Where v2 leaves a scalar, v1 leaves one axis.
        x = x if keep and x.dims else b.view(x, (x.size,))
        axes, keep = [*range(1, len(x.dims) + 1), *(axis for axis in axes if axis < 0)], True
    along = sorted({_index(axis, len(x.dims)) for axis in axes if axis not in V2_AXES})
    dims = tuple(1 if index in along else size for index, size in enumerate(x.dims) if keep or index not in along)
    dynamic = STATIC if BATCH_AXIS in axes else BATCH if SEQUENCE_AXIS in axes else x.dynamic
    if dynamic == STATIC and x.dynamic > BATCH:
        raise Unsupported("it reduces a sequence along the batch axis")
    return reduced(x, [*map(Axis, along), *(V2_AXES[axis] for axis in axes if axis in V2_AXES)], dims, dynamic, keep)
