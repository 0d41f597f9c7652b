"""All the checks of one trial, in their order."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.as_written import as_written
from nodewise.engine.checks.budget import BudgetCheck, Reference, budgets_of, clauses
from nodewise.engine.checks.conversion import check_conversion, conversion_requirements
from nodewise.engine.checks.coverage import Coverage
from nodewise.engine.checks.crash import CrashCheck
from nodewise.engine.checks.decoding.steps import deployed_db, judgements_of
from nodewise.engine.checks.deployed.evidence import AsDeployed
from nodewise.engine.checks.deployed.loss import departures_of
from nodewise.engine.checks.deployed.outputs import deployed_outputs
from nodewise.engine.checks.deployed.run import Deployed, Outcome, seeded
from nodewise.engine.checks.description import node_row, types_of
from nodewise.engine.checks.merged import in_the_main_graph
from nodewise.engine.checks.modules.evidence import ModuleCheck
from nodewise.engine.checks.observe import Observation, observe
from nodewise.engine.checks.original.comparison import Against
from nodewise.engine.checks.original.loss import Lossy
from nodewise.engine.checks.original.outputs import EndToEnd
from nodewise.engine.checks.plan import Plan, Trial
from nodewise.engine.checks.precision import precision_findings
from nodewise.engine.checks.recorded.comparison import RecordingCheck
from nodewise.engine.checks.recorded.unmatched import with_unmatched_placed
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.formats.onnx_branches import Branches
from nodewise.engine.formats.onnx_origins import origins_of
from nodewise.engine.ir.graph import Node
from nodewise.engine.models.subject import Subject
from nodewise.engine.pairs.thresholds import GAIN_DB, PLAINLY_SAME_DB
from nodewise.engine.report.evidence import Evidence, Requirement
from nodewise.engine.request import Budget, Options
from nodewise.engine.runtimes.protocol import Crash, Runtime
from nodewise.engine.runtimes.trace import Tracer

MEMORY_RETRIES = 3


class Verification:
    """Holds what the trials share: onnxruntime's sessions, and the pairing of two models' outputs."""

    def __init__(self, subject: Subject, plan: Plan, options: Options, device: Device, runtime: Runtime) -> None:
        budgets_of(subject, options.budget)  # A wrong name is refused before anything runs.
        if plan.budget is not None:
            options = replace(options, budget=plan.budget or Budget())
        self._subject, self._options, self._runtime, self._once = subject, options, runtime, len(plan.trials) == 1
        self._branches = Branches(subject.proto, subject.graph)
        paired = [trial.sample for trial in plan.trials if trial.is_paired]
        self._against = Against(plan.feeding, subject, runtime, self._branches, paired) if plan.feeding else None
        self._crashes, self._is_generated = CrashCheck(subject, plan, runtime), plan.is_generated
        self.origins = origins_of(subject.proto, subject.graph)
        self._module = ModuleCheck(subject, plan.module, self.origins, options.budget) if plan.module else None
        self.origins = self._module.origins if self._module else self.origins
        self._known_faults: set[str] = set()  # The nodes that a trial has shown to be wrong, or could not check.
        self._deployed_db = PLAINLY_SAME_DB  # How well outputs as deployed agree with the trace, when nothing is wrong.
        self.coverage = Coverage(subject.graph)
        self._use(device)

    def _use(self, device: Device) -> None:
        subject, runtime, self._device = self._subject, self._runtime, device
        self._tracer = Tracer(subject.proto, subject.graph, device, runtime, once=self._once)
        deployment, branches = self._options.deployment, self._branches
        deployed = Deployed(seeded(subject.proto), subject.graph, device, runtime, deployment, self._once, branches)
        self._as_deployed = AsDeployed(subject, deployed)

    def requirements(self, trial: Trial) -> Iterator[Requirement]:
        """What a pass needs of this trial."""
        subject = self._subject
        yield from (Requirement("kernel", node.name, (node.name,)) for node in subject.graph.nodes)
        yield from self._as_deployed.requirements()
        if subject.conversion:
            yield from conversion_requirements(subject.conversion).values()
        if self._against and trial.is_paired:
            yield from self._against.requirements()
        if self._module:
            yield from self._module.requirements()
        if trial.recording:
            yield Requirement("recorded", trial.recording.file)
        yield from (
            Requirement("budget", clause) for clause in clauses(self._options.budget) if self._has_budget(trial)
        )

    def evidence(self, trial: Trial, advance: Callable[[], None]) -> Iterator[Evidence]:
        return (in_the_main_graph(item, self._branches) for item in self._evidence(trial, advance))

    def _evidence(self, trial: Trial, advance: Callable[[], None]) -> Iterator[Evidence]:
        subject, recording = self._subject, trial.recording
        try:
            seen, outcome = self._observe(trial, advance)
        except Crash as crash:
            baked = self._module and trial.eager and self._module.misfit(trial.eager, trial.sample, self._device)
            yield from baked or self._crashes.evidence(crash, trial, self._device)
            return
        yield from as_written(seen, subject.feeds(trial.sample))
        if subject.conversion:
            yield from check_conversion(subject.model.graph, subject.graph, subject.conversion, seen.trace)
        yield from precision_findings(seen, self._is_generated and not self._against)
        self.coverage.add(seen, subject.feeds(trial.sample))
        delivered, original, recorded = _delivered(seen, outcome), None, None
        self._note(seen, outcome)
        if self._against and trial.is_paired:
            original = self._against.compare(trial.original, seen, delivered, self._tracer)
            yield from self._against.evidence(original)
        yield from self._as_deployed.evidence(seen, outcome)
        yield from deployed_outputs(seen, outcome)
        if recording:
            recording = with_unmatched_placed(recording, seen) if recording.unmatched else recording
            yield from (recorded := RecordingCheck(subject, recording, seen, delivered, self._options)).evidence()
        eager: dict[str, Reference] = {}
        if self._module and trial.eager:
            yield from self._module.evidence(trial.eager, seen, delivered, eager)
        if self._has_budget(trial):
            stated = eager | (recorded.references() if recorded else {})
            yield from self._hold_to_budget(trial, delivered, original, stated)

    def _has_budget(self, trial: Trial) -> bool:
        return bool(self._options.budget) and (trial.is_paired or not (self._against or trial.is_padded))

    def _note(self, seen: Observation, outcome: Outcome) -> None:
        self._known_faults |= {n.name for n, found in seen.judgements.items() if found.status in ("wrong", "unchecked")}
        if not self._once:
            level = deployed_db(seen.trace, outcome.outputs, seen.graph.outputs)
            self._deployed_db = min(self._deployed_db, level - GAIN_DB if outcome.healthy else -np.inf)

    def together(self, trials: Sequence[Trial], doubted: list[Trial]) -> Iterator[Evidence]:
        """For later steps. Adds to `doubted` those that show something new, and so need a check of their own."""
        graph, samples = self._subject.graph, [trial.sample for trial in trials]
        if self._runtime.written_arithmetic.compiles:  # Its nodes may need their regions, which a stack does not have.
            doubted += trials
            return
        try:
            traces = self._tracer.traces(samples)
        except Crash:
            doubted += trials
            return
        levels = [deployed_db(trace, t.delivered or {}, graph.outputs) for t, trace in zip(trials, traces, strict=True)]
        places = {place for place, level in enumerate(levels) if level < self._deployed_db}
        worst: dict[Node, tuple[int, Judgement]] = {}
        for place, node, judgement in judgements_of(graph, samples[0], traces, self._tracer):
            if judgement.status in ("wrong", "unchecked") and node.name not in self._known_faults:
                places.add(place)
                self._known_faults.add(node.name)
            elif node not in worst or judgement.gravity > worst[node][1].gravity:
                worst[node] = place, judgement
        doubted += [trials[place] for place in sorted(places)]
        self.coverage.add_shapes(*samples)
        types = cache(lambda place: types_of(traces[place].arrays))
        for node, (place, judgement) in worst.items():
            is_padding = trials[place].is_padded and judgement.status == "ambiguous"  # Its results are undefined.
            if node.name not in self._known_faults and not is_padding:
                yield replace(node_row(node, judgement, types(place)), provider=traces[place].providers.get(node.name))

    def _observe(self, trial: Trial, advance: Callable[[], None]) -> tuple[Observation, Outcome]:
        """If a GPU fills up, the trial begins again with a smaller budget, and so in smaller segments."""

        def attempt() -> tuple[Observation, Outcome]:
            deployed = partial(self._as_deployed.deployed.run, self._subject.feeds(trial.sample))
            return observe(self._subject, self._tracer, trial.sample, self._device, advance, deployed)

        for _ in range(0 if self._device.xp is np else MEMORY_RETRIES):
            with contextlib.suppress(MemoryError):
                return attempt()
            self._use(replace(self._device, memory=self._device.memory // 4))
            gc.collect()
            self._device.reclaim()
        return attempt()

    def _hold_to_budget(
        self, trial: Trial, delivered: Observation, original: EndToEnd | None, recorded: Mapping[str, Reference]
    ) -> Iterator[Evidence]:
        """The right value is the recorded one, else the original's, else that of the model's own float64 run."""
        references: dict[str, Reference | None] = {
            name: Reference(tensor.data, "the float64 run") for name, tensor in delivered.ideal_outputs.items()
        }
        for name, values in original.in_derived_layout().items() if original else ():
            references[name] = None if values is None or original is None else Reference(values, original.original.name)
        references |= recorded

        def losses() -> list[Lossy]:
            return original.losses_by_effect if original else []

        budget = BudgetCheck(self._subject, self._options.budget, self._device.xp, references, losses)
        outputs = {name: delivered.trace.tensor(name) for name in self._subject.graph.outputs}
        yield from budget.claims(outputs)
        yield from budget.breaches(outputs)


def _delivered(seen: Observation, outcome: Outcome) -> Observation:
    """With the outputs that the user really gets, unless they were drawn otherwise than in the trace."""
    same_draw = {name: y for name, y in outcome.outputs.items() if not seen.first_upstream(name, "random")}
    departures = seen.departures | departures_of(seen, same_draw) if outcome.by_regions else seen.departures
    return replace(seen, trace=replace(seen.trace, arrays={**seen.trace.arrays, **same_draw}), departures=departures)
