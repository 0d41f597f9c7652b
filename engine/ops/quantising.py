"""Rounding to a quantised type, which every quantised operator ends with."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from engine.device import Array, ArrayModule, storable
from engine.errors import Unsupported
from engine.graph import DType
from engine.ops.bounds import QUOTIENT
from engine.ops.registry import Latitude, Result
from engine.precision import is_float, precision_of

FLOAT32, UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# Quantised kernels apply their scales in float32, whatever the types of their inputs.
SINGLE = precision_of(FLOAT32)

ON_BOUNDARY = "A value lies within rounding of the boundary between two quantised steps, so it may go to either."


def centred(xp: ArrayModule, codes: Array, zero: Array | None) -> Array:
    """Codes less their zero point. float64 holds them, and sums of their products, exactly."""
    wide = codes.astype(xp.float64)
    return wide if zero is None else wide - zero


def as_float32(xp: ArrayModule, x: Array) -> Array:
    return x.astype(xp.float32).astype(xp.float64)


def nearest_code(xp: ArrayModule, steps: Array, zero: Array | None, dtype: DType, saturate: bool = True) -> Array:
    """The code of a value that is `steps` times the scale. It never falls as `steps` grows."""
    if is_float(dtype):
        raise Unsupported(f"The engine cannot quantise to {dtype.name}.")
    limits = ml_dtypes.iinfo(dtype)
    whole = xp.rint(steps) if zero is None else xp.rint(steps) + zero
    whole = xp.clip(xp.where(whole == whole, whole, 0.0), int(limits.min), int(limits.max))
    return whole.astype(storable(np.zeros(0, dtype)).dtype)


def either_code(xp: ArrayModule, steps: Array, codes: Array, other: Array, dtype: DType, reason: str) -> Latitude:
    """Allow `other` beside `codes`, and anything for a NaN that the type cannot hold."""
    undefined = xp.isnan(steps)
    if not is_float(dtype) and undefined.any():
        return Latitude(undefined | (other != codes), f"The specification does not say what NaN becomes in {dtype}.")
    return Latitude((other != codes) & ~undefined, reason, other)


def quantised(
    xp: ArrayModule, steps: Array, slack: Callable[[], Array], zero: Array | None, dtype: DType, saturate: bool = True
) -> Result:
    """Round `steps`, which an honest kernel has computed to within `slack`."""
    codes = nearest_code(xp, steps, zero, dtype, saturate)

    def latitude() -> Latitude:
        reach = xp.where(xp.isfinite(steps), slack(), 0.0)
        low, high = (nearest_code(xp, end, zero, dtype, saturate) for end in (steps - reach, steps + reach))
        return either_code(xp, steps, codes, xp.where(low == codes, high, low), dtype, ON_BOUNDARY)

    return Result(codes, dtype=dtype, latitude=latitude)


def quotient_slack(xp: ArrayModule, steps: Array, scale: Array) -> Array:
    """Dividing by a power of two rounds nothing, so there even an exact tie has one answer: the even one."""
    return abs(steps) * xp.where(abs(xp.frexp(scale)[0]) == 0.5, 0.0, QUOTIENT * SINGLE.unit)


def dynamic_grid(xp: ArrayModule, x: Array) -> tuple[Array, Array]:
    """The scale and zero point that spread uint8 over the range of `x` and zero.

    The specification gives them as float32 operations. Those are followed to the bit, because a symmetric range puts
    the zero point on a tie, and every code moves with it.
    """
    ends = xp.stack([x.min(), x.max()]) if x.size else xp.zeros(2)
    low, high = as_float32(xp, xp.minimum(ends[0], 0.0)), as_float32(xp, xp.maximum(ends[1], 0.0))
    scale = xp.where(high == low, 1.0, as_float32(xp, as_float32(xp, high - low) / 255))
    return scale, nearest_code(xp, as_float32(xp, -low / scale), None, UINT8)
