"""onnxruntime's operators from quantised tensors to a quantised tensor.

Each stands for a standard operator between DequantizeLinear and QuantizeLinear, and is held to that.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import rounded, scaled
from nodewise.engine.ops.onnx import quantised_products, quantisers, windows
from nodewise.engine.ops.quantising import RESCALING, as_float32, dequantised, requantised
from nodewise.engine.ops.registry import Call, Latitude, Result, op

DOMAIN = "com.microsoft"

op("QuantizeLinear", domain=DOMAIN)(quantisers.quantize_linear)
op("DequantizeLinear", domain=DOMAIN)(quantisers.dequantize_linear)


def _in_layout(xp: ArrayModule, channels_last: int, x: Array, compute: Callable[[Array], Result]) -> Result:
    """Run an operator that wants channels first on a tensor that may have them last."""
    if not channels_last:
        return compute(x)
    result = compute(xp.moveaxis(x, -1, 1))
    return kernels.rearranged(result, lambda y: xp.moveaxis(xp.broadcast_to(y, result.value.shape), 1, -1))


def _uncentred(xp: ArrayModule, codes: Array, scale: Array, zero: Array | None) -> Array:
    """The size of the terms in a kernel that scales codes and zero point apart."""
    size = abs(codes.astype(xp.float64))
    return abs(scale.reshape(())) * (size if zero is None else size + abs(zero.reshape(()).astype(xp.float64)))


@op("QLinearConv", domain=DOMAIN)
def qlinear_conv(xp: ArrayModule, x: Array, *rest: Array, channels_last: int = 0, call: Call, **window: Any) -> Result:
    return _in_layout(
        xp, channels_last, x, lambda x: quantised_products.qlinear_conv(xp, x, *rest, call=call, **window)
    )


@op("QLinearAdd", domain=DOMAIN)
def qlinear_add(xp: ArrayModule, *inputs: Array, call: Call) -> Result:
    a, b = inputs[:3], inputs[3:6]
    total = dequantised(xp, *a) + dequantised(xp, *b)
    real = scaled(total, lambda: _uncentred(xp, *a) + _uncentred(xp, *b), RESCALING)
    return _output(xp, real, *inputs[6:], call=call)


@op("QLinearMul", domain=DOMAIN)
def qlinear_mul(xp: ArrayModule, *inputs: Array, call: Call) -> Result:
    return _output(xp, Result(dequantised(xp, *inputs[:3]) * dequantised(xp, *inputs[3:6])), *inputs[6:], call=call)


def _output(xp: ArrayModule, real: Result, scale: Array, zero: Array | None = None, *, call: Call) -> Result:
    """The output has the first input's type, since its zero point may be left out."""
    return requantised(xp, real, scale, zero, call.types[0])


@op("QLinearSigmoid", domain=DOMAIN)
def qlinear_sigmoid(xp: ArrayModule, *inputs: Array, call: Call) -> Result:
    return _output(xp, kernels.sigmoid(xp, dequantised(xp, *inputs[:3])), *inputs[3:], call=call)


@op("QLinearLeakyRelu", domain=DOMAIN)
def qlinear_leaky_relu(xp: ArrayModule, *inputs: Array, alpha: float = 0.01, call: Call) -> Result:
    x = dequantised(xp, *inputs[:3])
    return _output(xp, rounded(xp.where(x < 0, alpha * x, x)), *inputs[3:], call=call)


@op("QLinearSoftmax", domain=DOMAIN)
def qlinear_softmax(xp: ArrayModule, *inputs: Array, opset: int, axis: int = -1, call: Call) -> Result:
    x, (scale, zero) = dequantised(xp, *inputs[:3]), inputs[3:]
    axes = (axis % x.ndim,) if opset >= 13 else tuple(range(axis % x.ndim, x.ndim))
    real = kernels.softmax(xp, x, axes)

    def latitude() -> Latitude:
        coarse = real.value * (xp.floor(as_float32(xp, 1 / scale)) * scale).reshape(())
        reason = "onnxruntime cuts the reciprocal of the output's scale to a whole number, which can cost one step."
        return Latitude(coarse != real.value, reason, coarse)

    return _output(xp, replace(real, latitude=latitude), scale, zero, call=call)


@op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(xp: ArrayModule, scale: Array, zero: Array, *triples: Array, axis: int, call: Call) -> Result:
    parts = [dequantised(xp, *triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return requantised(xp, Result(xp.concatenate(parts, axis=axis)), scale, zero, call.types[1])


@op("QLinearWhere", domain=DOMAIN)
def qlinear_where(xp: ArrayModule, condition: Array, *inputs: Array, call: Call) -> Result:
    chosen = xp.where(condition, dequantised(xp, *inputs[:3]), dequantised(xp, *inputs[3:6]))
    return requantised(xp, Result(chosen), inputs[6], inputs[7], call.types[1])


@op("QLinearAveragePool", domain=DOMAIN)
def qlinear_average_pool(
    xp: ArrayModule, x: Array, *inputs: Array, channels_last: int = 0, call: Call, **window: Any
) -> Result:
    def compute(codes: Array) -> Result:
        real = windows.average_pool(xp, dequantised(xp, codes, *inputs[:2]), **window)
        return _output(xp, real, *inputs[2:], call=call)

    return _in_layout(xp, channels_last, x, compute)


@op("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(xp: ArrayModule, *inputs: Array, channels_last: int = 0, call: Call) -> Result:
    x = dequantised(xp, *inputs[:3])
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    # The codes are added as integers, so the sum does not round.
    return _output(xp, Result(x.mean(axis=axes, keepdims=True)), *inputs[3:], call=call)


@op("NhwcMaxPool", domain=DOMAIN, widen=False)
def nhwc_max_pool(xp: ArrayModule, x: Array, **window: Any) -> Result:
    return _in_layout(xp, 1, x, lambda x: windows.max_pool(xp, x, **window))
