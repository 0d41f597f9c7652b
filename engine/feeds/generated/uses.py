"""Which nodes read an input's values, however those were cast or reshaped on the way."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ops.traits import bodies_of, only_copies, operator_of

# Their result holds only values of their first input.
PASSES_ON = {"Slice", "Expand", "Tile", "Split", "Gather", "TopK", "ArrayFeatureExtractor", "StringNormalizer"}


@dataclass(frozen=True)
class Use:
    node: Node
    position: int  # Among the node's inputs.
    weights: tuple[HostArray | None, ...]  # For each of its inputs, the stored values if it is a copy of any.

    @property
    def op(self) -> str:
        return operator_of(self.node)


def uses_of(graph: Graph) -> dict[str, list[Use]]:
    found = defaultdict(list)
    for name, use in _uses(graph, {port.name: port.name for port in graph.inputs}, {}):
        found[name].append(use)
    return found


def _stored(node: Node, weights: Mapping[str, HostArray]) -> HostArray | None:
    if operator_of(node) == "Constant":
        return node.attributes.get("value")
    return weights.get(node.inputs[0]) if only_copies(node) else None


def _uses(graph: Graph, copies: Mapping[str, str], outer: Mapping[str, HostArray]) -> Iterator[tuple[str, Use]]:
    """`copies` gives the model's input whose values a tensor holds."""
    copies, weights = dict(copies), {**outer, **graph.constants}
    for node in graph.nodes:
        if (stored := _stored(node, weights)) is not None:
            weights |= dict.fromkeys(node.writes[:1], stored)
        for position, name in enumerate(node.inputs):
            if name not in copies:
                continue
            if position == 0 and (only_copies(node) or operator_of(node) in PASSES_ON):
                copies |= dict.fromkeys(node.writes[: 1 if node.op == "TopK" else None], copies[name])
            else:
                yield copies[name], Use(node, position, tuple(map(weights.get, node.inputs)))
        for body in bodies_of(node):
            own = node.inputs[: len(node.inputs) - len(node.captures)]
            bound = dict(zip((port.name for port in reversed(body.graph.inputs)), reversed(own), strict=False))
            inner_copies = copies | {inner: copies[name] for inner, name in bound.items() if name in copies}
            inner_weights = weights | {inner: weights[name] for inner, name in bound.items() if name in weights}
            yield from _uses(body.graph, inner_copies, inner_weights)
