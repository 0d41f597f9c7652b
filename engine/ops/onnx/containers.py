"""Operators on sequences and optionals."""

import itertools
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.values import NOTHING, Array, ArrayModule, Container, items_of, sequence_of
from nodewise.engine.ops.registry import Call, Result, op


def _place(position: Array, count: int, *, between: bool = False) -> int:
    """An index from the front. A place `between` the items may also be the one after the last."""
    index: int = position.item()
    if not -count <= index < count + between:
        raise IndexError(f"the position {index} lies outside a sequence of {count}")
    return index + count if index < 0 else index


@op("SequenceEmpty", since=11)
def sequence_empty(xp: ArrayModule, *, dtype: int = TensorProto.FLOAT) -> Result:
    return Result(sequence_of([]), dtype=tensor_dtype_to_np_dtype(dtype))


@op("SequenceConstruct", since=11, widen=False)
def sequence_construct(xp: ArrayModule, *tensors: Array) -> Container:
    return sequence_of(tensors)


@op("SequenceLength", since=11)
def sequence_length(xp: ArrayModule, sequence: Container) -> Array:
    return np.int64(len(items_of(sequence)))


@op("SequenceAt", since=11)
def sequence_at(xp: ArrayModule, sequence: Container, position: Array) -> Array:
    items = items_of(sequence)
    return items[_place(position, len(items))]


@op("SequenceInsert", since=11, widen=False)
def sequence_insert(
    xp: ArrayModule, sequence: Container, tensor: Array, position: Array | None = None, *, call: Call
) -> Result:
    items = items_of(sequence)
    index = len(items) if position is None else _place(position, len(items), between=True)
    # At the end of a long sequence, this makes one copy where unpacking makes two.
    return Result(sequence_of(items[:index] + (tensor,) + items[index:]), dtype=call.types[1])  # noqa: RUF005


@op("SequenceErase", since=11)
def sequence_erase(xp: ArrayModule, sequence: Container, position: Array | None = None) -> Container:
    items = items_of(sequence)
    index = _place(np.int64(-1) if position is None else position, len(items))
    return sequence_of((*items[:index], *items[index + 1 :]))


@op("ConcatFromSequence", since=11)
def concat_from_sequence(xp: ArrayModule, sequence: Container, *, axis: int, new_axis: int = 0) -> Array:
    return (xp.stack if new_axis else xp.concatenate)(items_of(sequence), axis=axis)


@op("SplitToSequence", since=11, widen=False)
def split_to_sequence(
    xp: ArrayModule, x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> Container:
    length, before = x.shape[axis], [slice(None)] * (axis % x.ndim)
    if split is None and not keepdims:  # With `split`, the specification ignores `keepdims`.
        return sequence_of(x[(*before, index, ...)] for index in range(length))
    if split is None or split.ndim == 0:
        size = 1 if split is None else split.item()
        if size < 1:
            raise ValueError(f"parts of the size {size} are not possible")
        edges = [*range(0, length, size), length]
    else:
        edges = [0, *itertools.accumulate(split.tolist())]
        if edges[-1] != length or edges != sorted(edges):
            raise ValueError(f"the parts {split.tolist()} do not make up an axis of {length}")
    return sequence_of(x[(*before, slice(start, end))] for start, end in itertools.pairwise(edges))


def _is_nothing(value: Array | None) -> bool:
    return value is None or (isinstance(value, Container) and value.kind == "nothing")


@op("Optional", since=15, widen=False)
def optional(xp: ArrayModule, value: Array | None = None, *, type: Any = None) -> Array:
    return NOTHING if value is None else value


@op("OptionalHasElement", since=15, widen=False)
def optional_has_element(xp: ArrayModule, value: Array | None = None) -> Array:
    return np.bool_(not _is_nothing(value))


@op("OptionalGetElement", since=15, widen=False)
def optional_get_element(xp: ArrayModule, value: Array) -> Array:
    if _is_nothing(value):
        raise ValueError("the optional holds nothing")
    return value
