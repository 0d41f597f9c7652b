"""Conversion rules for products, normalisation and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.cntk.convert.builder import FLOAT64, INT64, Region, Value, rule
from nodewise.engine.cntk.convert.indexing import marked
from nodewise.engine.cntk.ops import axes
from nodewise.engine.cntk.ops.layers import NEUTRAL
from nodewise.engine.cntk.v2.dictionary import Axis, reduced_dynamic_axes
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape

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


def _one_hot_indices(region: Region, b: Value, depth: int) -> Value | None:
    """The indices, if the product sums over just the new axis of a OneHot. In a loop's body they are out of reach."""
    context, uid = region.context, region.source.inputs[1]
    maker = context.graph.producers.get(uid)
    if maker is None or maker.op != "OneHot" or context.values.get(uid) != b:
        return None
    indices = context.values[maker.inputs[0]]
    last = axes.static_axis(maker.attributes["onehotAxis"], len(b.shape)) == len(indices.shape)
    return indices if last and b.shape[-1] == depth > 1 else None


def _looked_up(region: Region, table: Value, indices: Value) -> Value:
    """An embedding, without the dense vectors. An index outside the table gives zeros."""
    emit, wanted = region.emit, region.as_type(region.emit("Floor", indices), INT64)
    rows = indices.become(emit("Max", emit("Min", wanted, table.shape[0] - 1), 0))
    real = region.reshape(rows.become(emit("Equal", rows, wanted)), (*rows.shape, *[1] * (len(table.shape) - 1)))
    name = emit("Where", real, emit("Gather", table, rows), region.constant(0, table.dtype))
    return indices.become(name, (*indices.shape, *table.shape[1:]))


@rule("Times")
def times(
    region: Region,
    a: Value,
    b: Value,
    lengths: Value | None = None,
    *,
    outputRank: int = 1,
    inferInputRankToMap: int = -1,
) -> Value:
    """It has `lengths` if it also sums over the sequence."""
    depth, mapped, kept = axes.contraction(a.shape, b.shape, outputRank)
    if lengths is None and not a.lead and (indices := _one_hot_indices(region, b, depth)):
        return _looked_up(region, region.reshape(a, (depth, *kept)), indices)
    y = _product(region, b, region.reshape(a, (depth, math.prod(kept))), mapped, kept)
    return y if lengths is None else replace(y, name=region.reduce("ReduceSum", region.filled(y, lengths), [1]), lead=1)


@rule("TransposeTimes")
def transpose_times(region: Region, a: Value, b: Value, *, outputRank: int = 1) -> Value:
    depth, width = math.prod(a.shape[-1:]), math.prod(a.shape[:-1])
    a = region.reshape(a, (width, depth))
    columns = a.become(region.emit("Transpose", a, perm=[*range(a.lead), a.lead + 1, a.lead]), (depth, width))
    return _product(region, b, columns, b.shape[:-1], (width,))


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
    if region.source.op == "Hardmax" and x.dtype == FLOAT64:  # onnxruntime has none in float64.
        name = marked(region, region.emit("ArgMax", vectors, axis=-1, keepdims=0), region.size(vectors, -1), x.dtype)
    else:
        name = region.emit(region.source.op, vectors, axis=-1)
    return region.reshape(vectors.become(name), x.shape)


@rule("ReduceElements")
def reduce_elements(
    region: Region,
    x: Value,
    lengths: Value | None = None,
    *,
    reductionOpName: str,
    axis: Axis | None = None,
    axisVec: Sequence[Axis] = (),
    reductionKeepDimensions: bool = True,
) -> Value:
    named = [axis] if axis else axisVec
    if reductionOpName not in NEUTRAL:
        raise Unsupported(f"The converter has no reduction {reductionOpName}.")
    across = sorted(reduced_dynamic_axes(named, x.lead))
    along = [*across, *(x.lead + position for position in axes.reduced_axes(named, len(x.shape)))]
    y = Value("", x.lead - len(across), axes.reduced_shape(x.shape, named, reductionKeepDimensions), x.dtype)
    if lengths is not None:
        x = region.filled(x, lengths, NEUTRAL[reductionOpName])
    if reductionOpName in POSITIONS:
        index = y.become(
            _position(region, x, POSITIONS[reductionOpName], along), axes.reduced_shape(x.shape, named, False)
        )
        return region.reshape(region.cast(replace(index, dtype=INT64), x.dtype), y.shape)
    if not along:
        return x
    among_gaps = lengths is not None and reductionOpName == "Mean"
    name = region.reduce("ReduceSum" if among_gaps else REDUCTIONS[reductionOpName], x, along, reductionKeepDimensions)
    if across and reductionKeepDimensions:  # A dynamic axis is never kept.
        name = region.emit("Squeeze", name, across)
    if lengths is None or not among_gaps:
        return y.become(name)
    steps = region.line_up(lengths, 1, len(y.shape)).name if y.lead else region.reduce("ReduceSum", lengths, [0])
    for position in along[len(across) :]:
        steps = region.emit("Mul", steps, region.size(x, position))
    return y.become(region.emit("Div", name, region.as_type(steps, x.dtype)))


def _position(region: Region, x: Value, op: str, along: Sequence[int]) -> str:
    """Over several axes, a position counts their cells in C order."""
    if len(along) == 1:
        return region.emit(op, x, axis=along[0], keepdims=0)
    others = [position for position in range(x.lead + len(x.shape)) if position not in along]
    order = [*others, *along]
    moved = x.name if order == sorted(order) else region.emit("Transpose", x, perm=order)
    return region.emit(op, region.emit("Reshape", moved, [*[0] * len(others), -1]), axis=-1, keepdims=0)
