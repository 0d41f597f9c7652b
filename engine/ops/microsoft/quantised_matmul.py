"""onnxruntime's matrix products of 8-bit tensors. The sums are exact, and only the scaling rounds."""

from dataclasses import replace

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import scaled
from nodewise.engine.ops.onnx.linear import matmul
from nodewise.engine.ops.onnx.quantised_products import per_column, scaled_product
from nodewise.engine.ops.onnx.quantisers import dynamic_quantize_linear
from nodewise.engine.ops.quantising import RESCALING, centred, requantised
from nodewise.engine.ops.registry import Call, Result, Saturation, op

DOMAIN = "com.microsoft"


@op("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    xp: ArrayModule,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Result:
    product = scaled_product(xp, a, a_scale, a_zero, b, b_scale, b_zero).value
    if bias is None:
        return scaled(product, lambda: abs(product), RESCALING)
    return scaled(product + bias, lambda: abs(product) + abs(bias), RESCALING)


@op("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    xp: ArrayModule, a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Result:
    codes, scale, zero = dynamic_quantize_linear(xp, a)
    result = matmul_integer_to_float(xp, codes.value, b, scale.value, b_scale, zero.value, b_zero, bias)

    def bound(p: Precision) -> Array:
        assert result.bound is not None
        # Each element of A that lies on a boundary may go one step the other way, unseen.
        movable = [near.where for near in codes.latitudes() if near.other is not None]
        if not movable:
            return result.bound(p)
        moves = matmul(xp, sum(movable, xp.zeros(a.shape)), abs(centred(xp, b, per_column(b_zero)))).value
        return result.bound(p) + moves * abs(scale.value * per_column(b_scale))

    def unrounded(_: Saturation) -> Array:
        return matmul_integer_to_float(xp, a, b, xp.ones(()), b_scale, None, b_zero, bias).value

    # The scale has a latitude only when A's range is not finite, and then so has the product.
    return replace(result, bound=bound, latitude=scale.latitude, unrounded=unrounded)


@op("QGemm", domain=DOMAIN)
def quantised_gemm(
    xp: ArrayModule,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    call: Call,
) -> Result:
    a_scale = alpha * a_scale
    y = scaled_product(xp, a.T if transA else a, a_scale, a_zero, b.T if transB else b, b_scale, b_zero).value
    if c is not None:
        y = y + c * (a_scale * b_scale)
    if y_scale is None:
        return scaled(y, lambda: abs(y), RESCALING)
    return requantised(xp, Result(y), y_scale, y_zero, call.types[0 if y_zero is None else 8])


@op("MatMulInteger16", domain=DOMAIN)
def matmul_integer16(xp: ArrayModule, a: Array, b: Array) -> Array:
    sums = matmul(xp, a.astype(xp.int64), b.astype(xp.int64)).value
    return sums.astype(xp.uint32 if a.dtype.kind == b.dtype.kind == "u" else xp.int32)
