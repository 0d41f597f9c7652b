"""The check of recorded gradients, as evidence."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nodewise.engine.arrays.device import Device, storable
from nodewise.engine.checks.gradients.blame import suspects
from nodewise.engine.checks.gradients.directions import Part
from nodewise.engine.checks.gradients.narrowing import Held, examine, percent
from nodewise.engine.checks.gradients.objective import Objective
from nodewise.engine.checks.gradients.probe import SHARP
from nodewise.engine.checks.plan import Plan
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.gradients import Gradients, read_gradients, read_output_gradients
from nodewise.engine.interpret.run import misfit_error
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.schema import GradientReport, Limit
from nodewise.engine.report.wording import counted, listed, title
from nodewise.engine.request import Request

WORST_FIRST = ("wrong", "ambiguous", "negligible", "ok")
NARROW = "A recording that was made with TF32 or autocast differs too: make it in the model's own types."


@dataclass(frozen=True)
class GradientCheck:
    plan: Plan
    recorded: Gradients
    weights: Gradients

    @classmethod
    def of(cls, plan: Plan, request: Request) -> "GradientCheck | None":
        if request.gradients is None:
            if request.output_gradients:
                raise InputError("wrong_options", "Output gradients only weight the outputs. Give --gradients too.")
            return None
        if (samples := plan.trials[-1].number + 1) > 1 or plan.is_generated:
            given = "no inputs were" if plan.is_generated else f"{samples} samples were"
            problem = f"{request.gradients.name} belongs to one sample of inputs, but {given} given"
            raise InputError("wrong_options", f"{problem}.")
        weights = request.output_gradients and read_output_gradients(plan.model, request.output_gradients)
        return cls(plan, read_gradients(plan.model, request.gradients), weights or Gradients())

    @property
    def requirement(self) -> Requirement:
        return Requirement("gradient", self.recorded.file)

    def evidence(self, subject: Subject, device: Device) -> Iterator[Evidence]:
        model, recorded = self.plan.model, self.recorded
        try:
            objective = Objective(model, [trial.sample for trial in self.plan.trials], recorded, self.weights, device)
            whole = [
                Part.of(name, number, objective.values[name], storable(recorded.arrays[name]))
                for number, name in enumerate(self._in_graph_order())
            ]
            found: dict[str, list[Held]] = defaultdict(list)
            for held in examine(objective, whole):
                found[held.part.name].append(held)
        except Misfit as misfit:
            raise misfit_error(model.name, misfit) from misfit
        except Unsupported as error:
            yield Claim(self.requirement, f"The gradients in {recorded.file} could not be checked. {error}")
            return
        yield Claim(self.requirement)
        worst = {part.name: _worst(found[part.name] or [Held(part, "ok")]) for part in whole}
        for name, held in worst.items():
            figures = (min(figure, 1.0) for figure in (held.in_size, held.in_direction))
            yield GradientReport(recorded.keys[name], held.status, *(figures if held.status != "wrong" else ()))
        yield from self._fault(subject, worst)
        yield from self._doubts(found, worst)

    def _in_graph_order(self) -> list[str]:
        """Wrong gradients lie together in it, so that halving finds them soon."""
        used = (name for node in self.plan.model.graph.nodes for name in (*node.reads, *node.writes))
        return [name for name in dict.fromkeys([*used, *self.recorded.arrays]) if name in self.recorded.arrays]

    def _keys(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.recorded.keys[name] for name in names)

    def _fault(self, subject: Subject, worst: Mapping[str, Held]) -> Iterator[Diagnosis]:
        wrong = [name for name in reversed(list(worst)) if worst[name].status == "wrong"]
        if not wrong:
            return
        graph, keys = self.plan.model.graph, self._keys(wrong)
        # A gradient of zero stays right whatever is done to it on the way.
        held = {name: worst[name] for name in worst if name not in wrong and worst[name].part.sensitivity}
        right = [name for name in held if held[name].status == "ok" or held[name].in_size <= SHARP]
        nodes = suspects(graph, self.weights.arrays or graph.outputs, wrong, right)
        subjects, lie = ("gradient", "It lies") if len(wrong) == 1 else ("gradients", "They all lie")
        headline = f"The recorded {subjects} {listed(keys)} {'is' if len(wrong) == 1 else 'are'} not the model's"
        sentences = [f'As for "{keys[0]}": {worst[wrong[0]].detail}.']
        if len(nodes) == 1:
            sentences.append(f"{lie} behind {title(nodes[0])}, so look at the backward pass of that node.")
        elif nodes:
            which = listed(list(map(title, nodes)))
            sentences.append(f"{lie} behind {which}. The gradients of the tensors between these would tell which.")
        regions = subject.conversion.regions if subject.conversion else {node: [node.name] for node in nodes}
        places = tuple(name for node in nodes for name in regions.get(node, [])[-1:])
        yield Diagnosis("gradient", "error", places, headline, " ".join([*sentences, NARROW]), tensors=keys)

    def _doubts(self, found: Mapping[str, Sequence[Held]], worst: Mapping[str, Held]) -> Iterator[Evidence]:
        if faint := self._keys([name for name, held in worst.items() if held.status == "negligible"]):
            yield Limit("open", [], f"Too small to tell from rounding, and held only to being so: {listed(faint)}.")
        if not (open_ended := [name for name, held in worst.items() if held.status == "ambiguous"]):
            return
        keys, doubts = self._keys(open_ended), [h for n in open_ended for h in found[n] if h.status == "ambiguous"]
        in_size, in_direction = max(held.in_size for held in doubts), max(held.in_direction for held in doubts)
        elements = counted(sum(held.part.size for held in doubts), "element is", "elements are")
        held_to = f"{percent(in_size)} in size and {percent(in_direction)} in direction"
        outcome = "left open" if max(in_size, in_direction) >= 1 else f"held only to {held_to}"
        headline = f"Rounding can change {listed(keys)}, as it does at a kink or where a slope cancels"
        yield Diagnosis("ambiguous", "note", (), headline, f"So {elements} {outcome}.", tensors=keys)


def _worst(parts: Sequence[Held]) -> Held:
    return min(parts, key=lambda held: (WORST_FIRST.index(held.status), -held.in_direction))
