"""From evidence to a verdict. Everything that a pass needs starts unchecked, and only a comparison clears it.

Each row keeps the worst that any trial has shown, so the order of the trials changes nothing.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from nodewise.engine.report.evidence import (
    Claim,
    Diagnosis,
    Evidence,
    FromOriginal,
    OptimisedGraph,
    Requirement,
    gravity,
)
from nodewise.engine.report.findings import findings_of, with_waivers
from nodewise.engine.report.schema import (
    Distance,
    Drift,
    Generation,
    GradientReport,
    Limit,
    Name,
    NodeReport,
    OutputReport,
    RecordedReport,
    RegionLoss,
    Report,
)
from nodewise.engine.report.summary import summarise

NOT_REACHED = "onnxruntime did not get through the model."
Figure = TypeVar("Figure", Drift, Distance)


def _worse(a: Figure | None, b: Figure | None) -> Figure | None:
    return b if a is None else a if b is None or a.snr_db <= b.snr_db else b


class Ledger:
    def __init__(self) -> None:
        self._open: dict[tuple[int, Requirement], str] = {}  # By trial, with the reason.
        self._obstructed: dict[Requirement, str] = {}
        self._cleared: set[Requirement] = set()
        self._diagnoses: dict[object, Diagnosis] = {}
        self._limits: dict[tuple[str, str], Limit] = {}
        self._nodes: dict[str, NodeReport] = {}
        self._outputs: dict[str, OutputReport] = {}
        self._recorded: dict[str, RecordedReport] = {}
        self._gradients: list[GradientReport] = []
        self._names: dict[str, Name] = {}
        self._losses: dict[str, RegionLoss] = {}
        self._from_original: dict[str, Drift | None] = {}
        self._optimised_nodes: int | None = None
        self._generation: Generation | None = None

    def require(self, trial: int, requirements: Iterable[Requirement]) -> None:
        self._open |= {(trial, requirement): NOT_REACHED for requirement in requirements}

    def enter(self, trial: int, evidence: Iterable[Evidence]) -> None:
        for item in evidence:
            match item:
                case Claim():
                    self._open.pop((trial, item.about), None)
                    if item.obstacle:
                        self._obstructed.setdefault(item.about, item.obstacle)
                    else:
                        self._cleared.add(item.about)
                case Diagnosis():
                    self._diagnose(item)
                case Limit():
                    earlier = self._limits.get((item.kind, item.message), item)
                    nodes = list(dict.fromkeys([*earlier.nodes, *item.nodes]))
                    self._limits[item.kind, item.message] = replace(item, nodes=nodes)
                case NodeReport():
                    node = self._nodes.get(item.name, item)
                    worst = max(node, item, key=lambda row: gravity(row.status, row.local))
                    self._nodes[item.name] = replace(worst, drift=_worse(node.drift, item.drift))
                case OutputReport():
                    output = self._outputs.get(item.name, item)
                    self._outputs[item.name] = OutputReport(
                        item.name,
                        _worse(output.drift, item.drift),
                        _worse(output.against, item.against),
                        _worse(output.deployed, item.deployed),
                        output.deployed_shape if item.deployed_shape is None else item.deployed_shape,
                    )
                case FromOriginal():
                    self._from_original[item.node] = _worse(self._from_original.get(item.node), item.drift)
                case RegionLoss():
                    loss = self._losses.get(item.tensor, item)
                    self._losses[item.tensor] = replace(loss, snr_db=min(loss.snr_db, item.snr_db))
                case RecordedReport():
                    rows = self._recorded.get(item.name, item), item
                    self._recorded[item.name] = max(rows, key=lambda row: row.error.ratio if row.error else 1.0)
                case GradientReport():
                    self._gradients.append(item)
                case Name():
                    if item.source not in self._names or self._names[item.source].target is None:
                        self._names[item.source] = item
                case OptimisedGraph():
                    self._optimised_nodes = item.nodes
                case Generation():
                    self._generation = item

    def _diagnose(self, found: Diagnosis) -> None:
        """What several trials repeat is told once. A note never stands in for an error."""
        once = found.kind == "quantization" and found.severity == "note"
        key = found.kind, found.severity, found.cause if once else found.shown_at or found.nodes or found.headline
        kept = self._diagnoses.setdefault(key, found)
        if found.difference and kept.difference and found.difference.max_abs > kept.difference.max_abs:
            self._diagnoses[key] = replace(kept, difference=found.difference)

    @property
    def diagnoses(self) -> list[Diagnosis]:
        errors = {
            (key, found.nodes)
            for found in self._diagnoses.values()
            if found.severity == "error"
            for key in (found.kind, found.cause)
            if key
        }
        return [
            d
            for d in self._diagnoses.values()
            if d.severity == "error" or errors.isdisjoint([(d.kind, d.nodes), (d.cause, d.nodes)])
        ]

    def close(self, blank: Report, waivers: Collection[str]) -> Report:
        """`blank` has a row for each node and output, as they stand if nothing runs."""
        unchecked = [*self._obstructed.items(), *((about, why) for (_, about), why in self._open.items())]
        reasons = {node: why for about, why in reversed(unchecked) for node in about.nodes}
        nodes = [self._nodes.get(row.name, row) for row in blank.nodes]
        nodes = [replace(row, against=far) if (far := self._from_original.get(row.name)) else row for row in nodes]
        nodes = [
            replace(row, status="unchecked", reason=reasons[row.name], drift=None)
            if row.name in reasons and row.status not in ("wrong", "unchecked")
            else row
            for row in nodes
        ]
        # A wrong node keeps its status. If no other shows what is unchecked, a baseline could take the rest for a pass.
        shown = any(row.status == "unchecked" for row in nodes)
        nodeless = dict.fromkeys(why for about, why in unchecked if not (about.nodes and shown))
        diagnoses = with_waivers(self.diagnoses, waivers)
        failed = any(found.severity == "error" for found in diagnoses)
        report = replace(
            blank,
            verdict="fail" if failed else "incomplete" if unchecked else "pass",
            deployment=blank.deployment and replace(blank.deployment, nodes=self._optimised_nodes),
            findings=findings_of(diagnoses),
            coverage=[*(Limit("unchecked", [], why) for why in nodeless), *self._limits.values()],
            nodes=nodes,
            outputs=[self._outputs.get(row.name, row) for row in blank.outputs],
            expected=list(self._recorded.values()),
            gradients=self._gradients,
            names=list(self._names.values()) or blank.names,
            generation=self._generation,
            losses=list(self._losses.values()),
        )
        proven = sum(about.stage == "conversion" for about in self._cleared)
        deployed_checked = all(about.nodes for about, _ in unchecked if about.stage == "deployed")
        return replace(report, summary=summarise(report, diagnoses, proven, deployed_checked))
