"""A deployment that has no graph to show: a runtime or a provider that compiles.

Exposing every tensor would change what it compiles. So it runs with only those exposed that lie between its compiled
parts anyway, and is judged by the regions between them. What the user gets comes from a run with none exposed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.checks.deployed.outcome import Outcome, identical
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.checks.regions import ByRegion, Regions
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_saving import exposing, inferred_types
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ops.traits import bodies_of, draws
from nodewise.engine.pairs.doubts import Unproven
from nodewise.engine.pairs.faults import Fault
from nodewise.engine.runtimes.protocol import Arithmetic, Crash, Runtime, Session
from nodewise.engine.runtimes.trace import Trace

COMPILED = Node("", "compiled code", (), ())  # Stands in a finding for what the runtime runs.
# A long region has a wide tolerance, and names many nodes. It is cut at this length, or from half of it on at a tensor
# with several readers, across which little is fused.
LONGEST_REGION = 12

Feeds = Mapping[str, HostArray]


@dataclass
class Compiled:
    model: onnx.ModelProto
    graph: Graph
    device: Device
    runtime: Runtime
    deployment: Deployment
    arithmetic: Arithmetic
    _sessions: dict[frozenset[str], Session] = field(default_factory=dict)  # By the tensors that they expose.

    def _session(self, exposed: frozenset[str]) -> Session:
        if exposed not in self._sessions:
            model = exposing(self.model, [name for name in self.graph.producers if name in exposed])
            self._sessions[exposed] = self.runtime.open_as_deployed(model, self.deployment)
        return self._sessions[exposed]

    def run(self, feeds: Feeds, wrong: frozenset[str]) -> Callable[[], Outcome]:
        """Raises Crash if the model does not run as the user deploys it. The function does the rest of the check."""
        outputs = self._session(frozenset()).run(feeds)
        return lambda: self._judge(feeds, outputs, wrong)

    def _exposures(self, feeds: Feeds) -> Iterator[frozenset[str]]:
        """What it shows, and then more if that leaves long regions. A draw has to be seen, to go on from it."""
        graph, wiring = self.graph, Wiring(self.graph, feeds)
        containers = {name for name, found in inferred_types(self.model).items() if found.dtype is None}
        usable = wiring.varying.intersection(graph.producers) - wiring.sizes - containers - set(graph.outputs)
        apart = (node for node in graph.nodes if draws(node) or bodies_of(node))
        drawn = {name for node in apart for name in (*node.reads, *node.writes)}
        yield (shown := frozenset((self._session(frozenset()).shows(graph) | drawn) & usable))
        cuts, behind, is_needed = set(shown), dict[str, set[Node]](), False
        for node in filter(wiring.carries_values, graph.nodes):
            region = {node}.union(*(behind.get(name, ()) for name in node.reads if name not in cuts))
            behind |= dict.fromkeys(node.writes, region)
            is_fork = any(len(wiring.readers.get(name, ())) > 1 for name in node.writes)
            if len(region) >= LONGEST_REGION // (1 + is_fork) and not cuts.issuperset(node.writes):
                cuts.update(usable.intersection(node.writes))
                is_needed |= len(region) >= LONGEST_REGION
        if is_needed or len(cuts) > 2 * len(shown):
            yield frozenset(cuts)

    def _trace(self, feeds: Feeds, results: Mapping[str, HostValue]) -> Trace:
        return Trace(self.device, {**self.graph.constants, **feeds, **results}, {}, arithmetic=self.arithmetic)

    def _judged(self, trace: Trace, wrong: Collection[str]) -> tuple[list[Fault], list[Unproven]]:
        needed, faults, unproven = self.graph.upstream(self.graph.outputs), [], dict[str, Unproven]()
        local = {node: check_node(node, trace) for node in needed}
        for node, found in Regions(self.graph, trace).settled(local).items():
            region = found if isinstance(found, ByRegion) else ByRegion(found.status, detail=_clause(found.reason))
            tensor, nodes = region.tensor or node.writes[0], list(region.suspects or [node])
            if found.status == "wrong" and any(suspect.name in wrong for suspect in nodes):
                unproven[tensor] = Unproven(tensor, "wrong", (nodes[-1].name,), ())
            elif found.status == "wrong":
                faults.append(Fault(tensor, tensor, nodes, [COMPILED], region.detail, [], []))
            elif region.doubt:
                unproven[tensor] = Unproven(tensor, region.doubt, (node.name,), ())
        return faults, list(unproven.values())

    def _judge(self, feeds: Feeds, outputs: dict[str, HostValue], wrong: frozenset[str]) -> Outcome:
        faults, unproven, exposed, shown = list[Fault](), list[Unproven](), frozenset[str](), None
        for more in self._exposures(feeds):
            try:
                results = self._session(more).run(feeds) if more else outputs
            except Crash:  # It cannot hand over one of them.
                continue
            narrower, unproven = self._judged(self._trace(feeds, results), wrong)
            faults, exposed, shown = narrower or faults, more, shown or results
        if not faults and not (shown and all(identical(shown.get(name), value) for name, value in outputs.items())):
            # Exposing has changed something. If the whole model's tolerance is too wide, the regions carry the proof.
            faults, doubts = self._judged(self._trace(feeds, outputs), wrong)
            unproven = unproven if shown else doubts
        placed = self._session(frozenset()).provider_of
        outcome = Outcome(None, faults, unproven, outputs=outputs, regions=len(exposed) + len(outputs))
        return replace(
            outcome, providers={node.name: placed(node.name) for node in self.graph.nodes}, shown=shown or {}
        )


def _clause(reason: str | None) -> str:
    """`In "y", 3 of 4 values are off.` without its frame."""
    return (reason or "").removesuffix(".").split('", ', 1)[-1]
