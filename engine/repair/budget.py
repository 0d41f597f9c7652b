"""The search for what must be wide for the user's budget to be met. The real runtime runs every mixture."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from nodewise.engine.ops.traits import is_quantised
from nodewise.engine.repair.bench import Bench, Candidate, State
from nodewise.engine.repair.facts import Inapplicable, require, size_of
from nodewise.engine.repair.probe import BROKEN, Probe
from nodewise.engine.repair.restoring import Original
from nodewise.engine.repair.rewrites.types import WIDER_FLOATS
from nodewise.engine.repair.search import fewest
from nodewise.engine.repair.widening import can_widen, narrowest, widened
from nodewise.engine.report.repair import BudgetSearch, CurvePoint
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.runtimes.protocol import Crash

# A try opens a session, whose cost goes by the model's size. So a small model gets many more.
TRIES, TRIED_BYTES = range(8, 201), 1 << 30
WEIGHTLESS_BYTES = 1 << 10  # What a region without weights is taken to cost.


@dataclass(frozen=True)
class Choices:
    ranked: list[str]  # Regions or nodes, the best buy first.
    build: Callable[[Sequence[str]], tuple[onnx.ModelProto, list[str]]]
    words: Callable[[int], str]
    only_widens: bool = False


def _passing(regions: list[str], passes: Callable[[list[str]], bool]) -> list[str]:
    """Without those that fail, which bisection finds."""
    with contextlib.suppress(Inapplicable):
        if passes(regions):
            return regions
    half = len(regions) // 2
    return _passing(regions[:half], passes) + _passing(regions[half:], passes) if half else []


def _regions(bench: Bench, state: State, original: Original) -> Choices:
    """By the noise that each takes from the outputs: for each byte if it is quantised, and for each node if not."""
    by_bytes, worth = any(map(is_quantised, bench.model.graph.nodes)), {}
    for loss in (loss for loss in state.report.losses if loss.tensor in original.regions):
        stored = original.weight_bytes(loss.tensor)
        cost = stored + WEIGHTLESS_BYTES if by_bytes else len(original.regions[loss.tensor])
        noise = 10 ** (-loss.snr_db / 10) / cost
        share = 1 - 10 ** (-(loss.gain_db or 0.0) / 10)
        # A runtime may compute float16 nodes in float32 anyway, but it cannot mend a rounded weight.
        worth[loss.tensor] = share / cost, by_bytes or stored > WEIGHTLESS_BYTES, noise
    ranked = sorted(worth, key=worth.__getitem__, reverse=True)
    ranked += [end for end in original.regions if end not in worth and not by_bytes]  # Those round too, in float16.
    if bench.has_narrower_original and (passes := bench.size_test(state.proto)):
        ranked = _passing(ranked, lambda ends: passes(original.restored(ends)[0]))
    return Choices(
        ranked, original.restored, lambda count: f"Restored {counted(count, 'region', 'regions')} from the original"
    )


def _nodes(state: State) -> Choices:
    """Those first at which the distance from the float64 run grows most."""
    facts, nodes = state.facts, state.facts.proto.graph.node
    narrow = narrowest(facts, nodes)
    levels = {row.name: row.drift.snr_db for row in state.report.nodes if row.drift}

    def fall(node: onnx.NodeProto) -> float:
        before = (levels.get(facts.producers[name].name, 80.0) for name in node.input if name in facts.producers)
        return min([80.0, *before]) - levels.get(node.name, 80.0)

    ranked = sorted((node for node in nodes if can_widen(facts, node, narrow)), key=fall, reverse=True)
    return Choices(
        [node.name for node in ranked],
        lambda names: widened(facts, set(names), narrow),
        lambda count: f"Computed {counted(count, 'node', 'nodes')} in {WIDER_FLOATS[narrow.name]}",
        only_widens=True,
    )


def _splits(bench: Bench) -> Iterator[tuple[Probe, Callable[[], Probe | None], str]]:
    """Inputs to search on, and others to confirm on. The last sample is set aside, unless it turns out to be needed."""
    probe = bench.probe
    starts = [n for n, t in enumerate(probe.trials) if not t.step and not t.rows.start and not probe.plan.is_generated]
    if len(starts) > 1:
        unseen = replace(probe, trials=probe.trials[starts[-1] :])
        yield replace(probe, trials=probe.trials[: starts[-1]]), lambda: unseen, "the last sample"
    yield probe, lambda: bench.generated_probe, "generated inputs"


def _front(points: list[CurvePoint]) -> list[CurvePoint]:
    """Without those that a smaller model beats."""
    front: list[CurvePoint] = []
    for point in sorted(points, key=lambda point: (point.bytes, -point.accuracy.snr_db)):
        if point.accuracy != BROKEN and (not front or point.accuracy.snr_db > front[-1].accuracy.snr_db):
            front.append(point)
    return front


def _searched(
    bench: Bench,
    state: State,
    choices: Choices,
    split: tuple[Probe, Callable[[], Probe | None], str],
    spare: float | None,
) -> Candidate:
    """`spare` lengthens the shortest prefix that is enough. With None, that is pruned instead."""
    (probe, unseen, unseen_inputs), points = split, dict[frozenset[str], CurvePoint]()

    def point(chosen: Sequence[str]) -> CurvePoint:
        if (key := frozenset(chosen)) not in points:
            points[key] = CurvePoint(len(key), 0, BROKEN)
            with contextlib.suppress(Inapplicable):
                proto = choices.build(chosen)[0] if chosen else state.proto
                bench.step()
                points[key] = CurvePoint(len(key), size_of(proto), probe.accuracy(proto))
        return points[key]

    tries = min(max(TRIED_BYTES // size_of(state.proto) // 4, TRIES[0]), TRIES[-1]) if spare is None else 0
    try:
        point([])
    except Crash:  # Of the original.
        raise Inapplicable from None
    chosen = fewest(choices.ranked, lambda some: point(some).accuracy.meets_budget, tries)
    chosen = chosen if spare is None else choices.ranked[: int(len(chosen) * (1 + spare)) + 1]
    require(point(chosen).accuracy.meets_budget)
    proto, nodes = choices.build(chosen)
    confirmed = None
    with contextlib.suppress(Crash):
        confirmed = other.accuracy(proto) if (other := unseen()) else None
    curve = sorted({*_front(list(points.values())), point(chosen)}, key=lambda point: point.bytes)
    search = BudgetSearch(len(choices.ranked), point(chosen), curve, confirmed, unseen_inputs)
    return Candidate(proto, f"{choices.words(len(chosen))}: {listed(nodes)}", nodes, False, search, choices.only_widens)


def within_budget(bench: Bench, state: State, original: Original | None) -> Iterator[Callable[[], Candidate]]:
    """The check's reference is the float64 run, so it may refuse what the search just took. More is then kept wide."""
    choices = _regions(bench, state, original) if original else _nodes(state)
    require(choices.ranked)
    *first, last = _splits(bench)
    for split, spare in (*((split, None) for split in (*first, last)), (last, 0.1), (last, 1.0)):
        yield partial(_searched, bench, state, choices, split, spare)
