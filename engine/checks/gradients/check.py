"""The check of recorded gradients."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from nodewise.engine.arrays.device import Device, storable
from nodewise.engine.checks.gradients import findings
from nodewise.engine.checks.gradients.blame import suspects
from nodewise.engine.checks.gradients.directions import Part
from nodewise.engine.checks.gradients.findings import Outcomes
from nodewise.engine.checks.gradients.narrowing import Held, examine, worst_of
from nodewise.engine.checks.gradients.objective import Objective
from nodewise.engine.checks.gradients.placing import place
from nodewise.engine.checks.gradients.probe import SHARP
from nodewise.engine.checks.gradients.runs import Runs
from nodewise.engine.checks.plan import Plan
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.gradients import Gradients, read_gradients, read_output_gradients
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.module_gradients import ModuleGradients
from nodewise.engine.interpret.run import misfit_error
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import HostArray, Node, Sample
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Evidence, Requirement
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.request import Request


@dataclass(frozen=True)
class GradientCheck:
    model: Model
    pieces: list[Sample]  # Of the one batch.
    recorded: Gradients
    weights: Gradients = field(default_factory=Gradients)

    @classmethod
    def of(cls, plan: Plan, request: Request) -> "GradientCheck | None":
        if request.gradients is None:
            if request.output_gradients:
                raise InputError("wrong_options", "Output gradients only weight the outputs. Give --gradients too.")
            return None
        recorded = read_gradients(plan.model, request.gradients)
        trials = [trial for trial in plan.trials if not (trial.eager and trial.eager.change)]
        samples = trials[-1].number + 1
        if recorded.module and plan.module:
            remark(*["The gradients are those of the first sample."] * (samples > 1))
            return cls(plan.model, [trials[0].sample], recorded)
        if recorded.module:
            raise InputError("wrong_options", f"{recorded.file} belongs to a module, and none was given.")
        if samples > 1 or plan.is_generated:
            given = "no inputs were" if plan.is_generated else f"{samples} samples were"
            raise InputError("wrong_options", f"{recorded.file} belongs to one sample of inputs, but {given} given.")
        weights = request.output_gradients and read_output_gradients(plan.model, request.output_gradients)
        return cls(plan.model, [trial.sample for trial in trials], recorded, weights or Gradients())

    @property
    def requirement(self) -> Requirement:
        return Requirement("gradient", self.recorded.file)

    def evidence(self, subject: Subject, device: Device) -> Iterator[Evidence]:
        try:
            module = self.recorded.module
            yield from self._of_module(module, subject, device) if module else self._judged(subject, device, {})
        except Misfit as misfit:
            raise misfit_error(self.model.name, misfit) from misfit
        except Unsupported as error:
            yield Claim(self.requirement, f"The gradients in {self.recorded.file} could not be checked. {error}")
        else:
            yield Claim(self.requirement)

    def _of_module(self, module: ModuleGradients, subject: Subject, device: Device) -> Iterator[Evidence]:
        graph = self.model.graph
        placed = place(self.recorded.file, module, Runs(device, graph, self.pieces[0], graph.outputs))
        yield from replace(self, recorded=placed.recorded, weights=placed.weights)._judged(
            subject, device, placed.inner
        )
        if placed.left_out:
            which = f"{counted(len(placed.left_out), 'parameter', 'parameters')} ({listed(placed.left_out)})"
            yield Limit("open", [], f"The export has folded or merged {which}, whose gradients were not compared.")

    def _judged(self, subject: Subject, device: Device, inner: Mapping[str, HostArray]) -> Iterator[Evidence]:
        """The gradients of `inner` tensors serve only to find the node."""
        outcomes = self._outcomes(self.recorded, device)
        yield from findings.rows(self.recorded, outcomes)
        nodes, known = self._suspects(outcomes), dict(outcomes)
        while near := {n: inner[n] for node in nodes for n in (*node.reads, *node.writes) if n in inner.keys() - known}:
            known |= self._outcomes(Gradients(self.recorded.file, near, {name: name for name in near}), device)
            nodes = self._suspects(known) or nodes
        yield from findings.faults(self.recorded, outcomes, nodes, subject)
        yield from findings.doubts(self.recorded, outcomes)

    def _outcomes(self, recorded: Gradients, device: Device) -> Outcomes:
        objective = Objective(self.model, self.pieces, recorded, self.weights, device)
        # Wrong gradients lie together in the graph's order, so halving finds them soon.
        used = (name for node in self.model.graph.nodes for name in (*node.reads, *node.writes))
        names = [name for name in dict.fromkeys([*used, *recorded.arrays]) if name in recorded.arrays]
        whole = [
            Part.of(name, n, objective.values[name], storable(recorded.arrays[name])) for n, name in enumerate(names)
        ]
        found = defaultdict(list)
        for held in examine(objective, whole):
            found[held.part.name].append(held)
        return {part.name: found[part.name] or [Held(part, "ok")] for part in whole}  # An empty tensor has no parts.

    def _suspects(self, outcomes: Outcomes) -> list[Node]:
        worst, graph = {name: worst_of(parts) for name, parts in outcomes.items()}, self.model.graph
        wrong = [name for name, held in worst.items() if held.status == "wrong"]
        # A gradient of zero stays right whatever is done to it on the way.
        right = [n for n, held in worst.items() if n not in wrong and held.part.sensitivity and held.in_size <= SHARP]
        # One that lies behind a wrong one is right by chance, as a bias's is if a gradient only goes to the wrong rows.
        behind = {name for node in graph.upstream(wrong) for name in node.reads}
        right = [name for name in right if name not in behind]
        return suspects(graph, self.weights.arrays or graph.outputs, wrong, right) if wrong else []
