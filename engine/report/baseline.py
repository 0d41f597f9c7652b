"""A report held to an earlier one, so that only what is new or worse fails.

A fault is excused only on evidence: the same inputs, the same place, the same operation, and a size that has not grown.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.report.schema import (
    SNR_LIMIT_DB,
    UNBOUNDED,
    Baseline,
    Change,
    Drift,
    Finding,
    Limit,
    OutputReport,
    Place,
    Report,
    Standing,
    Verdict,
)
from nodewise.engine.report.wording import counted

# Another processor or other weights move a figure a little. This much more noise, or error, is no longer that.
WORSE_DB = 1.0
WORSE_FACTOR = 10 ** (WORSE_DB / 20)
# Closer agreement than this is float32's rounding, which moves by many dB with the order of a sum.
ROUNDING_DB = 90.0
# Only the message says how many elements or rows are wrong, and that can grow while the largest error stays.
EXTENT = re.compile(r"(\d+) of (?:the )?\d+ (?:values|rows|weights)")


def are_related(a: Report, b: Report) -> bool:
    """Whether two reports can be about versions of one model."""
    if a.model.sha256 == b.model.sha256:
        return True
    if {output.name for output in a.outputs}.isdisjoint(output.name for output in b.outputs):
        return False
    originals = [{model.sha256 for model in (report.model, report.against) if model} for report in (a, b)]
    ours, theirs = ({(node.name, node.op) for node in report.nodes} for report in (a, b))
    return bool(originals[0] & originals[1]) or 2 * len(ours & theirs) >= min(len(ours), len(theirs)) > 0


def is_fault(finding: Finding) -> bool:
    return finding.severity == "error" or finding.waived


def held_to_baseline(report: Report, baseline: Report, name: str) -> Report:
    """`name` is what the user calls the baseline. `report` has not been held to one before."""
    unfit = _unfit(report, baseline)
    pair = _Pair(report, baseline)
    findings = report.findings if unfit else [*map(pair.judged, report.findings), *pair.worse_losses()]
    findings = sorted(findings, key=lambda finding: finding.severity != "error")
    limits = [Limit("unchecked", [], why) for why in _left_open(report, baseline, findings, unfit)]
    since = Baseline(name, unfit, [] if unfit else [*_standings(findings), *pair.improvements()])
    held = replace(report, findings=findings, coverage=[*limits, *report.coverage])
    summary = " ".join([headline(since), *(limit.message for limit in limits[:1]), report.summary])
    return replace(held, verdict=_verdict(held), summary=summary, baseline=since)


def worse_faults(report: Report, earlier: Report) -> list[Finding]:
    """Those of its findings that the earlier report has too, but smaller."""
    pair, errors = _Pair(report, earlier), [] if _unfit(report, earlier) else filter(is_fault, report.findings)
    return [finding for finding in errors if pair.judged(replace(finding, severity="error")).since == "worse"]


def _unfit(report: Report, baseline: Report) -> str | None:
    if baseline.inputs_sha256 is None:
        return "it does not say which inputs it was made with"
    if not are_related(report, baseline):
        return f"it is about another model ({baseline.model.name})"
    return "it was made with other inputs" if report.inputs_sha256 != baseline.inputs_sha256 else None


def _verdict(report: Report) -> Verdict:
    if any(finding.severity == "error" for finding in report.findings):
        return "fail"
    unchecked = any(node.status == "unchecked" for node in report.nodes)
    unchecked |= any(limit.kind == "unchecked" for limit in report.coverage)
    return "incomplete" if unchecked or report.verdict == "incomplete" else "pass"


def _left_out(report: Report, baseline: Report) -> list[str]:
    """What could show a fault in the baseline, and has had no chance to show one now."""
    kinds = {"an original": "against", "recorded tensors": "expected", "recorded gradients": "gradients"}
    return [words for words, field in kinds.items() if getattr(baseline, field) and not getattr(report, field)]


def _left_open(report: Report, baseline: Report, findings: list[Finding], unfit: str | None) -> Iterator[str]:
    if any(finding.kind == "crash" and finding.since == "known" for finding in findings):
        yield "The crash is known, but a new fault may lie behind it."
    for what in _left_out(report, baseline) if not unfit else ():
        yield f"The baseline was checked against {what}, and this model was not."
    measured = {output.name for output in baseline.outputs if output.against and not unfit}
    for output in report.outputs:
        if output.against and output.against.snr_db < ROUNDING_DB and output.name not in measured:
            yield f'The loss of "{output.name}" has no figure in the baseline to be held to. Make a new baseline.'


def _standings(findings: list[Finding]) -> list[Change]:
    return [
        Change(finding.since, finding.kind, finding.nodes, finding.message) for finding in findings if finding.since
    ]


def headline(baseline: Baseline) -> str:
    if baseline.unfit:
        return f"The baseline excuses nothing, since {baseline.unfit}."
    new, worse, known = (sum(change.since == word for change in baseline.changes) for word in ("new", "worse", "known"))
    failing = [counted(new, "fault is new", "faults are new")] * bool(new) + [
        counted(worse, "finding is worse", "findings are worse")
    ] * bool(worse)
    remains = f" {counted(known, 'known fault remains', 'known faults remain')}." * bool(known)
    return f"Since the baseline, {' and '.join(failing) or 'nothing is new or worse'}.{remains}"


def _has_fallen(before: Drift | None, after: Drift | None) -> bool:
    return bool(before and after and after.snr_db < min(before.snr_db - WORSE_DB, ROUNDING_DB))


def _has_grown(before: float, after: float) -> bool:
    return after > WORSE_FACTOR * before


def _shipped(output: OutputReport) -> Drift | None:
    return output.against or output.deployed or output.drift


def _level(drift: Drift) -> str:
    if drift.max_abs >= UNBOUNDED:
        return "not finite"
    return "identical" if drift.snr_db >= SNR_LIMIT_DB else f"{drift.snr_db:.1f} dB"


@dataclass(frozen=True)
class _Side:
    report: Report

    @cached_property
    def nodes(self) -> dict[str, object]:
        return {node.name: (node.op, node.attributes) for node in self.report.nodes}

    @cached_property
    def outputs(self) -> dict[str, OutputReport]:
        return {output.name: output for output in self.report.outputs}

    @cached_property
    def faults(self) -> dict[object, list[Place]]:
        places: dict[object, list[Place]] = {}
        for finding in filter(is_fault, self.report.findings):
            for place in finding.places:
                places.setdefault(self.identity(finding, place), []).append(place)
        return places

    def identity(self, finding: Finding, place: Place) -> object:
        operations = frozenset((name, repr(self.nodes.get(name))) for name in place.nodes)
        tensor = place.difference.tensor if place.difference else None
        # Several budgets, recordings and outputs can be blamed on one node, or on none.
        # Against a module, the headline names it, where the nodes' names may not.
        is_by_module = self.report.against is not None and self.report.against.format == "pytorch"
        subject = self.words(place.headline) if finding.kind == "expected" or not place.nodes or is_by_module else None
        return finding.kind, operations, tensor, subject, tuple(finding.tensors)

    def words(self, text: str) -> str:
        """Each version of a model may have a file name of its own."""
        for model in filter(None, (self.report.model, self.report.against)):
            text = re.sub(rf"(?<!\S){re.escape(model.name)}(?!\w)", "", text)
        return text

    def sizes(self, finding: Finding, place: Place) -> tuple[dict[str, float], dict[str, Drift | None]]:
        """A fault's largest errors, and the agreements that it spoils. It may have neither."""
        if place.difference:
            return {"": place.difference.max_abs}, {}
        if finding.kind == "kernel":
            rows = [node for node in self.report.nodes if node.name in place.nodes]
            return {n.name: n.local.max_abs for n in rows if n.local}, {n.name: n.drift for n in rows}
        if finding.kind == "expected":  # The first recorded tensor that differs stands for all those behind it.
            recorded = {t.name: t.error.max_abs for t in self.report.expected if t.error and t.error.ratio > 1}
            drifts = {name: _shipped(output) for name, output in self.outputs.items()}
            far = {f"output {name}": d.max_abs for name, d in drifts.items() if d and d.snr_db < ROUNDING_DB}
            return recorded | far, drifts
        return {}, {}


