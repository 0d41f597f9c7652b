"""Matching the original's tensors with the derived model's, in one walk over the original."""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.arrays.device import Device
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.compare.comparison import Comparison, compare_result
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import CNTK_DOMAIN, DType, Graph, HostArray, Node, draws
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, ArrayModule, Container, Tensor
from nodewise.engine.ops.registry import Result
from nodewise.engine.pairs.agreement import LARGE, agreement, snr_db
from nodewise.engine.pairs.candidates import Candidates
from nodewise.engine.pairs.derived import Allowance, Derived, is_product, is_quantised
from nodewise.engine.pairs.layouts import AS_IT_IS, View, long_axes, views
from nodewise.engine.pairs.replay import Replay, numeric
from nodewise.engine.pairs.twins import same_operation, same_values
from nodewise.engine.report.schema import UNBOUNDED, LocalError

# Tensors with other names are taken for the same only if they agree this well, and hold enough to rule out chance.
LIKENESS_DB, LOSSY_LIKENESS_DB, TELLING_SIZE = 40.0, 10.0, 4
# What a fused kernel may have taken in after the node that it is named for, with little change to the values.
SMALL_STEPS = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "Clip"} | {
    "Plus",
    "Minus",
    "ElementTimes",
    "ReLU",
}
EIGHT_BIT = {np.dtype(np.int8), np.dtype(np.uint8)}
MOVERS = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# Behind a fault nothing agrees, and measuring a tolerance for each tensor there would take a run of the whole tail.
# So this many nodes behind the last match, only a tensor that is all but equal is judged.
FAR, PLAINLY_SAME_DB = 32, 80.0
UNMEASURED = Comparison(LocalError(UNBOUNDED, UNBOUNDED, []))  # Stands for a far output's failure until it is measured.


def _is_uniform(xp: ArrayModule, data: Array) -> bool:
    first = data[(0,) * data.ndim]
    return all((data[box] == first).all() for box in blocks_of(xp, data.shape))


@dataclass(frozen=True)
class Match:
    target: str
    how: Literal["name", "structure", "value"]
    view: View = AS_IT_IS
    dtype: DType | None = None  # The original's float type, in which it goes on from here.
    read_as: str = ""  # The quantised copy that the derived model reads in the target's place, if any.
    failure: Comparison | None = None
    unjudged: bool = False  # Its region holds a node with no one right result that the engine knows.
    loss_db: float | None = None  # Its signal to noise, if its region loses precision on purpose.


