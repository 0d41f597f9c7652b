"""onnxruntime's operators on weights of a few bits, quantised in blocks."""

from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, dot_bound, rounded
from nodewise.engine.ops.onnx.packing import fields
from nodewise.engine.ops.quantising import RESCALING, SINGLE, centred
from nodewise.engine.ops.registry import Call, Latitude, Result, op

DOMAIN = "com.microsoft"
# What accuracy_level lets a kernel turn A into.
NARROW_LEVELS = {2: np.dtype(np.float16), 3: np.dtype(ml_dtypes.bfloat16)}
INT8_LEVEL = 4
# The sixteen values of MatMulBnb4's two types: a 4-bit float over 12, and the quantiles of a normal distribution.
FLOAT4 = np.array([sign * value for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]) / 12
NORMAL4 = np.array(
    [
        *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
        *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
    ]
)


def _product(
    xp: ArrayModule, a: Array, weights: Array, bias: Array | None, sizes: Callable[[], Array], narrow_unit: float = 0
) -> Result:
    """`a` times the transpose of dequantised `weights`. `sizes` bounds the terms that each weight is made of."""
    offset = 0.0 if bias is None else bias
    y = kernels.matmul(xp, a, weights.T).value + offset
    summing = dot_bound(
        y, lambda: kernels.norm(xp, a, -1) * kernels.norm(xp, sizes(), 1)[:, 0] + abs(offset), a.shape[-1]
    )

    def bound(p: Precision) -> Array:
        unit = max(p.unit, narrow_unit)
        if unit <= p.sum_unit:
            return summing(p)
        # Each factor is rounded to the narrow type before it is multiplied.
        return summing(p) + (ARITHMETIC * unit) * xp.matmul(abs(a), abs(weights).T)

    return Result(y, bound)


