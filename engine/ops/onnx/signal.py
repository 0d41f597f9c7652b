"""Fourier transforms, and the windows and filter banks that go with them."""

import math

from numpy.lib.array_utils import normalize_axis_index

from engine.device import Array, ArrayModule
from engine.ops import kernels
from engine.ops.bounds import ARITHMETIC, LIBRARY
from engine.ops.registry import Result, op
from engine.precision import Precision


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
        butterflies = (LIBRARY + 4 * math.log2(length)) * abs(x).sum(axis=-1, keepdims=True)
        # Other lengths than powers of two take angles of up to n half turns, whose roundings add like a random walk.
        angles = ANGLE * length * kernels.norm(xp, abs(x), -1) if length & (length - 1) else 0.0
        return (gain * p.sum_unit) * (butterflies + angles)[..., None] + ARITHMETIC * p.unit * abs(y)

    return Result(y, bound)


ANGLE = 16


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
