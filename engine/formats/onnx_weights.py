"""An ONNX model's stored tensors, some of which may lie in files beside it."""

import math
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, TensorProto, helper

from engine.errors import InputError
from engine.formats.folder import Folder
from engine.formats.foreign import kind_of_file
from engine.formats.limits import OverLimit, require_bytes
from engine.formats.onnx_functions import subgraphs

MAX_WEIGHT_BYTES = onnx.checker.MAXIMUM_PROTOBUF
Stored = TensorProto | onnx.SparseTensorProto


@dataclass(frozen=True)
class Place:
    """Where a model's file lies."""

    folder: Folder
    member: str

    def beside(self, location: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.member), location.replace("\\", "/")))

    def reaches(self, location: str) -> bool:
        return not posixpath.normpath(location).startswith("../") and self.folder.contains(self.beside(location))


def _stored(graphs: list[onnx.GraphProto], attributes: list[AttributeProto]) -> Iterator[Stored]:
    attributes = [*attributes, *(a for graph in graphs for node in graph.node for a in node.attribute)]
    for graph in graphs:
        yield from (*graph.initializer, *graph.sparse_initializer)
    for attribute in attributes:
        yield from (*attribute.tensors, *attribute.sparse_tensors)
        yield from (getattr(attribute, field) for field in ("t", "sparse_tensor") if attribute.HasField(field))
    if inner := subgraphs(attributes):
        yield from _stored(inner, [])


def stored_tensors(proto: onnx.ModelProto) -> list[Stored]:
    """Every tensor, however deep. Any one of them can name a file."""
    defaults = [attribute for function in proto.functions for attribute in function.attribute_proto]
    attributes = [a for function in proto.functions for node in function.node for a in node.attribute]
    graphs = [proto.graph, *(g for info in proto.training_info for g in (info.initialization, info.algorithm))]
    return list(_stored(graphs, [*defaults, *attributes]))


def _external(tensors: list[Stored]) -> list[TensorProto]:
    dense = (part for t in tensors for part in ([t] if isinstance(t, TensorProto) else [t.values, t.indices]))
    return [tensor for tensor in dense if tensor.data_location == TensorProto.EXTERNAL]


def _extent(tensor: TensorProto, file_name: str, place: Place | None) -> tuple[str, int, int]:
    """The member that holds the tensor, and the offset and length there."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))

    def refusal(cause: str) -> InputError:
        return InputError(
            "external_data", f'{file_name} keeps the tensor "{tensor.name}" in the file "{location}", {cause}.'
        )

    if place is None:
        raise refusal("which was not uploaded with it. Upload a zip of the model's folder")
    if not place.reaches(location):
        raise refusal("which lies outside the model's folder")
    member = place.beside(location)
    if (size := place.folder.size(member)) is None:
        raise refusal("which is missing. It belongs beside the model")
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except ValueError as error:
        raise refusal("at an offset or length that is no number") from error
    if min(offset, length) < 0 or offset + length > size:
        kind = kind_of_file(place.folder.read(member, 0, min(size, 512)))
        raise refusal(f"which is {kind}" if kind else f"which ends too soon, at {size:,} bytes. It may be cut off")
    return member, offset, length


def external_files(proto: onnx.ModelProto, file_name: str, place: Place) -> list[str]:
    return sorted({_extent(tensor, file_name, place)[0] for tensor in _external(stored_tensors(proto))})


def load_weights(proto: onnx.ModelProto, file_name: str, file_bytes: int, place: Place | None) -> None:
    """Move the external weights into `proto`. With no `place`, the model may have none."""
    tensors = stored_tensors(proto)
    filled = sum(_filled_bytes(tensor) for tensor in tensors if not isinstance(tensor, TensorProto))
    require_bytes(f"Filled in, the sparse weights of {file_name}", filled, MAX_WEIGHT_BYTES)
    extents = [(_extent(tensor, file_name, place), tensor) for tensor in _external(tensors)]
    if file_bytes + sum(length for (_, _, length), _ in extents) > MAX_WEIGHT_BYTES:
        raise OverLimit(f"{file_name} has over 2 GB of weights, which is more than nodewise can check.")
    for extent, tensor in sorted(extents, key=lambda pair: pair[0]):
        assert place is not None
        tensor.raw_data = place.folder.read(*extent)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _filled_bytes(tensor: onnx.SparseTensorProto) -> int:
    known = tensor.values.data_type in helper.get_all_tensor_dtypes()
    item_bytes = helper.tensor_dtype_to_np_dtype(tensor.values.data_type).itemsize if known else 1
    return abs(math.prod(tensor.dims)) * item_bytes
