"""Holding a run to what the user expects of it: tensors recorded elsewhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.checks.budget import Reference, breach, budgets_of, clauses_for
from nodewise.engine.checks.conversion import in_cntk_layout
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.diagnosis import Difference
from nodewise.engine.checks.recorded.spread import chaotic_elements, measure_tolerances
from nodewise.engine.checks.recorded.unconverted import unconverted_tensors
from nodewise.engine.compare.comparison import Comparison, compare, departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.compare.statistics import distance_of
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.graph import lengths_key
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Container, Tensor, as_array, holds_numbers, layout, stacked
from nodewise.engine.models.subject import Subject
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.onnx.recurrent import AMPLIFIED
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.thresholds import CONCLUSIVE_DB
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.schema import UNBOUNDED, Distance, Limit, OutputReport, RecordedReport
from nodewise.engine.report.wording import listed, title
from nodewise.engine.request import Options


@dataclass
class RecordingCheck:
    """`seen` is the run as written, and `delivered` the same with the outputs that the model gives as deployed."""

    subject: Subject
    recording: Recording
    seen: Observation
    delivered: Observation
    options: Options

    @cached_property
    def _holders(self) -> dict[str, str]:
        """The model's tensor that each recorded one stands for. It differs for a sequence's lengths."""
        lengths = {lengths_key(name): holder for name, holder in self.subject.model.graph.lengths.items()}
        return {name: lengths.get(name, name) for name in self.recording.tensors}

    def _target(self, name: str) -> str:
        return self.subject.target(self._holders[name])

    @cached_property
    def _unconverted(self) -> tuple[dict[str, Tensor], dict[str, Array]]:
        return unconverted_tensors(self.subject, self.seen, set(self._holders.values()))

    @cached_property
    def _tolerances(self) -> dict[str, Array]:
        subject, targets = self.subject, set(map(self._target, self.recording.tensors))
        return (
            measure_tolerances(subject.graph, subject.feeds(self.seen.sample), self.seen.trace, targets, self._chaotic)
            | self._unconverted[1]
        )

    @cached_property
    def _chaotic(self) -> dict[str, Array]:
        if all(judgement.reason != AMPLIFIED for judgement in self.seen.judgements.values()):
            return {}
        subject, targets = self.subject, set(map(self._target, self.recording.tensors))
        found = chaotic_elements(subject.graph, subject.feeds(self.seen.sample), self.seen.trace, targets)
        return {target: where for target, where in found.items() if where.any()}

    def _tensors(self, name: str, run: Observation) -> tuple[Tensor, Tensor] | None:
        """The model's and the recorded one, with nothing in a sequence's gaps."""
        device, target = run.trace.device, self._target(name)
        got, want = (
            run.trace.tensor(target) or self._unconverted[0].get(target),
            device.upload(self.recording.tensors[name]),
        )
        if got is None:
            return None
        if isinstance(want.data, Container):
            if layout(got.data) != layout(want.data):
                return got, want
            got, want = (replace(tensor, data=as_array(device.xp, tensor.data)) for tensor in (got, want))
        got = replace(got, data=stacked(device.xp, got.data))
        if holds_numbers(got.data) and want.data.ndim < got.data.ndim and got.data.shape == (*want.data.shape, 1):
            want = replace(want, data=want.data[..., None])  # A column, which scikit-learn gives as a vector.
        holder, layouts = self.subject.model.graph.lengths.get(name), self.subject.layouts
        got = in_cntk_layout(layouts, name, got, run.trace)
        if holder and got.data.shape == want.data.shape and (lengths := run.trace.tensor(self.subject.target(holder))):
            got, want = (replace(tensor, data=filled(device.xp, tensor.data, lengths.data)) for tensor in (got, want))
            if name in layouts:  # As the tolerances are.
                got, want = (replace(tensor, data=layouts[name].arranged(tensor.data)) for tensor in (got, want))
        return got, want

    def references(self) -> dict[str, Reference]:
        """For the budget."""
        pairs = {self._target(name): self._tensors(name, self.seen) for name in self.recording.tensors}
        return {target: Reference(pair[1].data, self.recording.file) for target, pair in pairs.items() if pair}

    def evidence(self) -> Iterator[Evidence]:
        recording, outputs, xp = self.recording, self.subject.graph.outputs, self.seen.trace.device.xp
        reports, departed, compared = dict[str, RecordedReport](), dict[str, Comparison](), set[str]()
        budgets = budgets_of(self.subject, self.options.budget)
        for name in recording.tensors:
            target, reports[name] = self._target(name), RecordedReport(name, None)
            about = Requirement("recorded", name, self.subject.maker(target))
            if (tensors := self._tensors(name, self.seen)) is None:
                yield Claim(about, f"onnxruntime cannot hand it over, to be compared with {recording.file}.")
                continue
            comparison, chaotic = self._compare(name, *tensors), self._chaotic.get(target)
            if target in outputs and (final := self._tensors(name, self.delivered)):
                got, want = (tensor.data for tensor in final)
                if distance := departure(reducer_for(xp), got, want)():
                    yield OutputReport(
                        target, None, Distance(distance.drift.max_abs, distance.drift.snr_db, recording.file)
                    )
                # The budget judges it, in place of the measured tolerance. None applies to a sequence of unlike items.
                whole = stacked(xp, self.seen.trace.device.upload(recording.tensors[name]).data)
                if clauses_for(budget := budgets[target], want) and holds_numbers(whole):
                    ratio = UNBOUNDED if breach(xp, budget, got, want) else min(comparison.error.ratio, 1.0)
                    reports[name] = RecordedReport(name, replace(comparison.error, ratio=ratio))
                    compared.add(target)
                    continue
            if chaotic is not None and chaotic.shape == tensors[1].data.shape:
                why = f'"{name}" depends on a chaotic recurrence, on which honest runtimes part.'
                if chaotic.all():
                    is_close = snr_db(self.seen.trace.device, tensors[0].data, tensors[1].data) >= CONCLUSIVE_DB
                    compared.update([target] * is_close)
                    if target in outputs and not is_close:
                        yield Claim(about, f"{why} Record a shorter sequence.")
                    continue
                yield Limit("open", list(about.nodes), f"{why} Only the steps before that were compared.")
                tensors = tensors[0], replace(tensors[1], data=xp.where(chaotic, tensors[0].data, tensors[1].data))
                comparison = self._compare(name, *tensors)
            if obstacle := self._obstacle(name, comparison, *tensors):
                if target in outputs or comparison.failed:
                    yield Claim(about, obstacle)
                continue
            reports[name] = RecordedReport(name, comparison.error)
            compared.add(target)
            if comparison.failed:
                departed[name] = comparison
        # A tensor that was matched by value may only resemble its partner, so only a difference that lasts counts.
        before = self._behind(*(name for name, row in reports.items() if row.error and row.error.ratio <= 1))
        for name in [name for name in departed if name in recording.guessed and name in before]:
            reports[name] = RecordedReport(name, None)
            del departed[name]
        yield from reports.values()
        yield from (RecordedReport(name, None) for name in recording.unplaced)
        yield from self._diagnoses(departed, compared)
        yield from self._as_a_whole(compared)

    def _tolerance(self, name: str, got: Tensor, want: Tensor) -> Array:
        """The measured one, and the rounding of each side to its own type."""
        if isinstance(want.data, Container):  # Its layout is not the model's.
            return 0.0
        tolerance = self._tolerances.get(self._target(name))
        tolerance = 0.0 if tolerance is None or tolerance.shape != want.data.shape else tolerance
        xp = self.seen.trace.device.xp
        for precision in (precision_of(t.dtype) for t in (got, want) if is_float(t.dtype) and is_float(got.dtype)):
            tolerance = (
                tolerance
                + ARITHMETIC * precision.unit * abs(finite(xp, want.data.astype(np.float64)))
                + precision.floor
            )
        return tolerance

    def _compare(self, name: str, got: Tensor, want: Tensor) -> Comparison:
        return compare(self.seen.trace.device.xp, got.data, want.data, self._tolerance(name, got, want))

    def _difference(self, name: str, compared: set[str]) -> Difference:
        tensors, xp, off = self._tensors(name, self.seen), self.seen.trace.device.xp, None
        assert tensors is not None
        got, want = (tensor.data for tensor in tensors)
        is_traced = self._target(name) in self.seen.trace.arrays
        if is_traced and holds_numbers(got) and holds_numbers(want) and got.shape == want.shape:
            with np.errstate(all="ignore"):
                off = on_host(xp.asarray(distance_of(xp, got, want) > self._tolerance(name, *tensors)))
        feeds = self.subject.feeds(self.seen.sample)
        return Difference(self.seen, feeds, self._target(name), on_host(want), off, compared)

    def _obstacle(self, name: str, comparison: Comparison, got: Tensor, want: Tensor) -> str | None:
        """Why this comparison shows nothing, either way."""
        device, file = self.seen.trace.device, self.recording.file
        if comparison.failed:
            if got.data.shape != want.data.shape or not self.seen.first_upstream(self._target(name), "unchecked"):
                return None
            return (
                f'"{name}" differs from {file} by up to {comparison.error.max_abs:.3g}, but it lies behind an '
                "unchecked node, so no tolerance could be derived. A budget (rtol, atol) would judge it."
            )
        if not holds_numbers(want.data) or not holds_numbers(got.data) or not want.data.size:
            return None
        if (want.data != want.data).all():
            return f'"{name}" is NaN everywhere, as it is in {file}, so nothing was compared.'
        agreement = snr_db(device, got.data, want.data)
        nothing = replace(got, data=device.xp.where(device.xp.isfinite(want.data), 0, want.data))
        if (
            agreement >= CONCLUSIVE_DB
            or self._compare(name, nothing, want).failed
            or self._has_cancelled(name, comparison, got)
        ):
            return None
        return (
            f'"{name}" agrees with {file} to only {agreement:.1f} dB, and rounding alone could move it by more than '
            "its own size. Compute it in a wider type, or set a budget."
        )

    def _has_cancelled(self, name: str, comparison: Comparison, got: Tensor) -> bool:
        """Its right value is zero, so each side holds only its own rounding."""
        device, found = self.seen.trace.device, self.seen.departures.get(self._target(name))
        if found is None or not is_float(got.dtype):
            return False
        ideal = self.seen.ideal_outputs.get(self._target(name))
        size = abs(finite(device.xp, ideal.data)).max().item() if ideal else math.inf
        return size <= 1e-6 * comparison.error.max_abs

    def _behind(self, *names: str) -> set[str]:
        """The tensors that these recorded ones are computed from."""
        nodes = self.seen.graph.upstream(map(self._target, names))
        return {read for node in nodes for read in node.reads}

    def _diagnoses(self, departed: dict[str, Comparison], compared: set[str]) -> Iterator[Diagnosis]:
        """One for each tensor whose difference does not come from an earlier one's."""
        differences = {name: self._difference(name, compared) for name in departed}
        for name, difference in differences.items():
            if node := difference.tied_at():
                headline = f"{self._called(name)} differs from {self.recording.file} only in the choice among ties"
                yield Diagnosis(
                    "ambiguous", "note", (node.name,), headline, f"{title(node)} picks equal values in both."
                )
                departed = {other: found for other, found in departed.items() if other != name}
        targets = {self._target(name) for name in departed}
        first = {name: found for name, found in departed.items() if targets.isdisjoint(self._behind(name))}
        if self.options.waive and len(first) < len(departed):  # A waived difference must not hide a later one.
            first |= self._differing_anew(departed)
        for name, comparison in first.items():
            file, (nodes, why) = self.recording.file, differences[name].culprits()
            more = f"It is the first of {len(departed)} recorded tensors that differ." * (len(departed) > 1)
            sentences = f"Taking that file to be right, {comparison.detail}.", differences[name].pattern(), more, why
            yield Diagnosis(
                "expected",
                "error",
                tuple(node.name for node in nodes),
                f"{self._called(name)} differs from {file}",
                " ".join(filter(None, sentences)),
                cause=file,
                shown_at=self.subject.maker(self._target(name)),
            )

    def _called(self, name: str) -> str:
        key = self.recording.keys.get(name, name)
        return f'"{key}"' if key == name else f'"{key}" (in the model, "{name}")'

    def _differing_anew(self, departed: dict[str, Comparison]) -> dict[str, Comparison]:
        """Those that still differ when the engine goes on from the recorded value of each."""
        pairs = {self._target(name): (name, pair) for name in departed if (pair := self._tensors(name, self.seen))}
        recorded = {
            t: replace(got, data=want.data)
            for t, (_, (got, want)) in pairs.items()
            if got.data.shape == want.data.shape
        }
        trace, feeds = self.seen.trace, self.subject.feeds(self.seen.sample)
        again = {}
        for target, (name, (_, want)) in pairs.items():
            given = {other: tensor for other, tensor in recorded.items() if other != target}
            nodes = tuple(node for node in self.seen.graph.upstream([target]) if not set(node.writes) <= given.keys())
            steps = ideal_run(trace.device, replace(self.seen.graph, nodes=nodes), {**feeds, **given}, trace.tensor)
            got = next((made[target] for _, made in steps if target in made), None)
            again[name] = self._compare(name, got, want) if got else departed[name]
        return {name: comparison for name, comparison in again.items() if comparison.failed}

    def _as_a_whole(self, compared: set[str]) -> Iterator[Evidence]:
        graph, recording = self.subject.graph, self.recording
        recorded = set(map(self._target, recording.tensors))
        lacking = [name for name in graph.outputs if name not in recorded and not name.endswith(lengths_key(""))]
        obstacle = None
        if not (compared | recorded & set(graph.outputs)) - (
            self.subject.feeds(self.seen.sample).keys() - graph.outputs
        ):
            obstacle = f"Nothing that the model computes could be compared with {recording.file}."
        elif recording.unplaced and recorded.isdisjoint(graph.outputs):
            obstacle = (
                f"No output was compared with {recording.file}: {listed(recording.unplaced)} there matches no tensor."
            )
        yield Claim(Requirement("recorded", recording.file), obstacle)
        if lacking and not obstacle:
            nodes = [node for name in lacking for node in self.subject.maker(name)]
            yield Limit("outputs", nodes, f"{recording.file} does not hold the output {listed(lacking)}.")
