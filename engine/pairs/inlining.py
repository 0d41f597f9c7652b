"""Opening the calls of functions that draw, so that each draw can be paired with the derived model's."""

from collections.abc import Container, Iterator
from dataclasses import replace

from nodewise.engine.ir.bodies import FunctionNode
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.registry import NEWEST_OPSET
from nodewise.engine.ops.traits import bodies_of, draws


def with_draws_inlined(graph: Graph, kept: Container[str]) -> Graph:
    """The nodes of a body take the name of its call. Calls of the functions that are `kept` stay."""
    constants = dict(graph.constants)

    def inlined(node: Node) -> Iterator[Node]:
        if not (isinstance(node, FunctionNode) and bodies_of(node) and draws(node)) or node.op in kept:
            yield node
            return
        body = node.body.graph
        if any(inner.captures for inner in body.nodes):  # Their bodies read tensors by their inner names.
            yield node
            return
        names = {name: f"{node.outputs[0]}/{name}" for name in (*body.constants, *body.producers)}
        names |= {port.name: name for port, name in zip(body.inputs, node.inputs, strict=False)}
        constants.update({names[name]: array for name, array in body.constants.items()})
        for inner in body.nodes:
            inputs, outputs = (tuple(names.get(name, "") for name in own) for own in (inner.inputs, inner.outputs))
            yield from inlined(replace(inner, name=node.name, inputs=inputs, outputs=outputs))
        for inside, outside in zip(body.outputs, node.outputs, strict=False):
            if outside:
                yield Node(node.name, "Identity", (names[inside],), (outside,), opset=NEWEST_OPSET)

    nodes = tuple(inner for node in graph.nodes for inner in inlined(node))
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes, constants=constants)
