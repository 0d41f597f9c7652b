"""Conversion rules for products, windows, normalisation and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.convert.builder import Region, Value, rule
from engine.errors import Unsupported
from engine.formats.cntk_dictionary import SUM_OVER_SEQUENCE, Axis
from engine.graph import Shape
from engine.ops.cntk import axes, windows
from engine.ops.geometry import Window

REDUCTIONS = {"LogSum": "ReduceLogSumExp"} | {name: f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")}
POSITIONS = {"Argmax": "ArgMax", "Argmin": "ArgMin"}


def _product(region: Region, b: Value, columns: Value, mapped: Shape, kept: Shape) -> Value:
    depth, width = columns.shape
    if not columns.lead:
        rows = region.reshape(b, (*mapped, depth))
        return region.reshape(rows.become(region.emit("MatMul", rows, columns), (*mapped, width)), (*mapped, *kept))
    lead = max(b.lead, columns.lead)
    rows = region.line_up(region.reshape(b, (math.prod(mapped), depth)), lead, 2)
    y = rows.become(region.emit("MatMul", rows, region.line_up(columns, lead, 2)), (math.prod(mapped), width))
    return region.reshape(y, (*mapped, *kept))


@rule("Times")
def times(region: Region, a: Value, b: Value, *, outputRank: int = 1, inferInputRankToMap: int = -1) -> Value:
    if inferInputRankToMap == SUM_OVER_SEQUENCE:
        raise Unsupported("The converter has no Times that sums over the sequence.")
    depth, mapped, kept = axes.contraction(a.shape, b.shape, outputRank)
    return _product(region, b, region.reshape(a, (depth, math.prod(kept))), mapped, kept)


@rule("TransposeTimes")
def transpose_times(region: Region, a: Value, b: Value, *, outputRank: int = 1) -> Value:
    depth, width = math.prod(a.shape[-1:]), math.prod(a.shape[:-1])
    a = region.reshape(a, (width, depth))
    columns = a.become(region.emit("Transpose", a, perm=[*range(a.lead), a.lead + 1, a.lead]), (depth, width))
    return _product(region, b, columns, b.shape[:-1], (width,))


def _placement(placed: Sequence[Window]) -> dict[str, list[int]]:
    """The ONNX attributes of these windows. Pads are always explicit, and never negative."""
    return {
        "kernel_shape": [w.kernel for w in placed],
        "strides": [w.stride for w in placed],
        "pads": [*(max(w.before, 0) for w in placed), *(max(w.after, 0) for w in placed)],
    }


def _skip_leading(region: Region, x: Value, placed: Sequence[Window]) -> Value:
    """Cut off the leading cells that CNTK's windows never read. Unread trailing cells need no cutting."""
    skipped = {axis - len(placed): -w.before for axis, w in enumerate(placed) if w.before < 0}
    if not skipped:
        return x
    starts, ends = list(skipped.values()), [x.shape[axis] for axis in skipped]
    return x.become(region.emit("Slice", x, *map(region.constant, (starts, ends, list(skipped)))))


def _require_kernel(x: Value, op: str) -> None:
    if x.dtype == np.float64:
        raise Unsupported(f"The converter has no float64 form of it: onnxruntime's CPU provider lacks such a {op}.")


@rule("Convolution")
def convolution(region: Region, w: Value, x: Value, **attributes: Any) -> Value:
    if w.lead:
        raise Unsupported("The converter has no convolution whose kernel differs from sample to sample.")
    _require_kernel(x, "Conv")
    layout = windows.convolution_layout(x.shape, w.shape, **attributes)
    placed = layout.windows
    samples, kernel = region.as_batch(x, layout.sample), region.reshape(w, layout.kernel)
    settings = _placement(placed) | {"dilations": [window.dilation for window in placed]}
    if attributes.get("transpose"):
        name = region.emit("ConvTranspose", samples, kernel, **settings)
        reached = [w.size + min(w.before, 0) + min(w.after, 0) for w in placed]
        y = samples.become(name, (layout.kernel[1], *reached))
        y = region.pad(y, [(max(-w.before, 0), max(-w.after, 0)) for w in placed])
    else:
        name = region.emit("Conv", _skip_leading(region, samples, placed), kernel, group=layout.groups, **settings)
        y = samples.become(name, (layout.kernel[0], *(window.count for window in placed)))
    return region.from_batch(y, x, layout.result)


