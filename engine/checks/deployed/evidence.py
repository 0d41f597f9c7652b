"""What the deployed run shows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from nodewise.engine.checks.deployed.compiled import Noisy
from nodewise.engine.checks.deployed.findings import CureSearch
from nodewise.engine.checks.deployed.loss import loss_evidence
from nodewise.engine.checks.deployed.run import Deployed, Outcome
from nodewise.engine.checks.observe import Observation
from nodewise.engine.errors import InputError
from nodewise.engine.models.subject import Subject
from nodewise.engine.pairs.doubts import REASONS
from nodewise.engine.report.evidence import Claim, Evidence, OptimisedGraph, Requirement
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import listed
from nodewise.engine.runtimes.known_good import setup_fault
from nodewise.engine.runtimes.protocol import CPU_PROVIDER, Arithmetic, Crash


@dataclass
class AsDeployed:
    subject: Subject
    deployed: Deployed
    _diagnosed: set[object] = field(default_factory=set)  # A cure is sought once for each place.

    def requirements(self) -> list[Requirement]:
        return [Requirement("deployed", name, self.subject.maker(name)) for name in self.subject.graph.outputs]

    def evidence(self, seen: Observation, outcome: Outcome) -> Iterator[Evidence]:
        feeds = self.subject.feeds(seen.sample)
        if outcome.faults and seen.wrong:  # A node that is wrong as written may be all that is wrong as deployed.
            outcome = self.deployed.check(feeds, seen.trace, seen.wrong)
        search = CureSearch(self.deployed, feeds, seen.trace, seen.wrong)
        if outcome.crash and str(outcome.crash) not in self._diagnosed:
            self._diagnosed.add(str(outcome.crash))
            why = self._setup_fault(outcome.crash)
            yield (
                Claim(Requirement("deployed", "installation"), why)
                if why
                else search.crash(self.subject.proto, outcome)
            )
        faults = [fault for fault in outcome.faults if fault.tensor not in self._diagnosed]
        self._diagnosed.update(fault.tensor for fault in faults)
        yield from search.faults(faults)
        yield from map(Claim, self.requirements())
        if outcome.nodes:
            yield OptimisedGraph(outcome.nodes)
        for place in outcome.unproven:
            noisy = f'"{place.tensor}" is farther off than rounding explains'
            reason = noisy if isinstance(place, Noisy) else REASONS[place.doubt]
            why = f"What the optimiser made of it could not be checked: {reason}."
            if place.doubt in ("wrong", "not_finite"):  # The first has its finding, and the second is up to the inputs.
                yield Limit("open" if place.doubt == "wrong" else "not_finite", list(place.original), why)
            else:
                yield Claim(Requirement("deployed", place.tensor, place.original), why)
        if nodes := [node for name in outcome.partly_open for node in self.subject.maker(name)]:
            yield Limit(
                "open", nodes, "As deployed, some elements depend on an open answer, and only the others were held."
            )
        if outcome.outputs_only:
            why = "onnxruntime cannot load its optimised graph again, so as deployed only the outputs were compared."
            yield Limit("fallback", [], why)
        if (arithmetic := self.deployed.runtime.arithmetic(self.deployed.deployment)).compiles:
            yield from loss_evidence(seen, outcome, arithmetic)
        yield from self._fallbacks(seen, outcome, arithmetic)

    def _setup_fault(self, crash: Crash) -> str | None:
        opener, deployment = self.deployed.runtime.open_as_deployed, self.deployed.deployment
        why = setup_fault(partial(opener, deployment=deployment))
        keys, plain = list(deployment.session_config), replace(deployment, session_config={})
        if why and keys and not setup_fault(partial(opener, deployment=plain)):
            said = f"With the session config {listed(keys)}, onnxruntime runs no model at all. It says: {crash}"
            raise InputError("wrong_options", said)
        return why

    def _fallbacks(self, seen: Observation, outcome: Outcome, arithmetic: Arithmetic) -> Iterator[Limit]:
        runtime = self.deployed.runtime
        yield from (Limit("fallback", [], why) for why in runtime.shortcomings)
        if not runtime.is_live and seen.wrong and not (self.deployed.deployment.precision or arithmetic.narrow_unit):
            remark("The trace was held to the model's types. If it was computed in a narrower float, give --precision.")
        if outcome.by_regions:
            cause = (
                "compiles this model" if arithmetic.compiles else f"{runtime.version} cannot save its optimised graph"
            )
            why = f"onnxruntime {cause}, so as deployed it was judged by regions, with some tensors exposed."
            yield Limit("fallback", [], why)
        # As deployed, a node that has been fused away is not told from one that has been compiled.
        on_cpu = {name for run in (seen.trace, outcome) for name, ran in run.providers.items() if ran == CPU_PROVIDER}
        if runtime.provider != CPU_PROVIDER and (nodes := [n.name for n in seen.graph.nodes if n.name in on_cpu]):
            which = "Every node" if len(nodes) == len(seen.graph.nodes) else "These nodes"
            yield Limit("fallback", nodes, f"{which} fell back from {runtime.provider} to the CPU.")
