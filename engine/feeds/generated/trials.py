"""The samples that a check runs when the user gives none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import fit, title_of
from nodewise.engine.feeds.generated.axes import Variation
from nodewise.engine.feeds.generated.candidates import Candidate, Candidates
from nodewise.engine.feeds.generated.output_axes import outputs_that_stay
from nodewise.engine.feeds.generated.search import Search
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.feeds.linking import key_table, suggestion
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.stored import Stored
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node, Sample, describe
from nodewise.engine.ops.traits import bodies_of, nodes_inside
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.request import Options

MOST_SAMPLES = 6
MOST_BRANCH_TRIES = 24


@dataclass(frozen=True)
class Generated:
    samples: list[Sample]
    diagnoses: list[Diagnosis] = field(default_factory=list)  # Of axes that are free only in name.
    limits: list[Limit] = field(default_factory=list)


def generate(
    model: Model, options: Options, device: Device, narrower: Mapping[str, tuple[int | str, ...]] | None = None
) -> Generated:
    """`narrower` has shapes that another model declares for the same inputs."""
    search = Search(Candidates(model, options.seed, {**(narrower or {}), **_given_shapes(model, options)}), device)
    first = search.repaired(search.candidates.first)
    chosen, variation = [first], Variation(search, first)
    if not search.run(first).misfit:
        variation.vary(range(len(first.sizes)))
        chosen += [search.repaired(variation.candidate)] * (variation.candidate != first)
        chosen += _other_branches(search, chosen)
    samples = [search.candidates.sample(candidate) for candidate in chosen]
    if search.candidates.ports:
        inputs = _described(search.candidates, chosen[0])
        more = f" {counted(len(chosen) - 1, 'more sample has', 'more samples have')} other sizes or values."
        more *= len(chosen) > 1
        remark(f"No inputs were given, so they were generated with seed {options.seed}: {inputs}.{more}")
    return Generated(
        samples,
        [*variation.diagnoses(), *outputs_that_stay(search, first, variation.candidate)],
        list(variation.limits()),
    )


def _given_shapes(model: Model, options: Options) -> dict[str, tuple[int, ...]]:
    ports = {port.name: port for port in required_inputs(model.graph)}
    table, shapes = key_table(model.graph, list(ports)), {}
    for key, shape in options.shapes.items():
        if key not in table:
            raise InputError("unknown_input", f'{model.name} has no input "{key}".{suggestion(key, list(table))}')
        port = ports[table[key]]
        shapes[port.name] = fit(
            model, port, Stored(np.broadcast_to(np.zeros((), port.dtype), shape), "the shape given")
        ).shape
    return shapes


def _other_branches(search: Search, chosen: Sequence[Candidate]) -> Iterator[Candidate]:
    """Other values for one input at a time, kept if they take a branch that none has taken yet."""
    first, candidates = chosen[0], search.candidates
    taken = {branch for candidate in chosen for branch in search.run(candidate).branches}
    tries = [(fill, port) for port, fills in enumerate(candidates.fills) for fill in range(len(fills))]
    room, left = MOST_SAMPLES - len(chosen), MOST_BRANCH_TRIES
    deciding = _deciding(candidates.model, taken)
    for fill, port in sorted(tries):
        if fill == first.fills[port] or candidates.ports[port].name not in deciding:
            continue
        candidate, left = first.refilled({port: fill}), left - 1
        if search.run(candidate).branches - taken:
            run = search.run(candidate := search.repaired(candidate, 40, [port]))
            if run.is_clean and run.branches - taken:
                taken, room = taken | run.branches, room - 1
                deciding = _deciding(candidates.model, taken)
                yield candidate
        if not room or not left:
            return


def _deciding(model: Model, taken: set[tuple[Node, bool]]) -> set[str]:
    """The tensors whose values may decide an If of which only one branch was taken."""
    choices = {node for node, side in taken if (node, not side) not in taken}
    graph, conditions = model.graph, list[str]()
    for node in filter(bodies_of, graph.nodes):
        conditions += node.reads if choices.intersection(nodes_inside(node)) else node.inputs[: node in choices]
    wiring = Wiring(graph, (port.name for port in graph.inputs))
    conditions = [name for name in conditions if name not in wiring.sizes]
    behind = (node for name in conditions for node in wiring.before(name, wiring.sizes.__contains__))
    return {*conditions, *(name for node in behind for name in node.reads)}


def _described(candidates: Candidates, candidate: Candidate) -> str:
    """Inputs that are alike are told together."""
    graph, shapes, alike = candidates.model.graph, candidates.shapes_of(candidate), dict[str, list[str]]()
    for port, fills, choice in zip(candidates.ports, candidates.fills, candidate.fills, strict=True):
        what = f"{describe(port.dtype, shapes[port.name])} ({fills[choice].words})"
        alike.setdefault(what, []).append(title_of(graph, port.name))
    told = [f"{listed(names)} {what}" for what, names in alike.items()]
    return ", ".join(told) if len(told) <= 4 else listed(told)
