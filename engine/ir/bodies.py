"""Graphs inside nodes: the bodies of If, Loop and Scan, and of functions.

The outer tensors that a node's bodies read are its `captures`. They also end its `inputs`, so that whoever evaluates
a node from its inputs needs to know nothing of bodies.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from nodewise.engine.ir.graph import Graph, Node, Port
from nodewise.engine.ir.values import Tensor

# A Loop with no trip count may never end. Exporters write a huge count for none, so a higher one than this is none.
MOST_COUNTED_ITERATIONS = 1_000_000
MOST_ITERATIONS = 100_000
NOT_ENDED = (
    f"has not ended within the limit of {MOST_ITERATIONS:,} iterations, or {MOST_COUNTED_ITERATIONS:,} for a Loop with "
    "a trip count up to that. Give inputs on which it ends sooner."
)


@dataclass(frozen=True, eq=False)
class Body:
    graph: Graph
    captures: tuple[str, ...]
    results: tuple[Port, ...]  # The outputs as they are declared.
    # What it takes to make a model of the body.
    proto: onnx.GraphProto
    opsets: Mapping[str, int]

    def bind(self, arguments: Sequence[Tensor | None]) -> dict[str, Tensor]:
        names = [port.name for port in self.graph.inputs]
        if len(names) > len(arguments):  # Old files list a graph's weights among its inputs.
            names = [name for name in names if name not in self.graph.constants]
        if len(names) != len(arguments):
            raise ValueError(f"its body takes {len(names)} inputs and is given {len(arguments)}")
        return {name: tensor for name, tensor in zip(names, arguments, strict=True) if tensor is not None}

    @cached_property
    def varying(self) -> list[Node]:
        """The nodes that depend on the body's inputs. The others do the same in every iteration."""
        changing, nodes = {port.name for port in self.graph.inputs}, []
        for node in self.graph.nodes:
            if changing.intersection(node.reads):
                changing.update(node.writes)
                nodes.append(node)
        return nodes


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionNode(Node):
    """A call of a function, with the node's attributes already filled into the body."""

    body: Body
    # The body is the specification's. It defines the result, but a runtime may have a kernel that works otherwise.
    standard: bool = False
