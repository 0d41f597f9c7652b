"""Making a graph's names unique across its scopes."""

from collections.abc import Mapping

import onnx


def rename_shadowing_tensors(graph: onnx.GraphProto, outer: Mapping[str, str] | None = None) -> None:
    """onnxruntime's optimiser may give a subgraph's tensor the name of an outer one, and then refuses that graph."""
    _drop_stored_constants(graph)
    names = dict(outer or {})
    own = {value.name for value in (*graph.input, *graph.initializer)} | {n for node in graph.node for n in node.output}
    taken = own | set(names.values())
    for name in sorted(own - {""}):
        new = name
        while name in names and new in taken:
            new += "'"
        names[name] = new
        taken.add(new)
    if outer:
        for value in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
            value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output) if outer else ():
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_shadowing_tensors(attribute.g, names)


def _drop_stored_constants(graph: onnx.GraphProto) -> None:
    """In a subgraph of a subgraph, onnxruntime may save a Constant both as the node and as an initializer."""
    stored = {tensor.name for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and stored.issuperset(node.output):
            del graph.node[index]
