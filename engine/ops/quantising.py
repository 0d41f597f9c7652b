"""Rounding to a quantised type, which every quantised operator ends with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import storage_type
from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT
from nodewise.engine.ops.narrow import has_nan, integer_limits, round_to
from nodewise.engine.ops.registry import Latitude, Result, Saturation

FLOAT32, UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# Quantised kernels apply their scales in float32, whatever the types of their inputs.
SINGLE = precision_of(FLOAT32)
# An exact sum becomes a float and meets up to three scales, one of them a divisor.
RESCALING = QUOTIENT + ARITHMETIC

ON_BOUNDARY = "A value lies within rounding of the boundary between two quantised steps, so it may go to either."


def centred(xp: ArrayModule, codes: Array, zero: Array | None) -> Array:
    """Codes less their zero point. float64 holds them, and sums of their products, exactly."""
    wide = codes.astype(xp.float64)
    return wide if zero is None else wide - zero


def accumulated(xp: ArrayModule, sums: Array) -> Result:
    """Sums of products of codes, in the int32 that kernels add them in."""
    return Result(sums.astype(xp.int64).astype(xp.int32), unrounded=lambda _: sums)


def as_float32(xp: ArrayModule, x: Array) -> Array:
    return x.astype(xp.float32).astype(xp.float64)


def nearest_code(xp: ArrayModule, steps: Array, zero: Array | None, dtype: DType, saturate: bool = True) -> Array:
    """The code of a value that is `steps` times the scale."""
    if is_float(dtype):
        return round_to(
            xp, steps if zero is None else xp.where(zero == 0, steps, steps + zero), dtype, saturate=saturate
        )
    whole = xp.rint(steps) if zero is None else xp.rint(steps) + zero
    return xp.clip(xp.where(xp.isnan(whole), 0.0, whole), *integer_limits(dtype)).astype(storage_type(dtype))


def quantised(
    xp: ArrayModule, steps: Array, slack: Callable[[], Array], zero: Array | None, dtype: DType, saturate: bool = True
) -> Result:
    """Round `steps`, which an honest kernel has computed to within `slack`."""
    codes = nearest_code(xp, steps, zero, dtype, saturate)

    def latitude() -> list[Latitude]:
        reach = xp.where(xp.isfinite(steps), slack(), 0.0)
        ends = (nearest_code(xp, end, zero, dtype, saturate) for end in (steps - reach, steps + reach))
        near = [Latitude(end != codes, ON_BOUNDARY, end, quiet=True) for end in ends]
        if is_float(dtype) and has_nan(dtype):
            return near
        return [*near, Latitude(xp.isnan(steps), f"The specification does not say what NaN becomes in {dtype}.")]

    def unrounded(saturation: Saturation) -> Array:
        offset = 0.0 if zero is None else zero.astype(xp.float64)
        if saturation == "nowhere":
            return steps + offset
        low, high = (
            (-precision_of(dtype).largest, precision_of(dtype).largest) if is_float(dtype) else integer_limits(dtype)
        )
        if saturation == "at zero":
            return xp.where((steps < 0) & (offset == low), float(low), steps + offset)
        return xp.clip(steps + offset, low, high)

    return Result(codes, dtype=dtype, latitude=latitude, unrounded=unrounded)


def as_alternative(other: Result, codes: Array, choice: Latitude) -> list[Latitude]:
    """Where `choice` holds, allow beside `codes` each answer of another way to quantise."""
    answers = [other.value, *(near.other for near in other.latitudes() if near.other is not None)]
    return [replace(choice, where=choice.where & (answer != codes), other=answer) for answer in answers]


def quotient_slack(xp: ArrayModule, steps: Array, scale: Array) -> Array:
    """Dividing by a power of two rounds nothing, so there even an exact tie has one answer: the even one."""
    return abs(steps) * xp.where(abs(xp.frexp(scale)[0]) == 0.5, 0.0, QUOTIENT * SINGLE.unit)


def dynamic_grid(xp: ArrayModule, x: Array) -> tuple[Array, Array]:
    """The scale and zero point that spread uint8 over the range of zero and the numbers in `x`.

    The specification gives them as float32 operations. Those are followed to the bit, because a symmetric range puts
    the zero point on a tie, and every code moves with it.
    """
    x = xp.where(x == x, x, 0.0)
    ends = xp.stack([x.min(), x.max()]) if x.size else xp.zeros(2)
    low, high = as_float32(xp, xp.minimum(ends[0], 0.0)), as_float32(xp, xp.maximum(ends[1], 0.0))
    scale = xp.where(high == low, 1.0, as_float32(xp, as_float32(xp, high - low) / 255))
    return scale, nearest_code(xp, as_float32(xp, -low / scale), None, UINT8)


def dequantised(xp: ArrayModule, codes: Array, scale: Array, zero: Array | None) -> Array:
    """For a tensor with one scale."""
    return centred(xp, codes, None if zero is None else zero.reshape(())) * scale.reshape(())


def requantised(xp: ArrayModule, real: Result, scale: Array, zero: Array | None, dtype: DType | None) -> Result:
    """The last stage of a quantised kernel, which has computed `real` in float32 to within its bound."""
    assert dtype is not None
    scale, zero = scale.reshape(()), None if zero is None else zero.reshape(()).astype(xp.float64)

    def rounding(value: Array) -> Result:
        steps = value / scale

        def slack() -> Array:
            # Some kernels add the zero point before they round.
            own = (RESCALING * SINGLE.unit) * (abs(steps) if zero is None else abs(steps) + abs(zero))
            return own if real.bound is None else own + real.bound(SINGLE) / abs(scale)

        return quantised(xp, steps, slack, zero, dtype)

    result = rounding(real.value)

    def latitude() -> list[Latitude]:
        found = result.latitudes()
        for free in real.latitudes():
            found += [free] if free.other is None else as_alternative(rounding(free.other), result.value, free)
        return found

    return replace(result, latitude=latitude)
