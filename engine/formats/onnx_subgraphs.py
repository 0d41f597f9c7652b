"""A part of a model as a model of its own: some of its nodes, or a body."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import helper, numpy_helper

from nodewise.engine.arrays.device import CPU, HostValue
from nodewise.engine.formats.onnx_functions import subgraphs
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import Graph, Node, Port

# From this version on, a graph need not list its weights among its inputs.
LEAST_IR_VERSION = 4


def with_nodes(proto: onnx.ModelProto, nodes: Sequence[Node], outputs: Sequence[str]) -> onnx.ModelProto:
    """The model with only these nodes, and the weights and inputs that they read."""
    made, read = {name for node in nodes for name in node.writes}, {name for node in nodes for name in node.reads}
    graph = proto.graph
    part = onnx.GraphProto(
        name=graph.name,
        node=[node for node in graph.node if not made.isdisjoint(node.output)],
        input=[value for value in graph.input if value.name in read],
        output=[onnx.ValueInfoProto(name=name) for name in outputs],
        initializer=[tensor for tensor in graph.initializer if tensor.name in read],
        sparse_initializer=[tensor for tensor in graph.sparse_initializer if tensor.values.name in read],
    )
    return onnx.ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, functions=proto.functions, graph=part
    )


def model_of_segment(
    outer: onnx.ModelProto,
    graph: Graph,
    nodes: Sequence[Node],
    traced: Mapping[str, HostValue],
    types: Mapping[str, str],
    ranked: Container[str],
) -> tuple[onnx.ModelProto, dict[str, HostValue]]:
    """A model that gives all that these nodes make, and the earlier tensors that it is to be fed.

    A Constant is made again, so that it stays a weight, and so is a value that onnxruntime could not hand over.
    Only the `ranked` inputs declare a rank: one that the whole model leaves open can make an untaken branch invalid.
    """
    chosen, given = set(nodes), {}
    pending = [name for node in nodes for name in node.reads]
    while pending:
        if (maker := graph.producers.get(name := pending.pop())) is None or maker in chosen:
            continue
        if name in traced and maker.op != "Constant":
            given[name] = traced[name]
        else:
            chosen.add(maker)
            pending += maker.reads
    given = {name: value for name, value in given.items() if graph.producers[name] not in chosen}
    proto = with_nodes(outer, list(chosen), [name for node in nodes for name in node.writes])
    for name, value in given.items():
        declared = _parsed(types[name])
        if name in ranked and declared.HasField("tensor_type"):
            declared = helper.make_tensor_type_proto(declared.tensor_type.elem_type, [None] * value.ndim)
        proto.graph.input.append(helper.make_value_info(name, declared))
    made = {name for node in chosen for name in node.writes}
    proto.graph.value_info.extend(value for value in outer.graph.value_info if value.name in made)
    return proto, given


def model_of_body(
    outer: onnx.ModelProto,
    body: Body,
    values: Mapping[str, HostValue],
    weights: Mapping[str, HostValue],
    inputs: Mapping[str, str | None],
) -> tuple[onnx.ModelProto, Graph]:
    """`inputs` has the type of each input as onnxruntime writes it, where that is known.

    No shape is declared, since shapes may change from one iteration to the next. Nor is an output: the trace adds all.
    """
    declared = {value.name: value.type for value in body.proto.input}
    graph = onnx.GraphProto(
        name=body.proto.name or "body",
        node=body.proto.node,
        initializer=[*body.proto.initializer, *(numpy_helper.from_array(w, name) for name, w in weights.items())],
        sparse_initializer=body.proto.sparse_initializer,
    )
    for name, written in inputs.items():
        found = _parsed(written) if written else _shapeless(declared.get(name, onnx.TypeProto()))
        graph.input.append(helper.make_value_info(name, found or _type_of(values[name])))
    proto = onnx.ModelProto(
        ir_version=max(outer.ir_version, LEAST_IR_VERSION),
        opset_import=[helper.make_opsetid(domain, version) for domain, version in body.opsets.items()],
        functions=_called(outer, body),
        graph=graph,
    )
    ports = tuple(Port(name, CPU.upload(values[name]).dtype, None) for name in inputs)
    return proto, replace(body.graph, inputs=ports, outputs=(), constants={**body.graph.constants, **weights})


def _called(outer: onnx.ModelProto, body: Body) -> list[onnx.FunctionProto]:
    """The functions that the body needs. An export can have hundreds, and each call of one gets a model."""
    needed, pending = set(), list(body.proto.node)
    while pending:
        node = pending.pop()
        pending += (inner for graph in subgraphs(node.attribute) for inner in graph.node)
        if node.op_type not in needed:
            needed.add(node.op_type)
            pending += (
                inner for function in outer.functions if function.name == node.op_type for inner in function.node
            )
    return [function for function in outer.functions if function.name in needed]


def _element_code(name: str) -> int:
    """ONNX's number for an element type as onnxruntime writes it: `float`, `Float8E4M3FN`."""
    return int(onnx.TensorProto.DataType.Value(name.upper()))


def _parsed(written: str) -> onnx.TypeProto:
    kind, _, inner = written.removesuffix(")").partition("(")
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_element_code(key), _parsed(value))
    if kind in ("seq", "optional"):
        return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(_parsed(inner))
    return helper.make_tensor_type_proto(_element_code(inner or kind), None)


def _shapeless(declared: onnx.TypeProto) -> onnx.TypeProto | None:
    """None if the declaration is not complete."""
    match declared.WhichOneof("value"):
        case "tensor_type" if declared.tensor_type.elem_type:
            return helper.make_tensor_type_proto(declared.tensor_type.elem_type, None)
        case "sequence_type" if inner := _shapeless(declared.sequence_type.elem_type):
            return helper.make_sequence_type_proto(inner)
        case "optional_type" if inner := _shapeless(declared.optional_type.elem_type):
            return helper.make_optional_type_proto(inner)
    return None


def _type_of(value: HostValue) -> onnx.TypeProto:
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(CPU.upload(value).dtype), None)
    return helper.make_sequence_type_proto(tensor) if isinstance(value, list) else tensor
