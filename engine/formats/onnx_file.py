"""The one loader of ONNX files."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper

from nodewise.engine.errors import InputError
from nodewise.engine.formats.limits import MAX_NESTING, MAX_NODES, MAX_RANK, OverLimit, require_count
from nodewise.engine.formats.onnx_functions import instantiate, standard_function
from nodewise.engine.formats.onnx_weights import weight_array
from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import DType, Graph, HostArray, Kind, Node, Port, Shape, describe, producers_first


def parse(data: bytes | memoryview, file_name: str) -> onnx.ModelProto | None:
    """The model without its external weights, or None if the bytes are not ONNX."""
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise _too_deep(file_name) from error
        return None
    return proto if proto.HasField("graph") else None


def _too_deep(file_name: str) -> OverLimit:
    return OverLimit(f"{file_name} nests subgraphs and functions deeper than the limit of {MAX_NESTING}.")


def read_graph(proto: onnx.ModelProto, file_name: str) -> Graph:
    """Read the graph. Nameless nodes are named in `proto` too, so that onnxruntime calls them what we do."""
    try:
        if not proto.opset_import and proto.ir_version >= 3:
            raise ValueError("it names no opset, so it may be cut off")
        graph = _Reader(proto.functions, file_name).graph(proto.graph, _opsets(proto.opset_import))
        _require_wired(graph)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise invalid_model(file_name, error) from error
    return graph


def invalid_model(file_name: str, cause: object) -> InputError:
    return InputError("invalid_model", f"{file_name} is not a valid ONNX model: {cause}.")


def read_standard_call(node: Node, inputs: Sequence[tuple[DType, Shape] | None]) -> FunctionNode | None:
    """The node as a call of the function by which the specification defines its operator, for inputs like these."""
    try:
        found = standard_function(node, inputs)
        if found is None:
            return None
        function, call = found
        # A body outside the default domain need not say which opset it is written in, and then it is the newest.
        opsets = {"": onnx.defs.onnx_opset_version(), node.domain: node.opset} | _opsets(function.opset_import)
        body = _Reader([], node.op).body(instantiate(function, call, call.input), opsets)
    except (ValueError, TypeError, RuntimeError):  # onnx builds no body for attributes or inputs that it refuses.
        return None
    return FunctionNode(**vars(node), body=body, standard=True) if set(body.captures) <= set(node.captures) else None


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in entries}
    if abs(version := max(opsets.values(), key=abs, default=0)) >= 2**31:  # onnx looks schemas up by a C int.
        raise ValueError(f"there is no opset {version}")
    return opsets


def _name_nodes(graph: onnx.GraphProto) -> None:
    taken = {node.name for node in graph.node}
    for node in graph.node:
        if not node.name:
            name = next((output for output in node.output if output), node.op_type)
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)


class _Reader:
    """Reads a graph and the graphs inside it. Calls of a function that are alike share one body."""

    def __init__(self, functions: Iterable[onnx.FunctionProto], file_name: str) -> None:
        self._file_name = file_name
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._bodies: dict[Hashable, Body] = {}
        self._open: set[int] = set()
        # A shared body counts at each call, since onnxruntime copies it there.
        self._nodes = self._depth = self._deepest = 0
        self._extents: dict[Hashable, tuple[int, int]] = {}

    def _count(self, nodes: int, levels: int = 0) -> None:
        self._nodes += nodes
        self._deepest = max(self._deepest, self._depth + levels)
        if self._deepest > MAX_NESTING:
            raise _too_deep(self._file_name)
        if self._nodes > MAX_NODES:
            counted = "counting those in subgraphs and in each call of a function"
            raise OverLimit(f"{self._file_name} has more nodes than the limit of {MAX_NODES:,}, {counted}.")

    def graph(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> Graph:
        self._count(len(graph.node))
        _name_nodes(graph)
        constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
        constants |= {tensor.values.name: _dense(tensor) for tensor in graph.sparse_initializer}
        return Graph(
            nodes=producers_first([self._node(node, opsets) for node in graph.node]),
            inputs=tuple(read_port(value) for value in graph.input),
            outputs=tuple(value.name for value in graph.output),
            constants=constants,
        )

    def body(self, proto: onnx.GraphProto, opsets: Mapping[str, int]) -> Body:
        self._depth += 1
        graph = self.graph(proto, opsets)
        self._depth -= 1
        own = {*graph.constants, *graph.producers, *(port.name for port in graph.inputs)}
        read = (*(name for node in graph.nodes for name in node.reads), *graph.outputs)
        captures = tuple(dict.fromkeys(name for name in read if name not in own))
        _require_wired(graph, captures)
        return Body(graph, captures, tuple(read_port(value) for value in proto.output), proto, opsets)

    def _called(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, inputs: Sequence[str], opsets: Mapping[str, int]
    ) -> Body:
        attributes = tuple(attribute.SerializeToString() for attribute in call.attribute)
        key = id(function), attributes, tuple(map(bool, inputs)), len(call.output)
        if key in self._bodies:
            self._count(*self._extents[key])
        else:
            nodes, deepest, self._deepest = self._nodes, self._deepest, 0
            if id(function) in self._open:
                raise ValueError(f"the function {function.name} calls itself")
            self._open.add(id(function))
            body = self.body(instantiate(function, call, inputs), {**opsets, **_opsets(function.opset_import)})
            self._open.remove(id(function))
            if body.captures:
                raise ValueError(f'the function {function.name} reads "{body.captures[0]}", which nothing produces')
            self._bodies[key], self._extents[key] = body, (self._nodes - nodes, self._deepest - self._depth)
            self._deepest = max(self._deepest, deepest)
        return self._bodies[key]

    def _node(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> Node:
        inputs, domain = list(node.input), _domain(node.domain)
        while inputs and not inputs[-1]:
            inputs.pop()
        attributes = {
            a.name: self.body(a.g, opsets) if a.HasField("g") else _attribute(a)
            for a in node.attribute
            if a.name != "consumed_inputs"  # A hint about memory in opset 1.
        }
        bodies = [value for value in attributes.values() if isinstance(value, Body)]
        captures = tuple(dict.fromkeys(name for body in bodies for name in body.captures))
        plain = Node(
            node.name,
            node.op_type,
            (*inputs, *captures),
            tuple(node.output),
            attributes,
            domain=domain,
            opset=opsets.get(domain, 1),
            captures=captures,
        )
        function = self._functions.get((domain, node.op_type, node.overload))
        if function is None or bodies:
            return plain
        return FunctionNode(**vars(plain), body=self._called(function, node, inputs, opsets))


def _require_wired(graph: Graph, captures: Sequence[str] = ()) -> None:
    if not graph.outputs:
        raise ValueError("it has no outputs")
    if "" in graph.outputs:
        raise ValueError("an output has no name")
    known = {*captures, *graph.constants, *(port.name for port in graph.inputs)}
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


def _element_type(code: int, name: str) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ValueError(f'the tensor "{name}" has the element type {code}, which is not known') from None


def _array(tensor: onnx.TensorProto) -> HostArray:
    dtype = _element_type(tensor.data_type, tensor.name)
    require_count(f'The tensor "{tensor.name}"', len(tensor.dims), MAX_RANK, "axes")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return weight_array(tensor)
    except ValueError as error:
        declared = f'the tensor "{tensor.name}" is declared as {describe(dtype, tensor.dims)}'
        raise ValueError(
            f"{declared}, and its values do not fit that ({str(error).partition(' Failed')[0]})"
        ) from error


def _attribute(attribute: AttributeProto) -> Any:
    if attribute.ref_attr_name:
        raise ValueError(f"the attribute {attribute.name} refers to one of a function, but lies in none")
    match attribute.type:
        case AttributeProto.TENSOR:
            return _array(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return _dense(attribute.sparse_tensor)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
    return helper.get_attribute_value(attribute)


def _dense(tensor: onnx.SparseTensorProto) -> HostArray:
    values, indices = _array(tensor.values), _array(tensor.indices)
    dense = np.full(tuple(tensor.dims), "" if values.dtype.kind == "O" else 0, values.dtype)
    (dense.reshape(-1) if indices.ndim == 1 else dense)[indices if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def read_port(value: onnx.ValueInfoProto) -> Port:
    """Inside a body a type may be left out, and there float32 stands in for it."""
    optional = value.type.HasField("optional_type")
    held = value.type.optional_type.elem_type if optional else value.type
    kind: Kind = "sequence" if held.HasField("sequence_type") else "map" if held.HasField("map_type") else "tensor"
    tensor = (held.sequence_type.elem_type if kind == "sequence" else held).tensor_type
    # Some exporters write -1 for a size that is free.
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in tensor.shape.dim
    )
    return Port(
        value.name,
        _element_type(tensor.elem_type or onnx.TensorProto.FLOAT, value.name),
        tuple(sizes) if kind == "tensor" and tensor.HasField("shape") else None,
        kind,
        optional,
    )
