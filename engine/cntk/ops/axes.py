"""What CNTK's axes and shape attributes mean for static shapes in NumPy order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nodewise.engine.cntk.ops.sizes import Free, agree
from nodewise.engine.cntk.v2.dictionary import ALL_AXES, ALL_STATIC_AXES, DYNAMIC_AXIS, Axis
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape

FIRST_SPECIAL_INDEX = 2**31 - 16
PADDING_MODES = ("constant", "reflect", "symmetric")


def with_rank(shape: Shape, rank: int) -> Shape:
    return (*[1] * (rank - len(shape)), *shape)


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for sizes in zip(*(with_rank(shape, max(map(len, shapes))) for shape in shapes), strict=True):
        fixed = {size for size in sizes if not isinstance(size, Free)} - {1}
        if len(fixed) > 1:
            raise ValueError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} cannot be broadcast")
        result.append(fixed.pop() if fixed else max(sizes))
    return tuple(result)


def static_axis(axis: Axis, rank: int) -> int:
    """The position among `rank` static axes. It is negative for an axis that lies in front of them all."""
    if axis.index >= FIRST_SPECIAL_INDEX:
        raise Unsupported(f"The engine has no CNTK operators that work along {axis.name or 'a dynamic axis'}.")
    return rank - 1 - axis.index if axis.index >= 0 else -1 - axis.index


def reduced_axes(axes: Sequence[Axis], rank: int) -> tuple[int, ...]:
    if any(axis.index in (ALL_STATIC_AXES, ALL_AXES) for axis in axes):
        return tuple(range(rank))
    positions = {static_axis(axis, rank) for axis in axes if axis.index != DYNAMIC_AXIS}
    return tuple(sorted(position for position in positions if position >= 0))


def reduced_shape(shape: Shape, axes: Sequence[Axis], keep: bool) -> Shape:
    gone = reduced_axes(axes, len(shape))
    return tuple(1 if position in gone else size for position, size in enumerate(shape) if keep or position not in gone)


def reshaped(shape: Shape, new: Shape, begin: Axis | None, end: Axis | None) -> Shape:
    """Replace the stored axes from `begin` up to `end` by `new`, in which a negative size is to be inferred."""
    rank = len(shape)

    def boundary(axis: Axis) -> int:
        index = rank if axis.index >= FIRST_SPECIAL_INDEX else axis.index
        return max(rank - index, 0) if index >= 0 else -index

    first, last = 0 if end is None else boundary(end), rank if begin is None else boundary(begin)
    cells, named = math.prod(shape[first:last]), math.prod(size for size in new if size >= 0)
    new = tuple(size if size >= 0 else cells // named for size in new)
    if not agree(math.prod(new), cells):
        raise ValueError(f"{list(shape[first:last])} cannot be reshaped to {list(new)}")
    return (*shape[:first], *new, *shape[last:])


def permutation(rank: int, axis1: Axis | None, axis2: Axis | None, order: Sequence[Axis] | None) -> list[int]:
    """The order of the static axes after TransposeAxes. It is longer than `rank` if a new axis is named."""
    if order is not None:
        return [static_axis(axis, rank) for axis in reversed(order)]
    if axis1 is None or axis2 is None:
        raise ValueError("it does not name two axes")
    rank -= min(static_axis(axis1, rank), static_axis(axis2, rank), 0)
    first, second = static_axis(axis1, rank), static_axis(axis2, rank)
    return [{first: second, second: first}.get(position, position) for position in range(rank)]


def cuts(rank: int, attributes: Mapping[str, Any]) -> dict[int, tuple[int, int | None, int]]:
    """For each axis that Slice cuts: x[begin:end][::stride]. A stored end of 0 is the end of the axis."""
    if "axis" in attributes:  # One axis is stored plainly, and several as lists.
        attributes = {f"{key}Vec": [value] for key, value in attributes.items()}
    named, begins, ends = (attributes.get(key) for key in ("axisVec", "beginIndexVec", "endIndexVec"))
    if named is None or begins is None or ends is None:
        raise ValueError("it does not say where to cut")
    strides = attributes.get("sliceStridesVec") or [1] * len(named)
    parts = zip(named, begins, ends, strides, strict=True)
    return {static_axis(axis, rank): (begin, end or None, stride) for axis, begin, end, stride in parts}


def sliced_ranges(shape: Shape, attributes: Mapping[str, Any]) -> dict[int, range]:
    """The cells that Slice keeps, for each axis that it cuts."""
    parts = cuts(len(shape), attributes).items()
    return {position: range(shape[position])[begin:end][::stride] for position, (begin, end, stride) in parts}


def squeezed(shape: Shape, axes: Sequence[Axis] | None) -> Shape:
    gone = range(len(shape)) if axes is None else reduced_axes(axes, len(shape))
    return tuple(size for position, size in enumerate(shape) if size != 1 or position not in gone)


def spliced(shapes: Sequence[Shape], axis: Axis) -> tuple[int, list[Shape]]:
    """The axis along which Splice joins, and the shape to which each part is broadcast first."""
    rank = max(map(len, shapes))
    rank -= min(static_axis(axis, rank), 0)
    position = static_axis(axis, rank)
    padded = [with_rank(shape, rank) for shape in shapes]
    widest = broadcast(*((*shape[:position], 1, *shape[position + 1 :]) for shape in padded))
    return position, [(*widest[:position], shape[position], *widest[position + 1 :]) for shape in padded]


def contraction(a: Shape, b: Shape, output_rank: int) -> tuple[int, Shape, Shape]:
    """For Times: the length of the sum, the axes of `b` that stay, and the axes of `a` that stay."""
    summed, kept = a[: max(len(a) - output_rank, 0)], a[max(len(a) - output_rank, 0) :]
    mapped = b[: max(len(b) - len(summed), 0)]
    if not agree(math.prod(b[len(mapped) :]), math.prod(summed)):
        raise ValueError(f"{list(b)} does not end in {list(summed)}, which the left operand {list(a)} sums over")
    return math.prod(summed), mapped, kept
