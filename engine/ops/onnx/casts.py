"""Operators that change the type of the elements."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.arrays.device import on_host, storable, storage_type
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import STRING, Array, ArrayModule, holds_numbers
from nodewise.engine.ops.narrow import POWERS_OF_TWO, has_nan, integer_limits, round_to, wrap_to
from nodewise.engine.ops.registry import Call, Latitude, Result, op

# The specification's own example of a number as text has eight digits.
TEXT_UNIT = 0.5e-7
# Before this opset, saturation turned an infinity into NaN in the types that have no negative zero.
SATURATES_INFINITY = 24


def _bits(dtype: DType) -> int:
    if dtype.isbuiltin != 2:
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


def _to_float(xp: ArrayModule, x: Array, target: DType, call: Call) -> Result:
    wide = x.astype(xp.float64)
    value = wide if call.ideal else round_to(xp, x, target) if target.isbuiltin == 2 else x.astype(target)
    # Only the nearest number will do. The 1% is for a kernel that goes through float32 and rounds twice.
    return Result(value, lambda p: 1.01 * p.unit * abs(wide), target)


def _to_small_float(xp: ArrayModule, x: Array, target: DType, saturate: bool, round_mode: str, call: Call) -> Result:
    """So few bits make the cast a quantiser: its rounding is the point, and is held to exactly."""
    x = x.astype(xp.float64)
    y = round_to(xp, x, target, saturate=saturate, round_mode=round_mode)

    def latitudes() -> list[Latitude]:
        twice = round_to(xp, x.astype(xp.float32), target, saturate=saturate, round_mode=round_mode)
        found = [Latitude(twice != y, "A kernel may go through float32, and round twice.", twice, quiet=True)]
        if target == call.types[0]:
            found.append(Latitude(xp.isinf(x), "A cast to the same type may saturate an infinity or keep it.", x))
        elif target == POWERS_OF_TWO:
            found.append(Latitude(xp.signbit(x), f"The cast of a negative number to {target.name} is undefined."))
        elif not has_nan(target):
            found.append(Latitude(xp.isnan(x), f"The type {target.name} has no NaN."))
        elif saturate and target.name.endswith("fnuz") and call.node.opset < SATURATES_INFINITY:
            reason = f"Whether an infinity saturates in {target.name} changed with opset {SATURATES_INFINITY}."
            found.append(Latitude(xp.isinf(x), reason, xp.full(x.shape, math.nan)))
        return found

    return Result(y, dtype=target, latitude=latitudes, unrounded=lambda _: x)


def _to_integer(xp: ArrayModule, x: Array, target: DType) -> Result:
    if x.dtype.kind != "f":
        return Result(wrap_to(xp, x, target), dtype=target)
    x = x.astype(xp.float64)
    low, high = integer_limits(target)
    reason = f"A value does not fit {target.name}, and the specification leaves such a cast undefined."

    def fits(whole: Array) -> Array:
        return (whole >= float(low)) & (whole < float(high + 1))

    def held(whole: Array) -> Array:
        if _bits(target) < 8:  # Any value is allowed for one that does not fit. ONNX's own cases keep its low bits.
            return wrap_to(xp, xp.where(abs(whole) < 2**31, whole, 0.0).astype(xp.int32), target)
        return xp.where(fits(whole), whole, 0.0).astype(storage_type(target))

    def latitudes() -> list[Latitude]:
        # For the types below 8 bits, one part of the specification asks for the nearest integer.
        nearest = (xp.rint(x), xp.trunc(x + xp.copysign(0.5, x))) if _bits(target) < 8 else ()
        either = f"A cast to {target.name} may cut a fraction off or round it."
        return [
            *(Latitude(~fits(other), reason) for other in (whole, *nearest)),
            *(Latitude(other != whole, either, held(other)) for other in nearest),
        ]

    whole = xp.trunc(x)
    return Result(held(whole), dtype=target, latitude=latitudes)


def _number(text: str) -> float | None:
    try:
        return float(text) if text.isascii() and "_" not in text else None
    except ValueError:
        return None


def _to_text(x: HostArray, source: DType) -> Result:
    """The specification fixes neither the digits nor the notation, so any text that reads as the number is right."""
    own = x.astype(np.uint8 if source.kind == "b" else source if source.isbuiltin != 2 else x.dtype)
    y = own.astype(str).astype(STRING)
    if not is_float(source):
        return Result(y)
    y = np.where(np.isnan(x), "NaN", np.where(np.isinf(x), np.where(x > 0, "INF", "-INF"), y)).astype(STRING)

    def accept(got: Array) -> HostArray:
        text = on_host(got[0])
        read = np.asarray(np.frompyfunc(_number, 1, 1)(text), STRING)
        values = read.astype(np.float64)  # What is no number becomes NaN.
        same = np.isclose(values, x, TEXT_UNIT, 0, equal_nan=True) | (values.astype(own.dtype) == own)
        return np.where(same & np.not_equal(read, np.array(None)), text, y)

    reason = "The specification does not say how many digits a number has as text."
    return Result(y, latitude=lambda: Latitude(np.asarray(True), reason, accept=accept))


def _whole_number(text: str, low: int, high: int) -> int | None:
    try:
        number = int(text)
    except ValueError:
        return None
    return number if low <= number <= high and _number(text) is not None else None


def _from_text(x: HostArray, target: DType, saturate: int, round_mode: str, call: Call) -> Result:
    read = np.asarray(np.frompyfunc(_number, 1, 1)(x), STRING)
    result = _cast(np, read.astype(np.float64), target, saturate, round_mode, call)
    if not is_float(target):  # Read apart, since float64 would lose the low bits.
        limits = (-(2**63), 2**63) if target.kind == "b" else integer_limits(target)
        read = np.asarray(np.frompyfunc(lambda text: _whole_number(text, *limits), 1, 1)(x), STRING)
        exact = np.where(np.equal(read, np.array(None)), result.value.astype(STRING), read)
        result = Result(exact.astype(result.value.dtype), dtype=target)
    unread = Latitude(
        np.equal(read, np.array(None)), f"A text is no number of {target.name}, so its cast is undefined."
    )
    return replace(result, latitude=lambda: [unread, *result.latitudes()])


def _cast(xp: ArrayModule, x: Array, target: DType, saturate: int, round_mode: str, call: Call) -> Result:
    if target.kind == "c" or x.dtype.kind == "c":
        raise Unsupported("The specification has no cast to or from complex numbers.")
    if not holds_numbers(x):
        return Result(x) if target == STRING else _from_text(x, target, saturate, round_mode, call)
    if target == STRING:
        assert call.types[0] is not None
        text = _to_text(on_host(x), call.types[0])
        return replace(text, latitude=lambda: [replace(one, where=xp.asarray(True)) for one in text.latitudes()])
    if target.kind == "b":
        return Result(x != 0)
    if not is_float(target):
        return _to_integer(xp, x, target)
    if _bits(target) > 8:
        return _to_float(xp, x, target, call)
    return _to_small_float(xp, x, target, bool(saturate), round_mode, call)


@op("Cast")
def cast(xp: ArrayModule, x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up", call: Call) -> Result:
    code = TensorProto.DataType.Value(to.upper()) if isinstance(to, str) else to  # A name, before opset 6.
    return _cast(xp, x, tensor_dtype_to_np_dtype(code), saturate, round_mode, call)


@op("CastLike", since=15)
def cast_like(
    xp: ArrayModule, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up", call: Call
) -> Result:
    assert call.types[1] is not None
    return _cast(xp, x, call.types[1], saturate, round_mode, call)


@op("BitCast", since=26, widen=False, host=True)
def bit_cast(xp: ArrayModule, x: HostArray, *, to: int, call: Call) -> Result:
    source, target = call.types[0], tensor_dtype_to_np_dtype(to)
    assert source is not None
    if STRING in (source, target) or _bits(source) != _bits(target):
        raise ValueError(f"{source.name} and {target.name} are not equally wide")
    bits = x.astype(source)
    if _bits(source) < 8:
        bits = np.asarray(bits.view(np.uint8) & (2 ** _bits(source) - 1))
    y = bits.view(np.uint8) != 0 if target.kind == "b" else storable(bits.view(target))
    if source.isbuiltin != 2:
        return Result(y, dtype=target)
    reason = f"The engine holds {source.name} in float32, which does not keep the bits of a NaN."
    return Result(y, dtype=target, latitude=lambda: Latitude(np.isnan(x), reason))
