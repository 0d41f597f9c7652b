"""Names that are not UTF-8. protobuf hands them over as bytes, and onnxruntime runs them but cannot give them back."""

from functools import cache

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message


def mend_text(proto: onnx.ModelProto) -> None:
    """Such text is read as Latin-1, in which any bytes have a spelling of their own."""
    try:
        _strict_model().FromString(proto.SerializeToString())
    except DecodeError:
        _mend(proto)


@cache
def _strict_model() -> type[Message]:
    """ModelProto in proto3, whose parser checks all text, many times faster than a walk in Python."""
    file = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    strict: type[Message] = message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
    return strict


def _mend(message: Message) -> None:
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                _mend(inner)
        elif field.type == field.TYPE_STRING and isinstance(value, str | bytes):
            setattr(message, field.name, _text(value))
        elif field.type == field.TYPE_STRING:
            value[:] = list(map(_text, value))


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")