@rule("Pooling")
def pooling(region: Region, x: Value, *, poolingType: int, includePad: bool = False, **attributes: Any) -> Value:
    layout = windows.pooling_layout(x.shape, **attributes)
    placed = layout.windows
    if len(placed) > 3 or any(max(w.before, w.after) >= w.kernel for w in placed):
        raise Unsupported("onnxruntime pools over at most three axes, with less padding than the window is wide.")
    samples = _skip_leading(region, region.as_batch(x, layout.sample), placed)
    if poolingType == windows.MAX_POOLING:
        name = region.emit("MaxPool", samples, **_placement(placed))
    else:
        _require_kernel(x, "AveragePool")
        name = region.emit("AveragePool", samples, count_include_pad=int(includePad), **_placement(placed))
    return region.from_batch(samples.become(name, (layout.sample[0], *(w.count for w in placed))), x, layout.result)


@rule("BatchNormalization")
def batch_normalization(region: Region, x: Value, *statistics: Value, spatial: bool, epsilon: float = 1e-5) -> Value:
    # CNTK keeps the statistics of a float16 layer in float32, and computes in that.
    wide = region.cast(x, statistics[0].dtype)
    samples = region.as_batch(wide, x.shape if spatial and x.shape else (math.prod(x.shape),))
    scale, bias, mean, variance = (region.reshape(values, samples.shape[:1]) for values in statistics[:4])
    if wide.dtype == np.float64:  # The attribute is a float32, which would cost a float64 model its digits.
        variance, epsilon = variance.become(region.emit("Add", variance, region.constant(epsilon, np.float64))), 0.0
    y = samples.become(region.emit("BatchNormalization", samples, scale, bias, mean, variance, epsilon=epsilon))
    return region.cast(region.from_batch(y, x, x.shape), x.dtype)


@rule("Softmax", "LogSoftmax", "Hardmax")
def over_all_static_axes(region: Region, x: Value) -> Value:
    vectors = region.reshape(x, (math.prod(x.shape),))
    return region.reshape(vectors.become(region.emit(region.source.op, vectors, axis=-1)), x.shape)


@rule("ReduceElements")
def reduce_elements(
    region: Region,
    x: Value,
    *,
    reductionOpName: str,
    axis: Axis | None = None,
    axisVec: Sequence[Axis] = (),
    reductionKeepDimensions: bool = True,
) -> Value:
    named = [axis] if axis else axisVec
    along = axes.reduced_axes(named, len(x.shape))
    shape = axes.reduced_shape(x.shape, named, reductionKeepDimensions)
    if reductionOpName in REDUCTIONS:
        if not along:
            return x
        positions = region.constant([x.lead + position for position in along])
        name = region.emit(REDUCTIONS[reductionOpName], x, positions, keepdims=int(reductionKeepDimensions))
        return x.become(name, shape)
    if reductionOpName not in POSITIONS or 1 < len(along) < len(x.shape):
        raise Unsupported(f"The converter has no {reductionOpName} over these axes.")
    rows = x if len(along) == 1 else region.reshape(x, (math.prod(x.shape),))
    position = along[0] if len(along) == 1 else 0
    name = region.emit(POSITIONS[reductionOpName], rows, axis=x.lead + position, keepdims=0)
    index = replace(rows, name=name, shape=rows.shape[:position] + rows.shape[position + 1 :], dtype=np.dtype("int64"))
    return region.reshape(region.cast(index, x.dtype), shape)
