"""Linear quantisation and its inverse: per tensor, per axis or in blocks."""

from dataclasses import replace

from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.graph import DType, Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT, rounded
from nodewise.engine.ops.narrow import round_to
from nodewise.engine.ops.quantising import (
    UINT8,
    as_alternative,
    as_float32,
    centred,
    dynamic_grid,
    nearest_code,
    quantised,
    quotient_slack,
)
from nodewise.engine.ops.registry import Call, Latitude, Result, op


def spread(xp: ArrayModule, parameter: Array | None, shape: Shape, axis: int, block_size: int) -> Array:
    """A scale or zero point, laid out to broadcast against a tensor of that shape."""
    if parameter is None:
        return None
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        blocks = -(-shape[axis] // block_size)
        if parameter.ndim != len(shape) or parameter.shape[axis] != blocks:
            raise ValueError(f"blocks of {block_size} need {blocks} scales along axis {axis}")
        return xp.take(parameter, xp.arange(shape[axis]) // block_size, axis=axis)
    axis = 0 if len(shape) == 1 else axis
    if parameter.shape != (shape[axis],):
        raise ValueError(f"axis {axis} needs one scale or {shape[axis]}")
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _chosen(attribute: int, call: Call, like: int) -> DType | None:
    """The type that an attribute names, or else that of an input."""
    if attribute:
        return tensor_dtype_to_np_dtype(attribute)
    return call.types[like] if like < len(call.types) else None


@op("QuantizeLinear", since=10)
def quantize_linear(
    xp: ArrayModule,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    call: Call,
) -> Result:
    dtype = _chosen(output_dtype, call, like=2) or UINT8
    scale, zero = (spread(xp, parameter, x.shape, axis, block_size) for parameter in (scale, zero))
    steps = as_float32(xp, x / scale)
    wide = quantised(xp, steps, lambda: quotient_slack(xp, steps, scale), zero, dtype, bool(saturate))
    division = _chosen(precision, call, like=1)
    if division is None or division.name not in ("float16", "bfloat16"):
        return wide
    narrow = round_to(xp, round_to(xp, x, division) / round_to(xp, scale, division), division)
    codes = nearest_code(xp, narrow, zero, dtype, bool(saturate))
    better = Latitude(xp.ones((), bool), f"A kernel may divide in float32 instead of {division}.", quiet=True)
    return replace(wide, value=codes, latitude=lambda: [*as_alternative(wide, codes, better), *wide.latitudes()])


@op("DequantizeLinear", since=10)
def dequantize_linear(
    xp: ArrayModule,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    call: Call,
) -> Result:
    scale, zero = (spread(xp, parameter, x.shape, axis, block_size) for parameter in (scale, zero))
    # Both factors may round on their way into the output's type, and so does their product.
    return replace(rounded(centred(xp, x, zero) * scale, 2 * ARITHMETIC), dtype=_chosen(output_dtype, call, like=1))


@op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(xp: ArrayModule, x: Array) -> tuple[Result, ...]:
    scale, zero = dynamic_grid(xp, x)
    steps = as_float32(xp, x / scale)
    results = (
        quantised(xp, steps, lambda: quotient_slack(xp, steps, scale), zero, UINT8),
        rounded(scale, QUOTIENT + ARITHMETIC),
        Result(zero),
    )
    if xp.isfinite(scale) & (scale > 0) & (x == x).all():
        return results
    reason = "The input's range gives no finite, positive scale, and the specification does not cover that."
    return tuple(replace(r, latitude=lambda: Latitude(xp.ones((), bool), reason)) for r in results)
