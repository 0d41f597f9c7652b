"""What the report says of recorded gradients."""

from collections.abc import Iterator, Mapping, Sequence

from nodewise.engine.checks.gradients.narrowing import Held, percent, worst_of
from nodewise.engine.feeds.gradients import Gradients
from nodewise.engine.ir.graph import Node
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Diagnosis, Evidence
from nodewise.engine.report.schema import GradientReport, Limit
from nodewise.engine.report.wording import counted, listed, title

Outcomes = Mapping[str, Sequence[Held]]  # For each tensor, in graph order, what became of its parts.


def _those(status: str, outcomes: Outcomes) -> list[str]:
    return [name for name, parts in outcomes.items() if worst_of(parts).status == status]


def rows(recorded: Gradients, outcomes: Outcomes) -> Iterator[GradientReport]:
    for name, parts in outcomes.items():
        held = worst_of(parts)
        figures = () if held.status == "wrong" else (min(held.in_size, 1.0), min(held.in_direction, 1.0))
        yield GradientReport(recorded.keys[name], held.status, *figures)


def faults(recorded: Gradients, outcomes: Outcomes, nodes: Sequence[Node], subject: Subject) -> Iterator[Diagnosis]:
    if not (wrong := _those("wrong", outcomes)[::-1]):
        return
    keys = tuple(recorded.keys[name] for name in wrong)
    noun, verb, lie = ("gradient", "is", "It lies") if len(wrong) == 1 else ("gradients", "are", "They all lie")
    sentences = [f'As for "{keys[0]}": {worst_of(outcomes[wrong[0]]).detail}.']
    if len(nodes) == 1:
        sentences.append(f"{lie} behind {title(nodes[0])}, so look at the backward pass of that node.")
    elif nodes:
        sentences.append(f"{lie} behind {listed(list(map(title, nodes)))}. The backward pass of one of these is wrong.")
    if 2 * len(wrong) > len(outcomes) > 2 and not recorded.module:
        sentences.append("A recording that was made in training mode, or with TF32 or autocast, differs too.")
    regions = subject.conversion.regions if subject.conversion else {node: [node.name] for node in nodes}
    places = tuple(name for node in nodes for name in regions.get(node, [])[-1:])
    headline = f"The recorded {noun} {listed(keys)} {verb} not the model's"
    yield Diagnosis("gradient", "error", places, headline, " ".join(sentences), tensors=keys)


def doubts(recorded: Gradients, outcomes: Outcomes) -> Iterator[Evidence]:
    if faint := [recorded.keys[name] for name in _those("negligible", outcomes)]:
        yield Limit("open", [], f"Too small to tell from rounding, and held only to being so: {listed(faint)}.")
    if not (names := _those("ambiguous", outcomes)):
        return
    keys = tuple(recorded.keys[name] for name in names)
    parts = [held for name in names for held in outcomes[name] if held.status == "ambiguous"]
    widest = max(figure for held in parts for figure in (held.in_size, held.in_direction))
    elements = counted(sum(held.part.size for held in parts), "element is", "elements are")
    outcome = "left open" if widest >= 1 else f"held only to {percent(widest)}"
    explanation = f"So {elements} {outcome}."
    if broken := [recorded.keys[held.part.name] for held in parts if held.detail]:
        explanation += f" The model has no derivative here, and the recording is not finite, for {listed(broken)}."
    headline = f"Rounding can change {listed(keys)}, as it does at a kink or where a slope cancels"
    yield Diagnosis("ambiguous", "note", (), headline, explanation, tensors=keys)
