"""Taking the weights out of an ONNX file's bytes before they are parsed, since the parser would copy them."""

from collections.abc import Iterator
from typing import NamedTuple

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # Field numbers in ModelProto, GraphProto and TensorProto.
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}


class Raw(NamedTuple):
    data: memoryview
    offset: int = 0  # In the model's file.


Held = dict[int, Raw]  # The `raw_data` of initializers, by their places in the graph.


def without_weights(data: memoryview) -> tuple[bytes, Held]:
    """Bytes that are no message come back as they are, for the parser to refuse."""
    model, weights, count = [], Held(), 0
    try:
        for number, whole, graph in _fields(Raw(data)):
            if number != GRAPH:
                model.append(whole)
                continue
            parts = []
            for inner, field, tensor in _fields(graph):
                if inner != INITIALIZER:
                    parts.append(field)
                    continue
                members = list(_fields(tensor))
                weights.update((count, body) for kind, _, body in members if kind == RAW_DATA)
                parts.append(_delimited(INITIALIZER, [member for kind, member, _ in members if kind != RAW_DATA]))
                count += 1
            model.append(_delimited(GRAPH, parts))
    except (IndexError, KeyError):
        return bytes(data), {}
    return b"".join(model), weights


def _fields(raw: Raw) -> Iterator[tuple[int | None, memoryview, Raw]]:
    """Each field's number, all its bytes, and its content. Only a delimited field is given a number."""
    message, start = raw.data, 0
    while start < len(message):
        tag, body = _varint(message, start)
        if tag & 7 == DELIMITED:
            size, body = _varint(message, body)
        else:
            size = _varint(message, body)[1] - body if tag & 7 == VARINT else FIXED_BYTES[tag & 7]
        if body + size > len(message):
            raise IndexError
        content = Raw(message[body : body + size], raw.offset + body)
        yield tag >> 3 if tag & 7 == DELIMITED else None, message[start : body + size], content
        start = body + size


def _varint(message: memoryview, place: int) -> tuple[int, int]:
    """A number, and the place after it."""
    value = 0
    for length in range(10):
        value |= (message[place + length] & 0x7F) << 7 * length
        if message[place + length] < 0x80:
            return value, place + length + 1
    raise IndexError


def _delimited(number: int, parts: list[memoryview]) -> memoryview:
    head, size = [number << 3 | DELIMITED], sum(map(len, parts))
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return memoryview(b"".join([bytes([*head, size]), *parts]))
