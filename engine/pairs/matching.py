"""Matching the original's tensors with the derived model's, in one walk over the original."""

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.compare.comparison import Comparison, compare_result
from nodewise.engine.ir.graph import CNTK_DOMAIN, HostArray, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, ArrayModule, Container, Tensor
from nodewise.engine.ops.registry import Result
from nodewise.engine.ops.traits import Trait, bodies_of, draws, is_product, is_quantised, traits_of
from nodewise.engine.pairs.agreement import closest_view, snr_db
from nodewise.engine.pairs.draws import partner_of_draw
from nodewise.engine.pairs.impostors import SMALL_STEPS, is_a_step_on, plays_another_part
from nodewise.engine.pairs.judging import RegionPair
from nodewise.engine.pairs.layouts import AS_IT_IS, View, long_axes, views
from nodewise.engine.pairs.pair import Match, Pair
from nodewise.engine.pairs.replay import Replay, numeric
from nodewise.engine.pairs.thresholds import (
    FAR,
    LARGE,
    LIKENESS_DB,
    LOSSY_LIKENESS_DB,
    PLAINLY_SAME_DB,
    RECOVERY_DB,
    TELLING_SIZE,
)
from nodewise.engine.pairs.twins import same_operation, same_values
from nodewise.engine.report.schema import SNR_LIMIT_DB, UNBOUNDED, LocalError

EIGHT_BIT = {np.dtype(np.int8), np.dtype(np.uint8)}
UNMEASURED = Comparison(LocalError(UNBOUNDED, UNBOUNDED, []))  # Stands for a far output's failure until it is measured.


def _is_uniform(xp: ArrayModule, data: Array) -> bool:
    first = data[(0,) * data.ndim]
    return all((data[box] == first).all() for box in blocks_of(xp, data.shape))


