"""An ONNX model's stored tensors, some of which may lie in files beside it.

The large weights of the main graph are kept out of the loaded model, in files that the engine and onnxruntime both map.
Only they have absolute locations, since a user's model is refused for one.
"""

import copy
import math
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from nodewise.engine.arrays.mapped import array_in, scratch_file
from nodewise.engine.errors import InputError
from nodewise.engine.formats.folder import DiskFolder, Folder
from nodewise.engine.formats.foreign import kind_of_file
from nodewise.engine.formats.limits import OverLimit, require_bytes
from nodewise.engine.formats.onnx_functions import subgraphs
from nodewise.engine.ir.graph import HostArray

MAX_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF
LARGE_ELEMENTS = 1 << 12
WORTH_A_FILE_ELEMENTS = 1 << 20
MAX_MAPPED_FILES = 64
COPY_BYTES = 1 << 24
PACKED = re.compile(r"u?int[24]|float[46]_.*")
Stored = TensorProto | onnx.SparseTensorProto
Extent = tuple[str, int, int]  # A file, and an offset and a length in it.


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


def _extent(tensor: TensorProto, file_name: str, place: Place | None) -> Extent:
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


def load_weights(proto: onnx.ModelProto, file_name: str, place: Place | None) -> object:
    """Move small weights into `proto`, and large ones out of it. With no `place`, it may have no external ones.

    External data on the disk is mapped where it lies. Other large weights are copied, aligned, to a temporary file,
    which lasts as long as the returned object.
    """
    tensors = stored_tensors(proto)
    filled = sum(_filled_bytes(tensor) for tensor in tensors if not isinstance(tensor, TensorProto))
    require_bytes(f"Filled in, the sparse weights of {file_name}", filled, MAX_INLINE_BYTES)
    large = {id(tensor): tensor for tensor in proto.graph.initializer if _is_large(tensor)}
    if sum(math.prod(tensor.dims) for tensor in large.values()) < WORTH_A_FILE_ELEMENTS:
        large = {}
    # In order, since a compressed file is quick only going forward.
    extents = sorted(((_extent(t, file_name, place), t) for t in _external(tensors)), key=lambda pair: pair[0])
    external = [(extent, tensor) for extent, tensor in extents if id(tensor) in large and extent[2]]
    small = [(extent, tensor) for extent, tensor in extents if id(tensor) not in large or not extent[2]]
    if place and external:
        weights_file = _map_external(place.folder, external)
    else:
        weights_file = _copy_out([t for t in large.values() if t.HasField("raw_data") and not _external([t])])
    if proto.ByteSize() + sum(extent[2] for extent, _ in small) > MAX_INLINE_BYTES:
        raise OverLimit(
            f"{file_name} has over 2 GB of weights in subgraphs, attributes and small tensors, "
            "which is more than nodewise can check."
        )
    for extent, tensor in small:
        assert place is not None
        _put_inside(tensor, place.folder.read(*extent))
    return weights_file


def lean_copy(proto: onnx.ModelProto, file_name: str, place: Place | None = None) -> tuple[onnx.ModelProto, object]:
    """`load_weights`, and then a copy: a message keeps the memory of the fields that were cleared in it."""
    weights_file = load_weights(proto, file_name, place)
    return copy.deepcopy(proto), weights_file


def _usable_in_place(folder: Folder, members: set[str]) -> dict[str, Path]:
    """Each mapped file stays open, and a model can name one only in UTF-8."""
    if not isinstance(folder, DiskFolder) or len(members) > MAX_MAPPED_FILES:
        return {}
    paths = {member: folder.real_path(member) for member in members}
    return paths if all(str(path).isprintable() and path.is_file() for path in paths.values()) else {}


def _is_large(tensor: TensorProto) -> bool:
    """A vector of integers may hold sizes, which shape inference reads only from inside the model."""
    may_be_sizes = len(tensor.dims) == 1 and tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    return math.prod(tensor.dims) >= LARGE_ELEMENTS and tensor.data_type != TensorProto.STRING and not may_be_sizes


def _put_inside(tensor: TensorProto, data: bytes) -> None:
    tensor.raw_data, tensor.data_location = data, TensorProto.DEFAULT
    del tensor.external_data[:]


def _point(tensor: TensorProto, path: Path, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": path, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _copy_out(tensors: list[TensorProto]) -> object:
    if not tensors:
        return None
    with scratch_file() as scratch:
        for tensor in tensors:
            _point(tensor, scratch.path, scratch.next_offset(), scratch.file.write(tensor.raw_data))
    return scratch.owner


def _map_external(folder: Folder, tensors: list[tuple[Extent, TensorProto]]) -> object:
    if paths := _usable_in_place(folder, {member for (member, _, _), _ in tensors}):
        for (member, offset, length), tensor in tensors:
            _point(tensor, paths[member], offset, length)
        return None
    with scratch_file() as scratch:
        for (member, offset, length), tensor in tensors:
            _point(tensor, scratch.path, scratch.next_offset(), length)
            for done in range(0, length, COPY_BYTES):
                scratch.file.write(folder.read(member, offset + done, min(length - done, COPY_BYTES)))
    return scratch.owner


def mapped_extent(tensor: TensorProto) -> Extent | None:
    """Where a weight of a loaded model lies, if not in the model."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    location, offset, length = (entry.value for entry in tensor.external_data)
    return location, int(offset), int(length)


def mapped_files(proto: onnx.ModelProto) -> set[Path]:
    return set(map(Path, {extent[0] for extent in map(mapped_extent, proto.graph.initializer) if extent}))


def _bytes_at(extent: Extent) -> HostArray:
    if not extent[2]:
        raise ValueError("a weight has no values")
    return array_in(Path(extent[0]), extent[1], np.dtype(np.uint8), extent[2:])


def weight_array(tensor: TensorProto) -> HostArray:
    if (extent := mapped_extent(tensor)) is None:
        return numpy_helper.to_array(tensor)
    dtype, data = helper.tensor_dtype_to_np_dtype(tensor.data_type), _bytes_at(extent)
    if PACKED.fullmatch(dtype.name):
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()))
    return data.view(dtype).reshape(tuple(tensor.dims))


def gather_weights(proto: onnx.ModelProto) -> bool:
    """Move all weights into a part of a loaded model, so that it can be saved. False if they are too many."""
    extents = [(extent, tensor) for tensor in proto.graph.initializer if (extent := mapped_extent(tensor))]
    if proto.ByteSize() + sum(extent[2] for extent, _ in extents) > MAX_INLINE_BYTES:
        return False
    for extent, tensor in extents:
        _put_inside(tensor, _bytes_at(extent).tobytes())
    return True


def _filled_bytes(tensor: onnx.SparseTensorProto) -> int:
    known = tensor.values.data_type in helper.get_all_tensor_dtypes()
    item_bytes = helper.tensor_dtype_to_np_dtype(tensor.values.data_type).itemsize if known else 1
    return abs(math.prod(tensor.dims)) * item_bytes
