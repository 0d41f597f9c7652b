"""Looking for a candidate that the model runs on. The node that stops one candidate suggests the next."""

import heapq
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nodewise.engine.arrays.device import Device
from nodewise.engine.feeds.generated.candidates import Candidate, Candidates
from nodewise.engine.feeds.generated.dry_run import Call, DryRun, dry_run
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float

USUAL_SIZES = (48, 64, 96, 128, 224, 256, 384, 512, 1024, 2048, 4096, 8192, 16000, 32000, 16, 28, 8, 112, 227, 299, 640)
# The search is bounded by counts and not by the clock, so that one seed gives the same inputs on every machine.
MOST_RUNS = 300
MOST_WORK = 6_000_000_000
MOST_ELEMENTS = 1 << 22  # Of an input, unless the model or the user asks for more.
LARGE_TENSOR = 1 << 24  # An axis grows no further once it has made a tensor as large as this.

Axes = tuple[int, ...]


@dataclass
class Search:
    candidates: Candidates
    device: Device
    _runs: dict[Candidate, DryRun] = field(default_factory=dict)

    def run(self, candidate: Candidate) -> DryRun:
        if candidate not in self._runs:
            graph, sample = self.candidates.model.graph, self.candidates.sample(candidate)
            self._runs[candidate] = dry_run(self.device, graph, sample)
        return self._runs[candidate]

    @property
    def work(self) -> int:
        return sum(run.work for run in self._runs.values())

    def is_small(self, candidate: Candidate) -> bool:
        elements = self.candidates.elements
        return min(candidate.sizes, default=1) > 0 and (
            elements(candidate) <= max(MOST_ELEMENTS, 4 * elements(self.candidates.first))
        )

    def repaired(self, start: Candidate, most_runs: int = MOST_RUNS, kept: Iterable[int] = ()) -> Candidate:
        """The candidate that gets farthest. The values of the `kept` inputs stay as they are."""
        best, seen, order, kept = start, set(), itertools.count(), frozenset(kept)
        frontier: list[tuple[int, int, Iterator[Candidate]]] = []
        last_run, most_work, tried = len(self._runs) + most_runs, self.work + MOST_WORK, start
        while (run := self.run(tried)).misfit:
            # Two things can be wrong at one node, so another complaint there is progress too.
            if (stop := (run.steps, re.sub(r"[\d\[\](), ]+", "", str(run.misfit)))) not in seen:
                seen.add(stop)
                heapq.heappush(frontier, (-run.steps, next(order), self._moves(tried, kept)))
            best = max(best, tried, key=lambda candidate: self.run(candidate).steps)
            move = None
            while frontier and move is None:
                progress, _, moves = heapq.heappop(frontier)
                if move := next((each for each in moves if each not in self._runs and self.is_small(each)), None):
                    heapq.heappush(frontier, (progress, next(order), moves))
            if move is None or len(self._runs) >= last_run or self.work > most_work:
                return best
            tried = move
        return self._finite(tried, kept)

    def _finite(self, best: Candidate, kept: frozenset[int]) -> Candidate:
        """Other values for the inputs behind a NaN, one place after another."""
        places = {node: place for place, node in enumerate(self.candidates.model.graph.nodes)}
        while origin := self.run(best).not_finite:
            for candidate in self._refills(best, self._inputs_behind(origin) - kept):
                run = self.run(candidate)
                if not run.misfit and (run.not_finite is None or places[run.not_finite] > places[origin]):
                    best = candidate
                    break
            else:
                break
        return best

    def _inputs_behind(self, node: Node) -> set[int]:
        graph = self.candidates.model.graph
        read = {name for each in (node, *graph.upstream(node.reads)) for name in each.reads}
        return {index for index, port in enumerate(self.candidates.ports) if port.name in read}

    def _refills(self, candidate: Candidate, ports: Iterable[int]) -> Iterator[Candidate]:
        """The next values for each input, and for all of them together."""
        fills, ports = self.candidates.fills, sorted(ports)
        for ahead in range(1, max((len(fills[port]) for port in ports), default=0)):
            changes = {port: fill for port in ports if (fill := candidate.fills[port] + ahead) < len(fills[port])}
            yield from (candidate.refilled({port: fill}) for port, fill in list(changes.items())[:4])
            yield candidate.refilled(changes)

    def groups(self, candidate: Candidate, axis: int, among: Sequence[int]) -> list[Axes]:
        """The axes that may have to change with this one: those like it, none, and all of its size."""
        axes = self.candidates.axes
        equal = tuple(other for other in among if candidate.sizes[other] == candidate.sizes[axis])
        alike = tuple(other for other in equal if axes[other].form == axes[axis].form)
        beside = tuple(other for other in equal if axes[other].inputs == axes[axis].inputs)
        return list(dict.fromkeys([alike, (axis,), beside, equal]))

    def _moves(self, candidate: Candidate, kept: frozenset[int]) -> Iterator[Candidate]:
        run, ports = self.run(candidate), self.candidates.ports
        assert run.misfit is not None
        assert run.last is not None
        behind = self._inputs_behind(run.misfit.node)
        integers = [port for port in behind - kept if not is_float(ports[port].dtype)]
        if re.search("index|indices|length", str(run.misfit).partition('. "')[0], re.IGNORECASE):
            yield from self._refills(candidate, integers)
        names = {ports[port].name for port in behind}
        axes = [index for index, axis in enumerate(self.candidates.axes) if axis.inputs & names]
        axes.sort(key=lambda axis: self.candidates.axes[axis].is_batch)
        groups = list(dict.fromkeys(group for axis in axes for group in self.groups(candidate, axis, axes)))
        for pair in (
            group for group in groups if len(group) == 2
        ):  # A square image before a long strip of as many cells.
            roots = (candidate.sizes[pair[0]] * math.sqrt(wants / has) for has, wants in _clashes(run.last))
            if self.candidates.axes[pair[0]].inputs == self.candidates.axes[pair[1]].inputs:
                yield from (candidate.resized(dict.fromkeys(pair, int(root))) for root in roots if root.is_integer())
        idle, too_large = set(), dict[Axes, float]()
        for sizes_for in (_agreeing, _usual, _far_fetched):
            proposed = [
                [(group, size) for size in sizes_for(run.last, candidate.sizes[group[0]], len(group))]
                for group in groups
            ]
            for group, size in filter(None, itertools.chain(*itertools.zip_longest(*proposed))):
                moved = candidate.resized(dict.fromkeys(group, size))
                if group in idle or size >= too_large.get(group, math.inf) or moved == candidate:
                    continue
                yield moved
                if (
                    (after := self._runs.get(moved))
                    and after.last == run.last
                    and size > 64 * candidate.sizes[group[0]]
                ):
                    idle.add(group)  # The node is given the same as before.
                if after and after.largest > max(LARGE_TENSOR, 2 * run.largest):
                    too_large[group] = size
            if sizes_for is _agreeing:
                yield from self._refills(candidate, integers)
        yield from self._refills(candidate, behind - kept)


