"""Finding and moving things in a model, at any depth. A body is a graph or a function."""

import onnx
from onnx import helper, numpy_helper

from tests.support.tampering import bodies, subgraphs

LOCAL_DOMAIN = "local"


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def copy_of(message):
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def all_nodes(model):
    return [node for body in bodies(model) for node in body.node]


def set_nodes(body, nodes):
    nodes = [copy_of(node) for node in nodes]
    del body.node[:]
    body.node.extend(nodes)


def constants(model):
    """The stored tensors by name. A function's inputs are named as at its first call, so they are found too."""
    stored = {tensor.name: tensor for body in bodies(model) for tensor in getattr(body, "initializer", ())}
    nodes = [node for node in all_nodes(model) if node.op_type == "Constant" and node.attribute[0].name == "value"]
    return stored | {node.output[0]: node.attribute[0].t for node in nodes}


def overwrite(tensor, array):
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))


def store(body, name, array):
    tensor = numpy_helper.from_array(array, name)
    if isinstance(body, onnx.FunctionProto):
        body.node.insert(0, helper.make_node("Constant", [], [name], name, value=tensor))
    else:
        body.initializer.append(tensor)
    return name


def reads(node):
    """The node's inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        names += [name for name in free_names(graph.node) if name not in own]
    return names


def free_names(nodes):
    made = {name for node in nodes for name in node.output}
    return list(dict.fromkeys(name for node in nodes for name in reads(node) if name not in made))


def readers(model, name):
    return [node for node in all_nodes(model) if name in node.input and node.domain != LOCAL_DOMAIN]


def output_names(body):
    return [getattr(value, "name", value) for value in body.output]


def only_reader(body, name):
    found = [node for node in body.node if name in reads(node)]
    return found[0] if len(found) == 1 and name not in output_names(body) else None


def producers(body):
    return {name: node for node in body.node for name in node.output if name}


def as_function(name, nodes, outputs, opsets):
    """A function of the nodes, and the call that stands for them."""
    inputs = free_names(nodes)
    function = helper.make_function(LOCAL_DOMAIN, name, inputs, outputs, nodes, opsets)
    return function, helper.make_node(name, inputs, outputs, f"call_{name}", domain=LOCAL_DOMAIN)


def import_domain(model, domain):
    for owner in (model, *model.functions):
        if all(opset.domain != domain for opset in owner.opset_import):
            owner.opset_import.append(helper.make_opsetid(domain, 1))


def tidy(model):
    """Drop unread weights, and sort the nodes, which onnxruntime's tools can leave out of order."""
    used = {name for node in all_nodes(model) for name in node.input}
    for body in reversed(bodies(model)):
        for tensor in list(getattr(body, "initializer", ())):
            if tensor.name not in used and tensor.name not in output_names(body):
                body.initializer.remove(tensor)
        set_nodes(body, in_order(body))
    return model


def in_order(body):
    waiting, ordered = producers(body), []

    def visit(node):
        for name in node.output:
            waiting.pop(name, None)
        for name in reads(node):
            if name in waiting:
                visit(waiting[name])
        ordered.append(node)

    for node in body.node:
        if any(name in waiting for name in node.output):
            visit(node)
    return ordered
