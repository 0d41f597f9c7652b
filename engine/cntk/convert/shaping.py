"""Conversion rules for primitives that move values along static axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from nodewise.engine.cntk.convert.builder import Region, Value, rule
from nodewise.engine.cntk.ops import axes
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.ir.graph import Shape

BEFORE_THE_START, AFTER_THE_END = np.iinfo(np.int64).min, np.iinfo(np.int64).max


@rule("Reshape")
def reshape(
    region: Region, x: Value, *, newShape: Shape, beginAxis: Axis | None = None, endAxis: Axis | None = None
) -> Value:
    return region.reshape(x, axes.reshaped(x.shape, newShape, beginAxis, endAxis))


@rule("Squeeze")
def squeeze(region: Region, x: Value, *, axisVec: Sequence[Axis] | None = None) -> Value:
    return region.reshape(x, axes.squeezed(x.shape, axisVec))


@rule("TransposeAxes")
def transpose_axes(
    region: Region,
    x: Value,
    *,
    axis1: Axis | None = None,
    axis2: Axis | None = None,
    axisVec: Sequence[Axis] | None = None,
) -> Value:
    order = axes.permutation(len(x.shape), axis1, axis2, axisVec)
    x = region.line_up(x, x.lead, len(order))
    name = region.emit("Transpose", x, perm=[*range(x.lead), *(x.lead + position for position in order)])
    return x.become(name, tuple(x.shape[position] for position in order))


@rule("Slice")
def slice_of(region: Region, x: Value, **attributes: Any) -> Value:
    cuts, shape = axes.cuts(len(x.shape), attributes), list(x.shape)
    for position, (begin, end, stride) in cuts.items():
        size = len(range(x.shape[position])[begin:end][::stride])
        # From both ends of a free axis, a cut is free too.
        shape[position] = Free() if isinstance(x.shape[position], Free) and size > AFTER_THE_END**0.5 else size
    starts, ends = [cut[0] for cut in cuts.values()], [cut[1] or AFTER_THE_END for cut in cuts.values()]
    strides = {x.lead + position: cut[2] for position, cut in cuts.items()}
    name = region.emit("Slice", x, starts, ends, list(strides), [max(stride, 1) for stride in strides.values()])
    if back := {axis: stride for axis, stride in strides.items() if stride < 0}:
        name = region.emit(
            "Slice", name, [-1] * len(back), [BEFORE_THE_START] * len(back), list(back), [*back.values()]
        )
    return x.become(name, tuple(shape))


@rule("Splice")
def splice(region: Region, *parts: Value, axis: Axis) -> Value:
    position, targets = axes.spliced([part.shape for part in parts], axis)
    leader = max(parts, key=lambda part: part.lead)
    names = [region.expand(part, leader, target) for part, target in zip(parts, targets, strict=True)]
    shape = (*targets[0][:position], sum(target[position] for target in targets), *targets[0][position + 1 :])
    return leader.become(region.emit("Concat", *names, axis=leader.lead + position), shape)


@rule("Pad")
def pad(
    region: Region,
    x: Value,
    *,
    paddingHead: Sequence[int],
    paddingFoot: Sequence[int],
    paddingMode: int,
    paddingConstantValue: float = 0.0,
) -> Value:
    ends = list(zip(paddingHead, paddingFoot, strict=True))
    mode = axes.PADDING_MODES[paddingMode]
    if mode == "constant":
        return region.pad(x, ends, region.constant(paddingConstantValue, x.dtype))
    if mode == "reflect":
        return region.pad(x, ends, mode=mode)
    for position, pair in enumerate(ends):  # ONNX has no symmetric padding, so the cells are listed.
        if any(pair):
            size = region.size(x, x.lead + position)
            places = region.emit("Range", -pair[0], region.emit("Add", size, pair[1]), 1)
            before, after = region.emit("Sub", -1, places), region.emit("Sub", region.emit("Mul", size, 2), places)
            cells = region.emit("Min", region.emit("Max", places, before), region.emit("Sub", after, 1))
            name = region.emit("Gather", x, cells, axis=x.lead + position)
            x = x.become(name, (*x.shape[:position], x.shape[position] + sum(pair), *x.shape[position + 1 :]))
    return x


@rule("ConstantOp")
def constant_like(region: Region, x: Value, *, fillValue: float) -> Value:
    fill = numpy_helper.from_array(np.full(1, fillValue, x.dtype))
    return x.become(region.emit("ConstantOfShape", region.emit("Shape", x), value=fill))
