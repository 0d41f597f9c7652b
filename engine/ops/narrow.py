"""Rounding to the types that neither array module computes in: bfloat16, and those of 8 bits or fewer."""

import math
from functools import cache

import ml_dtypes
import numpy as np

from nodewise.engine.arrays.device import storage_type
from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.values import Array, ArrayModule

POWERS_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)


def integer_limits(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def wrap_to(xp: ArrayModule, x: Array, dtype: DType) -> Array:
    """Integers cut to the low bits that an integer type has, in the type in which the engine holds it."""
    held = x.astype(storage_type(dtype))
    if held.dtype == dtype:
        return held
    low, high = integer_limits(dtype)
    return ((held - low) & (high - low)) + low


@cache
def _beyond_range(dtype: DType) -> float:
    """What a type makes of too large a number: infinity, NaN, or its largest number if it has neither."""
    return float(np.array(math.inf, np.float32).astype(dtype))


@cache
def _signs_zero(dtype: DType) -> bool:
    return bool(np.signbit(np.array(-0.0, np.float32).astype(dtype).astype(np.float32)))


def has_nan(dtype: DType) -> bool:
    return not math.isfinite(_beyond_range(dtype))


def round_to(xp: ArrayModule, x: Array, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` rounded once to any float type, to nearest with ties to even, and given back in float64.

    As in Cast, `saturate` concerns only the 8-bit types, and `round_mode` only float8e8m0.
    """
    x = x.astype(xp.float64, copy=False)
    if dtype == np.float64:
        return x
    if dtype == POWERS_OF_TWO:
        return _power_of_two(xp, abs(x), saturate, round_mode)
    info = ml_dtypes.finfo(dtype)
    last_place = xp.maximum(xp.frexp(x)[1] - 1, info.minexp) - info.nmant
    y = xp.ldexp(xp.rint(xp.ldexp(x, -last_place)), last_place)
    beyond = float(info.max) if saturate and info.bits <= 8 else _beyond_range(dtype)
    y = xp.where(abs(y) > float(info.max), xp.copysign(beyond, y), y)
    if not has_nan(dtype):
        y = xp.where(xp.isnan(y), -0.0, y)
    return y if _signs_zero(dtype) else y + 0.0


def _power_of_two(xp: ArrayModule, x: Array, saturate: bool, round_mode: str) -> Array:
    fraction, exponent = xp.frexp(x)
    rises = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction > 1}
    if round_mode not in rises:
        raise ValueError(f'round_mode is "{round_mode}", which is none of up, down and nearest')
    y = xp.where(xp.isfinite(x) & (x > 0), xp.ldexp(xp.where(rises[round_mode], 1.0, 0.5), exponent), x)
    low, high = 2.0**-127, 2.0**127
    return xp.clip(y, low, high) if saturate else xp.where((x < low) | (x > high), math.nan, y)
