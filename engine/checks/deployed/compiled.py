"""A deployment that has no graph to show: a runtime or a provider that compiles.

Exposing every tensor would change what it compiles. So it runs with only those exposed that lie between its compiled
parts anyway, and is judged by the regions between them. What the user gets comes from a run with none exposed.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.checks.deployed.outcome import Outcome, identical
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.checks.regions.blame import ByRegion, settled
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_saving import exposing, inferred_types
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ops.traits import bodies_of, draws
from nodewise.engine.pairs.differences import MOST_STEPS
from nodewise.engine.pairs.doubts import Unproven
from nodewise.engine.pairs.faults import Fault
from nodewise.engine.report.schema import UNBOUNDED, Difference, Step
from nodewise.engine.runtimes.protocol import Arithmetic, Crash, Runtime, Session
from nodewise.engine.runtimes.trace import Trace

COMPILED = Node("", "compiled code", (), ())  # Stands in a finding for what the runtime runs.
# A long region has a wide tolerance, and names many nodes. It is cut at this length, or from half of it on at a tensor
# with several readers, across which little is fused.
LONGEST_REGION = 12

Feeds = Mapping[str, HostArray]


class Noisy(Unproven):
    """Within its tolerance, but farther off than real rounding leaves it."""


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

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self.graph, (port.name for port in self.graph.inputs))

    @cached_property
    def _exposable(self) -> frozenset[str]:
        containers = {name for name, found in inferred_types(self.model).items() if found.dtype is None}
        values = (name for node in filter(self._wiring.carries_values, self.graph.nodes) for name in node.writes)
        return frozenset(values) - containers - set(self.graph.outputs)

    @cached_property
    def _shown(self) -> frozenset[str]:
        """A draw has to be seen as well, to go on from it. So has a body's result, which is slow to compute."""
        apart = (node for node in self.graph.nodes if draws(node) or bodies_of(node))
        around = {name for node in apart for name in (*node.reads, *node.writes)}
        return self._exposable & (self._session(frozenset()).shows(self.graph) | around)

    @cached_property
    def _cuts(self) -> frozenset[str]:
        """More tensors to expose, if those that it shows leave a long region."""
        cuts, behind, is_needed = set(self._shown), dict[str, set[Node]](), False
        for node in filter(self._wiring.carries_values, self.graph.nodes):
            region = {node}.union(*(behind.get(name, ()) for name in node.reads if name not in cuts))
            behind |= dict.fromkeys(node.writes, region)
            is_fork = any(len(self._wiring.readers.get(name, ())) > 1 for name in node.writes)
            if len(region) >= LONGEST_REGION // (1 + is_fork) and not cuts.issuperset(node.writes):
                cuts.update(self._exposable.intersection(node.writes))
                is_needed |= len(region) >= LONGEST_REGION
        return frozenset(cuts if is_needed or len(cuts) > 2 * len(self._shown) else self._shown)

    def _trace(self, feeds: Feeds, results: Mapping[str, HostValue]) -> Trace:
        return Trace(self.device, {**self.graph.constants, **feeds, **results}, {}, arithmetic=self.arithmetic)

    def _judged(self, trace: Trace, wrong: Collection[str]) -> tuple[list[Fault], list[Unproven]]:
        needed, faults, unproven = self.graph.upstream(self.graph.outputs), [], dict[str, Unproven]()
        local = {node: check_node(node, trace) for node in needed}
        for node, found in settled(self.graph, trace, local).items():
            region = found if isinstance(found, ByRegion) else ByRegion(found.status, detail=_clause(found.reason))
            tensor, nodes = region.tensor or node.writes[0], list(region.suspects or [node])
            if found.status == "wrong" and any(suspect.name in wrong for suspect in nodes):
                unproven[tensor] = Unproven(tensor, "wrong", (nodes[-1].name,), ())
            elif found.status == "wrong":
                steps = [Step(suspect.name, suspect.op) for suspect in nodes[-MOST_STEPS:]]
                difference = Difference(tensor, steps, [], found.error.max_abs if found.error else UNBOUNDED, [], [])
                faults.append(Fault(tensor, tensor, nodes, [COMPILED], region.detail, [], [], difference))
            elif region.doubt:
                earlier = unproven[tensor].original if tensor in unproven else ()
                kind = Noisy if region.is_noisy else Unproven
                unproven[tensor] = kind(tensor, region.doubt, (*earlier, node.name), ())
        return faults, list(unproven.values())

    def _judge(self, feeds: Feeds, outputs: dict[str, HostValue], wrong: frozenset[str]) -> Outcome:
        """Ever shorter regions. A fault that goes when more is exposed is one of fusion, and stands as it was found."""
        faults, unproven, runs = list[Fault](), list[Unproven](), dict[frozenset[str], Mapping[str, HostValue]]()

        def judge_with(exposed: frozenset[str]) -> None:
            nonlocal faults, unproven
            with contextlib.suppress(Crash):  # It cannot hand over one of them.
                if exposed not in runs:
                    runs[exposed] = self._session(exposed).run(feeds) if exposed else outputs
                    narrower, unproven = self._judged(self._trace(feeds, runs[exposed]), wrong)
                    faults = narrower or faults

        judge_with(self._shown)
        judge_with(self._cuts)
        vague = {node for place in unproven if place.doubt != "wrong" for node in place.original}
        more = {name for node in self.graph.nodes if node.name in vague or not runs for name in node.writes}
        judge_with(self._cuts | (self._exposable & more))
        shown = next(iter(runs.values()), {})
        if not faults and not all(identical(shown.get(name), value) for name, value in outputs.items()):
            # Exposing has changed something. If the whole model's tolerance is too wide, the regions carry the proof.
            faults, doubts = self._judged(self._trace(feeds, outputs), wrong)
            unproven = [*unproven, *(place for place in doubts if isinstance(place, Noisy))] if runs else doubts
        placed = self._session(frozenset()).provider_of
        providers = {node.name: placed(node.name) for node in self.graph.nodes}
        return Outcome(None, faults, unproven, outputs=outputs, by_regions=True, providers=providers, shown=shown)


def _clause(reason: str | None) -> str:
    """`In "y", 3 of 4 values are off.` without its frame."""
    return (reason or "").removesuffix(".").split('", ', 1)[-1]
