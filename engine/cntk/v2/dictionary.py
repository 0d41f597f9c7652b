"""The container of a CNTK v2 file: one protobuf Dictionary, read into plain values. docs/cntk.md has the format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.ir.graph import DType, HostArray

# Files of 2 GB and more are this mark, a length, a Dictionary with empty tensors, and then the tensors' values.
PREFIX = b"ktnc"
DATA_TYPES: dict[int, DType] = {1: np.dtype("float32"), 2: np.dtype("float64"), 4: np.dtype("float16")}

# The highest indices of an axis stand for a dynamic one, or for several axes at once.
DYNAMIC_AXIS, ALL_STATIC_AXES, ALL_AXES = 2**31 - 1, 2**31 - 2, 2**31 - 5
BATCH_AXIS = "defaultBatchAxis"
SUM_OVER_SEQUENCE = -2  # As the inferInputRankToMap of Times.

# A packed list of floats has the wire form of bytes, which NumPy reads without a Python object for each value.
MESSAGES = {
    "Dictionary": {"entries": (2, "repeated Entry")},
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "bool": (3, "bool"),
        "int": (4, "int32"),
        "size": (5, "int64"),
        "float": (6, "float"),
        "double": (7, "double"),
        "string": (8, "bytes"),
        "shape": (9, "Shape"),
        "axis": (10, "Axis"),
        "vector": (11, "Vector"),
        "dictionary": (12, "Dictionary"),
        "tensor": (13, "Tensor"),
    },
    "Vector": {"values": (1, "repeated Value")},
    "Shape": {"sizes": (1, "repeated int64")},
    "Axis": {"index": (1, "int32"), "name": (2, "string")},
    "Tensor": {
        "type": (1, "int32"),
        "storage": (2, "int32"),
        "shape": (3, "Shape"),
        "floats": (4, "Packed"),
        "doubles": (5, "Packed"),
    },
    "Packed": {"data": (1, "bytes")},
}


@dataclass(frozen=True)
class Axis:
    """As stored: static axes count from the last NumPy axis, and a dynamic axis is known by its name."""

    index: int
    name: str = ""


def reduced_dynamic_axes(axes: Sequence[Axis], rank: int) -> set[int]:
    """Which of `rank` dynamic axes a reduction along `axes` removes. With the batch, the sequences go too."""
    if any(axis.index == ALL_AXES or axis == Axis(DYNAMIC_AXIS, BATCH_AXIS) for axis in axes):
        return set(range(rank))
    return set(range(1, rank)) if any(axis.index == DYNAMIC_AXIS for axis in axes) else set()


@dataclass
class StoredTensor:
    dtype: DType
    shape: tuple[int, ...]
    data: bytes | memoryview

    @property
    def stored_type(self) -> DType:
        return np.dtype("<f8" if self.dtype == np.float64 else "<f4")  # float16 is stored as float32.

    def to_array(self) -> HostArray:
        return np.frombuffer(self.data, self.stored_type).reshape(self.shape).astype(self.dtype, copy=False)


@cache
def _dictionary_class() -> Any:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="cntk.proto", syntax="proto2")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declaration) in fields.items():
            *repeated, kind = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field_proto.LABEL_REPEATED if repeated else field_proto.LABEL_OPTIONAL
            if kind in MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_proto.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Dictionary"))


def parse(data: bytes, file_name: str) -> dict[str, Any] | None:
    """The file's contents, with shapes as tuples in NumPy order, or None if the bytes are no Dictionary."""
    head, tail = memoryview(data), None
    if data.startswith(PREFIX):
        end = 8 + int.from_bytes(data[4:8], "little")
        head, tail = head[8:end], head[end:]
    try:
        contents = _dictionary(_dictionary_class().FromString(head))
    except DecodeError:
        return None
    if not any(contents.values()):
        return None
    if "primitive_functions" not in contents or "inputs" not in contents:
        cause = "it may be cut off, or be a trainer's state (.ckp), whose model lies in the file beside it"
        raise InputError("not_a_model", f"{file_name} is a CNTK file with no whole model in it: {cause}.")
    if tail is not None:
        _attach_values(contents["inputs"], tail)
    return contents


def _attach_values(variables: Any, values: memoryview) -> None:
    for variable in variables if isinstance(variables, list) else ():
        if isinstance(variable, dict) and isinstance(tensor := variable.get("value"), StoredTensor):
            size = math.prod(tensor.shape) * tensor.stored_type.itemsize
            tensor.data, values = values[:size], values[size:]


def _dictionary(message: Any) -> dict[str, Any]:
    return {entry.key: _value(entry.value) for entry in message.entries}


def _value(message: Any) -> Any:
    for field, value in message.ListFields():
        match field.name:
            case "string":
                return value.decode(errors="replace")
            case "shape":
                return tuple(reversed(value.sizes))
            case "axis":
                return Axis(value.index, value.name)
            case "vector":
                return [_value(item) for item in value.values]
            case "dictionary":
                return _dictionary(value)
            case "tensor":
                return _tensor(value)
        return value
    return None


def _tensor(message: Any) -> StoredTensor:
    if message.storage or message.type not in DATA_TYPES:
        raise Unsupported("The CNTK model holds a sparse or integer parameter, which nodewise cannot read.")
    data = message.floats.data or message.doubles.data
    return StoredTensor(DATA_TYPES[message.type], tuple(reversed(message.shape.sizes)), data)
