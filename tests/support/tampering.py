"""Deriving a model from another: scrambling its names, and planting faults in it."""

import numpy as np
import onnx


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def bodies(proto):
    """The main graph, the functions and every subgraph, each before those that it holds."""
    found = [proto.graph, *proto.functions]
    for body in found:
        found.extend(graph for node in body.node for graph in subgraphs(node))
    return found


def scrambled(proto, seed=0):
    """A copy with new inner names, and each old tensor name's new one. Nodes are named after their output."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    edges = {"", *(value.name for value in (*copy.graph.input, *copy.graph.output))}
    graphs = [body for body in bodies(copy) if isinstance(body, onnx.GraphProto)]
    nodes = [node for body in bodies(copy) for node in body.node]
    inner = [
        *(tensor.name for graph in graphs for tensor in graph.initializer),
        *(name for node in nodes for name in node.output),
        *(value.name for graph in graphs[1:] for value in graph.input),
        *(name for function in copy.functions for name in function.input),
    ]
    order = np.random.default_rng(seed).permutation(len(inner))
    names = {name: name if name in edges else f"s{number}" for name, number in zip(inner, order, strict=True)}
    for graph in graphs:
        for value in (*graph.initializer, *graph.input, *graph.output):
            value.name = names.get(value.name, value.name)
    for each in (*nodes, *copy.functions):
        each.input[:], each.output[:] = ([names.get(name, name) for name in side] for side in (each.input, each.output))
    functions = {(function.domain, function.name): f"f{number}" for number, function in enumerate(copy.functions)}
    for function in copy.functions:
        function.name = functions[function.domain, function.name]
    for node in nodes:
        node.name, node.op_type = node.output[0], functions.get((node.domain, node.op_type), node.op_type)
    for body in bodies(copy):
        del body.value_info[:]
    return copy, names


def nth(proto, op, place):
    return [node for node in proto.graph.node if node.op_type == op][place]


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    return node.name


def change_weight(proto, node, index, change):
    """The node gets a changed copy of one of its weights, whether that is an initializer or a Constant."""
    constants = {other.output[0]: other.attribute[0].t for other in proto.graph.node if other.op_type == "Constant"}
    tensor = ({tensor.name: tensor for tensor in proto.graph.initializer} | constants)[node.input[index]]
    array = onnx.numpy_helper.to_array(tensor)
    node.input[index] = f"{node.name}.weight"
    changed = np.array(change(array.copy()), array.dtype, order="C")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(changed, node.input[index]))
    return node.name
