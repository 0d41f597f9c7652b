"""From what went wrong as deployed to findings, each with its cure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx

from nodewise.engine.checks.deployed.run import Deployed, Outcome
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_excerpt import ever_larger, excerpt
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.pairs.derived import is_quantised
from nodewise.engine.pairs.faults import Fault
from nodewise.engine.report.schema import Finding
from nodewise.engine.report.wording import listed, title
from nodewise.engine.runtimes.crash import locate_crash
from nodewise.engine.runtimes.onnxruntime.cure import EXACT_QUANTISATION, advice, find_cure, passes_turned_off
from nodewise.engine.runtimes.onnxruntime.session import open_as_deployed
from nodewise.engine.runtimes.trace import Trace

MAX_CURES = 3


class Diagnosis:
    """Tries other deployments of the model on the sample that showed the fault."""

    def __init__(self, deployed: Deployed, feeds: Mapping[str, HostArray], is_wrong: Callable[[Node], bool]) -> None:
        self._deployed, self._feeds, self._is_wrong = deployed, feeds, is_wrong
        self._outcomes: dict[str, Outcome] = {}

    def _under(self, deployment: Deployment) -> Outcome:
        key = repr(replace(deployment, disabled_optimizers=tuple(sorted(deployment.disabled_optimizers))))
        if key not in self._outcomes:
            self._outcomes[key] = replace(self._deployed, deployment=deployment).check(self._feeds, self._is_wrong)
        return self._outcomes[key]

    def _is_gone(self, fault: Fault, deployment: Deployment) -> bool:
        outcome = self._under(deployment)
        blamed = {node.name for other in outcome.faults for node in other.original}
        return not outcome.crash and blamed.isdisjoint(node.name for node in fault.original)

    def _cure(self, fault: Fault, settings: Sequence[Deployment]) -> Deployment | None:
        deployed = self._deployed
        return find_cure(deployed.model, deployed.device, deployed.deployment, partial(self._is_gone, fault), settings)

    def _cure_from_nearby(self, fault: Fault, settings: Sequence[Deployment], trace: Trace) -> Deployment | None:
        """The search is made on the nodes around the fault, if they show it. Its result is then run on the whole."""
        whole = self._deployed
        for nodes in ever_larger(whole.graph, self._feeds, [node.name for node in fault.original]):
            if 2 * len(nodes) > len(whole.graph.nodes) or not (
                part := excerpt(whole.model, whole.graph, nodes, trace.arrays)
            ):
                break
            deployed = replace(whole, model=part.proto, graph=read_graph(part.proto, "The nodes around a fault"))
            nearby = Diagnosis(deployed, part.inputs, lambda node: False)
            if not nearby._under(whole.deployment).crash and not nearby._is_gone(fault, whole.deployment):
                cure = nearby._cure(fault, settings)
                if cure and self._is_gone(fault, cure):
                    return cure
                break
        return self._cure(fault, settings)

    def crash(self, proto: onnx.ModelProto, outcome: Outcome) -> Finding:
        deployed = self._deployed
        ours = deployed.deployment
        assert outcome.crash is not None
        settings = [replace(ours, memory_reuse=False)] if ours.memory_reuse else []
        cure = find_cure(deployed.model, deployed.device, ours, lambda other: not self._under(other).crash, settings)
        opener = partial(open_as_deployed, device=deployed.device, deployment=ours)
        node = locate_crash(proto, deployed.graph, self._feeds, outcome.crash, opener)
        message = (
            f"As deployed, onnxruntime cannot run {title(node) if node else 'the model'}. It can as written. "
            f"{advice(ours, cure)} It says: {outcome.crash}"
        )
        return Finding("crash", "error", [node.name] if node else [], message, passes_turned_off(ours, cure))

    def faults(self, outcome: Outcome, trace: Trace) -> list[Finding]:
        """One finding for each cure, since a pass tends to repeat its mistake in every layer."""
        deployed, findings, left = self._deployed, list[Finding](), outcome.faults
        ours = deployed.deployment
        while left:
            first, cure = left[0], None
            if searched := len(findings) < MAX_CURES:
                exact = replace(ours, session_config=ours.session_config | EXACT_QUANTISATION)
                settings = [exact] if exact != ours and any(map(is_quantised, first.derived)) else []
                cure = self._cure_from_nearby(first, settings, trace)
            group = [fault for fault in left if fault is first or not searched or (cure and self._is_gone(fault, cure))]
            left = [fault for fault in left if all(fault is not member for member in group)]
            more = f" The same happens in {len(group) - 1} more places." if searched and len(group) > 1 else ""
            message = (
                f"As deployed, onnxruntime computes {listed([title(node) for node in _named(first)])} wrongly. "
                f"It runs {listed([node.op for node in first.derived]) or 'nothing'} in that place, "
                f'and in "{first.tensor}", {first.detail}.{more} '
                f"{advice(ours, cure) if searched else 'Cure the faults above first, and check again.'}"
            )
            names = dict.fromkeys(node.name for fault in group for node in _named(fault))
            findings.append(Finding("optimizer", "error", list(names), message, passes_turned_off(ours, cure)))
        return findings


def _named(fault: Fault) -> list[Node]:
    """The nodes that compute, if the region has any beside those that quantise around them."""
    return [node for node in fault.original if not node.op.endswith("uantizeLinear")] or fault.original
