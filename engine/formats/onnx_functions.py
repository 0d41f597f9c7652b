"""Turning a function, the model's own or the specification's, into the body of one call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import DType, Node, Shape


def subgraphs(attributes: Iterable[AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for a in attributes for graph in ([a.g] if a.HasField("g") else a.graphs)]


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto, inputs: Sequence[str]) -> onnx.GraphProto:
    """The function's nodes with the call's attributes filled in, and without the inputs that the call leaves out."""
    if len(inputs) > len(function.input):
        raise ValueError(f'the function {function.name} takes {len(function.input)} inputs, but "{call.name}" has more')
    graph = onnx.GraphProto(
        name=function.name,
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input[: len(inputs)]],
        output=[onnx.ValueInfoProto(name=name) for name in function.output[: len(call.output)] if name],
    )
    given = {formal for formal, actual in zip(function.input, inputs, strict=False) if actual}
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    _fill(graph, attributes, set(function.input) - given)
    return graph


def _fill(graph: onnx.GraphProto, attributes: Mapping[str, AttributeProto], absent: set[str]) -> None:
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for inner in subgraphs(node.attribute):
            _fill(inner, attributes, absent - {value.name for value in inner.input})
        for index, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            elif reference:
                del node.attribute[index]


def standard_function(
    node: Node, inputs: Sequence[tuple[DType, Shape] | None]
) -> tuple[onnx.FunctionProto, onnx.NodeProto] | None:
    """The body by which the specification defines the node's operator, if it does, and the node as a call of it."""
    if not defs.has(node.op, node.opset, node.domain):
        return None
    schema: Any = defs.get_schema(node.op, node.opset, node.domain)
    if not set(node.attributes) <= set(schema.attributes):
        return None
    inputs = inputs[: len(inputs) - len(node.captures)]
    call = helper.make_node(node.op, node.inputs[: len(inputs)], node.outputs, node.name, domain=node.domain)
    for name, declared in schema.attributes.items():
        if name in node.attributes:
            value = node.attributes[name]
            value = value.proto if isinstance(value, Body) else value
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            call.attribute.append(helper.make_attribute(name, value, attr_type=int(declared.type)))
        elif declared.default_value.name:
            call.attribute.append(declared.default_value)
    if opset := _fitting(schema.function_opset_versions, node.opset):
        data = schema.get_function_with_opset_version(opset)
    elif opset := _fitting(schema.context_dependent_function_opset_versions, node.opset):
        types = [_type(given).SerializeToString() for given in inputs]
        data = schema.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), types)
    else:
        return None
    return (onnx.FunctionProto.FromString(data), call) if data else None


def _fitting(opsets: Sequence[int], wanted: int) -> int | None:
    """Some bodies are written in a later opset than their operator's, and define it all the same."""
    return max((opset for opset in opsets if opset <= wanted), default=min(opsets, default=None))


def _type(given: tuple[DType, Shape] | None) -> onnx.TypeProto:
    if given is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(given[0]), given[1])


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node.attribute):
            yield from nested_nodes(graph.node)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node.attribute):
            yield from graphs_in(inner)
