"""SequenceProto and OptionalProto, in which ONNX's test data holds what is no plain tensor."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import SequenceProto

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.formats.stored import Items, unreadable
from nodewise.engine.formats.tensor_bytes import array_of

FIELDS: dict[int, str | None] = {
    SequenceProto.UNDEFINED: None,
    SequenceProto.TENSOR: "tensor_values",
    SequenceProto.SEQUENCE: "sequence_values",
    SequenceProto.MAP: "map_values",
}


def read_sequence_proto(data: bytes, file_name: str) -> tuple[str, Items] | None:
    """Its name, which may be empty, and its items. None if the bytes are something else, such as a TensorProto."""
    if not data.startswith((b"\x0a", b"\x10")):
        return None
    try:
        proto = SequenceProto.FromString(data)
    except DecodeError:
        return None
    whole = proto.ByteSize()
    proto.DiscardUnknownFields()
    if not (proto.HasField("elem_type") and proto.ByteSize() == whole and _is_consistent(proto)):
        return None
    return proto.name, Items(_items(proto, file_name), proto.elem_type == SequenceProto.TENSOR)


def _is_consistent(proto: SequenceProto) -> bool:
    """A TensorProto's sizes may lie where the name does, and its values where the items do."""
    filled = {field.name for field, _ in proto.ListFields()} - {"name", "elem_type"}
    named = isinstance(proto.name, str) and proto.name.isprintable()
    return named and proto.elem_type in FIELDS and filled <= {FIELDS[proto.elem_type]}


def _items(proto: SequenceProto, file_name: str) -> list[HostValue]:
    return [
        *(array_of(tensor, file_name) for tensor in proto.tensor_values),
        *(_items(inner, file_name) for inner in proto.sequence_values),
        *(_map(inner, file_name) for inner in proto.map_values),
    ]


def _map(proto: onnx.MapProto, file_name: str) -> dict[int | str, HostValue]:
    keys: list[int | str] = [*proto.keys, *(key.decode(errors="replace") for key in proto.string_keys)]
    values = _items(proto.values, file_name)
    if len(keys) != len(values) or not all(isinstance(value, np.ndarray) and value.size == 1 for value in values):
        raise unreadable(file_name, "it holds a map that does not have one value for each key")
    return {key: value.item() for key, value in zip(keys, values, strict=True)}
