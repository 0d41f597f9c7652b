"""The one loader of ONNX files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, external_data_helper, helper, numpy_helper

from engine.errors import InputError, Unsupported
from engine.graph import Graph, HostArray, Node, Port, producers_first
from engine.request import Source


def parse(data: bytes, source: Source) -> onnx.ModelProto | None:
    """The model with its external weights inside it, or None if the bytes are not ONNX."""
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError:
        return None
    if not proto.HasField("graph"):
        return None
    defaults = [attribute for function in proto.functions for attribute in function.attribute_proto]
    attributes = [a for function in proto.functions for node in function.node for a in node.attribute]
    graphs = [proto.graph, *(g for info in proto.training_info for g in (info.initialization, info.algorithm))]
    size = len(data)
    for tensor in _tensors(graphs, [*defaults, *attributes]):
        if external_data_helper.uses_external_data(tensor):
            _load_external(tensor, source)
            size += len(tensor.raw_data)
            if size > onnx.checker.MAXIMUM_PROTOBUF:
                raise Unsupported(f"{source.name} has over 2 GB of weights, which is more than nodewise can check.")
    return proto


def _subgraphs(attributes: Iterable[AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for a in attributes for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _tensors(graphs: list[onnx.GraphProto], attributes: list[AttributeProto]) -> Iterator[onnx.TensorProto]:
    """Every tensor, however deep. Any one of them can name a file."""
    attributes = [*attributes, *(a for graph in graphs for node in graph.node for a in node.attribute)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
    if inner := _subgraphs(attributes):
        yield from _tensors(inner, [])


def _load_external(tensor: onnx.TensorProto, source: Source) -> None:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    problem = f'{source.name} keeps the tensor "{tensor.name}" in the file "{location}"'
    if not source.has_neighbours:
        raise InputError("external_data", f"{problem}, but an upload must be one file with its weights inside.")
    folder = source.path.resolve().parent
    if not (folder / location).resolve().is_relative_to(folder):
        raise InputError("external_data", f"{problem}, which lies outside the model's folder.")
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError("external_data", f"{problem}, which cannot be read: {error}") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def read_graph(proto: onnx.ModelProto, file_name: str) -> Graph:
    """Read the graph. Nameless nodes are named in `proto` too, so that onnxruntime calls them what we do."""
    try:
        graph = _read_graph(proto)
        _require_wired(graph)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError("invalid_model", f"{file_name} is not a valid ONNX model: {error}.") from error
    return graph


def _read_graph(proto: onnx.ModelProto) -> Graph:
    graph = proto.graph
    opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    if not opsets and proto.ir_version >= 3:
        raise ValueError("it names no opset, so it may be cut off")
    taken = {node.name for node in graph.node}
    for node in graph.node:
        if not node.name:
            name = next((output for output in node.output if output), node.op_type)
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constants |= {tensor.values.name: _dense(tensor) for tensor in graph.sparse_initializer}
    return Graph(
        nodes=producers_first([_node(node, opsets) for node in graph.node]),
        inputs=tuple(_port(value) for value in graph.input),
        outputs=tuple(value.name for value in graph.output),
        constants=constants,
    )


def _require_wired(graph: Graph) -> None:
    if not graph.outputs:
        raise ValueError("it has no outputs")
    known = {*graph.constants, *(port.name for port in graph.inputs)}
    for name, count in Counter([*known, *(name for node in graph.nodes for name in node.writes)]).items():
        if count > 1:
            raise ValueError(f'the tensor "{name}" is defined {count} times')
    for node in graph.nodes:
        for name in node.reads:
            if name not in known:
                cause = "which depends on that node" if name in graph.producers else "which nothing produces"
                raise ValueError(f'node "{node.name}" reads "{name}", {cause}')
        known.update(node.writes)
    for name in graph.outputs:
        if name not in known:
            raise ValueError(f'nothing produces the output "{name}"')


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Node:
    inputs = list(node.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    return Node(
        name=node.name,
        op=node.op_type,
        inputs=tuple(inputs),
        outputs=tuple(node.output),
        # `consumed_inputs` was a hint about memory in opset 1.
        attributes={a.name: _attribute(a) for a in node.attribute if a.name != "consumed_inputs"},
        domain=_domain(node.domain),
        opset=opsets.get(_domain(node.domain), 1),
        captures=tuple(_captures(node)),
    )


def _captures(node: onnx.NodeProto) -> Iterator[str]:
    for graph in _subgraphs(node.attribute):
        own = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
        own |= {tensor.values.name for tensor in graph.sparse_initializer}
        own |= {name for inner in graph.node for name in inner.output}
        read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
        yield from (name for name in (*read, *(value.name for value in graph.output)) if name not in own)


def _attribute(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return numpy_helper.to_array(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return _dense(attribute.sparse_tensor)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
    return helper.get_attribute_value(attribute)


def _dense(tensor: onnx.SparseTensorProto) -> HostArray:
    values, indices = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    (dense.reshape(-1) if indices.ndim == 1 else dense)[indices if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def _port(value: onnx.ValueInfoProto) -> Port:
    if not value.type.HasField("tensor_type"):
        raise Unsupported(f'The input "{value.name}" is no tensor, and nodewise can feed only tensors.')
    tensor = value.type.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise ValueError(f'the input "{value.name}" has no known element type')
    # Some exporters write -1 for a size that is free.
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in tensor.shape.dim
    )
    return Port(
        value.name,
        helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        tuple(sizes) if tensor.HasField("shape") else None,
    )
