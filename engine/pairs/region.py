"""The nodes between matched tensors, which the engine can run again with changes."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import Intercept, evaluate, has_body
from nodewise.engine.interpret.perturb import Keep
from nodewise.engine.interpret.walk import Inputs, Misfit
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.bodies import FunctionNode
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, Tensor, holds_numbers
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import bodies_of, is_quantised, operator_of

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

    def with_intercept(self, intercept: Intercept | None) -> "Region":
        return replace(self, intercept=in_turn(self.intercept, intercept))

    def run(self, keep: Keep = tensor_of, keep_of: KeepOf | None = None) -> Array | None:
        """In float64. None unless the engine can, and it ends in numbers."""
        values = self._values(keep, keep_of)
        tensor = values.get(self.name) if self.nodes else self.leaf(self.name)
        return tensor.data if tensor and holds_numbers(tensor.data) else None

    def meet_weights(self) -> None:
        """Show every node's weights to the intercept, and compute no more than that takes."""
        self._values(tensor_of, None, weights_only=not any(map(bodies_of, self.nodes)))

    def _values(self, keep: Keep, keep_of: KeepOf | None, weights_only: bool = False) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        last_reader = {name: node for node in self.nodes for name in node.reads}
        for node in self.nodes:
            skipped = weights_only and any(name in self.varying for name in node.writes)
            inputs = [
                None if skipped and name in self.varying else values.get(name) or self.leaf(name)
                for name in node.inputs
            ]
            if skipped:
                if self.intercept:
                    self.intercept(node, inputs)
                continue
            try:
                results = evaluate(self.device, node, inputs, keep, intercept=self.intercept)
                for name, result in zip(node.outputs, results, strict=False):
                    own = keep_of(node, name) if keep_of else tensor_of if has_body(node) else keep
                    values[name] = _typed_as_codes(own(result), node, inputs)
            except (Unsupported, Misfit):
                return {}
            for name in node.reads:
                if last_reader[name] is node:
                    values.pop(name, None)
        return values


def _typed_as_codes(tensor: Tensor, node: Node, inputs: Inputs) -> Tensor:
    """Codes that were left unrounded are held as floats. An operator that only moves or pools them gives codes."""
    first = inputs[0] if inputs else None
    unrounded = first is not None and first.data.dtype.kind == "f" and not is_float(first.dtype)
    if first and unrounded and not is_quantised(node) and operator_of(node) not in ("", "Cast", "CastLike", "Shape"):
        return Tensor(tensor.data, first.dtype) if tensor.data.dtype.kind == "f" else tensor
    return tensor
