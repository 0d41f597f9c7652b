"""DequantizePacked: the block formats of GGUF files.

Each decoder takes bytes as [blocks, bytes per block] and gives [blocks, elements per block].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.onnx.packing import fields
from nodewise.engine.ops.registry import Result, op

Decoder = Callable[[ArrayModule, Array], Array]

NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# Twice the values of the 4-bit float with two exponent bits. Both of its zeros are positive here.
DOUBLED_FLOAT4 = np.array([sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)])
# These look their values up in tables of up to 2,048 rows, which the engine does not hold.
CODEBOOK_FORMATS = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"}


def _float(xp: ArrayModule, blocks: Array, at: int, dtype: str = "float16") -> Array:
    field = xp.ascontiguousarray(blocks[:, at : at + np.dtype(dtype).itemsize])
    return field.view(dtype).astype(xp.float64)


def _signed(xp: ArrayModule, data: Array) -> Array:
    return data.astype(xp.int8).astype(xp.int64)


def _planes(xp: ArrayModule, data: Array, bits: int, run: int = 1) -> Array:
    """In each run of bytes: the lowest field of every byte, then the next field of every byte, and so on."""
    cut = fields(xp, data, bits).reshape(len(data), -1, run, 8 // bits)
    return cut.transpose(0, 1, 3, 2).reshape(len(data), -1).astype(xp.int64)


def _grouped(xp: ArrayModule, d: Array, scales: Array, codes: Array | int) -> Array:
    """A block of 256 whose groups each have a scale of their own."""
    return xp.repeat(d * scales, 256 // scales.shape[1], axis=1) * codes


def _plain(xp: ArrayModule, blocks: Array, *, bits: int, affine: bool) -> Array:
    codes = _planes(xp, blocks[:, -16:], 4, 16)
    if bits == 5:
        codes = codes + 16 * _planes(xp, blocks[:, -20:-16], 1)
    d = _float(xp, blocks, 0)
    return d * codes + _float(xp, blocks, 2) if affine else d * (codes - 2 ** (bits - 1))


def _q2_k(xp: ArrayModule, blocks: Array) -> Array:
    scales, minima = blocks[:, :16] & 15, blocks[:, :16] >> 4
    raised = _grouped(xp, _float(xp, blocks, 80), scales, _planes(xp, blocks[:, 16:80], 2, 32))
    return raised - _grouped(xp, _float(xp, blocks, 82), minima, 1)


def _q3_k(xp: ArrayModule, blocks: Array) -> Array:
    scales = _planes(xp, blocks[:, 96:104], 4, 8) + 16 * _planes(xp, blocks[:, 104:108], 2, 4) - 32
    codes = _planes(xp, blocks[:, 32:96], 2, 32) + 4 * _planes(xp, blocks[:, :32], 1, 32) - 4
    return _grouped(xp, _float(xp, blocks, 108), scales, codes)


def _q4_k(xp: ArrayModule, blocks: Array, *, fifth_bit: bool) -> Array:
    # Of eight 6-bit numbers, four fill the low bits of a byte. Four are a nibble and the top bits of those bytes.
    scales, minima = (
        xp.concatenate([first & 63, nibbles | (first >> 6 << 4)], axis=1)
        for first, nibbles in ((blocks[:, 4:8], blocks[:, 12:16] & 15), (blocks[:, 8:12], blocks[:, 12:16] >> 4))
    )
    codes = _planes(xp, blocks[:, -128:], 4, 32)
    if fifth_bit:
        codes = codes + 16 * _planes(xp, blocks[:, 16:48], 1, 32)
    return _grouped(xp, _float(xp, blocks, 0), scales, codes) - _grouped(xp, _float(xp, blocks, 2), minima, 1)


def _q6_k(xp: ArrayModule, blocks: Array) -> Array:
    codes = _planes(xp, blocks[:, :128], 4, 64) + 16 * _planes(xp, blocks[:, 128:192], 2, 32) - 32
    return _grouped(xp, _float(xp, blocks, 208), _signed(xp, blocks[:, 192:208]), codes)


def _iq4_xs(xp: ArrayModule, blocks: Array) -> Array:
    scales = _planes(xp, blocks[:, 4:8], 4) + 16 * _planes(xp, blocks[:, 2:4], 2) - 32
    return _grouped(xp, _float(xp, blocks, 0), scales, xp.asarray(NONLINEAR)[_planes(xp, blocks[:, 8:], 4, 16)])


def _tq1_0(xp: ArrayModule, blocks: Array) -> Array:
    # A byte is a fraction of 256, and its codes are that fraction's leading digits in base 3.
    wide = blocks.astype(xp.int64)
    runs = ((wide[:, :32], 5), (wide[:, 32:48], 5), (wide[:, 48:52], 4))
    digits = [run * 3 ** (place + 1) // 256 % 3 for run, places in runs for place in range(places)]
    return _float(xp, blocks, 52) * (xp.concatenate(digits, axis=1) - 1)


def _mxfp4(xp: ArrayModule, blocks: Array) -> Array:
    return (
        xp.exp2(blocks[:, :1].astype(xp.float64) - 128) * xp.asarray(DOUBLED_FLOAT4)[_planes(xp, blocks[:, 1:], 4, 16)]
    )


def _nvfp4(xp: ArrayModule, blocks: Array) -> Array:
    head = blocks[:, :4].astype(xp.int64)
    exponent, mantissa = head >> 3 & 15, head & 7
    scales = xp.where(exponent > 0, mantissa + 8, mantissa) * xp.exp2(xp.maximum(exponent, 1) - 11.0)
    values = xp.asarray(DOUBLED_FLOAT4)[_planes(xp, blocks[:, 4:], 4, 8)]
    return xp.repeat(xp.where(head == 127, 0.0, scales), 16, axis=1) * values


# The elements and the bytes of a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Decoder]] = {
    "q1_0": (128, 18, lambda xp, b: _float(xp, b, 0) * (2 * _planes(xp, b[:, 2:], 1) - 1)),
    "q2_0": (64, 18, lambda xp, b: _float(xp, b, 0) * (_planes(xp, b[:, 2:], 2) - 1)),
    "q4_0": (32, 18, partial(_plain, bits=4, affine=False)),
    "q4_1": (32, 20, partial(_plain, bits=4, affine=True)),
    "q5_0": (32, 22, partial(_plain, bits=5, affine=False)),
    "q5_1": (32, 24, partial(_plain, bits=5, affine=True)),
    "q8_0": (32, 34, lambda xp, b: _float(xp, b, 0) * _signed(xp, b[:, 2:])),
    "q8_1": (32, 36, lambda xp, b: _float(xp, b, 0) * _signed(xp, b[:, 4:])),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_k, fifth_bit=False)),
    "q5_k": (256, 176, partial(_q4_k, fifth_bit=True)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda xp, b: _float(xp, b, 0, "float32") * _signed(xp, b[:, 4:260])),
    "iq4_nl": (32, 18, lambda xp, b: _float(xp, b, 0) * xp.asarray(NONLINEAR)[_planes(xp, b[:, 2:], 4, 16)]),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda xp, b: _float(xp, b, 64) * (_planes(xp, b[:, :64], 2, 32) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@op("DequantizePacked", since=29)
def dequantize_packed(
    xp: ArrayModule, x: Array, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT
) -> Result:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        lacking = "the codebook of" if name in CODEBOOK_FORMATS else "the packed format"
        raise Unsupported(f"The engine does not have {lacking} {format}.")
    elements, size, decode = FORMATS[name]
    if shape[-1] % elements or x.shape != (math.prod(shape) // elements * size,):
        raise ValueError(f"{x.size} bytes in blocks of {size}, each for {elements} values, do not fill {list(shape)}")
    decoded = decode(xp, x.reshape(-1, size)) if x.size else xp.zeros(0)
    # Decoding is in float32, where only its last operation can round. The output's type then rounds once more.
    y = decoded.astype(xp.float32).astype(xp.float64).reshape(tuple(shape))
    return Result(y, lambda p: p.unit * abs(y), tensor_dtype_to_np_dtype(output_dtype))
