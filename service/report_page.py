"""What the report page needs beyond the report itself: whom to blame, and the data for its script."""

import json
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodewise.engine.report.schema import Difference, Finding, NodeReport, RegionLoss, Report, TensorReport
from nodewise.service.digest import OutputFigure, output_figures
from nodewise.service.figures import in_code, needing_attention

REPRODUCED = ("kernel", "optimizer", "crash", "conversion")

SHOWN = ("kind", "severity", "waived", "nodes", "message")


@dataclass(frozen=True)
class ReportPage:
    rows: list[tuple[int, NodeReport]]  # Each node with its place in the graph, those that need attention first.
    faults: Mapping[str, str]  # By node: the kind of the error that names it, waived or not.
    differences: list[tuple[list[int], Finding, Difference]]  # Each with the places of the nodes that show it.
    losses: Mapping[str, RegionLoss]  # By node.
    outputs: list[tuple[str, dict[str, OutputFigure]]]  # The worst first, each with its figures by their labels.
    output_labels: list[str]
    data: dict[str, Any]


def reproductions_in(bundle: Path) -> dict[str, str]:
    """The folder of a bundle.zip that reproduces each node's fault."""
    with zipfile.ZipFile(bundle) as archive:
        cases = sorted((name for name in archive.namelist() if name.endswith("/case.json")), reverse=True)
        return {node: case.partition("/")[0] for case in cases for node in json.loads(archive.read(case))["nodes"]}


def prepare(report: Report, reproductions: Mapping[str, str]) -> ReportPage:
    errors = [finding for finding in report.findings if finding.severity == "error" or finding.waived]
    faults = {name: finding.kind for finding in reversed(errors) for name in finding.nodes}
    places = {node.name: place for place, node in enumerate(report.nodes)}
    named = [name for finding in errors for name in finding.nodes]
    named += [node.name for node in report.nodes if node.status == "unchecked"]
    named += [name for finding in report.findings for name in finding.nodes]
    first = [places[name] for name in dict.fromkeys(named) if name in places]
    tensors: dict[TensorReport, int] = {}
    nodes = [_entry(node, tensors) for node in report.nodes]
    for name, kind in faults.items():
        if name in places:
            nodes[places[name]].update(fault=kind, reproducible=kind in REPRODUCED, folder=reproductions.get(name))
    # A quantiser can serve several regions, and shows the worst. The node that a region is known by shows its own.
    worst_last = sorted(report.losses, key=lambda loss: loss.snr_db, reverse=True)
    losses = {name: loss for loss in worst_last for name in loss.nodes} | {loss.node: loss for loss in worst_last}
    for name in losses.keys() & places.keys():
        loss = losses[name]
        nodes[places[name]]["loss"] = {"snr_db": loss.snr_db, "gain_db": loss.gain_db, "is_main": loss.node == name}
    data = {
        "nodes": nodes,
        "tensors": [(tensor.name, tensor.type) for tensor in tensors],
        "findings": [{key: getattr(finding, key) for key in SHOWN} for finding in report.findings],
        "names": [vars(name) for name in report.names],
        "culprit": first[0] if first else None,
    }
    order = dict.fromkeys(
        [*first, *(places[node.name] for node in needing_attention(report.nodes)), *range(len(report.nodes))]
    )
    differences = [
        ([places[name] for name in place.nodes if name in places], finding, place.difference)
        for finding in errors
        for place in finding.places
        if place.difference
    ]
    rows = [(place, report.nodes[place]) for place in order]
    return ReportPage(rows, faults, differences, losses, *_outputs(report), data)


def _outputs(report: Report) -> tuple[list[tuple[str, dict[str, OutputFigure]]], list[str]]:
    measured = [(output.name, figures) for output in report.outputs if (figures := output_figures(output))]
    measured.sort(key=lambda row: drift.snr_db if (drift := row[1][0].drift) else -math.inf)
    rows = [(name, {figure.label: figure for figure in figures}) for name, figures in measured]
    rows += [(output.name, {}) for output in report.outputs if rows and not output_figures(output)]
    labels = dict.fromkeys(label for _, figures in rows for label in figures)
    return rows, sorted(labels, key=lambda label: (label.endswith("against float64"), label))


def _entry(node: NodeReport, tensors: dict[TensorReport, int]) -> dict[str, Any]:
    """A tensor is told once and then referred to by number, and what is empty is left out: a model has thousands."""
    entry = {
        "name": node.name,
        "op": node.op,
        "status": node.status,
        "reads": [tensors.setdefault(tensor, len(tensors)) for tensor in node.inputs],
        "writes": [tensors.setdefault(tensor, len(tensors)) for tensor in node.outputs],
    }
    rest = {
        "reason": node.reason,
        "source": in_code(node.source),
        "module": node.source and node.source.module,
        "attributes": node.attributes,
        "local": node.local and vars(node.local),
        "drift": node.drift and vars(node.drift),
        "against": node.against and vars(node.against),
    }
    return entry | {key: value for key, value in rest.items() if value}
