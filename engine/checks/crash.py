"""Whose fault it is when onnxruntime gives up: its own, the installation's, the model's or the inputs'."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.plan import Plan, Trial
from nodewise.engine.deployment import DEFAULT_RUNTIME
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.generated.axes import axes_at_fault
from nodewise.engine.feeds.generated.dry_run import dry_run
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import Node
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FaultCase, Requirement
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.crash import locate_crash
from nodewise.engine.runtimes.known_good import setup_fault
from nodewise.engine.runtimes.protocol import Crash, Runtime

WHAT_TO_GIVE = "Give a file of real inputs, or their shapes."


@dataclass
class CrashCheck:
    subject: Subject
    plan: Plan
    runtime: Runtime
    _seen: set[str] = field(default_factory=set)

    def evidence(self, crash: Crash, trial: Trial, device: Device) -> Iterator[Evidence]:
        """Raises InputError if the inputs do not suit the model."""
        if str(crash) in self._seen:
            return
        self._seen.add(str(crash))
        subject, feeds = self.subject, self.subject.feeds(trial.sample)
        named = [node for node in subject.graph.nodes if node.name == crash.node]
        if why := self._setup_fault(named):
            yield Claim(Requirement("kernel", "installation"), why)
            return
        try:
            run_model(subject.model, trial.sample, device)
            remark("The engine gets through the whole model: nodewise run gives its results.")
        except Unsupported:
            pass
        except InputError as error:
            if faults := self._model_faults(error, trial, device):
                yield from faults
                return
        node = locate_crash(subject.proto, subject.graph, feeds, crash, self.runtime.open_as_written)
        headline = f"onnxruntime cannot run {title(node) if node else 'the model'}"
        if node and not named and (why := self._setup_fault([node])):
            yield Claim(Requirement("kernel", "installation"), why)
        elif self.plan.is_generated and not self._is_whatever_the_inputs(node, trial, device):
            why = f"{headline} on the generated inputs, which may not suit it. {WHAT_TO_GIVE} It says: {crash}"
            yield Claim(Requirement("kernel", "generated inputs"), why)
        else:
            nodes = (node.name,) if node else ()
            yield Diagnosis("crash", "error", nodes, headline, f"It says: {crash}", case=FaultCase(feeds))

    def _setup_fault(self, suspects: list[Node]) -> str | None:
        """Only onnxruntime has a kernel that depends on the system's locales."""
        return setup_fault(self.runtime.open_as_written, suspects if self.runtime.name == DEFAULT_RUNTIME else ())

    def _model_faults(self, error: InputError, trial: Trial, device: Device) -> list[Diagnosis]:
        """The engine cannot run it either. An original or a recording shows that the inputs are valid all the same."""
        model, feeding = self.subject.model, self.plan.feeding
        if self.plan.is_generated and (not feeding or dry_run(device, feeding.original.graph, trial.original).misfit):
            message = f"No inputs could be generated that {model.name} accepts. {WHAT_TO_GIVE} {error}"
            raise InputError("missing_input", message) from error
        if (faults := axes_at_fault(model, trial.sample, device)) or feeding:
            return faults
        if not trial.recording or not (misfit := dry_run(device, model.graph, trial.sample).misfit):
            raise error
        headline = f"{title(misfit.node)} cannot run on the inputs from which {trial.recording.file} was recorded"
        return [Diagnosis("model", "error", (misfit.node.name,), headline, f"The cause: {misfit}")]

    def _is_whatever_the_inputs(self, node: Node | None, trial: Trial, device: Device) -> bool:
        """The model does not load, or the specification shows that the node's inputs are valid."""
        try:
            self.runtime.open_as_written(self.subject.proto)
        except Crash:
            return True
        feeding = self.plan.feeding
        graph, sample = (
            (feeding.original.graph, trial.original) if feeding else (self.subject.model.graph, trial.sample)
        )
        run = dry_run(device, graph, sample)
        is_specified = bool(feeding) or (node is not None and node.domain in ("", "ai.onnx.ml"))
        return run.is_whole and run.is_clean and is_specified