class _Pair:
    def __init__(self, report: Report, baseline: Report) -> None:
        self._now, self._then = _Side(report), _Side(baseline)

    def judged(self, finding: Finding) -> Finding:
        """One place that is new or worse keeps the whole finding an error."""
        if finding.severity != "error":
            return finding
        standings = [self._standing(finding, place) for place in finding.places] or ["new"]
        if set(standings) == {"known"}:
            return replace(finding, since="known", severity="note", waived=True)
        since: Standing = "new" if "new" in standings else "worse"
        if len(set(standings)) == 1:
            return replace(finding, since=since)
        place = finding.places[standings.index(since)]
        return replace(finding, since=since, message=f"{finding.message} This part is {since}: {place.headline}.")

    def _standing(self, finding: Finding, place: Place) -> Standing:
        if not (earlier := self._then.faults.get(self._now.identity(finding, place))):
            return "new"
        return "known" if any(self._is_no_worse(finding, old, place) for old in earlier) else "worse"

    def _is_no_worse(self, finding: Finding, old: Place, new: Place) -> bool:
        (errors_then, drifts_then), (errors, drifts) = self._then.sizes(finding, old), self._now.sizes(finding, new)
        if any(_has_grown(errors_then.get(key, 0.0), error) for key, error in errors.items()):
            return False
        if any(_has_fallen(drifts_then.get(key), drift) for key, drift in drifts.items()):
            return False
        then, now = (f"{place.headline} {place.explanation}" for place in (old, new))
        extent_then, extent = (max(map(int, EXTENT.findall(text)), default=0) for text in (then, now))
        if _has_grown(extent_then, extent):
            return False
        is_measured = bool(errors) and (max(errors.values()) < UNBOUNDED or extent > 0)
        return is_measured or self._then.words(then) == self._now.words(now)

    def _figures(self) -> Iterator[tuple[str, str, Drift, Drift]]:
        """Each output's name, what it is measured against, and its figures then and now."""
        has_faults = bool(self._now.faults and self._then.faults)
        for name, now in self._now.outputs.items():
            then = self._then.outputs.get(name)
            if then and then.against and now.against:
                yield name, now.against.reference, then.against, now.against
            elif then and then.deployed and now.deployed and has_faults:  # Without a fault, this is mere rounding.
                yield name, "the float64 run", then.deployed, now.deployed

    def worse_losses(self) -> Iterator[Finding]:
        for name, reference, then, now in self._figures():
            if _has_fallen(then, now):
                message = f'As deployed, "{name}" is farther from {reference}: {_level(now)}, from {_level(then)}.'
                yield Finding("expected", "error", [], message, since="worse")
        before, after = (side.report.generation if side.report.against else None for side in (self._then, self._now))
        # A divergence grows as the noise's power does.
        if before and after and after.kl_mean > max(WORSE_FACTOR**2 * before.kl_mean, 10 ** (-ROUNDING_DB / 10)):
            message = (
                f"The mean KL divergence from {after.reference} is {after.kl_mean:.3g}, from {before.kl_mean:.3g}."
            )
            yield Finding("expected", "error", [], message, since="worse")

    def improvements(self) -> Iterator[Change]:
        for name, reference, then, now in self._figures():
            if _has_fallen(now, then):
                message = f'As deployed, "{name}" is nearer to {reference}: {_level(now)}, from {_level(then)}.'
                yield Change("better", "expected", [], message)
        is_as_thorough = not _left_out(self._now.report, self._then.report)
        for finding in filter(is_fault, self._then.report.findings) if is_as_thorough else ():
            places = [self._then.identity(finding, place) for place in finding.places]
            if places and not any(place in self._now.faults for place in places):
                yield Change("gone", finding.kind, finding.nodes, f"{finding.places[0].headline}.")
