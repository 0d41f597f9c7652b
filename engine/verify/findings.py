"""From observations to what the report says: each node's entry, the findings, the verdict and the summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.graph import Node
from engine.report import Drift, Finding, NodeReport, OutputReport, Verdict
from engine.verify.local import Judgement
from engine.verify.observe import Observation
from engine.verify.session import Crash
from engine.verify.subject import Subject

NAMED_IN_SUMMARY = 3


def title(node: Node | NodeReport) -> str:
    return f"{node.name} ({node.op})"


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

    def add(self, seen: Observation) -> None:
        for kept, new in ((self.judgements, seen.judgements), (self.conversions, seen.conversions)):
            for node, judgement in new.items():
                kept[node] = max(kept.get(node, judgement), judgement, key=lambda candidate: candidate.gravity)
        for name, departure in seen.departures.items():
            self.drifts[name] = _worse(self.drifts.get(name), departure.drift)
        self.providers.update(seen.trace.providers)

    def _region(self, function: Node) -> list[str]:
        return self.subject.conversion.regions[function] if self.subject.conversion else []

    def nodes(self) -> list[NodeReport]:
        never_run = Judgement("unchecked", "onnxruntime did not get through the model.")
        unproven = {name: j for f, j in self.conversions.items() if j.status == "unchecked" for name in self._region(f)}
        reports = []
        for node in self.subject.graph.nodes:
            judgement = self.judgements.get(node, never_run)
            if judgement.status != "wrong":
                judgement = unproven.get(node.name, judgement)
            drifts = filter(None, map(self.drifts.get, node.writes))
            # The float64 run took an unchecked node's result from onnxruntime, so their agreement means nothing.
            drift = None if judgement.status == "unchecked" else min(drifts, key=lambda d: d.snr_db, default=None)
            provider = self.providers.get(node.name)
            reports.append(
                NodeReport(node.name, node.op, judgement.status, judgement.reason, provider, judgement.error, drift)
            )
        return reports

    def outputs(self) -> list[OutputReport]:
        graph = self.subject.graph
        borrowed = {name for node, j in self.judgements.items() if j.status == "unchecked" for name in node.writes}
        return [OutputReport(name, None if name in borrowed else self.drifts.get(name)) for name in graph.outputs]

    def findings(self) -> list[Finding]:
        findings = []
        for node, judgement in self.judgements.items():
            if judgement.status == "wrong":
                message = f"onnxruntime computes {title(node)} wrongly from its own inputs. {judgement.reason}"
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


def lost_outputs(seen: Observation) -> list[Finding]:
    """Outputs that end as NaN or infinity although every node is right and the float64 run stays finite."""
    graph, findings = seen.graph, []

    def lost(name: str) -> int:
        return seen.departures[name].lost if name in seen.departures else 0

    for output in filter(lost, graph.outputs):
        if seen.first_upstream(output, "wrong", "ambiguous"):
            continue
        origin = graph.producers[output]
        while earlier := next(filter(lost, origin.reads), None):
            origin = graph.producers[earlier]
        message = (
            f'The output "{output}" has {lost(output)} NaN or infinite values where the float64 run has none. '
            f"They arise at {title(origin)}, which outgrows or loses its type's precision. "
            "Compute that part in a wider type, or rescale it."
        )
        findings.append(Finding("precision", "error", [origin.name], message))
    return findings


def crash_finding(subject: Subject, crash: Crash) -> Finding:
    node = next((node for node in subject.graph.nodes if node.name == crash.node), None)
    message = f"onnxruntime cannot run {title(node) if node else 'the model'}. It says: {crash}"
    return Finding("crash", "error", [node.name] if node else [], message)


def verdict_of(findings: Sequence[Finding], nodes: Sequence[NodeReport]) -> Verdict:
    if any(finding.severity == "error" for finding in findings):
        return "fail"
    return "incomplete" if any(node.status == "unchecked" for node in nodes) else "pass"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - NAMED_IN_SUMMARY
    return ", ".join(names[:NAMED_IN_SUMMARY]) + (f" and {more} more" if more > 0 else "")


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def summarise(findings: Sequence[Finding], nodes: Sequence[NodeReport], functions_proven: int) -> str:
    errors = {finding.kind: finding for finding in reversed(findings) if finding.severity == "error"}
    if "crash" in errors:
        return errors["crash"].message.partition(" It says: ")[0]
    statuses = Counter(node.status for node in nodes)
    sentences = []
    if wrong := [title(node) for node in nodes if node.status == "wrong"]:
        sentences.append(f"onnxruntime computes {_listed(wrong)} wrongly.")
    sentences += [finding.message.split(". ")[0] + "." for kind, finding in errors.items() if kind != "kernel"]
    if statuses["unchecked"]:
        ops = list(dict.fromkeys(node.op for node in nodes if node.status == "unchecked"))
        sentences.append(f"{_count(statuses['unchecked'], 'node', 'nodes')} could not be checked ({_listed(ops)}).")
    if open_ended := statuses["ambiguous"] + statuses["random"]:
        sentences.append(f"{_count(open_ended, 'node has', 'nodes have')} more than one right answer.")
    if (right := statuses["ok"]) == len(nodes):
        sentences.append(
            "Its one node is right as written." if right == 1 else f"All {right} nodes are right as written."
        )
    elif right:
        sentences.append("The other node is right." if right == 1 else f"The other {right} nodes are right.")
    if functions_proven:
        sentences.append(f"The conversion matches CNTK in {_count(functions_proven, 'function', 'functions')}.")
    return " ".join(sentences)