def _through_int8(xp: ArrayModule, a: Array, block_size: int) -> tuple[Array, Array]:
    """`a` with each block rounded to 127ths of its largest value, and the size of a step where that is a near tie."""
    rows, length = a.shape[:-1], a.shape[-1]
    blocks = xp.zeros((*rows, -(-length // block_size), block_size))
    flat = blocks.reshape(*rows, blocks.shape[-2] * block_size)
    flat[..., :length] = a
    step = abs(blocks).max(axis=-1, keepdims=True) / 127
    steps = blocks / xp.where(step > 0, step, 1.0)
    codes = xp.rint(steps)
    movable = 0.5 - abs(steps - codes) <= (RESCALING * SINGLE.unit) * abs(steps)
    return (codes * step).reshape(flat.shape)[..., :length], (movable * step).reshape(flat.shape)[..., :length]


def _through_int8_by_rows(xp: ArrayModule, a: Array) -> tuple[Array, Array]:
    """The same for Arm's KleidiAI kernels, which spread all 256 codes over each row's range, with a zero point."""
    low, high = xp.minimum(a.min(axis=-1, keepdims=True), 0), xp.maximum(a.max(axis=-1, keepdims=True), 0)
    step = xp.where(high > low, (high - low) / 255, 1.0)
    steps, lowest = a / step, xp.rint(low / step)
    codes = xp.rint(steps)
    movable = 0.5 - abs(steps - codes) <= (RESCALING * SINGLE.unit) * abs(steps)
    return xp.clip(codes, lowest, lowest + 255) * step, movable * step


def _or_through_int8(xp: ArrayModule, exact: Result, a: Array, weights: Array, block_size: int) -> Result:
    """Allow two more answers: the product of `a` quantised block by block, or row by row."""

    def bound(p: Precision) -> Array:
        assert exact.bound is not None
        ties = xp.maximum(_through_int8(xp, a, block_size)[1], _through_int8_by_rows(xp, a)[1])
        return exact.bound(p) + xp.matmul(ties, abs(weights).T)

    def latitude() -> list[Latitude]:
        rounded = _through_int8(xp, a, block_size)[0], _through_int8_by_rows(xp, a)[0]
        others = [exact.value + xp.matmul(each - a, weights.T) for each in rounded]
        unheld = xp.broadcast_to(~xp.isfinite(a).all(axis=-1, keepdims=True), exact.value.shape)
        reason = "accuracy_level 4 lets a kernel round its input to 8 bits, or not."
        return [
            *(Latitude(other != exact.value, reason, other) for other in others),
            Latitude(unheld, "accuracy_level 4 lets a kernel round its input to 8 bits, which cannot hold NaN."),
        ]

    return Result(exact.value, bound, latitude=latitude)


def _whole_blocks(
    xp: ArrayModule, b: Array, scales: Array, zeros: Array | None, bits: int
) -> tuple[Array, Callable[[], Array]]:
    """The usual form of `n_bits_weights`, in which each block's scale broadcasts."""
    rows, blocks = scales.shape[:2]
    codes, zero = fields(xp, b.reshape(rows, -1), bits).reshape(rows, blocks, -1).astype(xp.float64), 2.0 ** (bits - 1)
    if zeros is not None:
        zeros = zeros.reshape(rows, -1)
        zero = (zeros if zeros.dtype.kind == "f" else fields(xp, zeros, bits).astype(xp.float64))[:, :blocks, None]

    def scaled(values: Array) -> Array:
        values *= scales
        return values.reshape(rows, -1)

    return scaled(codes - zero), lambda: scaled(codes + abs(zero))


def n_bits_weights(
    xp: ArrayModule,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
) -> tuple[Array, Callable[[], Array]]:
    """The dequantised [N, K] matrix, and the size of each weight's terms: kernels may sum the zero points apart."""
    if g_idx is None and K % block_size == 0 and b.size * 8 == N * K * bits and scales.size * block_size == N * K:
        return _whole_blocks(xp, b, scales.reshape(N, -1, 1), zeros, bits)
    block = xp.arange(K) // block_size if g_idx is None else g_idx[:K]
    codes, scale = fields(xp, b.reshape(N, -1), bits)[:, :K], scales.reshape(N, -1)[:, block]
    if zeros is None:
        zero = 2.0 ** (bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        zero = (zeros if zeros.dtype.kind == "f" else fields(xp, zeros, bits).astype(xp.float64))[:, block]
    return centred(xp, codes, zero) * scale, lambda: (codes.astype(xp.float64) + abs(zero)) * scale


@op("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    xp: ArrayModule,
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Result:
    if weight_prepacked:
        raise Unsupported("The engine cannot read weights that are prepacked for one provider.")
    if not b.size:  # An omitted projection.
        return Result(xp.zeros((*a.shape[:-1], N)) + (0.0 if bias is None else bias))
    weights, sizes = n_bits_weights(xp, b, scales, zeros, g_idx, K=K, N=N, block_size=block_size, bits=bits)
    narrow_unit = precision_of(NARROW_LEVELS[accuracy_level]).unit if accuracy_level in NARROW_LEVELS else 0
    result = _product(xp, a, weights, bias, sizes, narrow_unit)
    return _or_through_int8(xp, result, a, weights, block_size) if accuracy_level == INT8_LEVEL and a.size else result


def bnb4_weights(
    xp: ArrayModule, b: Array, absmax: Array, *, K: int, N: int, block_size: int, quant_type: int
) -> Array:
    codes = xp.stack([b >> 4, b & 15], axis=-1).ravel()[: N * K]
    values = xp.asarray((FLOAT4, NORMAL4)[quant_type])[codes]
    return (values * absmax.ravel()[xp.arange(N * K) // block_size]).reshape(N, K)


@op("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    xp: ArrayModule,
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Result:
    weights = bnb4_weights(xp, b, absmax, K=K, N=N, block_size=block_size, quant_type=quant_type)
    weights = weights if transB else weights.T
    return _product(xp, a, weights, None, lambda: weights)


@op("GatherBlockQuantized", domain=DOMAIN, widen=False)
def gather_block_quantized(
    xp: ArrayModule,
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    call: Call,
) -> Result:
    along, blocked, packed = gather_axis % data.ndim, quantize_axis % data.ndim, call.types[0] == np.uint8
    length = data.shape[along]
    inside = ((indices >= -length) & (indices < length)).ravel()
    chosen = xp.where(inside, indices.ravel(), 0) % length
    # Gathering comes first, since a table of embeddings may be too large to dequantise.
    codes = xp.take(data, chosen, axis=along)
    codes = fields(xp, codes, bits) if packed else codes

    def for_each_code(parameter: Array) -> Array:
        positions = {blocked: xp.arange(codes.shape[blocked]), along: chosen}
        positions[blocked] = positions[blocked] // block_size if block_size else 0 * positions[blocked]
        for axis, position in positions.items():
            parameter = xp.take(parameter, position, axis=axis) if parameter.shape[axis] > 1 else parameter
        return parameter.astype(xp.float64)

    if zeros is None:
        zero = 2.0 ** (bits - 1) if packed else 0.0
    else:
        zero = for_each_code(fields(xp, zeros, bits)[..., : scales.shape[-1]] if packed else zeros)
    y = centred(xp, codes, zero) * for_each_code(scales)
    y = xp.where(inside.reshape(-1, *[1] * (y.ndim - 1 - along)), y, 0.0)
    return replace(rounded(y.reshape(*y.shape[:along], *indices.shape, *y.shape[along + 1 :])), dtype=call.types[2])
