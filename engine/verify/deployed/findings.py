"""From what went wrong as deployed to findings, each with its cure."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import onnx

from engine.deployment import Deployment
from engine.graph import HostArray, Node
from engine.report import Finding
from engine.verify.crash import locate_crash
from engine.verify.deployed.cure import EXACT_QUANTISATION, advice, find_cure, passes_turned_off
from engine.verify.deployed.run import Deployed, Outcome
from engine.verify.pairs.derived import is_quantised
from engine.verify.pairs.faults import Fault
from engine.verify.session import open_as_deployed
from engine.verify.wording import listed, title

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
        return not outcome.crash and all(set(fault.original).isdisjoint(other.original) for other in outcome.faults)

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

    def faults(self, outcome: Outcome) -> list[Finding]:
        """One finding for each cure, since a pass tends to repeat its mistake in every layer."""
        deployed, findings, left = self._deployed, list[Finding](), outcome.faults
        ours = deployed.deployment
        while left:
            first, cure = left[0], None
            if searched := len(findings) < MAX_CURES:
                exact = replace(ours, session_config=ours.session_config | EXACT_QUANTISATION)
                settings = [exact] if exact != ours and any(map(is_quantised, first.derived)) else []
                cure = find_cure(deployed.model, deployed.device, ours, partial(self._is_gone, first), settings)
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
