"""All the checks on one model, trial by trial."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.budget import breach
from nodewise.engine.checks.deployed.findings import Diagnosis
from nodewise.engine.checks.deployed.run import Deployed, Outcome, seeded
from nodewise.engine.checks.evidence import Evidence
from nodewise.engine.checks.findings import Tally
from nodewise.engine.checks.observe import Observation, observe
from nodewise.engine.checks.original.comparison import Against
from nodewise.engine.checks.plan import Plan, Trial
from nodewise.engine.checks.precision import precision_findings
from nodewise.engine.checks.recorded.comparison import check_recording
from nodewise.engine.checks.recorded.unmatched import with_strangers_placed
from nodewise.engine.errors import Died, Unsupported
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import Tensor, holds_numbers
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Finding, Name, RecordedReport
from nodewise.engine.report.wording import listed, title
from nodewise.engine.request import Options
from nodewise.engine.runtimes.crash import locate_crash
from nodewise.engine.runtimes.onnxruntime.death import death_finding
from nodewise.engine.runtimes.onnxruntime.session import Crash, open_as_written
from nodewise.engine.runtimes.trace import Tracer

MEMORY_RETRIES = 3


class Verification:
    def __init__(self, subject: Subject, plan: Plan, options: Options, device: Device) -> None:
        self.subject, self.tally = subject, Tally(subject)
        self._options, self._once = options, len(plan.trials) == 1
        self._use(device)
        self._against = Against(plan.feeding, subject) if plan.feeding else None
        self._findings: dict[object, Finding] = {}
        self._recorded: dict[str, RecordedReport] = {}
        self._evidence: list[Evidence] = []
        self.deployed_nodes: int | None = None

    def _use(self, device: Device) -> None:
        subject, self._device = self.subject, device
        self._tracer = Tracer(subject.proto, subject.graph, device, once=self._once)
        self._deployed = Deployed(seeded(subject.proto), subject.graph, device, self._options.deployment, self._once)

    @property
    def findings(self) -> list[Finding]:
        return sorted([*self.tally.findings(), *self._findings.values()], key=lambda found: found.severity != "error")

    @property
    def recorded(self) -> list[RecordedReport]:
        return list(self._recorded.values())

    @property
    def evidence(self) -> list[Evidence]:
        return [*self._evidence, *(self._against.evidence.values() if self._against else ())]

    @property
    def names(self) -> list[Name]:
        if self._against:
            return self._against.names()
        return self.subject.conversion.names if self.subject.conversion else []

    def _add(self, findings: Iterable[Finding], feeds: Mapping[str, HostArray], as_deployed: bool = False) -> None:
        """A finding that several trials repeat is told once."""
        for finding in findings:
            key = finding.kind, () if finding.kind == "quantization" else tuple(finding.nodes) or finding.message
            if key not in self._findings and finding.kind in ("crash", "optimizer"):
                self._evidence.append(Evidence(finding.kind, finding.nodes, feeds, as_deployed))
            self._findings.setdefault(key, finding)

    def run(self, trial: Trial, recording: Recording | None, advance: Callable[[], None]) -> bool:
        """False if onnxruntime did not get through the model, so that no further trial is of use."""
        feeds = self.subject.feeds(trial.sample)
        try:
            seen, outcome = self._observe(trial, advance)
        except Crash as crash:
            self._add([self._crash(crash, trial)], feeds)
            return False
        known = {node for node, judgement in self.tally.judgements.items() if judgement.status == "wrong"}
        wrong = [node for node, judgement in seen.judgements.items() if judgement.status == "wrong"]
        self._evidence += [Evidence("kernel", [node.name], feeds) for node in wrong if node not in known]
        self.tally.add(seen)
        self._add(precision_findings(seen), feeds)
        if self._against:
            self._add(self._against.check(trial.original, seen), feeds)
            self.tally.unproven |= self._against.unproven
        delivered = self._as_deployed(seen, outcome, feeds)
        if recording and recording.strangers:
            recording = with_strangers_placed(recording, seen)
        if recording:
            self._hold_to_recording(recording, delivered if self._options.budget else seen)
        if self._options.budget:
            self._hold_to_budget(trial, delivered, recording)
        return True

    def _observe(self, trial: Trial, advance: Callable[[], None]) -> tuple[Observation, Outcome]:
        """If a GPU fills up, the trial begins again with a smaller budget, and so in smaller segments."""

        def attempt() -> tuple[Observation, Outcome]:
            deployed = partial(self._deployed.run, self.subject.feeds(trial.sample))
            return observe(self.subject, self._tracer, trial.sample, self._device, advance, deployed)

        for _ in range(0 if self._device.xp is np else MEMORY_RETRIES):
            with contextlib.suppress(MemoryError):
                return attempt()
            self._use(replace(self._device, memory=self._device.memory // 4))
            gc.collect()
            self._device.reclaim()
        return attempt()

    def explain_death(self, trials: Iterable[Trial], cause: str) -> None:
        findings = (death_finding(self.subject, self.subject.feeds(t.sample), self._options, cause) for t in trials)
        if (finding := next(filter(None, findings), None)) is None:
            raise Died(f"The process that ran the model {cause}, so there is no verdict.")
        self._findings["death"] = finding

    def _crash(self, crash: Crash, trial: Trial) -> Finding:
        subject = self.subject
        # If the engine cannot run it either, the inputs do not suit the model, and that error says how. But a derived
        # model was fed what suits its original, so the fault is then its own.
        if not self._against:
            with contextlib.suppress(Unsupported):
                run_model(subject.model, trial.sample, self._device)
                remark("The engine gets through the whole model: nodewise run gives its results.")
        opener = partial(open_as_written, device=self._device)
        node = locate_crash(subject.proto, subject.graph, subject.feeds(trial.sample), crash, opener)
        message = f"onnxruntime cannot run {title(node) if node else 'the model'}. It says: {crash}"
        return Finding("crash", "error", [node.name] if node else [], message)

    def _as_deployed(self, seen: Observation, outcome: Outcome, feeds: Mapping[str, HostArray]) -> Observation:
        """Report on the deployed run, and give the observation with the outputs that the user really gets."""
        self.deployed_nodes = outcome.nodes or self.deployed_nodes
        if not outcome.healthy and not any(evidence.as_deployed for evidence in self._evidence):
            diagnosis = Diagnosis(self._deployed, feeds, lambda node: seen.judgements[node].status == "wrong")
            found = (
                [diagnosis.crash(self.subject.proto, outcome)]
                if outcome.crash
                else diagnosis.faults(outcome, seen.trace)
            )
            self._add(found, feeds, as_deployed=True)
        why = "It is right as written, but what the optimiser made of it could not be checked."
        for name in outcome.unproven:
            if not seen.first_upstream(name, "unchecked"):
                self.tally.unproven |= dict.fromkeys(self.subject.maker(name), why)
        if outcome.unjudged:
            remark(
                f"As deployed, {listed(outcome.unjudged)} could not be judged: the optimiser rewrote a part that is "
                "random, ambiguous, wrong or unchecked."
            )
        # The deployed run draws other random numbers than those that the float64 run was given.
        same_draw = {name: y for name, y in outcome.outputs.items() if not seen.first_upstream(name, "random")}
        return replace(seen, trace=replace(seen.trace, arrays={**seen.trace.arrays, **same_draw}))

    def _hold_to_recording(self, recording: Recording, seen: Observation) -> None:
        reports, differing = check_recording(self.subject, recording, seen, self._options)
        for report in reports:
            earlier = self._recorded.get(report.name, report)
            self._recorded[report.name] = max(earlier, report, key=lambda r: r.error.ratio if r.error else 1.0)
        self._add(differing, {})

    def _hold_to_budget(self, trial: Trial, seen: Observation, recording: Recording | None) -> None:
        """The right value is the recorded one, else the original's, else that of the model's own float64 run."""
        subject, device = self.subject, self._device
        right: dict[str, tuple[Tensor, str]] = {name: (t, "the float64 run") for name, t in seen.ideal_outputs.items()}
        if self._against:
            origin = self._against.feeding.original.name
            right |= {name: (tensor, origin) for name, tensor in self._against.ideal_outputs(trial.original).items()}
        if recording:
            right |= {subject.target(name): (device.upload(a), recording.file) for name, a in recording.tensors.items()}

        def breaches(outputs: Mapping[str, Tensor | None]) -> list[Finding]:
            judged = ((name, got) for name, got in outputs.items() if got and name in right and holds_numbers(got.data))
            clauses = {
                name: breach(device.xp, self._options.budget, got.data, right[name][0].data) for name, got in judged
            }
            messages = {n: f'"{n}" exceeds the budget. Against {right[n][1]}, {c}.' for n, c in clauses.items() if c}
            return [Finding("expected", "error", subject.maker(name), message) for name, message in messages.items()]

        found = breaches({name: seen.trace.tensor(name) for name in subject.graph.outputs})
        self._add(found, {})
        if found and self._against and "advice" not in self._findings:
            for note in self._against.advice(trial.sample, lambda outputs: not breaches(outputs)):
                self._findings["advice"] = note
