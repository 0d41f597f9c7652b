"""CNTK's primitives that combine many values: products, windows, normalisation and reductions."""

import math
from collections.abc import Sequence
from typing import Any

from nodewise.engine.arrays.sequences import filled
from nodewise.engine.cntk.ops import axes, windows
from nodewise.engine.cntk.ops.operands import primitive, split_shape, with_static
from nodewise.engine.cntk.v2.dictionary import SUM_OVER_SEQUENCE, Axis, reduced_dynamic_axes
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels, sliding
from nodewise.engine.ops.registry import Call, Result

# What a reduction may be given in the gaps without noticing.
NEUTRAL = {"Sum": 0, "Mean": 0, "Prod": 1} | dict.fromkeys(("Max", "Argmax", "LogSum"), -math.inf)
NEUTRAL |= dict.fromkeys(("Min", "Argmin"), math.inf)


def _reshaped(result: Result, shape: Shape) -> Result:
    return kernels.rearranged(result, lambda y: y.reshape(shape))


def _product(xp: ArrayModule, rows: Array, columns: Array, static: Shape, call: Call) -> Result:
    if call.node.dynamic_ranks[0] == 0:
        columns = columns.reshape(columns.shape[-2:])
    result = kernels.matmul(xp, rows, columns)
    return _reshaped(result, (*result.value.shape[:-2], *static))


@primitive("Times")
def times(
    xp: ArrayModule,
    a: Array,
    b: Array,
    lengths: Array | None = None,
    *,
    outputRank: int = 1,
    inferInputRankToMap: int = -1,
    call: Call,
) -> Result:
    depth, mapped, kept = axes.contraction(split_shape(call, 0, a)[1], split_shape(call, 1, b)[1], outputRank)
    rows, columns = (
        with_static(call, 1, b, (math.prod(mapped), depth)),
        with_static(call, 0, a, (depth, math.prod(kept))),
    )
    if inferInputRankToMap == SUM_OVER_SEQUENCE and lengths is not None:  # The steps lengthen the sum.
        grid = len(lengths), max(rows.shape[1], columns.shape[1])
        rows, columns = (filled(xp, xp.broadcast_to(x, (*grid, *x.shape[2:])), lengths) for x in (rows, columns))
        rows = xp.swapaxes(rows, 1, 2).reshape(grid[0], -1, grid[1] * depth)
        result = kernels.matmul(xp, rows, columns.reshape(grid[0], grid[1] * depth, -1))
        return _reshaped(result, (grid[0], *mapped, *kept))
    return _product(xp, rows, columns, (*mapped, *kept), call)


@primitive("TransposeTimes")
def transpose_times(xp: ArrayModule, a: Array, b: Array, *, outputRank: int = 1, call: Call) -> Result:
    (*kept, depth), (*mapped, _) = split_shape(call, 0, a)[1] or (1,), split_shape(call, 1, b)[1] or (1,)
    columns = xp.swapaxes(with_static(call, 0, a, (math.prod(kept), depth)), -1, -2)
    return _product(xp, with_static(call, 1, b, (math.prod(mapped), depth)), columns, (*mapped, math.prod(kept)), call)


@primitive("Convolution")
def convolution(xp: ArrayModule, w: Array, x: Array, *, call: Call, **attributes: Any) -> Result:
    if call.node.dynamic_ranks[0]:
        raise Unsupported("The engine has no CNTK convolution whose kernel differs from sample to sample.")
    dynamic, shape = split_shape(call, 1, x)
    layout = windows.convolution_layout(shape, w.shape, **attributes)
    convolve = sliding.convolve_transposed if attributes.get("transpose") else sliding.convolve
    samples = x.reshape(math.prod(dynamic), *layout.sample)
    result = convolve(xp, samples, w.reshape(layout.kernel), None, layout.windows, layout.groups)
    return _reshaped(result, (*dynamic, *layout.result))


