"""The parts of two regions that the inputs did not reach: untaken branches, and loops that never ran.

An If is made to take its other branch on both sides, and the two results are compared like any others.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from nodewise.engine.compare.comparison import Comparison
from nodewise.engine.interpret.evaluate import Intercept
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.traits import bodies_of, operator_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.region import Region


@dataclass
class _Forcing:
    """An intercept that turns some conditions round, and notes what runs."""

    region: Region
    turned: Collection[Node]
    ran: set[Node]
    choices: dict[Node, None] = field(default_factory=dict)  # The Ifs that an input can turn, as they were met.

    def __call__(self, node: Node, inputs: Inputs) -> Inputs:
        self.ran.add(node)
        if not is_choice(self.region, node) or inputs[0] is None:
            return inputs
        self.choices[node] = None
        return [Tensor(~inputs[0].data, inputs[0].dtype), *inputs[1:]] if node in self.turned else inputs


def is_choice(region: Region, node: Node) -> bool:
    return operator_of(node) == "If" and 0 not in region.weight_places.get(node, ())


@dataclass(frozen=True)
class Unreached:
    difference: Comparison | None = None  # In a branch that was forced.
    uncompared: bool = False


def compare_unreached(
    ours: Region, theirs: Region, compare: Callable[[Intercept, Intercept], Comparison | None]
) -> Unreached:
    """`compare` runs both regions with these intercepts. It gives None if that proves nothing."""
    regions, ran = (ours, theirs), set[Node]()
    pending: list[Sequence[tuple[Node, Node]]] = [()]
    known: set[Node] = set()
    for _ in range(thresholds.MAX_FORCED_RUNS):
        if not pending:
            break
        turned, reached = pending.pop(), set[Node]()
        forcings = [_Forcing(region, {pair[side] for pair in turned}, reached) for side, region in enumerate(regions)]
        if turned:
            comparison = compare(*forcings)
            if comparison is None:
                return Unreached(uncompared=True)
            if comparison.failed:
                return Unreached(comparison)
        else:
            for region, forcing in zip(regions, forcings, strict=True):
                region.with_intercept(forcing).run()
        ran |= reached
        if len(forcings[0].choices) != len(forcings[1].choices):
            return Unreached(uncompared=True)
        new = [pair for pair in zip(*(forcing.choices for forcing in forcings), strict=True) if pair[0] not in known]
        known.update(pair[0] for pair in new)
        pending += [(*turned, pair) for pair in new]
    idle = (node for region in regions for node in region.weight_places if node in ran and _never_ran(node, ran))
    return Unreached(uncompared=bool(pending) or any(idle))


def _never_ran(node: Node, ran: Collection[Node]) -> bool:
    """A loop with no iteration. A branch that a constant rules out is no part of the model."""
    bodies = bodies_of(node) if operator_of(node) != "If" else []
    return any(body.graph.nodes and body.graph.nodes[0] not in ran for body in bodies)


def is_loop(node: Node) -> bool:
    return operator_of(node) == "Loop" or (operator_of(node) == "Scan" and node.opset > 8)


def first_iterations(node: Node, inputs: Inputs) -> Inputs:
    """An intercept that ends each loop early."""
    count = thresholds.FIRST_ITERATIONS
    if not is_loop(node):
        return inputs
    if node.op == "Loop":
        trips = inputs[0]
        return [trips and Tensor(trips.data.clip(0, count), trips.dtype), *inputs[1:]]
    end = len(inputs) - len(node.captures)
    start, shortened = end - node.attributes["num_scan_inputs"], list(inputs)
    for place, axis in zip(
        range(start, end), node.attributes.get("scan_input_axes") or [0] * (end - start), strict=True
    ):
        if tensor := inputs[place]:
            shortened[place] = Tensor(
                tensor.data[(*[slice(None)] * (axis % tensor.data.ndim), slice(count))], tensor.dtype
            )
    return shortened
