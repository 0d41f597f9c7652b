"""The nodes between matched tensors, which the engine can run again with changes."""

import contextlib
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import Intercept, evaluate, has_body
from nodewise.engine.interpret.perturb import Keep
from nodewise.engine.interpret.walk import Inputs, Misfit, walk_nodes
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.bodies import FunctionNode
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, Tensor, holds_numbers
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import bodies_of, is_quantised, operator_of
from nodewise.engine.pairs.thresholds import FAR, LONG_REGION

KeepOf = Callable[[Node, str], Keep]  # By node and output, for the region's own nodes.


def in_turn(first: Intercept | None, second: Intercept | None) -> Intercept | None:
    if first is None or second is None:
        return first or second
    return lambda node, inputs: second(node, first(node, inputs))


def _weight_places(nodes: Sequence[Node], varying: Container[str]) -> Iterator[tuple[Node, list[int]]]:
    for node in nodes:
        yield node, [place for place, name in enumerate(node.inputs) if name and name not in varying]
        for body in bodies_of(node):
            ports = [port.name for port in body.graph.inputs if port.name not in body.graph.constants]
            if isinstance(node, FunctionNode):
                ports = [port for port, name in zip(ports, node.inputs, strict=False) if name in varying]
            fed = [*ports, *(name for name in body.captures if name in varying)]
            yield from _weight_places(body.graph.nodes, Wiring(body.graph, fed).varying)


@dataclass(frozen=True)
class Region:
    device: Device
    nodes: Sequence[Node]  # Producers first, with those that make their weights.
    name: str  # The tensor in which it ends.
    leaf: Callable[[str], Tensor | None]  # The value of a tensor that none of its nodes makes.
    varying: Container[str]  # The tensors that are no weights.
    intercept: Intercept | None = None

    @cached_property
    def weight_places(self) -> dict[Node, list[int]]:
        """Which inputs are weights, for each of its nodes and those in their bodies."""
        return dict(_weight_places(self.nodes, self.varying))

    def inputs(self) -> list[Tensor]:
        """The data that it starts from."""
        made = {name for node in self.nodes for name in node.writes}
        names = dict.fromkeys(n for node in self.nodes for n in node.reads if n in self.varying and n not in made)
        return [tensor for tensor in map(self.leaf, names) if tensor and holds_numbers(tensor.data)]

    def shortened(self, value: Callable[[str], Tensor | None]) -> "Region":
        """Behind a fault, a mask's region reaches back through every layer for a shape, which is taken as given."""
        sizes = {name for node in self.nodes if operator_of(node) in ("Shape", "Size") for name in node.writes}
        if len(self.nodes) <= (FAR if self.name in sizes else LONG_REGION):
            return self
        needed, nodes = {self.name}, []
        for node in reversed(self.nodes):
            if any(name in needed and name not in sizes for name in node.writes):
                nodes.append(node)
                needed.update(node.reads)
        return replace(self, nodes=nodes[::-1], leaf=lambda name: (value if name in sizes else self.leaf)(name))

    def with_intercept(self, intercept: Intercept | None) -> "Region":
        return replace(self, intercept=in_turn(self.intercept, intercept))

    def run(self, keep: Keep = tensor_of, keep_of: KeepOf | None = None) -> Array | None:
        """In float64. None unless the engine can, and it ends in numbers."""

        def step(node: Node, inputs: Inputs) -> list[Tensor]:
            results = evaluate(self.device, node, inputs, keep, intercept=self.intercept)
            own = tensor_of if has_body(node) else keep  # Inside a body, each result has been through it.
            pairs = zip(node.outputs, results, strict=False)
            return [_typed_as_codes((keep_of(node, n) if keep_of else own)(r), node, inputs) for n, r in pairs]

        try:
            steps = walk_nodes(self.nodes, self.leaf, step)
            tensor = next((made[self.name] for _, made in steps if self.name in made), None) or (
                None if self.nodes else self.leaf(self.name)
            )
        except (Unsupported, Misfit):
            return None
        return tensor.data if tensor and holds_numbers(tensor.data) else None

    def value_of(self, name: str) -> Array | None:
        """That of any tensor which it reads or makes, such as a weight."""
        return replace(self, nodes=Graph(tuple(self.nodes), (), (), {}).upstream([name]), name=name).run()

    def meet_weights(self) -> None:
        """Show every node's weights to the intercept, and compute no more than that takes."""
        if any(map(bodies_of, self.nodes)):
            self.run()
            return

        def step(node: Node, inputs: Inputs) -> list[Tensor]:
            if not any(name in self.varying for name in node.writes):
                return list(map(tensor_of, evaluate(self.device, node, inputs, intercept=self.intercept)))
            if self.intercept:
                self.intercept(node, inputs)
            return []

        with contextlib.suppress(Unsupported, Misfit):
            deque(walk_nodes(self.nodes, lambda name: None if name in self.varying else self.leaf(name), step), 0)


def _typed_as_codes(tensor: Tensor, node: Node, inputs: Inputs) -> Tensor:
    """Codes that were left unrounded are held as floats. An operator that only moves or pools them gives codes."""
    first = inputs[0] if inputs else None
    unrounded = first is not None and first.data.dtype.kind == "f" and not is_float(first.dtype)
    if first and unrounded and not is_quantised(node) and operator_of(node) not in ("", "Cast", "CastLike", "Shape"):
        return Tensor(tensor.data, first.dtype) if tensor.data.dtype.kind == "f" else tensor
    return tensor
