"""A loaded model as files that another program can open, and the types of its inner tensors."""

import contextlib
import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from nodewise.engine.formats.onnx_weights import COPY_BYTES, mapped_extent
from nodewise.engine.ir.graph import DType

PAGE_BYTES = 4096  # A runtime can map a weight that begins on a page.


@dataclass(frozen=True)
class Inferred:
    declared: onnx.TypeProto
    dtype: DType | None  # None for a sequence, a map or an optional.
    shape: list[int | None] | None

    @property
    def nbytes(self) -> int | None:
        if self.dtype is None or self.shape is None or None in self.shape:
            return None
        return self.dtype.itemsize * math.prod(size or 0 for size in self.shape)


def _inferred(declared: onnx.TypeProto) -> Inferred:
    if not (tensor := declared.tensor_type).elem_type:
        return Inferred(declared, None, None)
    shape = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Inferred(declared, dtype, shape if tensor.HasField("shape") else None)


def inferred_types(proto: onnx.ModelProto) -> dict[str, Inferred]:
    """Of the tensors whose type the model declares or ONNX's inference finds."""
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    values = (*proto.graph.input, *proto.graph.value_info, *proto.graph.output)
    typed = (
        v for v in values if v.type.tensor_type.elem_type or v.type.WhichOneof("value") not in (None, "tensor_type")
    )
    return {value.name: _inferred(value.type) for value in typed}


def exposing(proto: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy that gives these tensors too, after its own outputs."""
    proto, given = copy.deepcopy(proto), {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in given)
    return proto


def with_weights_in(proto: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Copy the weights that lie outside the model into one file. What is returned is to be saved beside it."""
    if not any(map(mapped_extent, proto.graph.initializer)):
        return proto
    proto = copy.deepcopy(proto)
    with path.open("wb") as file:
        for tensor in proto.graph.initializer:
            if extent := mapped_extent(tensor):
                source, offset, length = extent
                location, start, _ = tensor.external_data
                location.value, start.value = path.name, str(file.seek(-file.tell() % PAGE_BYTES, 1))
                with Path(source).open("rb") as weights:
                    weights.seek(offset)
                    for done in range(0, length, COPY_BYTES):
                        file.write(weights.read(min(length - done, COPY_BYTES)))
    return proto
