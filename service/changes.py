"""What changed between two jobs."""

from dataclasses import dataclass

from nodewise.engine.report.baseline import ROUNDING_DB, WORSE_DB, are_related, is_fault, worse_faults
from nodewise.engine.report.schema import Finding, NodeReport, Report
from nodewise.service.digest import OutputFigure, environment_line, output_figures
from nodewise.service.forms import BUDGET, ROLES, as_flags, chosen, role_title, uploads_of
from nodewise.workers.jobs import Order

# Smaller moves come from the order of a sum, and would bury the real ones.
DRIFT_DB, RATIO_FACTOR, RATIO_FLOOR = 6.0, 4.0, 0.25
FLOAT32_DB = 140.0  # Agreement beyond this is within float32's last bit.

AGAINST = "as deployed against the original or the recording"


@dataclass(frozen=True)
class Fact:
    name: str
    before: str
    after: str
    has_changed: bool


@dataclass(frozen=True)
class NodeChange:
    name: str
    what: str
    before: NodeReport | None
    after: NodeReport | None


@dataclass(frozen=True)
class Changes:
    findings: list[tuple[str, Finding]]  # Each with what became of it.
    outputs: list[Fact]
    nodes: list[NodeChange]
    are_related: bool
    have_same_inputs: bool


def _files_of(order: Order, report: Report) -> dict[str, tuple[str, object]]:
    """By role: how the files are shown, and what tells them from others. A new name is no change."""
    files: dict[str, tuple[str, object]] = dict.fromkeys(ROLES, ("", []))
    for role, uploads in uploads_of(order).items():
        files[role] = ", ".join(f"{u.name} ({u.sha256[:8]})" for u in uploads), [u.sha256 for u in uploads]
    if values := report.inputs_sha256:  # The same values make another .npz each time that they are saved.
        files["inputs"] = f"{', '.join(u.name for u in order.inputs) or 'generated'} ({values[:8]})", values
    if report.baseline and not order.baseline:
        files["baseline"] = report.baseline.name, report.baseline.name
    return {role_title(role): fact for role, fact in files.items()}


def _facts_of(order: Order, report: Report) -> dict[str, tuple[str, object]]:
    options = chosen(order.options)
    budget = {name: options.pop(name) for name in (*BUDGET, "budget_for") if name in options}
    texts = {
        "Budget": as_flags(budget),
        "Options": as_flags(options),
        "Nodes": str(len(report.nodes)),
        "Ran with": environment_line(report),
        "nodewise": report.environment.nodewise,
    }
    return _files_of(order, report) | {name: (text, text) for name, text in texts.items()}


def facts(before: tuple[Order, Report], after: tuple[Order, Report]) -> list[Fact]:
    """How the two jobs were set up. What neither has is left out."""
    old, new = _facts_of(*before), _facts_of(*after)
    rows = ((name, *old[name], *new[name]) for name in new)
    return [Fact(name, a or "none", b or "none", was != now) for name, a, was, b, now in rows if a or b]


def changes(before: Report, after: Report) -> Changes:
    same_inputs = before.inputs_sha256 == after.inputs_sha256 is not None
    found = _findings(before, after), _outputs(before, after), _nodes(before, after)
    return Changes(*found, are_related(before, after), same_inputs)


def _findings(before: Report, after: Report) -> list[tuple[str, Finding]]:
    """A finding is known by its kind and nodes, since its message holds figures. A loss's nodes are only a ranking."""

    def identity(finding: Finding) -> object:
        place = None if finding.kind == "quantization" else frozenset(finding.nodes) or finding.message
        return finding.kind, is_fault(finding), place

    old, new = ({identity(finding) for finding in report.findings} for report in (before, after))
    worse = worse_faults(after, before)
    return [
        *(("new", finding) for finding in after.findings if identity(finding) not in old),
        *(("worse", finding) for finding in worse if identity(finding) in old),
        *(("no longer reported", finding) for finding in before.findings if identity(finding) not in new),
        *(("still there", finding) for finding in after.findings if identity(finding) in old and finding not in worse),
    ]


def _outputs(before: Report, after: Report) -> list[Fact]:
    def by_name(report: Report) -> dict[str, OutputFigure]:
        """Two versions of an original are still the original."""
        return {
            f"{output.name}, {AGAINST if figure.drift is output.against is not None else figure.label}": figure
            for output in report.outputs
            for figure in output_figures(output)
        }

    def has_moved(a: OutputFigure | None, b: OutputFigure | None) -> bool:
        if not (a and b and a.drift and b.drift):
            return (a and a.words) != (b and b.words)
        lower, higher = sorted((a.drift.snr_db, b.drift.snr_db))
        # A large integer that is off by one is wrong, at any number of dB.
        least, most = sorted((a.drift.max_abs, b.drift.max_abs))
        return (least == 0 and most >= 1) or (higher - lower > WORSE_DB and lower < ROUNDING_DB)

    old, new = by_name(before), by_name(after)
    pairs = ((name, old.get(name), new.get(name)) for name in new | old)
    return [Fact(name, a.words if a else "none", b.words if b else "none", has_moved(a, b)) for name, a, b in pairs]


def _nodes(before: Report, after: Report) -> list[NodeChange]:
    old, new = ({node.name: node for node in report.nodes} for report in (before, after))
    pairs = ((name, old.get(name), new.get(name)) for name in new | old)
    changed = [NodeChange(name, what, a, b) for name, a, b in pairs if (what := _difference(a, b))]

    def dullness(change: NodeChange) -> tuple[bool, bool]:
        nodes = list(filter(None, (change.before, change.after)))
        return all(node.status == "ok" for node in nodes), all(node.op == "Constant" for node in nodes)

    return sorted(changed, key=dullness)


def _difference(a: NodeReport | None, b: NodeReport | None) -> str:
    if a is None or b is None:
        return "added" if a is None else "removed"
    ratios = [max(node.local.ratio if node.local else 0.0, RATIO_FLOOR / RATIO_FACTOR) for node in (a, b)]
    drifts = [min(node.drift.snr_db, FLOAT32_DB) for node in (a, b) if node.drift]
    far = [min(node.against.snr_db, FLOAT32_DB) for node in (a, b) if node.against]
    types = [[tensor.type for tensor in node.outputs if tensor.type] for node in (a, b)]
    differences = {
        "status": a.status != b.status,
        "operator": a.op != b.op,
        "attributes": bool(a.outputs and b.outputs) and a.attributes != b.attributes,  # An old report has neither.
        "type or shape": all(types) and types[0] != types[1],
        "provider": bool(a.provider and b.provider) and a.provider != b.provider,
        "error": max(ratios) > RATIO_FACTOR * min(ratios),
        "distance from the original": len(far) == 2 and abs(far[0] - far[1]) > DRIFT_DB,
        "drift": len(drifts) == 2 and abs(drifts[0] - drifts[1]) > DRIFT_DB,
    }
    return ", ".join(name for name, differs in differences.items() if differs)
