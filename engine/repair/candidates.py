"""What may cure a finding, the smallest edit first."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import onnx

from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.repair import weights
from nodewise.engine.repair.barriers import BARRIERS, Barrier, Edge, edges_of, with_barriers
from nodewise.engine.repair.bench import Bench, Candidate, State
from nodewise.engine.repair.budget import within_budget
from nodewise.engine.repair.editing import Rewrite, rewritten, with_nested
from nodewise.engine.repair.facts import Facts, Inapplicable, require
from nodewise.engine.repair.probe import Outputs, worst_db
from nodewise.engine.repair.restoring import Original
from nodewise.engine.repair.rewrites import INEXACT, REWRITES
from nodewise.engine.repair.rewrites.integers import unsigned_operands
from nodewise.engine.repair.rewrites.types import WIDER_FLOATS
from nodewise.engine.repair.search import fewest
from nodewise.engine.repair.widening import closure, joined_by, narrowest, out_of_range, widened
from nodewise.engine.report.schema import Finding
from nodewise.engine.report.wording import counted, listed

# Building a candidate is put off until it is wanted, and may raise Inapplicable.
Offer = Callable[[], Candidate]
OF_THE_RUNTIME = ("crash", "kernel", "optimizer")
RINGS = (0, 1, 2, 4, 8)  # How many neighbours deep the nodes around a finding are widened.
BARRIER_TRIES = 16
CURED_BY_DB, SAME_DB = 20, 60  # Few barriers must come this much closer to the cured values, and this close.


def _titles(facts: Facts, names: Iterable[str]) -> str:
    wanted = set(names)
    everywhere = with_nested(facts, (node.name for node in facts.proto.graph.node))
    return listed([f"{node.name} ({node.op_type})" for node in everywhere if node.name in wanted])


def _rewriting(facts: Facts, names: Iterable[str], words: str, rewrite: Rewrite, is_exact: bool = True) -> Candidate:
    proto, done = rewritten(facts, names, rewrite)
    return Candidate(proto, f"{words} {_titles(facts, done)}", done, is_exact)


def _rewrites(bench: Bench, facts: Facts, names: list[str]) -> Iterator[Offer]:
    """Where a finding has several operators, or one with subgraphs, one kind of node is rewritten at a time."""
    groups: dict[str, list[str]] = {}
    for node in with_nested(facts, names):
        groups.setdefault(node.op_type, []).append(node.name)
    every = [[name for group in groups.values() for name in group]] * (len(groups) > 1)
    for words, rewrite in (REWRITES | (INEXACT if bench.request.options.budget else {})).items():
        yield from (partial(_rewriting, facts, group, words, rewrite) for group in (*groups.values(), *every))


def _barriers(bench: Bench, facts: Facts, names: list[str]) -> Iterator[Offer]:
    """With a barrier on every edge the runtime gives the cured values. Few edges are sought that give them too."""
    edges = edges_of(facts, names)

    def outputs(proto: onnx.ModelProto) -> Outputs | None:
        probe = bench.probe
        try:
            bench.step()
        except Inapplicable:
            return None
        return probe.outputs(proto)

    faulty = cache(lambda: outputs(facts.proto))

    def few(barrier: Barrier) -> list[Edge]:
        cured = outputs(with_barriers(facts, edges, barrier)) or []
        least = max(worst_db(faulty(), cured) + CURED_BY_DB, SAME_DB)
        require(cured and worst_db(cured, cured) > least)

        def cures(some: list[Edge]) -> bool:
            return worst_db(outputs(with_barriers(facts, some, barrier)), cured) > least

        return fewest(edges, cures, BARRIER_TRIES)

    def offer(words: str, barrier: Barrier, is_few: bool) -> Candidate:
        require(chosen := few(barrier) if is_few else edges)
        nodes = list(dict.fromkeys(name for name, _ in chosen))
        hidden = f"{counted(len(chosen), 'input', 'inputs')} of {_titles(facts, nodes)}"
        description = f"Hid {hidden} from the optimiser, behind {words}"
        return Candidate(with_barriers(facts, chosen, barrier), description, nodes)

    yield from (partial(offer, *entry, is_few) for is_few in (True, False) for entry in BARRIERS.items())


def _for_the_runtime(bench: Bench, facts: Facts, finding: Finding) -> Iterator[Offer]:
    is_optimised = finding.kind == "optimizer" or bool(finding.cure or finding.optimizers)
    if is_optimised and finding.cure and "session_config" in finding.cure:  # The kernel is right with other weights.
        read = {name for node in with_nested(facts, finding.nodes) for name in node.input}
        names = [*finding.nodes, *(facts.producers[name].name for name in read if name in facts.producers)]
        yield partial(_rewriting, facts, names, "Made the 8-bit operands unsigned in", unsigned_operands)
    if is_optimised:
        yield from _barriers(bench, facts, finding.nodes)
    yield from _rewrites(bench, facts, finding.nodes)


def _growing(
    seeds: set[str], forced: Callable[[str], Iterable[str]], near: Callable[[str], Iterable[str]]
) -> Iterator[set[str]]:
    """Ever more around the seeds, each time with all that must be wide because its values do not fit."""
    chosen, offered = seeds, None
    for ring in range(RINGS[-1] + 1):
        if ring in RINGS and (whole := closure(chosen, forced)) != offered:
            yield (offered := whole)
        chosen = chosen | {other for name in chosen for other in near(name)}


def _widening(bench: Bench, facts: Facts, finding: Finding) -> Iterator[Offer]:
    nodes = [node for node in facts.proto.graph.node if node.name in finding.nodes]
    narrow = narrowest(facts, nodes)
    unfit = out_of_range(read_graph(facts.proto, bench.model.name), (t.sample for t in bench.probe.trials), narrow)

    def offer(names: set[str]) -> Candidate:
        proto, done = widened(facts, names, narrow)
        return Candidate(
            proto, f"Computed {_titles(facts, done)} in {WIDER_FLOATS[narrow.name]}", done, False, only_widens=True
        )

    forced, near = (
        joined_by(facts, unfit.__contains__),
        joined_by(facts, (facts.producers.keys() - facts.stored).__contains__),
    )
    yield from (partial(offer, names) for names in _growing({node.name for node in nodes}, forced, near))


def _restoring(bench: Bench, original: Original, finding: Finding) -> Iterator[Offer]:
    facts, ends, unfit = original.derived, original.regions_at(finding.nodes), set[str]()
    with contextlib.suppress(Inapplicable):
        narrow = narrowest(facts, with_nested(facts, finding.nodes))
        if narrow.itemsize < 4 and (feeding := bench.probe.plan.feeding):
            unfit = out_of_range(
                feeding.original.graph, (t.original for t in bench.probe.trials if t.is_paired), narrow
            )

    def offer(chosen: set[str]) -> Candidate:
        proto, done = original.restored(chosen)
        return Candidate(proto, f"Restored {_titles(Facts(proto), done)} from the original", done, False)

    yield from (partial(offer, x) for x in _growing(ends, lambda end: original.joined(end, unfit), original.joined))


def _original_of(bench: Bench, state: State) -> Original | None:
    feeding = bench.request.against and bench.probe.plan.feeding
    return (
        Original(feeding.original.proto, state.facts, state.report.names)
        if feeding and feeding.original.proto
        else None
    )


def _for_lost_digits(bench: Bench, state: State, finding: Finding) -> Iterator[Offer]:
    facts, original, ways = state.facts, _original_of(bench, state), list[Iterator[Offer]]()
    if original and finding.kind == "conversion":
        readers = [
            r.name for n in with_nested(facts, finding.nodes) for x in n.output for r in facts.readers.get(x, ())
        ]
        for words, rewrite, names in (
            ("Restored the original's constants in", weights.constants_restored, finding.nodes),
            ("Quantised again, from the original, the weights of", weights.requantised, finding.nodes),
            ("Quantised again, from the original, the weights of", weights.requantised, readers),
        ):
            yield partial(_rewriting, facts, names, words, partial(rewrite, original), False)
    made = (facts.known_dtype(name) for node in with_nested(facts, finding.nodes) for name in node.output)
    is_narrow = any(str(dtype) in ("float16", "bfloat16") for dtype in made)
    ways += [_widening(bench, facts, finding)] * (finding.kind == "precision" or is_narrow)
    ways += [_restoring(bench, original, finding)] if original else []
    while ways:  # They take turns, so that a small edit of either kind comes before a large one.
        way = ways.pop(0)
        with contextlib.suppress(Inapplicable, StopIteration):
            yield next(way)
            ways.append(way)


def offers_for(bench: Bench, state: State, finding: Finding) -> Iterator[Offer]:
    with contextlib.suppress(Inapplicable):
        if finding.kind in OF_THE_RUNTIME:
            yield from _for_the_runtime(bench, state.facts, finding)
        elif finding.kind in ("conversion", "precision"):
            yield from _for_lost_digits(bench, state, finding)
        elif finding.kind == "expected" and bench.request.options.budget:
            yield from within_budget(bench, state, _original_of(bench, state))
