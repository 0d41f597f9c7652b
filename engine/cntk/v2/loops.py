"""Each cycle of a CNTK graph becomes one `Recurrence` node, so that the graph around it has none."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nodewise.engine.cntk.v2.dynamic import DELAYS
from nodewise.engine.ir.graph import CNTK_DOMAIN, Node, Shape, producers_first


@dataclass(frozen=True, eq=False)
class Loop:
    """The functions of one recurrence. Its node's outputs are all of theirs, in this order."""

    delays: tuple[Node, ...]
    steps: tuple[Node, ...]  # The others, producers first.
    reads: tuple[str, ...]  # What the functions call each input of the node.
    stored_shapes: Mapping[str, Shape]  # The static shapes that the file gives for some of their results.

    @property
    def backwards(self) -> bool:
        return self.delays[0].op == "FutureValue"

    @property
    def lengths(self) -> str:
        return self.delays[0].inputs[2]


def functions_of(node: Node) -> tuple[Node, ...]:
    """The primitive functions that a node stands for."""
    loop: Loop | None = node.attributes.get("loop")
    return (*loop.delays, *loop.steps) if loop else (node,)


def _reachable(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found: set[Node] = set()
    pending = [start]
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def with_loops_folded(nodes: Sequence[Node], stored_shapes: Mapping[str, Shape]) -> tuple[Node, ...]:
    producers = {name: node for node in nodes for name in node.outputs}
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    folded: dict[Node, Node] = {}
    for delay in (node for node in nodes if node.op in DELAYS and node not in folded):
        before = _reachable(delay, lambda node: (producers[name] for name in node.inputs if name in producers))
        if delay in before:
            cycle = before & _reachable(delay, lambda node: (r for name in node.outputs for r in readers[name]))
            folded |= dict.fromkeys(cycle, _recurrence([node for node in nodes if node in cycle], stored_shapes))
    ordered = producers_first(list(dict.fromkeys(folded.get(node, node) for node in nodes)))
    _require_order(ordered)
    return ordered


def _require_order(nodes: Sequence[Node]) -> None:
    pending = {name for node in nodes for name in node.outputs}
    for node in nodes:
        if pending.intersection(node.inputs):
            raise ValueError(f"{node.name} depends on its own result at the same step")
        pending.difference_update(node.outputs)


def _recurrence(members: Sequence[Node], stored_shapes: Mapping[str, Shape]) -> Node:
    delays = tuple(node for node in members if node.op in DELAYS)
    steps = producers_first([node for node in members if node.op not in DELAYS])
    _require_order(steps)
    if len({delay.op for delay in delays}) > 1:
        raise ValueError(f"the loop through {delays[0].name} looks both back and ahead")
    if any(delay.dynamic_ranks[0] != 2 or delay.attributes.get("offset", 1) < 1 for delay in delays):
        raise ValueError(f"the loop through {delays[0].name} steps along no sequence")
    outputs = tuple(name for node in (*delays, *steps) for name in node.outputs)
    ranks = {name: rank for node in members for name, rank in zip(node.inputs, node.dynamic_ranks, strict=True)}
    reads = tuple(name for name in ranks if name not in outputs)
    loop = Loop(delays, steps, reads, {name: stored_shapes[name] for name in outputs if name in stored_shapes})
    return Node(
        delays[0].name,
        "Recurrence",
        reads,
        outputs,
        {"loop": loop},
        CNTK_DOMAIN,
        dynamic_ranks=tuple(ranks[name] for name in reads),
        result_type=delays[0].result_type,
    )
