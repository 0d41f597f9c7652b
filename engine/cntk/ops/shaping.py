"""CNTK's primitives that move values along static axes."""

from collections.abc import Sequence
from typing import Any

from nodewise.engine.cntk.ops import axes
from nodewise.engine.cntk.ops.operands import primitive, split_shape, with_static
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import rounded
from nodewise.engine.ops.registry import Call, Result
from nodewise.engine.ops.sliding import resize_ends


@primitive("Reshape", widen=False)
def reshape(
    xp: ArrayModule,
    x: Array,
    *,
    newShape: Shape,
    beginAxis: Axis | None = None,
    endAxis: Axis | None = None,
    call: Call,
) -> Array:
    return with_static(call, 0, x, axes.reshaped(split_shape(call, 0, x)[1], newShape, beginAxis, endAxis))


@primitive("Squeeze", widen=False)
def squeeze(xp: ArrayModule, x: Array, *, axisVec: Sequence[Axis] | None = None, call: Call) -> Array:
    return with_static(call, 0, x, axes.squeezed(split_shape(call, 0, x)[1], axisVec))


@primitive("TransposeAxes", widen=False)
def transpose_axes(
    xp: ArrayModule,
    x: Array,
    *,
    axis1: Axis | None = None,
    axis2: Axis | None = None,
    axisVec: Sequence[Axis] | None = None,
    call: Call,
) -> Array:
    dynamic, shape = split_shape(call, 0, x)
    order = axes.permutation(len(shape), axis1, axis2, axisVec)
    x = with_static(call, 0, x, axes.with_rank(shape, len(order)))
    return x.transpose((*range(len(dynamic)), *(len(dynamic) + position for position in order)))


@primitive("Slice", widen=False)
def slice_of(xp: ArrayModule, x: Array, *, call: Call, **attributes: Any) -> Array:
    dynamic, shape = split_shape(call, 0, x)
    for position, cells in axes.sliced_ranges(shape, attributes).items():
        x = xp.take(x, xp.arange(cells.start, cells.stop, cells.step), axis=len(dynamic) + position)
    return x


@primitive("Splice", widen=False)
def splice(xp: ArrayModule, *parts: Array, axis: Axis, call: Call) -> Array:
    dynamics, shapes = zip(*(split_shape(call, index, x) for index, x in enumerate(parts)), strict=True)
    dynamic = max(dynamics, key=len)
    position, targets = axes.spliced(shapes, axis)
    lined_up = (with_static(call, i, x, axes.with_rank(shapes[i], len(targets[i]))) for i, x in enumerate(parts))
    grown = [xp.broadcast_to(x, (*dynamic, *target)) for x, target in zip(lined_up, targets, strict=True)]
    return xp.concatenate(grown, axis=len(dynamic) + position)


@primitive("Pad")
def pad(
    xp: ArrayModule,
    x: Array,
    *,
    paddingHead: Sequence[int],
    paddingFoot: Sequence[int],
    paddingMode: int,
    paddingConstantValue: float = 0.0,
) -> Result:
    ends = list(zip(paddingHead, paddingFoot, strict=True))
    mode = axes.PADDING_MODES[paddingMode]
    if mode == "constant":  # The file holds the constant as a double, which the model's type has to round.
        return rounded(resize_ends(xp, x, ends, paddingConstantValue), 1)
    return Result(xp.pad(x, [*[(0, 0)] * (x.ndim - len(ends)), *ends], mode=mode))


@primitive("ConstantOp", widen=False)
def constant_like(xp: ArrayModule, x: Array, *, fillValue: float) -> Result:
    return rounded(xp.full(x.shape, float(fillValue)), 1)
