"""From observations to what the report says: each node's entry, the findings, the verdict and the summary."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from nodewise.engine.checks.description import attributes_of, tensors_of, types_of
from nodewise.engine.checks.observe import Observation
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.ir.graph import Node
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Drift, ErrorProfile, Finding, NodeReport, OutputReport, Verdict
from nodewise.engine.report.wording import counted, listed, title


def _worse(a: Drift | None, b: Drift | None) -> Drift | None:
    return min(filter(None, (a, b)), key=lambda drift: drift.snr_db, default=None)


@dataclass
class Tally:
    """The worst that each node and tensor has shown over the samples so far."""

    subject: Subject
    judgements: dict[Node, Judgement] = field(default_factory=dict)
    conversions: dict[Node, Judgement] = field(default_factory=dict)
    drifts: dict[str, Drift | None] = field(default_factory=dict)
    providers: dict[str, str | None] = field(default_factory=dict)
    unproven: dict[str, str] = field(default_factory=dict)  # Why a node could not be held to an original, by its name.
    profiles: dict[Node, ErrorProfile | None] = field(default_factory=dict)
    types: dict[Node, dict[str, str]] = field(default_factory=dict)  # Of a node's tensors, in its worst sample.

    @property
    def functions_proven(self) -> int:
        return sum(judgement.status == "ok" for judgement in self.conversions.values())

    def add(self, seen: Observation) -> None:
        for kept, new in ((self.judgements, seen.judgements), (self.conversions, seen.conversions)):
            for node, judgement in new.items():
                kept[node] = max(kept.get(node, judgement), judgement, key=lambda candidate: candidate.gravity)
        types = types_of(seen.trace.arrays)
        for node, judgement in seen.judgements.items():
            if self.judgements[node] is judgement:
                self.types[node], self.profiles[node] = types, seen.profiles.get(node)
        for name, departure in seen.departures.items():
            self.drifts[name] = _worse(self.drifts.get(name), departure.drift)
        self.providers.update(seen.trace.providers)

    def _region(self, function: Node) -> list[str]:
        return self.subject.conversion.regions[function] if self.subject.conversion else []

    def nodes(self) -> list[NodeReport]:
        never_run = Judgement("unchecked", "onnxruntime did not get through the model.")
        unproven = {name: j for f, j in self.conversions.items() if j.status == "unchecked" for name in self._region(f)}
        unproven |= {name: Judgement("unchecked", why) for name, why in self.unproven.items()}
        reports = []
        for node in self.subject.graph.nodes:
            judgement = self.judgements.get(node, never_run)
            if judgement.status != "wrong":
                judgement = unproven.get(node.name, judgement)
            drifts = filter(None, map(self.drifts.get, node.writes))
            # The float64 run took an unchecked node's result from onnxruntime, so their agreement means nothing.
            drift = None if judgement.status == "unchecked" else min(drifts, key=lambda d: d.snr_db, default=None)
            reports.append(self._entry(node, judgement, drift))
        return reports

    def _entry(self, node: Node, judgement: Judgement, drift: Drift | None) -> NodeReport:
        types = self.types.get(node, {})
        return NodeReport(
            name=node.name,
            op=node.op,
            status=judgement.status,
            reason=judgement.reason,
            provider=self.providers.get(node.name),
            local=judgement.error,
            drift=drift,
            inputs=tensors_of(node.reads, types),
            outputs=tensors_of(node.writes, types),
            attributes=attributes_of(node),
            profile=self.profiles.get(node),
        )

    def outputs(self) -> list[OutputReport]:
        graph = self.subject.graph
        borrowed = {name for node, j in self.judgements.items() if j.status == "unchecked" for name in node.writes}
        return [OutputReport(name, None if name in borrowed else self.drifts.get(name)) for name in graph.outputs]

    def findings(self) -> list[Finding]:
        findings = []
        for node, judgement in self.judgements.items():
            if judgement.status == "wrong":
                message = (
                    f"onnxruntime computes {title(node)} wrongly from its own inputs. {judgement.reason} "
                    "Express that node another way, or try another release or provider of onnxruntime."
                )
                findings.append(Finding("kernel", "error", [node.name], message))
        for function, judgement in self.conversions.items():
            if judgement.status == "wrong":
                message = (
                    f"The conversion of {title(function)} computes something other than CNTK does. {judgement.reason} "
                    "This is a fault of nodewise's converter; do not use the converted model."
                )
                findings.append(Finding("conversion", "error", self._region(function), message))
        ambiguous: dict[str | None, list[str]] = {}
        for node, judgement in self.judgements.items():
            if judgement.status == "ambiguous":
                ambiguous.setdefault(judgement.reason, []).append(node.name)
        for reason, names in ambiguous.items():
            findings.append(Finding("ambiguous", "note", names, f"{reason} Another runtime may give other values."))
        return findings


def waived(findings: Sequence[Finding], waivers: Collection[str]) -> list[Finding]:
    """An error whose kind or one of whose nodes the user has waived becomes a note, and stays in the report."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if idle := [word for word in waivers if all(word not in (error.kind, *error.nodes) for error in errors)]:
        remark(f"No fault matches the waiver of {listed(idle)}.")
    excused = [error for error in errors if any(word in waivers for word in (error.kind, *error.nodes))]
    kept = [replace(found, severity="note", waived=True) if found in excused else found for found in findings]
    return sorted(kept, key=lambda finding: finding.severity != "error")


