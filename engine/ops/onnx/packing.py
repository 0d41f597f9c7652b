"""Small codes packed into words, with the least significant bit first."""

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Latitude, Result, op


def _digits(xp: ArrayModule, numbers: Array, radix: int, count: int) -> Array:
    """Replace each number along the last axis by its `count` digits."""
    places = xp.asarray(np.array([radix**place for place in range(count)], numbers.dtype))
    digits = numbers[..., None] // places
    return (digits % radix if count > 1 else digits).reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _numbers(xp: ArrayModule, digits: Array, radix: int, count: int) -> Array:
    """Join each `count` digits along the last axis. Missing digits at the end are zero."""
    rows, length = digits.shape[:-1], digits.shape[-1]
    groups = -(-length // count)
    whole = xp.zeros((*rows, groups * count), xp.int64)
    whole[..., :length] = digits
    places = xp.asarray(np.array([radix**place for place in range(count)], np.int64))
    return (whole.reshape(*rows, groups, count) * places).sum(axis=-1)


def fields(xp: ArrayModule, words: Array, bits: int) -> Array:
    """Cut the words along the last axis into fields of that many bits."""
    word_bits = 8 * words.dtype.itemsize
    if words.dtype == xp.uint8 and word_bits % bits == 0:  # Large weights come so, and shifting bytes is quickest.
        parts = xp.empty((*words.shape, word_bits // bits), xp.uint8)
        for place in range(word_bits // bits):
            parts[..., place] = (words >> place * bits) & (2**bits - 1)
        return parts.reshape(*words.shape[:-1], words.shape[-1] * (word_bits // bits))
    if word_bits % bits == 0:
        return _digits(xp, words, 2**bits, word_bits // bits)
    return _numbers(xp, _digits(xp, words, 2, word_bits), 2, bits)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        return 2**bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ValueError("it needs either bits, or both radix and group_size")
    if not 0 < group_size < 64 or not 2 <= radix**group_size < 2**63:
        raise ValueError(f"{group_size} digits of radix {radix} do not fit int64")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _unless_invalid(xp: ArrayModule, y: Array, invalid: Array, axis: int) -> Result:
    """`y` and `invalid` have the packed axis last. One bad code may spill over its whole row."""
    reason = "A code is out of range, and the specification leaves the result open."
    rows = xp.moveaxis(invalid.any(axis=-1, keepdims=True), -1, axis)
    return Result(xp.moveaxis(y, -1, axis), latitude=lambda: Latitude(rows, reason))


@op("Pack", since=29)
def pack(
    xp: ArrayModule,
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = TensorProto.UINT8,
    radix: int | None = None,
) -> Result:
    radix, group_size, width = _grouping(bits, radix, group_size)
    word = tensor_dtype_to_np_dtype(output_type)
    codes = xp.moveaxis(x, axis, -1).astype(xp.int64)
    stream = _digits(xp, _numbers(xp, codes, radix, group_size), 2, width)
    return _unless_invalid(xp, _numbers(xp, stream, 2, 8 * word.itemsize).astype(word), codes >= radix, axis)


@op("Unpack", since=29)
def unpack(
    xp: ArrayModule,
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Result:
    radix, group_size, width = _grouping(bits, radix, group_size)
    length = count.item()
    groups = -(-length // group_size)
    words = -(-groups * width // (8 * x.dtype.itemsize))
    if length < 0 or x.shape[axis] != words:
        raise ValueError(f"{length} codes take {words} words, not {x.shape[axis]}")
    indices = fields(xp, xp.moveaxis(x, axis, -1), width)[..., :groups].astype(xp.int64)
    codes = _digits(xp, indices, radix, group_size)[..., :length].astype(xp.uint8)
    return _unless_invalid(xp, codes, indices >= radix**group_size, axis)
