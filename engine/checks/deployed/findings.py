"""From what went wrong as deployed to findings, each with its cure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from nodewise.engine.checks.deployed.cure import EXACT_QUANTISATION, advice, find_cure, passes_turned_off
from nodewise.engine.checks.deployed.run import Deployed, Outcome
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ops.traits import is_quantised
from nodewise.engine.pairs.faults import Fault
from nodewise.engine.report.evidence import Diagnosis, FaultCase
from nodewise.engine.report.wording import listed, title
from nodewise.engine.runtimes.crash import locate_crash
from nodewise.engine.runtimes.excerpt import ever_larger, excerpt
from nodewise.engine.runtimes.trace import Trace

MAX_CURES = 3
# The fields of a deployment that a job's options call otherwise.
OPTION_OF = {
    "level": "optimization_level",
    "disabled_optimizers": "disable_optimizer",
    "provider_options": "provider_option",
}


class CureSearch:
    """Tries other deployments of the model on the sample that showed the fault."""

    def __init__(
        self, deployed: Deployed, feeds: Mapping[str, HostArray], written: Trace, wrong: frozenset[str]
    ) -> None:
        self._deployed, self._feeds, self._written, self._wrong = deployed, feeds, written, wrong
        self._outcomes: dict[str, Outcome] = {}

    def _under(self, deployment: Deployment) -> Outcome:
        key = repr(replace(deployment, disabled_optimizers=tuple(sorted(deployment.disabled_optimizers))))
        if key not in self._outcomes:
            self._outcomes[key] = replace(self._deployed, deployment=deployment).check(
                self._feeds, self._written, self._wrong
            )
        return self._outcomes[key]

    def _is_gone(self, fault: Fault, deployment: Deployment) -> bool:
        outcome = self._under(deployment)
        blamed = {node.name for other in outcome.faults for node in other.original}
        return not outcome.crash and blamed.isdisjoint(node.name for node in fault.original)

    def _cure(self, fault: Fault, settings: Sequence[Deployment]) -> Deployment | None:
        deployed = self._deployed
        return find_cure(deployed.model, deployed.runtime, deployed.deployment, partial(self._is_gone, fault), settings)

    def _cure_from_nearby(self, fault: Fault, settings: Sequence[Deployment]) -> Deployment | None:
        """The search is made on the nodes around the fault, if they show it. Its result is then run on the whole."""
        whole = self._deployed
        for nodes in ever_larger(whole.graph, self._feeds, [node.name for node in fault.original]):
            if 2 * len(nodes) > len(whole.graph.nodes) or not (
                part := excerpt(whole.model, whole.graph, nodes, self._written.arrays)
            ):
                break
            graph = read_graph(part.proto, "The nodes around a fault")
            deployed = replace(whole, model=part.proto, graph=graph, branches=None)
            nearby = CureSearch(deployed, part.inputs, self._written, frozenset())
            if not nearby._under(whole.deployment).crash and not nearby._is_gone(fault, whole.deployment):
                cure = nearby._cure(fault, settings)
                if cure and self._is_gone(fault, cure):
                    return cure
                break
        return self._cure(fault, settings)

    def crash(self, proto: onnx.ModelProto, outcome: Outcome) -> Diagnosis:
        deployed = self._deployed
        ours = deployed.deployment
        assert outcome.crash is not None
        settings = [replace(ours, memory_reuse=False)] if ours.memory_reuse else []
        cure = find_cure(deployed.model, deployed.runtime, ours, lambda other: not self._under(other).crash, settings)
        opener = partial(deployed.runtime.open_as_deployed, deployment=ours)
        node = locate_crash(proto, deployed.graph, self._feeds, outcome.crash, opener)
        return Diagnosis(
            "crash",
            "error",
            (node.name,) if node else (),
            f"As deployed, onnxruntime cannot run {title(node) if node else 'the model'}",
            f"It can as written. {advice(ours, cure)} It says: {outcome.crash}",
            passes_turned_off(ours, cure),
            case=FaultCase(self._feeds, as_deployed=True),
            cure=_as_options(ours, cure),
        )

    def faults(self, faults: Sequence[Fault]) -> Iterator[Diagnosis]:
        """Faults with one cure have one cause, since a pass tends to repeat its mistake in every layer."""
        ours, left = self._deployed.deployment, list(faults)
        for _ in range(MAX_CURES):
            if not left:
                return
            first, exact = left[0], replace(ours, session_config=ours.session_config | EXACT_QUANTISATION)
            settings = [exact] if exact != ours and any(map(is_quantised, first.derived)) else []
            cure = self._cure_from_nearby(first, settings)
            cured = [fault for fault in left if fault is first or (cure and self._is_gone(fault, cure))]
            left = [fault for fault in left if all(fault is not member for member in cured)]
            for fault in cured:
                yield self._diagnosis(fault, first.tensor, advice(ours, cure), cure)
        for fault in left:
            yield self._diagnosis(fault, left[0].tensor, "Cure the faults above first, and check again.", None)

    def _diagnosis(self, fault: Fault, cause: str, remedy: str, cure: Deployment | None) -> Diagnosis:
        ours, runs = self._deployed.deployment, listed([node.op for node in fault.derived]) or "nothing"
        return Diagnosis(
            "optimizer",
            "error",
            tuple(dict.fromkeys(node.name for node in _named(fault))),
            f"As deployed, onnxruntime computes {listed([title(node) for node in _named(fault)])} wrongly",
            f'It runs {runs} in that place, and in "{fault.tensor}", {fault.detail}. {remedy}',
            passes_turned_off(ours, cure),
            cause,
            FaultCase(self._feeds, as_deployed=True),
            cure=_as_options(ours, cure),
            difference=fault.difference,
        )


def _as_options(ours: Deployment, cure: Deployment | None) -> dict[str, Any] | None:
    """Each option that the cure changes, with its whole new value."""
    if cure is None:
        return None
    changed = {name: value for name, value in vars(cure).items() if value != getattr(ours, name)}
    return {OPTION_OF.get(name, name): list(v) if isinstance(v, tuple) else v for name, v in changed.items()}


def _named(fault: Fault) -> list[Node]:
    """The nodes that compute, if the region has any beside those that quantise around them."""
    return [node for node in fault.original if not node.op.endswith("uantizeLinear")] or fault.original