@primitive("Pooling")
def pooling(
    xp: ArrayModule, x: Array, *, poolingType: int, includePad: bool = False, call: Call, **attributes: Any
) -> Result:
    dynamic, shape = split_shape(call, 0, x)
    layout = windows.pooling_layout(shape, **attributes)
    samples = x.reshape(*dynamic, *layout.sample)
    if poolingType == windows.MAX_POOLING:
        result = Result(sliding.max_pool(xp, samples, layout.windows))
    else:
        whole = math.prod(window.kernel for window in layout.windows)
        divisor = whole if includePad else sliding.cells_inside(xp, layout.windows)
        result = sliding.average_pool(xp, samples, layout.windows, divisor)
    return _reshaped(result, (*dynamic, *layout.result))


@primitive("BatchNormalization")
def batch_normalization(
    xp: ArrayModule, x: Array, *statistics: Array, spatial: bool, epsilon: float = 1e-5, call: Call
) -> Result:
    _, shape = split_shape(call, 0, x)
    each = (-1, *[1] * (len(shape) - 1)) if spatial else shape
    scale, bias, mean, variance = (values.reshape(each) for values in statistics[:4])  # A count may follow.
    return kernels.normalise(xp, x, scale, bias, mean, variance + epsilon)


def _as_vectors(x: Array, call: Call) -> Array:
    """Softmax and its kin span all static axes together."""
    dynamic, shape = split_shape(call, 0, x)
    return x.reshape(*dynamic, math.prod(shape))


@primitive("Softmax")
def softmax(xp: ArrayModule, x: Array, *, call: Call) -> Result:
    return _reshaped(kernels.softmax(xp, _as_vectors(x, call), (-1,)), x.shape)


@primitive("LogSoftmax")
def log_softmax(xp: ArrayModule, x: Array, *, call: Call) -> Result:
    return _reshaped(kernels.log_softmax(xp, _as_vectors(x, call), (-1,)), x.shape)


@primitive("Hardmax", widen=False)
def hardmax(xp: ArrayModule, x: Array, *, call: Call) -> Array:
    return kernels.hardmax(xp, _as_vectors(x, call)).reshape(x.shape)


@primitive("ReduceElements")
def reduce_elements(
    xp: ArrayModule,
    x: Array,
    lengths: Array | None = None,
    *,
    reductionOpName: str,
    axis: Axis | None = None,
    axisVec: Sequence[Axis] = (),
    reductionKeepDimensions: bool = True,
    call: Call,
) -> Result:
    dynamic, shape = split_shape(call, 0, x)
    named = [axis] if axis else axisVec
    if reductionOpName not in NEUTRAL:
        raise Unsupported(f"The engine has no CNTK reduction {reductionOpName}.")
    across = sorted(reduced_dynamic_axes(named, len(dynamic)))
    along = [*across, *(len(dynamic) + position for position in axes.reduced_axes(named, len(shape)))]
    count = kernels.extent(x, along)
    if lengths is not None:
        x = filled(xp, x, lengths, NEUTRAL[reductionOpName])
        steps = lengths.sum() if 0 in across else xp.repeat(lengths, x[0].size // count)
        count = steps * kernels.extent(x, along[len(across) :])
    others = [position for position in range(x.ndim) if position not in along]
    rows = x.transpose((*others, *along)).reshape(kernels.extent(x, others), kernels.extent(x, along))
    match reductionOpName:
        case "Sum" | "Mean":
            result = kernels.total(xp, rows, (1,), False, divisor=count if reductionOpName == "Mean" else 1)
        case "LogSum":
            result = kernels.log_sum_exp(xp, rows, (1,), False)
        case "Prod":
            result = kernels.product(xp, rows, (1,), False)
        case _:
            result = Result(getattr(xp, reductionOpName.lower())(rows, axis=1).astype(x.dtype))
    kept = dynamic[: len(dynamic) - len(across)]
    return _reshaped(result, (*kept, *axes.reduced_shape(shape, named, reductionKeepDimensions)))
