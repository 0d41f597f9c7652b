"""Products and activations that onnxruntime's graph optimiser has fused."""

import math
from collections.abc import Sequence
from typing import Any

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import attention, fusion, kernels
from nodewise.engine.ops.registry import Call, Result, op

DOMAIN = "com.microsoft"
# What FusedConv's `activation_params` stand for.
PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _activated(xp: ArrayModule, call: Call, x: Result, name: str, *inputs: Array, **attributes: Any) -> Result:
    if not name:
        return x
    return fusion.through(xp, lambda z: fusion.standard(xp, call, name, z, *inputs, **attributes), x)


@op("FusedConv", domain=DOMAIN)
def fused_conv(
    xp: ArrayModule,
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    call: Call,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Result:
    y = fusion.onto(z, fusion.standard(xp, call, "Conv", x, w, b, **geometry), math.prod(w.shape[1:]))
    if activation == "Clip":
        return _activated(xp, call, y, activation, *(xp.asarray(limit) for limit in activation_params))
    parameters = dict(zip(PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(xp, call, y, activation, **parameters)


@op("FusedGemm", domain=DOMAIN)
def fused_gemm(xp: ArrayModule, *operands: Array, call: Call, activation: str = "", **attributes: Any) -> Result:
    own = {key: value for key, value in attributes.items() if not key.startswith("activation_")}
    parameters = {key.removeprefix("activation_"): value for key, value in attributes.items() if key not in own}
    return _activated(xp, call, fusion.standard(xp, call, "Gemm", *operands, **own), activation, **parameters)


def _operand(xp: ArrayModule, x: Array, transposed: int, batch_transposed: int) -> Array:
    if x.ndim < 2:  # A vector has no orientation.
        return x
    x = xp.moveaxis(x, 0, -2) if batch_transposed else x
    return xp.swapaxes(x, -1, -2) if transposed else x


@op("FusedMatMul", domain=DOMAIN)
@op("TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    xp: ArrayModule,
    a: Array,
    b: Array,
    *,
    call: Call,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Result:
    a, b = _operand(xp, a, transA, transBatchA), _operand(xp, b, transB, transBatchB)
    return fusion.multiply(fusion.standard(xp, call, "MatMul", a, b), Result(alpha))


@op("Gelu", domain=DOMAIN)
@op("BiasGelu", domain=DOMAIN)
def bias_gelu(xp: ArrayModule, x: Array, bias: Array | None = None, *, call: Call) -> Result:
    return _activated(xp, call, fusion.add(x, bias), "Gelu")


@op("FastGelu", domain=DOMAIN)
def fast_gelu(xp: ArrayModule, x: Array, bias: Array | None = None, *, call: Call) -> Result:
    return _activated(xp, call, fusion.add(x, bias), "Gelu", approximate="tanh")


@op("QuickGelu", domain=DOMAIN)
def quick_gelu(xp: ArrayModule, x: Array, *, alpha: float = 1.702) -> Result:
    return fusion.swish(xp, Result(x), alpha)


@op("ScaledSiLU", domain=DOMAIN)
def scaled_silu(xp: ArrayModule, x: Array, scale: Array | None = None, *, alpha: float = 1.0) -> Result:
    return fusion.swish(xp, fusion.multiply(Result(x), Result(alpha if scale is None else scale.reshape(()))))


@op("GatedAdd", domain=DOMAIN)
def gated_add(xp: ArrayModule, x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Result:
    if gate_weight is not None:
        raise Unsupported("The engine's GatedAdd has no projected gate.")
    return fusion.add(x, fusion.multiply(Result(y), Result(gate)))


@op("BiasSoftmax", domain=DOMAIN)
def bias_softmax(xp: ArrayModule, x: Array, bias: Array, *, is_inner_broadcast: int, axis: int = 1) -> Result:
    width = math.prod(x.shape[axis:])
    biases = bias.size // width
    # Each row of the bias serves neighbouring rows of x, or rows that lie a whole bias apart.
    rows, bias = (
        (x.reshape(biases, -1, width), bias.reshape(biases, 1, width))
        if is_inner_broadcast
        else (x.reshape(-1, biases, width), bias.reshape(biases, width))
    )
    return fusion.moved(xp, attention.softmax(xp, fusion.add(rows, bias)).result(), lambda y: y.reshape(x.shape))


@op("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(
    xp: ArrayModule, a: Array, bias: Array, scale: Array, b: Array | None = None, *, call: Call
) -> list[Result]:
    decay = fusion.multiply(_activated(xp, call, fusion.add(a, bias), "Softplus"), Result(scale))
    return [decay] if b is None else [decay, kernels.sigmoid(xp, b)]