@dataclass(frozen=True)
class Pair:
    device: Device
    original: Graph
    feeds: Mapping[str, HostArray]
    derived: Derived
    inputs: Mapping[str, Match]
    outputs: Mapping[str, str]
    allowance: Allowance
    lossy: bool = False
    wrong: frozenset[str] = frozenset()  # The original's nodes that onnxruntime miscomputes.

    def is_wrong(self, node: Node) -> bool:
        return node.name in self.wrong

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.original, self.feeds)

    @cached_property
    def candidates(self) -> Candidates:
        return Candidates(self.derived)

    @cached_property
    def node_set(self) -> set[Node]:
        return set(self.nodes)

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that are worth matching. Weights are compared where they are used."""
        needed = self.original.upstream(self.outputs)
        return [
            n
            for n in needed
            if not self.wiring.varying.isdisjoint(n.writes) or not self.outputs.keys().isdisjoint(n.writes)
        ]


@dataclass
class Matching:
    pair: Pair
    matches: dict[str, Match] = field(default_factory=dict)
    depths: dict[str, int] = field(default_factory=dict)  # Of unmatched tensors, in nodes behind the last match.
    # Unmatched tensors that differ from their namesake, or lie behind one that does. Little there is likely to agree.
    spoilt: set[str] = field(default_factory=set)
    on_trial: bool = False  # Nor is it behind a pin that is only being tried.

    def __post_init__(self) -> None:
        pair = self.pair
        self.taken = {match.target for match in self.matches.values()}
        self.boundary = self.taken | {match.read_as for match in self.matches.values()}
        own = weakref.proxy(self)  # In a cycle, the tensors would stay until Python next looks for garbage.
        self.replay = Replay(pair.device, pair.wiring, pair.feeds, lambda n: own.is_cut(n), lambda n: own._cut(n))

    def add(self, name: str, match: Match) -> None:
        self.matches[name] = match
        self.taken.add(match.target)
        self.boundary.update((match.target, match.read_as))
        if self.is_cut(name):
            self.replay.forget_after(name)

    def is_cut(self, name: str) -> bool:
        return name in self.matches and name in self.pair.wiring.varying

    def _cut(self, name: str) -> Tensor | None:
        match = self.matches[name]
        if name in self.pair.feeds and not match.read_as:
            return self.pair.device.upload(self.pair.feeds[name])
        tensor = self.pair.derived.seen(match.read_as or match.target, match.view)
        return replace(tensor, dtype=match.dtype) if tensor and match.dtype else tensor

    def walk(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            open_names = [name for name in node.writes if name not in self.matches]
            if open_names and not self._match_twin(node):
                depth = 1 + max((self.depths.get(n, 0) for n in node.reads if n not in self.matches), default=0)
                if any(name in self.spoilt and name not in self.matches for name in node.reads):
                    self.spoilt.update(open_names)
                for name in open_names:
                    self.depths[name] = depth if self.pair.wiring.carries_values(node) else 0
                    if match := self.output(name) if name in self.pair.outputs else self._by_value(name):
                        self.add(name, match)

    def _is_far(self, name: str) -> bool:
        return self.depths.get(name, 0) > FAR

    def _match_twin(self, node: Node) -> bool:
        """The same operation on the same tensors needs no computing."""
        derived, outputs = self.pair.derived, self.pair.outputs
        anchor = next((self.matches[name] for name in node.inputs if self.is_cut(name)), None)
        if node.domain == CNTK_DOMAIN or anchor is None:
            return False
        candidates = derived.wiring.readers.get(anchor.read_as or anchor.target, [])
        for twin in sorted(candidates, key=lambda n: (n.outputs != node.outputs, not self.taken.isdisjoint(n.writes))):
            pairs = [(a, b) for a, b in zip(node.outputs, twin.outputs, strict=False) if a and b]
            if (
                not pairs
                or not same_operation(node, twin)
                or any(outputs.get(a, b) != b or b in derived.doubted for a, b in pairs)
            ):
                continue
            operands = list(zip(node.inputs, twin.inputs, strict=True))
            if all(self._same_tensor(a, b) for a, b in operands) and len(pairs) == len(node.writes):
                weights = [
                    (a, b) for a, b in operands if a and a not in self.pair.wiring.varying and a not in self.matches
                ]
                for a, b in (*weights, *pairs):
                    self.add(a, self.as_read(a, Match(b, "name" if a == b else "structure")))
                return True
        return False

    def _same_tensor(self, ours: str, theirs: str) -> bool:
        if not ours or not theirs:
            return ours == theirs
        match = self.matches.get(ours)
        if match and theirs == (match.read_as or match.target):
            own_type = match.dtype is None or match.dtype == self.pair.derived.trace.arrays[theirs].dtype
            return match.view == AS_IT_IS and own_type
        dtype = getattr(self.pair.derived.trace.arrays.get(theirs), "dtype", None)
        if dtype is None or (ours in self.pair.wiring.varying and is_float(dtype)):
            return False
        value = self.weight(ours)  # Shapes are compared by value too, since an optimiser makes constants of them.
        return value is not None and same_values(value, self.pair.derived.trace.on_host(theirs))

    def weight(self, name: str) -> HostArray | None:
        if name in self.pair.original.constants and name not in self.pair.feeds:
            return self.pair.original.constants[name]
        tensor = self._cut(name) if self.is_cut(name) else self.replay.value(name)
        return (
            self.pair.device.download(tensor) if tensor is not None and not isinstance(tensor.data, Container) else None
        )

    def as_read(self, name: str, match: Match) -> Match:
        """Where the derived model quantises a tensor that the original does not, the original reads that copy too."""
        pair = self.pair
        if not pair.lossy or any(map(is_quantised, pair.wiring.readers.get(name, ()))):
            return match
        copy = pair.derived.requantised(match.target)
        return match if copy == match.target else replace(match, read_as=copy)

    def views_of(self, target: str, want: Tensor) -> Iterator[View]:
        derived = self.pair.derived
        if (shape := derived.shape(target)) is not None:
            swapped = {derived.trace.arrays[target].dtype, want.dtype} == EIGHT_BIT
            yield from views(shape, want.data.shape, target in derived.blocked, want.dtype if swapped else None)

    def _arrays(self, name: str, target: str, view: View, want: Tensor) -> tuple[Array, Array]:
        got = self.pair.derived.seen(target, view)
        assert got is not None
        holder = self.pair.original.lengths.get(name)
        if holder and got.data.shape == want.data.shape and (lengths := self.replay.value(holder)):
            xp = self.pair.device.xp  # Whatever stands in a sequence's gaps is right.
            return xp.where(
                filled(xp, xp.ones(got.data.shape, dtype=bool), lengths.data), got.data, want.data
            ), want.data
        return got.data, want.data

    def likeness(self, name: str, target: str, view: View, want: Tensor) -> float:
        return snr_db(self.pair.device, *self._arrays(name, target, view, want))

    def _best_view(self, name: str, target: str, want: Tensor, options: Iterable[View]) -> tuple[float, View] | None:
        best = None
        for view in options:
            likeness = self.likeness(name, target, view, want)
            best = (likeness, view) if best is None or likeness > best[0] else best
            if likeness > PLAINLY_SAME_DB:
                break
        return best

    def judge(self, name: str, match: Match, want: Tensor, quick: bool = False) -> Match:
        pair = self.pair
        match = replace(match, dtype=want.dtype) if is_float(want.dtype) else match
        ours, theirs = self.replay.region(name), pair.derived.region(match.target, self.boundary)
        loss = pair.allowance(pair.derived, theirs, ours, want)
        got, _ = self._arrays(name, match.target, match.view, want)
        # A quantised kernel may round differently on its way, and so land on the next step.
        steps = int(bool(ours) and is_quantised(ours[-1]) and want.dtype.itemsize <= 2)
        comparison = agreement(pair.device, self.replay, name, got, want, loss, steps, quick)
        if comparison.failed and any(pair.is_wrong(node) or self.replay.is_open(node) for node in ours):
            return replace(match, unjudged=True)
        match = self.as_read(name, replace(match, failure=comparison if comparison.failed else None))
        return replace(match, loss_db=self.likeness(name, match.target, match.view, want)) if loss else match

    def _plainly_agrees(self, name: str, target: str) -> bool:
        """Strings and containers have no measured tolerance, so they are held to the last node's bound alone."""
        got, want = self.pair.derived.tensor(target), self.replay.value(name)
        if got is None or want is None:
            return False
        result = self.replay.result(name) or Result(want.data, dtype=want.dtype)
        return not compare_result(self.pair.device.xp, got.data, result).failed

    def output(self, name: str, measure: bool = False) -> Match:
        """An output's partner is known, so a difference there is a fault."""
        target, want = self.pair.outputs[name], self.replay.value(name)
        match, shape = Match(target, "name" if name == target else "structure"), self.pair.derived.shape(target)
        if want is None or not numeric(want) or shape is None:
            return replace(match, unjudged=not self._plainly_agrees(name, target))
        if name in self.pair.original.dynamic_ranks:  # CNTK's exporter adds axes of size 1, and puts time first.
            sizes = want.data.shape
            time_first = name in self.pair.original.lengths and 1 not in sizes[:2]
            swap = (1, 0, *range(2, len(long_axes(sizes))))
            options = [
                v
                for v in views(shape, sizes)
                if (v.order == swap and time_first) or (not v.order and long_axes(shape) == long_axes(sizes))
            ]
            if best := self._best_view(name, target, want, options):
                match = replace(match, view=best[1])
        if self._is_far(name) and self.likeness(name, target, match.view, want) < PLAINLY_SAME_DB:
            if not measure:
                return replace(match, failure=UNMEASURED)
            if any(map(self.pair.is_wrong, self.replay.region(name))):  # That explains any difference.
                return replace(match, unjudged=True)
        return self.judge(name, match, want)

    def unproven(self) -> list[str]:
        """The tensors that were taken on trust for more than a draw or a choice that the specification leaves open."""

        def explained(name: str) -> bool:
            region = self.replay.region(name)
            want, doers = (
                self.replay.value(name),
                [node for node in filter(self.pair.wiring.carries_values, region) if node.op not in {*MOVERS, "Block"}],
            )
            drawn = any(draws(node.op) for node in region)
            return want is not None and any(map(self.replay.is_open, region)) and (not drawn or len(doers) == 1)

        trusted = (name for name, match in self.matches.items() if match.unjudged)
        sound = (name for name in trusted if not any(map(self.pair.is_wrong, self.replay.region(name))))
        return [name for name in sound if not explained(name)]

    def _by_value(self, name: str) -> Match | None:
        derived, want = self.pair.derived, self.replay.value(name)
        namesake = name in derived.graph.producers and name not in self.taken
        if want is None:
            return Match(name, "name", unjudged=True) if namesake else None
        if not numeric(want):
            return Match(name, "name") if namesake and self._plainly_agrees(name, name) else None
        best = self._best_view(name, name, want, self.views_of(name, want)) if namesake else None
        quick = want.data.size > LARGE and (self.on_trial or name in self.spoilt)
        needed = self._needed_likeness(name) if quick or self._is_far(name) else -math.inf
        if best and best[0] >= needed:
            match = self.judge(name, Match(name, "name", best[1]), want, quick)
            if match.failure:
                self.spoilt.add(name)
            elif match.unjudged or best[0] > PLAINLY_SAME_DB or not self._next_fits_better(name, match, want, best[0]):
                return match
        if found := self._lookalike(name, want):
            likeness, match = found
            if not self._next_fits_better(name, match, want, likeness):
                match = self.judge(name, match, want, quick)
                return None if match.failure or match.unjudged else match
        return None

    def _needed_likeness(self, name: str) -> float:
        return PLAINLY_SAME_DB if self._is_far(name) else LOSSY_LIKENESS_DB if self.pair.lossy else LIKENESS_DB

    def _lookalike(self, name: str, want: Tensor) -> tuple[float, Match] | None:
        data = want.data
        if (
            data.size < TELLING_SIZE
            or not (is_float(want.dtype) or want.dtype.itemsize == 1)
            or _is_uniform(self.pair.device.xp, data)
        ):
            return None
        needed, found = self._needed_likeness(name), []
        for target in self.pair.candidates.like(want, needed, self.taken, self._starts(name)):
            options = self.views_of(target, want)
            if self.pair.original.producers[name].op in MOVERS:  # Its values are its input's, so the layout must fit.
                options = (view for view in options if view.shape is None or view.block)
            best = self._best_view(name, target, want, options)
            if best and best[0] >= needed and (best[0] > PLAINLY_SAME_DB or self._could_be(name, target)):
                found.append((best[0], Match(target, "value", best[1])))
        # Among copies of one tensor, that with the same shape is meant, and else the first.
        return max(found, key=lambda item: (round(item[0], 1), item[1].view.shape is None), default=None)

    def _starts(self, name: str) -> Iterator[str]:
        """The derived tensors at which this tensor's region begins, unless that is far."""
        for node in () if self._is_far(name) else reversed(self.replay.region(name)):
            yield from (self.matches[n].read_as or self.matches[n].target for n in node.reads if self.is_cut(n))

    def _could_be(self, name: str, target: str) -> bool:
        """A loose likeness is not enough: a residual sum resembles its larger term. Fusions only remove layers."""
        derived, ours = self.pair.derived, self.replay.region(name)
        theirs = derived.region(target, self.boundary)
        layers = [
            sum(wiring.carries_values(node) and is_product(node) for node in nodes)
            for wiring, nodes in ((self.pair.wiring, ours), (derived.wiring, theirs))
        ]
        return layers[1] <= layers[0]

    def _next_fits_better(self, name: str, match: Match, want: Tensor, likeness: float) -> bool:
        """A tensor just before a small bias resembles the one after it, which is the true partner."""
        for _ in range(3):
            readers = self.pair.wiring.readers.get(name, [])
            if len(readers) != 1 or readers[0].op not in SMALL_STEPS:
                return False
            name = readers[0].outputs[0]
            later = self.replay.value(name)
            if later is None or later.data.shape != want.data.shape:
                return False
            if self.likeness(name, match.target, match.view, later) > likeness + 0.1:
                return True
        return False
