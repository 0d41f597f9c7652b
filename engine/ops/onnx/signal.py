"""Fourier transforms, and the windows and filter banks that go with them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.precision import Precision, is_float
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT
from nodewise.engine.ops.registry import Latitude, Result, op

# A frequency goes to the mel scale and back, maybe in float32, before it is rounded down to a bin.
CORNER_SLACK = 2.0**-20


def _complex(x: Array) -> Array:
    """The numbers whose real, and maybe imaginary, parts lie along the last axis."""
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary one")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transform(xp: ArrayModule, x: Array, length: int, inverse: bool, onesided: bool) -> Result:
    """The transform of the last axis, with the result's parts on a new one."""
    kept = length // 2 + 1 if onesided else length
    x = x[..., : kept if inverse else length]
    if inverse and onesided:
        y = xp.fft.irfft(x, length)[..., None]
    else:
        spectrum = (xp.fft.ifft if inverse else xp.fft.fft)(x, length)[..., :kept]
        y = xp.stack([spectrum.real, spectrum.imag], axis=-1)
    gain = (2 if onesided else 1) / length if inverse else 1

    def bound(p: Precision) -> Array:
        # Every sample reaches every bin through log n butterflies, each with a rounded factor.
        total = abs(x).sum(axis=-1, keepdims=True)
        units, growth = (LIBRARY + 8 * math.log2(length)) * total, 4
        if length & (length - 1):
            # Other lengths than powers of two go through a convolution of up to 4n points, with angles of up to n
            # half turns. Their roundings mostly add like a random walk, but the last turns a whole bin, and with a
            # regular signal a share of the others lean one way.
            turned = kernels.norm(xp, abs(x), -1) + kernels.norm(xp, y, -1)[..., 0] / gain
            units, growth = units + length * (LIBRARY * turned + total), 8 * length
        error = xp.where(growth * total < p.sum_largest, gain * (p.sum_unit * units + length * p.sum_floor), math.inf)
        return error[..., None] + ARITHMETIC * p.unit * abs(y)

    def latitude() -> Latitude:
        lost = ~xp.isfinite(4 * length * abs(x).sum(axis=-1))
        reason = "Which bins an infinity or NaN reaches depends on how the transform is factored."
        return Latitude(xp.broadcast_to(lost[..., None, None], y.shape), reason)

    return Result(y, bound, latitude=latitude)


@op("DFT", since=17)
def dft_17(
    xp: ArrayModule, x: Array, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Result:
    axis = normalize_axis_index(axis, x.ndim)
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    signal = xp.moveaxis(_complex(x), axis, -1)
    result = _transform(xp, signal, default if length is None else length.item(), bool(inverse), bool(onesided))
    return kernels.rearranged(result, lambda y: xp.moveaxis(y, -2, axis))


@op("DFT", since=20)
def dft(
    xp: ArrayModule,
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Result:
    return dft_17(xp, x, length, axis=-2 if axis is None else axis.item(), inverse=inverse, onesided=onesided)


@op("STFT", since=17)
def stft(
    xp: ArrayModule,
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Result:
    signal = x if x.ndim == 2 else _complex(x)  # PyTorch's exports leave out a real signal's last axis.
    size = length.item() if length is not None else signal.shape[1] if window is None else len(window)
    frames = signal[:, xp.arange(0, signal.shape[1] - size + 1, step.item())[:, None] + xp.arange(size)]
    return _transform(xp, frames if window is None else frames * window, size, False, bool(onesided))


def _typed(xp: ArrayModule, y: Array, output_datatype: int, units: float) -> Result:
    """Weights of up to 1 in the chosen type. The specification computes them in float32, whatever that type is."""
    dtype, slack = tensor_dtype_to_np_dtype(output_datatype), units * float(np.finfo(np.float32).epsneg)
    if is_float(dtype):
        return Result(y, lambda p: slack + ARITHMETIC * p.unit * abs(y), dtype)
    cast = (y + slack).astype(dtype)
    reason = "A weight within rounding of 1 may be cast to 0 or 1."
    return Result(cast, latitude=lambda: Latitude(abs(y - 1) < slack, reason, xp.zeros_like(cast), quiet=True))


def _cosine_sum(xp: ArrayModule, size: Array, weights: Sequence[float], periodic: int, output_datatype: int) -> Result:
    count = size.item()
    period = count if periodic else count - 1
    angles = 2 * math.pi * xp.arange(count) / max(period, 1)
    y = sum(weight * xp.cos(order * angles) for order, weight in enumerate(weights))
    # The angle reaches 2 pi, where its few roundings are worth as much as the cosine's own error.
    result = _typed(xp, y, output_datatype, 2 * LIBRARY * sum(map(abs, weights)))
    if period:
        return result
    reason = "The formula for a symmetric window of one point divides zero by zero."
    return replace(result, latitude=lambda: Latitude(xp.ones(count, dtype=bool), reason))


@op("HannWindow", since=17)
def hann_window(xp: ArrayModule, size: Array, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT) -> Result:
    return _cosine_sum(xp, size, (0.5, -0.5), periodic, output_datatype)


@op("BlackmanWindow", since=17)
def blackman_window(
    xp: ArrayModule, size: Array, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT
) -> Result:
    return _cosine_sum(xp, size, (0.42, -0.5, 0.08), periodic, output_datatype)


@op("HammingWindow", since=17)
def hamming_window_17(
    xp: ArrayModule, size: Array, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT
) -> Result:
    return _cosine_sum(xp, size, (25 / 46, -21 / 46), periodic, output_datatype)


@op("HammingWindow", since=29)
def hamming_window(
    xp: ArrayModule,
    size: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = TensorProto.FLOAT,
) -> Result:
    return _cosine_sum(xp, size, (alpha, -beta), periodic, output_datatype)


@op("MelWeightMatrix", since=17, host=True)
def mel_weight_matrix(
    xp: ArrayModule,
    bands: Array,
    length: Array,
    rate: Array,
    lower: Array,
    upper: Array,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Result:
    """The specification's text leaves the corners open. These are the ones that its conformance case has."""
    low, high = (math.log1p(edge.item() / 700) for edge in (lower, upper))
    hertz = 700 * np.expm1(np.linspace(low, high, bands.item() + 2, endpoint=False))
    corners = (length.item() + 1) * hertz / rate.item()
    bins = np.arange(length.item() // 2 + 1)[:, None]

    def triangles(corners: Array) -> Result:
        left, peak, right = np.floor(corners[:-2]), np.floor(corners[1:-1]), np.floor(corners[2:])
        sides = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
        return _typed(np, np.where(bins == peak, 1.0, np.maximum(sides, 0.0)), output_datatype, QUOTIENT)

    def latitude() -> list[Latitude]:
        reason = "A corner lies within rounding of a bin's edge."
        others = (triangles(corners * (1 + side * CORNER_SLACK)).value for side in (-1, 1))
        return [Latitude(other != result.value, reason, other, quiet=True) for other in others]

    result = triangles(corners)
    return replace(result, latitude=latitude)
