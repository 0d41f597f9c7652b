"""Holding a run to what the user expects of it: tensors recorded elsewhere."""

from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.sequences import filled
from nodewise.engine.checks.budget import breach
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.spread import measure_tolerances
from nodewise.engine.checks.recorded.unconverted import unconverted_tensors
from nodewise.engine.compare.comparison import Comparison, compare
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.ir.graph import lengths_key
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.models.subject import Subject
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import UNBOUNDED, RecordedReport
from nodewise.engine.request import Options


def check_recording(
    subject: Subject, recording: Recording, seen: Observation, options: Options
) -> tuple[list[RecordedReport], list[Diagnosis]]:
    original, device = subject.model.graph, seen.trace.device
    lengths = {lengths_key(name): holder for name, holder in original.lengths.items()}
    targets = {name: subject.target(lengths.get(name, name)) for name in recording.tensors}
    tolerances = measure_tolerances(subject.graph, subject.feeds(seen.sample), seen.trace, set(targets.values()))
    inner, spreads = unconverted_tensors(subject, seen, {lengths.get(name, name) for name in targets})
    tolerances |= spreads
    reports, departed = [], []
    for name, array in recording.tensors.items():
        got, want = seen.trace.tensor(targets[name]) or inner.get(targets[name]), device.upload(array)
        if got is None:
            reports.append(RecordedReport(name, None))
            continue
        comparison = _compare(
            subject, seen, name, got.data, want.data, _measured(got, want, tolerances.get(targets[name]))
        )
        if options.budget and name in original.outputs:  # The budget judges it, in place of the measured tolerance.
            held = breach(device.xp, options.budget, got.data, want.data) is None
            ratio = min(comparison.error.ratio, 1.0) if held else UNBOUNDED
            reports.append(RecordedReport(name, replace(comparison.error, ratio=ratio)))
            continue
        if comparison.failed and got.data.shape == array.shape and seen.first_upstream(targets[name], "unchecked"):
            remark(
                f'"{name}" differs from {recording.file} by up to {comparison.error.max_abs:.3g}, but it lies '
                "behind an unchecked node, so no tolerance could be derived. A budget (rtol, atol) would judge it."
            )
            reports.append(RecordedReport(name, None))
            continue
        reports.append(RecordedReport(name, comparison.error))
        if comparison.failed:
            departed.append((name, comparison))
    reports += [RecordedReport(name, None) for name in recording.unplaced]
    # A tensor that was matched by value may only resemble its partner, so it is blamed only if the difference lasts.
    agreeing = [r.name for r in reports if r.error and r.error.ratio <= 1]
    before = {name for node in seen.graph.upstream(map(subject.target, agreeing)) for name in node.writes}
    mistaken = {name for name, _ in departed if name in recording.guessed and name in before}
    reports = [RecordedReport(report.name, None) if report.name in mistaken else report for report in reports]
    departed = [(name, comparison) for name, comparison in departed if name not in mistaken]
    if not departed:
        return reports, []
    name, comparison = departed[0]
    message = f"Taking that file to be right, {comparison.detail}."
    if len(departed) > 1:
        message += f" It is the first of {len(departed)} recorded tensors that differ."
    return reports, [
        Diagnosis(
            "expected",
            "error",
            subject.maker(targets[name]),
            f'"{name}" differs from {recording.file}',
            message + _cause(seen, targets[name]),
        )
    ]


def _measured(got: Tensor, want: Tensor, tolerance: Array | None) -> Array | None:
    """The measured tolerance, and the rounding of each side to its own type."""
    if tolerance is None or tolerance.shape != want.data.shape:
        tolerance = 0.0
    precisions = [precision_of(tensor.dtype) for tensor in (got, want) if is_float(tensor.dtype)]
    rounding = sum(ARITHMETIC * p.unit * abs(want.data.astype(np.float64)) + p.floor for p in precisions)
    return tolerance + (rounding if is_float(got.dtype) else 0.0)


def _compare(subject: Subject, seen: Observation, name: str, got: Array, want: Array, bound: Array) -> Comparison:
    xp = seen.trace.device.xp
    holder = subject.model.graph.lengths.get(name)
    if holder and got.shape == want.shape and (lengths := seen.trace.tensor(subject.target(holder))):
        got, want = (filled(xp, x, lengths.data) for x in (got, want))
    return compare(xp, got, want, bound)


def _cause(seen: Observation, target: str) -> str:
    for status, clause in {
        "wrong": "is computed wrongly",
        "random": "is random",
        "ambiguous": "has no one answer",
    }.items():
        if node := seen.first_upstream(target, status):
            return f' It depends on "{node.name}", which {clause}.'
    return " No node before it was found wrong, so the model or its inputs differ from what made the recording."