def verdict_of(findings: Sequence[Finding], nodes: Sequence[NodeReport]) -> Verdict:
    if any(finding.severity == "error" for finding in findings):
        return "fail"
    return "incomplete" if any(node.status == "unchecked" for node in nodes) else "pass"


def summarise(
    findings: Sequence[Finding], nodes: Sequence[NodeReport], functions_proven: int, original: str | None
) -> str:
    faults = [finding for finding in findings if finding.severity == "error" or finding.waived]
    errors = {finding.kind: finding for finding in reversed(faults)}
    statuses = Counter(node.status for node in nodes)
    sentences = []
    if wrong := [title(node) for node in nodes if node.status == "wrong"]:
        sentences.append(f"onnxruntime computes {listed(wrong)} wrongly.")
    for kind, finding in errors.items():
        others = sum(other.kind == kind for other in faults) - 1
        if kind != "kernel":
            more = f" ({counted(others, 'more finding', 'more findings')} like it)" if others else ""
            sentences.append(f"{finding.message.partition('. ')[0].rstrip('.')}{more}.")
    if excused := sum(finding.waived for finding in faults):
        sentences.append("That is waived." if excused == len(faults) else f"{excused} of these faults are waived.")
    if "crash" in errors and not statuses["ok"]:
        return " ".join(sentences)
    if statuses["unchecked"]:
        ops = list(dict.fromkeys(node.op for node in nodes if node.status == "unchecked"))
        sentences.append(f"{counted(statuses['unchecked'], 'node', 'nodes')} could not be checked ({listed(ops)}).")
    if open_ended := statuses["ambiguous"] + statuses["random"]:
        sentences.append(f"{counted(open_ended, 'node has', 'nodes have')} more than one right answer.")
    how = " as written" if errors.keys() & {"optimizer", "crash", "conversion"} else ""
    if (right := statuses["ok"]) == len(nodes):
        how = how or ", as written and as deployed"
        sentences.append(f"Its one node is right{how}." if right == 1 else f"All {right} nodes are right{how}.")
    elif right:
        sentences.append(f"The other node is right{how}." if right == 1 else f"The other {right} nodes are right{how}.")
    if "conversion" not in errors and not statuses["unchecked"]:
        if functions_proven:
            sentences.append(f"The conversion matches CNTK in {counted(functions_proven, 'function', 'functions')}.")
        if original:
            lossy = any(finding.kind == "quantization" for finding in findings)
            sentences.append(f"It computes what {original} does{', but for deliberate loss' if lossy else ''}.")
    return " ".join(sentences)
