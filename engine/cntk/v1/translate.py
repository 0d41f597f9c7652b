"""Walking a v1 network and writing each node with its rule. Shapes are not stored, so they follow from the walk."""

import inspect
from dataclasses import dataclass, field, replace
from functools import cache
from graphlib import CycleError, TopologicalSorter

from nodewise.engine.cntk.v1.builder import RULES, SEQUENCE, Builder, Rule, Value
from nodewise.engine.cntk.v1.network import Network, StoredNode
from nodewise.engine.cntk.v1.stream import Damage
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Graph, Shape

DELAYS = ("PastValue", "FutureValue")
MAX_WALKS = 64

_signature = cache(inspect.signature)


@dataclass
class _Walk:
    builder: Builder
    values: dict[str, Value] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def visit(self, node: StoredNode, inputs: list[Value | None]) -> None:
        try:
            if node.kind not in RULES:
                raise Unsupported("nodewise cannot compute this type of node")
            if len(known := [x for x in inputs if x is not None]) < len(inputs):
                return self.builder.decline(node, "")  # The reason lies with a node before it.
            self.values[node.name] = self.builder.write(node, _fitting_rule(node), known)
        except Unsupported as error:
            self.builder.decline(node, str(error))
        except Damage as error:
            self.faults.append(f"in {node.title}, {error}")
        return None


def translate(network: Network) -> Builder:
    """A delay stores its shape, but loosely: a bias of [n, 1] inside a loop adds an axis. So walk until all agree."""
    order = _order(network)
    delays = [node for node in order if node.kind in DELAYS and node.inputs]
    delayed: dict[str, Shape] = {node.name: node.fields["dims"] for node in delays}
    for _ in range(MAX_WALKS):
        walk = _Walk(Builder(network))
        for node in order:
            inputs = [walk.values.get(name) for name in node.inputs]
            if node.name in delayed:
                inputs[0] = Value(node.inputs[0], delayed[node.name], SEQUENCE)
            walk.visit(node, inputs)
        found = delayed | {node.name: x.dims for node in delays if (x := walk.values.get(node.inputs[0]))}
        if found == delayed:
            if walk.faults:
                raise Damage(walk.faults[0])
            return _with_reasons(walk.builder)
        delayed = found
    raise Damage("the shapes in a recurrence never settle")


def _order(network: Network) -> list[StoredNode]:
    """What the outputs depend on, producers first, except that a delay does not wait for what it delays."""
    needs: dict[str, tuple[str, ...]] = {}
    pending = list(network.outputs)
    while pending:
        if (node := network.nodes[pending.pop()]).name not in needs:
            needs[node.name] = node.inputs[1:] if node.kind in DELAYS else node.inputs
            pending += node.inputs
    try:
        return [network.nodes[name] for name in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise Damage(f"{network.nodes[error.args[1][0]].title} depends on itself with no delay") from error


def _fitting_rule(node: StoredNode) -> Rule:
    try:
        _signature(RULES[node.kind]).bind(None, *node.inputs, **node.fields)
    except TypeError as error:
        raise Damage(f"it cannot have {len(node.inputs)} inputs") from error
    return RULES[node.kind]


def _with_reasons(builder: Builder) -> Builder:
    for name, reason in builder.declined.items():
        if reason:
            builder.node = builder.network.nodes[name]
            builder.remark(f"{builder.node.kind} {{}} cannot be run or converted: {reason}.")
    return builder


def with_declined_nodes(graph: Graph, builder: Builder) -> Graph:
    """Give each stand-in the v1 type that it stands for, so that a refusal names that."""
    kinds = {(name,): f"v1.{builder.network.nodes[name].kind}" for name in builder.declined}
    return replace(
        graph, nodes=tuple(replace(n, op=kinds[n.outputs]) if n.outputs in kinds else n for n in graph.nodes)
    )
