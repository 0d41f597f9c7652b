"""What became of a spoilt node that was later fused, folded or moved into a function, or that only makes a weight."""

from onnx import AttributeProto

from tests.mutation.editing import constants


def _signatures(model):
    """For each node of the main graph that works on data: all that it is, with its weights and its bodies."""
    functions = {function.name: function for function in model.functions}
    weights = {name: tensor.raw_data or tensor.SerializeToString() for name, tensor in constants(model).items()}

    def signature(node):
        bodies = [a.g for a in node.attribute if a.type == AttributeProto.GRAPH]
        bodies += [functions[node.op_type]] if node.op_type in functions else []
        plain = [a.name if a.type == AttributeProto.GRAPH else a.SerializeToString() for a in node.attribute]
        inner = [[signature(each) for each in body.node] for body in bodies]
        return repr((node.op_type, plain, [hash(weights.get(name, name)) for name in node.input], inner))

    found = []
    for node in model.graph.node:
        is_random = node.op_type.startswith("Random") or any(a.type == AttributeProto.GRAPH for a in node.attribute)
        if not is_random and all(name in weights for name in node.input if name):
            weights |= dict.fromkeys(node.output, signature(node))
        else:
            found.append((node, signature(node)))
    return found


def successors(model, twin, names):
    """The first nodes in which the model differs from its faithful twin, unless the spoilt node is still there."""
    nodes, known = _signatures(model), {signature for _, signature in _signatures(twin)}
    if any(node.name in names and signature not in known for node, signature in nodes):
        return set()
    behind, first = set(), set()
    for node, signature in nodes:
        if not behind.isdisjoint(node.input):
            behind.update(node.output)
        elif signature not in known:
            behind.update(node.output)
            first.add(node.name or node.output[0])
    return first