def _clashes(call: Call) -> list[tuple[int, int]]:
    """Pairs of sizes that would be equal if the node broadcast, multiplied or reshaped its inputs."""
    shapes, pairs = call.shapes, list[tuple[int, int]]()
    for a, b in itertools.combinations(shapes[:4], 2):
        pairs += [(x, y) for x, y in zip(reversed(a), reversed(b), strict=False) if 1 not in (x, y)]
        pairs += [*zip(a[-1:], b[-2:], strict=False), *zip(a[1:2], b[1:2], strict=False), *zip(a, b, strict=False)]
    if shapes and (given := [size for size in call.sizes if size > 0]):
        pairs = [*zip(shapes[0], call.sizes, strict=False), (math.prod(shapes[0]), math.prod(given)), *pairs]
    return [(x, y) for a, b in dict.fromkeys(pairs) if a != b and min(a, b) > 0 for x, y in ((a, b), (b, a))]


def _scaled(size: int, has: int, wants: int, together: int) -> Iterator[int]:
    """What a size must be, if the one at the node grows with it, or with its square."""
    for scaled in (size * wants / has, *[size * math.sqrt(wants / has)] * (together > 1)):
        if scaled.is_integer():
            yield int(scaled)


def _agreeing(call: Call, size: int, together: int) -> list[int]:
    clashes = _clashes(call)
    direct = [wants for has, wants in clashes if has == size]
    return list(dict.fromkeys([*direct, *(s for clash in clashes for s in _scaled(size, *clash, together))]))[:8]


def _usual(call: Call, size: int, together: int) -> Sequence[int]:
    return USUAL_SIZES if size > 1 else (2, 3)


def _far_fetched(call: Call, size: int, together: int) -> list[int]:
    attributes = [value for value in call.node.attributes.values() if isinstance(value, int)]
    numbers = [*call.sizes, *itertools.chain(*call.shapes), *attributes, 1]
    return list(dict.fromkeys([*(size + wants - has for has, wants in _clashes(call)), *numbers]))
