"""Nodes that hand a tensor on unchanged, and that an optimiser's patterns do not see through. Identity is removed."""

from collections.abc import Callable, Iterable

import onnx

from nodewise.engine.repair.editing import Builder, Draft, with_nested
from nodewise.engine.repair.facts import Facts

Barrier = Callable[[Builder, str], str]
Edge = tuple[str, int]  # A node, and the place of one of its inputs.


def own_shape(b: Builder, name: str) -> str:
    """It copies nothing. But it is folded into a constant, and quantisers are moved across it."""
    return b("Reshape", name, b("Shape", name))


def sequence(b: Builder, name: str) -> str:
    return b("SequenceAt", b("SequenceConstruct", name), 0)


def maximum(b: Builder, name: str) -> str:
    """For the opsets and the runtimes that have no sequences."""
    return b("Max", name, name)


BARRIERS: dict[str, Barrier] = {
    "a Reshape to the tensor's own shape": own_shape,
    "a sequence of one tensor": sequence,
    "the Max of the tensor and itself": maximum,
}


def edges_of(facts: Facts, names: Iterable[str]) -> list[Edge]:
    """Those inside the region come first, then those into and out of it, and last those from constants."""
    nodes = with_nested(facts, names)
    made, inside = {name for node in nodes for name in node.output}, {node.name for node in nodes}
    after = [reader for name in sorted(made) for reader in facts.readers.get(name, ()) if reader.name not in inside]
    ranks = {
        (node.name, place): 2 if name in facts.stored else int(name not in made or node.name not in inside)
        for node in (*nodes, *after)
        for place, name in enumerate(node.input)
        if name and (node.name in inside or name in made)
    }
    return sorted(ranks, key=ranks.__getitem__)


def with_barriers(facts: Facts, edges: Iterable[Edge], barrier: Barrier) -> onnx.ModelProto:
    draft, chosen = Draft(facts), set(edges)
    for graph, node in draft.nodes(name for name, _ in chosen):
        for place, name in enumerate(node.input):
            if (node.name, place) in chosen:
                node.input[place] = barrier(draft.builder(f"{node.name}/barrier", graph), name)
    return draft.finished()
