"""What holds of a model's tensors for every input. A rewrite knows nothing else, so it cannot bake in a size."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.formats.onnx_file import read_port
from nodewise.engine.formats.onnx_functions import graphs_in, nested_nodes, subgraphs
from nodewise.engine.formats.onnx_weights import mapped_extent, weight_array
from nodewise.engine.ir.graph import PLAIN_VALUES, DType, HostArray
from nodewise.engine.report.schema import Report


class Inapplicable(Exception):
    """This edit cannot be made here."""


def require(holds: object) -> None:
    if not holds:
        raise Inapplicable


def reads(node: onnx.NodeProto) -> list[str]:
    """With what its subgraphs read, among which their own tensors do no harm."""
    returned = (v.name for inner in subgraphs(node.attribute) for graph in graphs_in(inner) for v in graph.output)
    return [name for each in nested_nodes([node]) for name in each.input if name] + list(returned)


def _as_tensor(value: onnx.AttributeProto) -> onnx.TensorProto:
    if value.name not in PLAIN_VALUES:
        return value.t
    return numpy_helper.from_array(np.array(helper.get_attribute_value(value), PLAIN_VALUES[value.name]))


def stored_bytes(tensor: onnx.TensorProto) -> int:
    return extent[2] if (extent := mapped_extent(tensor)) else int(tensor.ByteSize())


def size_of(proto: onnx.ModelProto) -> int:
    return int(proto.ByteSize()) + sum(extent[2] for extent in map(mapped_extent, proto.graph.initializer) if extent)


class Facts:
    """`report` is of a check of this model. It supplies the types and ranks that inference cannot find."""

    def __init__(self, proto: onnx.ModelProto, report: Report | None = None) -> None:
        self.proto, self._report = proto, report
        self.opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)

    @cached_property
    def names(self) -> frozenset[str]:
        graphs = list(graphs_in(self.proto.graph))
        declared = (v.name for graph in graphs for v in (*graph.input, *graph.initializer, *graph.value_info))
        made = (name for graph in graphs for node in graph.node for name in (node.name, *node.input, *node.output))
        return frozenset({*declared, *made})

    @cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.proto.graph.node for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        found: dict[str, list[onnx.NodeProto]] = {}
        for node in self.proto.graph.node:
            for name in dict.fromkeys(reads(node)):
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def stored(self) -> dict[str, onnx.TensorProto]:
        """Without the defaults of inputs, which a caller may replace, and without names that two branches share."""
        graph = self.proto.graph
        found = [(tensor.name, tensor) for each in graphs_in(graph) for tensor in each.initializer]
        constants = (node for node in nested_nodes(graph.node) if node.op_type == "Constant")
        values = ((node.output[0], a) for node in constants for a in node.attribute if not a.ref_attr_name)
        found += [(name, _as_tensor(a)) for name, a in values if a.name in ("value", *PLAIN_VALUES)]
        fed = {value.name for value in graph.input if self.proto.ir_version > 3}
        counts = Counter(name for name, _ in found)
        return {name: tensor for name, tensor in found if name not in fed and counts[name] == 1}

    def constant(self, name: str) -> HostArray:
        require(name in self.stored)
        return weight_array(self.stored[name])

    @cached_property
    def _types(self) -> dict[str, tuple[DType, tuple[int | None, ...] | None]]:
        proto = copy.deepcopy(self.proto)
        for graph in graphs_in(proto.graph):  # An exporter's notes on inner tensors may hold the sizes of its trace.
            for value in (*graph.value_info, *graph.output, *(() if graph is proto.graph else graph.input)):
                for size in value.type.tensor_type.shape.dim:
                    size.Clear()
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        found = dict(self._as_run())
        for graph in graphs_in(proto.graph):
            found |= {t.name: (helper.tensor_dtype_to_np_dtype(t.data_type), tuple(t.dims)) for t in graph.initializer}
            for value in (*graph.output, *graph.value_info, *graph.input):
                if value.type.tensor_type.elem_type and ((port := read_port(value)).shape or value.name not in found):
                    sizes = tuple(size if isinstance(size, int) else None for size in port.shape or ())
                    found[value.name] = port.dtype, None if port.shape is None else sizes
        return found

    def _as_run(self) -> Iterator[tuple[str, tuple[DType, tuple[int | None, ...] | None]]]:
        for node in self._report.nodes if self._report else ():
            for tensor in (*node.inputs, *node.outputs):
                kind, bracket, sizes = (tensor.type or "").partition("[")
                with contextlib.suppress(TypeError):  # Strings and containers.
                    if bracket:
                        yield tensor.name, (np.dtype(kind), (None,) * (sizes.count(",") + (sizes != "]")))

    def known_dtype(self, name: str) -> DType | None:
        return self._types[name][0] if name in self._types else None

    def holds(self, name: str, dtype: DType | type) -> bool:
        return name in self._types and self._types[name][0] == dtype

    def dtype(self, name: str) -> DType:
        require(name in self._types)
        return self._types[name][0]

    def shape(self, name: str) -> tuple[int | None, ...]:
        """None stands for a size that is free or not known."""
        if (shape := self._types.get(name, (None, None))[1]) is None:
            raise Inapplicable
        return shape

    def fixed(self, name: str, axes: slice) -> list[int]:
        require(None not in (sizes := self.shape(name)[axes]))
        return [size or 0 for size in sizes]
