"""Conversion rules for primitives that move values along static axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from engine.convert.builder import Region, Value, rule
from engine.formats.cntk_dictionary import Axis
from engine.graph import Shape
from engine.ops.cntk import axes

BEFORE_THE_START = np.iinfo(np.int64).min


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
    ranges = axes.sliced_ranges(x.shape, attributes)
    starts, steps = [cells.start for cells in ranges.values()], [cells.step for cells in ranges.values()]
    ends = [cells.stop if cells.stop >= 0 else BEFORE_THE_START for cells in ranges.values()]
    name = region.emit("Slice", x, *map(region.constant, (starts, ends, [x.lead + p for p in ranges], steps)))
    return x.become(name, tuple(len(ranges.get(position, range(size))) for position, size in enumerate(x.shape)))


@rule("Splice")
def splice(region: Region, *parts: Value, axis: Axis) -> Value:
    position, targets = axes.spliced([part.shape for part in parts], axis)
    leader = max(parts, key=lambda part: part.lead)
    names = []
    for part, target in zip(parts, targets, strict=True):
        lined_up = region.line_up(part, leader.lead, len(target))
        whole = part.lead == leader.lead and lined_up.shape == target
        names.append(lined_up.name if whole else region.emit("Expand", lined_up, region.shape_of(leader, target)))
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
            cells = np.pad(np.arange(x.shape[position]), pair, mode="symmetric")
            name = region.emit("Gather", x, region.constant(cells), axis=x.lead + position)
            x = x.become(name, (*x.shape[:position], len(cells), *x.shape[position + 1 :]))
    return x


@rule("ConstantOp")
def constant_like(region: Region, x: Value, *, fillValue: float) -> Value:
    fill = numpy_helper.from_array(np.full(1, fillValue, x.dtype))
    return x.become(region.emit("ConstantOfShape", region.emit("Shape", x), value=fill))


@rule("ReconcileDynamicAxis")
def reconcile_dynamic_axis(region: Region, x: Value, like: Value) -> Value:
    if x.lead == like.lead:
        return x
    x = region.line_up(x, like.lead, len(x.shape))
    return x.become(region.emit("Expand", x, region.shape_of(like, x.shape)))