@dataclass
class Matching:
    pair: Pair
    matches: dict[str, Match] = field(default_factory=dict)
    depths: dict[str, int] = field(default_factory=dict)  # Of unmatched tensors, in nodes behind the last match.
    # Unmatched tensors that differ from their namesake, or lie behind one that does. Little there is likely to agree.
    # Each has the likeness that was last found wanting, unless a product has come since.
    spoilt: dict[str, float] = field(default_factory=dict)
    on_trial: bool = False  # Nor is it behind a pin that is only being tried.

    def __post_init__(self) -> None:
        pair = self.pair
        self.taken = {match.target for match in self.matches.values()}
        self.boundary = self.taken | {name for match in self.matches.values() for name in match.copies}
        self._fits: dict[str, float] = {}
        own = weakref.proxy(self)  # In a cycle, the tensors would stay until Python next looks for garbage.
        self.replay = Replay(pair.device, pair.wiring, pair.feeds, lambda n: own.is_cut(n), lambda n: own.cut(n))

    def add(self, name: str, match: Match) -> None:
        self.matches[name] = match
        self.taken.add(match.target)
        self.boundary.update((match.target, *match.copies))
        if self.is_cut(name):
            self.replay.forget_after(name)

    def _remove(self, name: str) -> None:
        match = self.matches.pop(name)
        self.taken.discard(match.target)
        self.boundary -= {match.target, *match.copies}
        self.replay.forget_after(name)

    def is_cut(self, name: str) -> bool:
        return name in self.matches and name in self.pair.wiring.varying

    def cut(self, name: str) -> Tensor | None:
        match = self.matches[name]
        if name in self.pair.feeds and not match.read_as:
            return self.pair.device.upload(self.pair.feeds[name])
        tensor = self.pair.derived.seen(match.read_as or match.target, match.view)
        return replace(tensor, dtype=match.dtype) if tensor and match.dtype else tensor

    def walk(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            open_names = [name for name in node.writes if name not in self.matches]
            if open_names and not self._match_twin(node) and not self._match_draw(node):
                depth = 1 + max((self.depths.get(n, 0) for n in node.reads if n not in self.matches), default=0)
                if wanting := [self.spoilt[n] for n in node.reads if n in self.spoilt and n not in self.matches]:
                    self.spoilt |= dict.fromkeys(open_names, -math.inf if is_product(node) else max(wanting))
                for name in open_names:
                    self.depths[name] = depth if self.pair.wiring.carries_values(node) else 0
                    match = self._partner(name)
                    if match := match if match and not match.failure else self._with_its_product(node) or match:
                        self.add(name, match)

    def _partner(self, name: str) -> Match | None:
        return self.output(name) if name in self.pair.outputs else self._by_value(name)

    def _with_its_product(self, node: Node) -> Match | None:
        """Sums behind a quantised product may be right only together with it.

        A bias may have been corrected for the product's error, or be so small beside it as to mislead the matching.
        """
        wiring, sums = self.pair.wiring, {"Add", "Plus"}
        region = self.replay.region(node.outputs[0]) if self.pair.lossy and node.op in sums else []
        if any(step.op not in sums for step in filter(wiring.carries_values, region)):
            return None
        for name in dict.fromkeys(read for step in region for read in step.reads if self.is_cut(read)):
            product = self.matches[name]
            if product.loss_db is None or product.failure or len(wiring.readers[name]) > 1 or name in self.pair.outputs:
                continue
            self._remove(name)
            quantised = any(map(is_quantised, self.pair.derived.region(product.target, self.boundary)))
            if quantised and (match := self._partner(node.outputs[0])) and not match.failure:
                return match
            self.add(name, product)
        return None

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
        wiring = self.pair.wiring
        # Two flags or masks that are equal here need not be for other inputs.
        is_data = self.pair.is_export and ours not in wiring.sizes
        if dtype is None or (ours in wiring.varying and (is_data or is_float(dtype))):
            return False
        value = self.weight(ours)  # Shapes are compared by value too, since an optimiser makes constants of them.
        return value is not None and same_values(value, self.pair.derived.trace.on_host(theirs))

    def weight(self, name: str) -> HostArray | None:
        if name in self.pair.original.constants and name not in self.pair.feeds:
            return self.pair.original.constants[name]
        tensor = self.cut(name) if self.is_cut(name) else self.replay.value(name)
        return (
            self.pair.device.download(tensor) if tensor is not None and not isinstance(tensor.data, Container) else None
        )

    def as_read(self, name: str, match: Match) -> Match:
        """Where the derived model quantises a tensor that the original does not, the original reads that copy too."""
        pair = self.pair
        if not pair.lossy or any(map(is_quantised, pair.wiring.readers.get(name, ()))):
            return match
        return replace(match, copies=pair.derived.requantised(match.target))

    def views_of(self, target: str, want: Tensor) -> Iterator[View]:
        derived = self.pair.derived
        if (shape := derived.shape(target)) is not None:
            swapped = {derived.trace.arrays[target].dtype, want.dtype} == EIGHT_BIT
            yield from views(shape, want.data.shape, target in derived.blocked, want.dtype if swapped else None)

    def without_gaps(self, name: str, got: Array, want: Array) -> Array:
        """Whatever stands in a sequence's gaps is right."""
        holder, xp = self.pair.original.lengths.get(name), self.pair.device.xp
        if holder and got.shape == want.shape and (lengths := self.replay.value(holder)):
            return xp.where(filled(xp, xp.ones(got.shape, dtype=bool), lengths.data), got, want)
        return got

    def _laid_out(self, name: str, target: str, view: View, want: Tensor) -> Array:
        got = self.pair.derived.seen(target, view)
        assert got is not None
        return self.without_gaps(name, got.data, want.data)

    def likeness(self, name: str, target: str, view: View, want: Tensor) -> float:
        device, got = self.pair.device, self._laid_out(name, target, view, want)
        found = snr_db(device, got, want.data)
        if found == -SNR_LIMIT_DB and self.pair.lossy and is_float(want.dtype):  # A quantiser makes a number of NaN.
            return snr_db(device, device.xp.where(want.data == want.data, got, math.nan), want.data)
        return found

    def _best_view(self, name: str, target: str, want: Tensor, options: Iterable[View]) -> tuple[float, View] | None:
        return closest_view(options, lambda view: self.likeness(name, target, view, want))

    def _regions(self, name: str, match: Match, want: Tensor, quick: bool = False) -> RegionPair:
        theirs, gapless = self.pair.derived.as_region(match.target, self.boundary), partial(self.without_gaps, name)
        theirs = replace(theirs, nodes=[]) if match.is_missing else theirs
        return RegionPair(self.pair, self.replay, match, theirs, want, name, gapless, self._is_same_input, quick)

    def judge(self, name: str, match: Match, want: Tensor, quick: bool = False) -> Match:
        match = replace(match, dtype=want.dtype) if is_float(want.dtype) else match
        regions = self._regions(name, match, want, quick)
        match = self.as_read(name, regions.judged(self._laid_out(name, match.target, match.view, want)))
        lossy = self.pair.is_export and (regions.loss or regions.is_quantised)
        return replace(match, loss_db=self.likeness(name, match.target, match.view, want)) if lossy else match

    def fit_db(self, name: str) -> float:
        """How well a matched tensor agrees, without the noise of quantisation, which can hide a fault before it."""
        if name not in self._fits:
            match, want = self.matches[name], self.replay.value(name)
            if want is None or not numeric(want) or self.pair.derived.shape(match.target) is None:
                return math.inf
            plain = self.likeness(name, match.target, match.view, want)
            noiseless = self._regions(name, match, want).noiseless_db() if match.loss_db is not None else -math.inf
            self._fits[name] = max(plain, min(noiseless, PLAINLY_SAME_DB))
        return self._fits[name]

    def _is_same_input(self, ours: str, theirs: str) -> bool:
        match = self.matches.get(ours)
        return match is not None and match.view == AS_IT_IS and theirs in (match.target, *match.copies)

    def _plainly_judged(self, name: str, match: Match) -> Match:
        """Strings and containers have no measured tolerance, so they are held to the last node's bound alone."""
        got, want = self.pair.derived.tensor(match.target), self.replay.value(name)
        if got is None or want is None:
            return replace(match, doubt="unsupported")
        result = self.replay.result(name) or Result(want.data, dtype=want.dtype)
        comparison = compare_result(self.pair.device.xp, got.data, result)
        if not comparison.failed:
            return match
        region = self.replay.region(name)
        if any(node.name in self.pair.wrong for node in region):
            return replace(match, doubt="wrong")
        if any(map(self.replay.is_open, region)):
            return replace(match, doubt="open")
        # Only the floats in a container can be off by rounding.
        rounds = is_float(want.dtype) and comparison.error.max_abs < UNBOUNDED
        close = rounds and snr_db(self.pair.device, got.data, want.data) > LIKENESS_DB
        return replace(match, doubt="unsupported") if close else replace(match, failure=comparison)

    def _match_draw(self, node: Node) -> bool:
        """The original goes on from the derived model's draw, if that is one which the original could have made."""
        pair = self.pair
        results = self.replay.results(node) if draws(node) and not bodies_of(node) else []
        if not results or results[0].support is None:
            return False
        output = pair.outputs.get(node.outputs[0])
        nearby = pair.derived.region(output, self.boundary) if output else pair.derived.draws
        free = [other for other in nearby if self.taken.isdisjoint(other.writes)]
        if (found := partner_of_draw(pair, node, results, free, self._is_same_input)) is None:
            return False
        other, matches = found
        if Trait.READS_SHAPE not in traits_of(node) and node.inputs and other.inputs:
            self._hold(node.inputs[0], other.inputs[0])
        for name, match in matches.items():
            self.add(name, match if match.failure else self.as_read(name, match))
        return True

    def _hold(self, name: str, target: str) -> None:
        """The probabilities of a draw show in no later tensor, so they are judged as an output is."""
        want = self.replay.value(name)
        if (
            not self._is_same_input(name, target)
            and want
            and numeric(want)
            and self.pair.derived.shape(target) is not None
        ):
            self.add(name, self.judge(name, Match(target, "structure"), want))

    def output(self, name: str, measure: bool = False) -> Match:
        """An output's partner is known, so a difference there is a fault."""
        target, want = self.pair.outputs[name], self.replay.value(name)
        match, shape = Match(target, "name" if name == target else "structure"), self.pair.derived.shape(target)
        if want is None or not numeric(want) or shape is None:
            return self._plainly_judged(name, match)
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
            if not self.pair.is_export and any(node.name in self.pair.wrong for node in self.replay.region(name)):
                return replace(match, doubt="wrong")  # That explains any difference.
        return self.judge(name, match, want)

    def _by_value(self, name: str) -> Match | None:
        derived, want = self.pair.derived, self.replay.value(name)
        namesake = name in derived.graph.producers and name not in self.taken
        if want is None:
            return Match(name, "name", doubt="unsupported") if namesake else None
        if not numeric(want):
            match = self._plainly_judged(name, Match(name, "name")) if namesake else None
            return match if match and not (match.failure or match.doubt) else None
        if self._is_far(name) and want.data.size and _is_uniform(self.pair.device.xp, want.data):
            return None  # Such as an IsNaN's result. It agrees behind any fault, and its region holds every layer since.
        best = self._best_view(name, name, want, self.views_of(name, want)) if namesake else None
        quick = (self.on_trial or name in self.spoilt) and self._is_costly(name, want)
        needed = self._needed_likeness(name) if quick or self._is_far(name) else -math.inf
        judged = None
        # A large tensor that is as far off as the one that failed before it is not worth judging.
        hopeless = self.spoilt.get(name, -math.inf) + RECOVERY_DB if quick else -math.inf
        if best and best[0] >= max(needed, hopeless):
            match = judged = self.judge(name, Match(name, "name", best[1]), want, quick)
            if match.failure:
                self.spoilt[name] = max(best[0], self.spoilt.get(name, -math.inf))
            elif match.doubt == "tolerance":  # A later tensor may be easier to judge.
                return None
            elif (
                match.doubt
                or match.open_elements
                or best[0] > PLAINLY_SAME_DB
                or not self._next_fits_better(name, match, want, best[0])
            ):
                return match
        if found := self._lookalike(name, want):
            likeness, match = found
            failed = judged and judged.failure and (match.target, match.view) == (name, judged.view)
            if likeness >= hopeless and not failed and not self._next_fits_better(name, match, want, likeness):
                match = self.judge(name, match, want, quick)
                return None if match.failure or match.doubt else match
        return None

    def _is_costly(self, name: str, want: Tensor) -> bool:
        if want.data.size > LARGE or self._is_far(name):
            return bool(want.data.size > LARGE)
        return any(math.prod(self.pair.derived.shape(start) or ()) > LARGE for start in self._starts(name))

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
            if Trait.MOVES in traits_of(
                self.pair.original.producers[name]
            ):  # Its values are its input's, so the layout must fit.
                options = (view for view in options if view.shape is None or view.block)
            best = self._best_view(name, target, want, options)
            if best and best[0] >= needed and (best[0] > PLAINLY_SAME_DB or self._could_be(name, target)):
                found.append((best[0], Match(target, "value", best[1])))
        found = [item for item in found if not plays_another_part(self.pair, name, item[1].target, self.matches)]
        targets = {match.target for _, match in found}
        found = [
            item
            for item in found
            if item[0] > PLAINLY_SAME_DB or not is_a_step_on(self.pair, name, item[1].target, targets)
        ]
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
