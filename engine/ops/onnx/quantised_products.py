"""Convolutions and matrix products of quantised tensors."""

from typing import Any

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.onnx.linear import matmul
from nodewise.engine.ops.onnx.windows import conv
from nodewise.engine.ops.quantising import accumulated, centred, requantised
from nodewise.engine.ops.registry import Call, Result, op


def per_row(parameter: Array | None, a: Array) -> Array:
    """A scale or zero point of a left operand, laid out to broadcast against that operand and the product."""
    if parameter is None or parameter.size == 1:
        return per_column(parameter)
    return parameter[:, None] if parameter.ndim == 1 and a.ndim > 1 else parameter


def per_column(parameter: Array | None) -> Array:
    return parameter.reshape(()) if parameter is not None and parameter.size == 1 else parameter


def scaled_product(
    xp: ArrayModule, a: Array, a_scale: Array, a_zero: Array | None, b: Array, b_scale: Array, b_zero: Array | None
) -> Result:
    """The real matrix product that two quantised tensors stand for, with the bound of its sum alone."""
    sums = matmul(xp, centred(xp, a, per_row(a_zero, a)), centred(xp, b, per_column(b_zero)))
    scale, bound = per_row(a_scale, a) * per_column(b_scale), sums.bound
    if a.dtype.kind != "f" and b.dtype.kind != "f":
        return Result(sums.value * scale)
    assert bound is not None
    return Result(sums.value * scale, lambda p: bound(p) * abs(scale))


def _convolved(xp: ArrayModule, x: Array, x_zero: Array | None, w: Array, w_zero: Array | None, **window: Any) -> Array:
    """Centring comes first, so that padding stands for zero."""
    w_zero = None if w_zero is None else w_zero.reshape(-1, *[1] * (w.ndim - 1))
    return conv(xp, centred(xp, x, per_column(x_zero)), centred(xp, w, w_zero), **window).value


@op("ConvInteger", since=10)
def conv_integer(
    xp: ArrayModule, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **window: Any
) -> Result:
    return accumulated(xp, _convolved(xp, x, x_zero, w, w_zero, **window))


@op("QLinearConv", since=10)
def qlinear_conv(
    xp: ArrayModule,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    call: Call,
    **window: Any,
) -> Result:
    per_map = (-1, *[1] * (x.ndim - 2))
    sums = _convolved(xp, x, x_zero, w, w_zero, **window)
    if bias is not None:
        sums = sums + bias.reshape(per_map)
    return requantised(xp, Result(sums * (x_scale * w_scale).reshape(per_map)), y_scale, y_zero, call.types[7])


@op("QLinearMatMul", since=10)
def qlinear_matmul(
    xp: ArrayModule,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    call: Call,
) -> Result:
    return requantised(xp, scaled_product(xp, a, a_scale, a_zero, b, b_scale, b_zero), y_scale, y_zero, call.types[7])
