"""What changed between two reports."""

from collections.abc import Callable
from dataclasses import dataclass

from nodewise.engine.report.schema import Drift, Finding, NodeReport, Report
from nodewise.service.figures import settings

# Smaller moves come from the order of a sum, and would bury the real ones.
DRIFT_DB, RATIO_FACTOR, RATIO_FLOOR = 6.0, 4.0, 0.25
FLOAT32_DB = 140.0  # Agreement beyond this is within float32's last bit.

FACTS: dict[str, Callable[[Report], object]] = {
    "Model": lambda report: f"{report.model.name} ({report.model.sha256[:12]})",
    "Original": lambda report: f"{report.against.name} ({report.against.sha256[:12]})" if report.against else "none",
    "Nodes": lambda report: len(report.nodes),
    "onnxruntime": lambda report: report.environment.onnxruntime,
    "Provider": lambda report: report.environment.provider,
    "Deployment": lambda report: settings(report.deployment),
    "nodewise": lambda report: f"{report.environment.nodewise} on {report.environment.engine}",
}


@dataclass(frozen=True)
class NodeChange:
    name: str
    what: str
    before: NodeReport | None
    after: NodeReport | None


@dataclass(frozen=True)
class Changes:
    facts: list[tuple[str, object, object]]
    findings: list[tuple[str, Finding]]  # Each with what became of it.
    outputs: list[tuple[str, Drift | None, Drift | None]]
    nodes: list[NodeChange]


def changes(before: Report, after: Report) -> Changes:
    old_drifts, new_drifts = ({output.name: output.drift for output in report.outputs} for report in (before, after))
    return Changes(
        [(name, fact(before), fact(after)) for name, fact in FACTS.items()],
        _findings(before, after),
        [(name, old_drifts.get(name), new_drifts.get(name)) for name in new_drifts | old_drifts],
        _nodes(before, after),
    )


def _findings(before: Report, after: Report) -> list[tuple[str, Finding]]:
    """A finding is known by its kind and nodes, since its message holds figures."""
    old, new = (
        {(f.kind, f.severity == "error" or f.waived, frozenset(f.nodes) or f.message): f for f in report.findings}
        for report in (before, after)
    )
    return [
        *(("new", finding) for key, finding in new.items() if key not in old),
        *(("no longer reported", finding) for key, finding in old.items() if key not in new),
        *(("still there", finding) for key, finding in new.items() if key in old),
    ]


def _nodes(before: Report, after: Report) -> list[NodeChange]:
    old, new = ({node.name: node for node in report.nodes} for report in (before, after))
    pairs = ((name, old.get(name), new.get(name)) for name in new | old)
    changed = [NodeChange(name, what, a, b) for name, a, b in pairs if (what := _difference(a, b))]
    return sorted(changed, key=lambda c: all(node is None or node.status == "ok" for node in (c.before, c.after)))


def _difference(a: NodeReport | None, b: NodeReport | None) -> str:
    if a is None or b is None:
        return "added" if a is None else "removed"
    ratios = [max(node.local.ratio if node.local else 0.0, RATIO_FLOOR / RATIO_FACTOR) for node in (a, b)]
    drifts = [min(node.drift.snr_db, FLOAT32_DB) for node in (a, b) if node.drift]
    types = [[tensor.type for tensor in node.outputs if tensor.type] for node in (a, b)]
    differences = {
        "status": a.status != b.status,
        "operator": a.op != b.op,
        "attributes": bool(a.outputs and b.outputs) and a.attributes != b.attributes,  # An old report has neither.
        "type or shape": all(types) and types[0] != types[1],
        "provider": bool(a.provider and b.provider) and a.provider != b.provider,
        "error": max(ratios) > RATIO_FACTOR * min(ratios),
        "drift": len(drifts) == 2 and abs(drifts[0] - drifts[1]) > DRIFT_DB,
    }
    return ", ".join(name for name, differs in differences.items() if differs)
