"""Deriving a model from another: scrambling its names, and planting faults in it."""

import numpy as np
import onnx


def scrambled(proto):
    """A copy with new inner names, and each old tensor name's new one. Nodes are named after their output."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    graph = copy.graph
    edges = {"", *(value.name for value in (*graph.input, *graph.output))}
    inner = [*(tensor.name for tensor in graph.initializer), *(name for node in graph.node for name in node.output)]
    order = np.random.default_rng(0).permutation(len(inner))
    names = {name: name if name in edges else f"s{number}" for name, number in zip(inner, order, strict=True)}
    for tensor in graph.initializer:
        tensor.name = names[tensor.name]
    for node in graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        node.name = node.output[0]
    del graph.value_info[:]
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
