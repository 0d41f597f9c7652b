"""Whether one region of the derived model computes what its region of the original does, and whether that is proof."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nodewise.engine.compare.comparison import AGREEMENT, Comparison, nearer, told_apart
from nodewise.engine.compare.judgement import judge, lost_digits
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.choices import left_open, open_elements, second_answer
from nodewise.engine.interpret.evaluate import Intercept, evaluate, has_body
from nodewise.engine.interpret.perturb import Keep, finite
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Tensor
from nodewise.engine.ops.readings import nearest_whole
from nodewise.engine.ops.registry import Latitude, Result, tensor_of
from nodewise.engine.ops.traits import (
    Trait,
    bodies_of,
    draws,
    is_quantised,
    nodes_inside,
    operator_of,
    traits_of,
)
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import agreement, snr_db
from nodewise.engine.pairs.branches import compare_unreached, first_iterations, is_choice, is_loop
from nodewise.engine.pairs.cuda_kernels import cuda_kernels
from nodewise.engine.pairs.narrowing import loss_of, on_another_grid
from nodewise.engine.pairs.pair import Doubt, Match, Pair
from nodewise.engine.pairs.quantisation import QuantisedRegion
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import Loss, Replay, numeric
from nodewise.engine.pairs.twins import same_structure
from nodewise.engine.pairs.unreached import (
    adds_a_limit,
    has_another_factor,
    has_thresholds,
    ignores_an_input,
    other_attributes,
    other_settings,
    other_thresholds,
)
from nodewise.engine.pairs.weights import Relation, Weight, relate, weights_of
from nodewise.engine.report.schema import UNBOUNDED, LocalError, Status


@dataclass(frozen=True)
class Judged:
    comparison: Comparison
    doubt: Doubt | None = None
    open_elements: int = 0


@dataclass
class RegionPair:
    pair: Pair
    replay: Replay
    match: Match
    theirs: Region
    want: Tensor
    name: str
    without_gaps: Callable[[Array, Array], Array]  # Takes the second's values wherever a sequence has ended.
    is_same_input: Callable[[str, str], bool]  # Whether a tensor of the original was matched with a derived one.
    quick: bool = False  # Gives up early, so it may fail wrongly.
    _pushed_as_cuda: bool = False

    @cached_property
    def ours(self) -> Region:
        return self.replay.as_region(self.name).shortened(self.replay.value)

    @cached_property
    def loss(self) -> Loss:
        return loss_of(self.pair, self.ours, self.theirs, self.want)

    @cached_property
    def is_quantised(self) -> bool:
        """On purpose, where the original is not. If that rounds activations too, the two must round alike."""
        rounds_already = any(
            is_quantised(node) and 0 not in places and not bodies_of(node) and Trait.ROUNDS_INPUT not in traits_of(node)
            for node, places in self.ours.weight_places.items()
        )
        return self.pair.is_export and not rounds_already and any(map(is_quantised, self.theirs.nodes))

    @cached_property
    def _weights(self) -> tuple[list[Relation], list[Weight]]:
        return relate(self.ours, weights_of(self.theirs, self.loss.unit))

    @property
    def _xp(self) -> ArrayModule:
        return self.pair.device.xp

    def judged(self, got: Array) -> Match:
        """`got` is the derived tensor, in the original's layout."""
        if self.pair.is_export and any(node.name in self.pair.wrong for node in self.theirs.nodes):
            # A wrong kernel has its own finding. What the model means is then the engine's run of it.
            got = self._laid_out(self.theirs.run())
        if got is None:
            return replace(self.match, doubt="wrong")
        found = self._compare(got)
        if found.comparison.failed:
            return replace(self.match, failure=found.comparison)
        match = replace(self.match, doubt=found.doubt, open_elements=found.open_elements)
        if match.doubt and match.doubt != "wrong" and self._same_structure():
            match = replace(match, doubt=None)
        # A chaotic loop cannot be followed to its end. Its first iterations show whether the bodies are alike.
        chaotic = match.doubt == "tolerance" and any(map(is_loop, self.ours.weight_places))
        if chaotic and (first := self._forced(first_iterations, first_iterations)):
            match = replace(match, doubt=None, failure=first if first.failed else None)
        return self._beyond_the_inputs(match) if self.pair.is_export else match

    def noiseless_db(self) -> float:
        """The agreement when both regions have the derived weights, and neither rounds its activations."""
        if not (self.is_quantised and is_float(self.want.dtype)):
            return -math.inf
        return QuantisedRegion(self.ours, self.theirs, self._laid_out, *self._weights).noiseless_db(self.want.data)

    def _laid_out(self, values: Array | None) -> Array | None:
        derived, match = self.pair.derived, self.match
        if values is None or values.shape not in (derived.shape(match.target), self.want.data.shape):
            return None
        real = derived.as_real(match.target, values)
        laid = match.view(self._xp, real) if real.shape == derived.shape(match.target) else real
        return self.without_gaps(laid, self.want.data) if laid.shape == self.want.data.shape else None

    def _agreement(self, got: Array) -> Comparison:
        # A quantised kernel may round differently on its way, and so land on the next step.
        last = self.ours.nodes[-1:]
        steps = int(any(map(is_quantised, last)) and self.want.dtype.itemsize <= 2)
        loss = replace(self.loss, cuda=True) if self._pushed_as_cuda else self.loss
        return agreement(self.pair.device, self.replay, self.name, got, self.want, loss, steps, self.quick)

    def _compare(self, got: Array) -> Judged:
        right, is_open = self.want.data, None
        tainted = not self.pair.is_export and any(node.name in self.pair.wrong for node in self.ours.nodes)
        if got.shape != right.shape:
            return Judged(AGREEMENT, "wrong") if tainted else Judged(self._agreement(got))
        if self.is_quantised and is_float(self.want.dtype):
            quantised = QuantisedRegion(self.ours, self.theirs, self._laid_out, *self._weights)
            if (is_open := quantised.quantised_nans(got, right)) is not None:
                got = self._xp.where(is_open, right, got)
            got = quantised.unexplained(got, right)
        comparison = self._agreement(got)
        if comparison.failed and (exact := self._without_the_kernels_rounding()) is not None:
            comparison = self._agreement(got := exact)
        if comparison.failed and (status := cuda_kernels(self.pair.derived, self.theirs.nodes)) not in (None, "wrong"):
            got, is_open = self._as_on_cuda(status, got, is_open)
            comparison = self._agreement(got)
        if (
            comparison.failed
            and (tainted or any(map(self.replay.is_open, self.ours.nodes)))
            and not self._lacks_a_draw()
        ):
            got, is_open = self._without_choices(got)
            comparison = self._agreement(got)
        if comparison.failed:
            more = "beyond what quantisation explains, " * self.is_quantised
            return Judged(replace(comparison, detail=more + comparison.detail))
        if is_open is None and (unrounded := self._without_the_narrow_kernels()).failed:
            return Judged(replace(unrounded, detail=f"with no rounding on the way, {unrounded.detail}"))
        count = 0 if is_open is None else int(is_open.sum().item())
        if is_open is not None and count and (is_open | (right != right)).all():
            proven = self._is_expanded_draw() or self._is_as_written()
            return Judged(comparison, "wrong" if tainted else None if proven else "open", count)
        return Judged(comparison, self._doubt(got), count)

    def _without_the_narrow_kernels(self) -> Comparison:
        """Kernels' bounds in float16 add up to several per cent. The engine's run of the region needs none of them."""
        working = [node for node in self.ours.nodes if self.pair.wiring.carries_values(node)]
        is_long = len(working) > 1 or any(map(bodies_of, working))
        if not (self.pair.is_export and self.loss.floor and is_long and is_float(self.want.dtype)):
            return AGREEMENT
        if self.is_quantised or any(map(self.replay.is_open, self.ours.nodes)) or any(map(draws, self.theirs.nodes)):
            return AGREEMENT
        if (exact := self._laid_out(self.theirs.run())) is None:
            return AGREEMENT
        loss = replace(self.loss, in_kernels=False)
        return agreement(self.pair.device, self.replay, self.name, exact, self.want, loss, 0, self.quick)

    def _lacks_a_draw(self) -> bool:
        results = (result for node in filter(draws, self.ours.nodes) for result in self.replay.results(node))
        return not any(map(draws, self.theirs.nodes)) and any(result.support for result in results)

    def _is_expanded_draw(self) -> bool:
        """The runtime has no kernel for some draws, and runs the standard's function body, as it does as written."""
        working = list(filter(self.pair.wiring.carries_values, self.ours.nodes))
        return not self.pair.is_export and len(working) == 1 and draws(working[0]) and not bodies_of(working[0])

    def _is_as_written(self) -> bool:
        """Whichever answer is right, the optimiser has kept the one that the runtime gives without it."""
        written, got = self.pair.as_written(self.name), self.pair.derived.seen(self.match.target, self.match.view)
        return bool(written and got and snr_db(self.pair.device, got.data, written.data) > thresholds.CONCLUSIVE_DB)

    def _without_the_kernels_rounding(self) -> Array | None:
        """A kernel may be told to quantise its own input. If it does that rightly, its exact result counts."""
        derived, nodes = self.pair.derived, self.theirs.nodes
        if not any(Trait.ROUNDS_INPUT in traits_of(node) for node in nodes):
            return None
        for node in nodes:
            inputs, outputs = ([derived.stored(name) for name in names] for names in (node.inputs, node.outputs))
            try:
                if judge(self.pair.device, node, outputs, evaluate(self.pair.device, node, inputs)).status == "wrong":
                    return None
            except (Unsupported, Misfit):
                return None
        return self._laid_out(self.theirs.run())

    def _as_on_cuda(self, status: Status | None, got: Array, is_open: Array | None) -> tuple[Array, Array | None]:
        """If CUDA's kernels kept to their own wider bounds, their exact result counts, bar what they left open.

        Pushing by those bounds allows several times as much, so that is only for kernels that cannot be judged.
        """
        self._pushed_as_cuda = status == "unchecked"
        exact = self._laid_out(self.theirs.run()) if status in ("ok", "ambiguous") else None
        if exact is None or not is_float(self.want.dtype):
            return got, is_open
        lost = lost_digits(self._xp, got, exact, self.want.dtype)
        return exact, is_open if status == "ok" else lost if is_open is None else lost | is_open

    def _without_choices(self, got: Array) -> tuple[Array, Array | None]:
        """`got` with the original's values at its open elements, and those elements."""
        xp, right = self._xp, self.want.data
        other = self.ours.run(partial(second_answer, xp), None if self.pair.is_export else self._as_written)
        if other is not None and other.shape == right.shape:
            # The optimiser must keep to the answer that the runtime gives as written. An exporter may take either.
            taken = nearer(xp, got, right, other) if self.pair.is_export else other != right
            with np.errstate(all="ignore"):
                moved = got - other + right if right.dtype.kind == "f" else other
            got = xp.where(taken, xp.where(got == other, right, moved), got)
        wrong = [] if self.pair.is_export else [node for node in self.ours.nodes if node.name in self.pair.wrong]

        def run(keep: Keep) -> dict[str, Array]:
            def keep_of(node: Node, name: str) -> Keep:
                if node in wrong:
                    return lambda result: keep(replace(result, support=None, latitude=_everywhere(xp)))
                return tensor_of if has_body(node) else keep

            found = self.ours.run(keep, keep_of)
            return {} if found is None else {self.name: found}

        is_open = open_elements(xp, run, partial(left_open, xp, second_answers=False)).get(self.name)
        if is_open is None or is_open.shape != right.shape:
            is_open = xp.ones(right.shape, dtype=bool)
        return xp.where(is_open, right, got), is_open

    def _as_written(self, node: Node, name: str) -> Keep:
        """Of two allowed answers, the one that the runtime gave in the model as written."""
        xp, shown = self._xp, self.pair.as_written(name)

        def keep(result: Result) -> Tensor:
            first, second = tensor_of(result), second_answer(xp, result)
            if shown is None or second.data is first.data or shown.data.shape != first.data.shape:
                return first
            return Tensor(nearest_whole(xp, shown.data, (first.data, second.data)), first.dtype)

        return keep

    def _doubt(self, got: Array) -> Doubt | None:
        """An agreement is no evidence if there was no number to compare, or if nothing at all would have agreed too."""
        xp, right = self._xp, self.want.data
        if not self.pair.is_export and self.name not in self.pair.outputs and on_another_grid(self.ours, self.theirs):
            return "tolerance"
        if not is_float(self.want.dtype) or not right.size:
            return None
        gap = reducer_for(xp).gap(got, right)()
        if not gap.signal and (right != right).all():
            return "not_finite"
        if gap.noise <= gap.signal * 10 ** (-thresholds.CONCLUSIVE_DB / 10):
            return None
        precision, inputs = precision_of(self.want.dtype), [t.data for t in self.ours.inputs() if t.data.size]
        largest = max((abs(finite(xp, x.astype(xp.float64))).max().item() for x in inputs), default=0.0)
        rounding = max(precision.unit, self.loss.unit) * largest + precision.floor + self.loss.floor
        if gap.max_abs <= thresholds.CANCELLED_UNITS * rounding:
            return None
        return None if self._agreement(xp.where(xp.isfinite(right), 0.0, right)).failed else "tolerance"

    def _same_structure(self) -> bool:
        return same_structure(self.ours, self.theirs, self.loss.unit, self.is_same_input)

    def _beyond_the_inputs(self, match: Match) -> Match:
        """What the values cannot show: weights and branches that these inputs did not reach."""
        relations, unrelated = self._weights
        if flawed := next((relation for relation in relations if relation.outliers), None):
            return replace(match, unreached=_outliers(flawed))
        if unrelated and not match.doubt and any(self._hides(unrelated)):
            match = replace(match, doubt="weights")
        if not match.doubt and (self._has_another_threshold() or self._parts_at_another_setting()):
            match = replace(match, doubt="threshold")
        if not match.doubt and any(other_attributes(self.ours, self.theirs)):
            match = replace(match, doubt="attribute")
        if not match.doubt and ignores_an_input(self.pair, self.ours, self.theirs):
            match = replace(match, doubt="input")
        if not any(bodies_of(node) for region in (self.ours, self.theirs) for node in region.nodes):
            return match
        if not any(map(self._may_idle, (self.ours, self.theirs), (self.pair.wiring, self.pair.derived.wiring))):
            return match
        found = compare_unreached(self.ours, self.theirs, self._forced)
        if found.difference and self._conditions_are_inputs():
            detail = f"with the other branch taken, {found.difference.detail}"
            return replace(match, unreached=replace(found.difference, detail=detail))
        if (found.difference or found.uncompared) and not self._same_structure():
            return replace(match, doubt="branch")
        return match

    def _has_another_threshold(self) -> bool:
        both = has_thresholds(self.ours) and has_thresholds(self.theirs)
        if both and any(other_thresholds(self.ours, self.theirs, self.loss)):
            return True
        is_whole = self.want.dtype.kind in "iub"
        return adds_a_limit(self.ours, self.theirs) or (is_whole and has_another_factor(self.ours, self.theirs))

    def _parts_at_another_setting(self) -> bool:
        if not has_thresholds(self.ours) and not has_thresholds(self.theirs):
            return False
        settings = other_settings(self.pair, self.ours, self.theirs, self.is_same_input)
        return any(
            (forced := self._with(*intercepts)) and forced[0]._compare(forced[1]).comparison.failed
            for intercepts in settings
        )

    def _hides(self, unrelated: list[Weight]) -> Iterator[bool]:
        """Other weights of the same shape give the same result if nothing reaches them."""
        shapes = {tuple(sorted(weight.values.shape)) for weight in weights_of(self.ours)}
        alike = [weight for weight in unrelated if tuple(sorted(weight.values.shape)) in shapes]
        yield any(weight.is_table for weight in alike)
        floats = [self.want.data, *(tensor.data for tensor in self.ours.inputs() if is_float(tensor.dtype))]
        blank = [x.size and not finite(self._xp, x).any() for x in floats]
        # A recurrence that starts from a state of zeros reaches all its weights in the next step.
        is_recurrent = all(weight.node.op.endswith(("LSTM", "GRU", "RNN")) for weight in alike)
        yield bool(alike) and (blank[0] or all(blank[1:]) if is_recurrent else any(blank))

    @staticmethod
    def _may_idle(region: Region, wiring: Wiring) -> bool:
        """A branch that only the inputs' shapes decide is for other shapes, which a check never speaks for."""
        flow = [node for node in region.weight_places if bodies_of(node) and operator_of(node)]
        return any(not (operator_of(node) == "If" and node.inputs[0] in wiring.sizes) for node in flow)

    def _conditions_are_inputs(self) -> bool:
        """Then any data can come with either branch. Otherwise two branches may differ only where they never run."""
        graph, feeds = self.pair.original, self.pair.feeds
        for node in self.ours.nodes:
            if bodies_of(node):
                inner = [n for n in nodes_inside(node) if is_choice(self.ours, n)]
                sources = {n.inputs[0] for n in inner if n.inputs[0] in node.captures}
                if len(sources) < len({n.inputs[0] for n in inner}):
                    return False
                sources |= {node.inputs[0]} if operator_of(node) == "If" else set()
                behind = {*sources, *(name for n in graph.upstream(sources) for name in n.reads)}
                if any(name in feeds and feeds[name].size > 1 for name in behind):
                    return False
        return True

    def _with(self, ours: Intercept, theirs: Intercept) -> "tuple[RegionPair, Array] | None":
        """The pair of regions under these intercepts, and the derived one's result. None if either cannot run."""
        replay = self.replay.with_intercept(ours)
        if not numeric(want := replay.value(self.name)) or want is None:
            return None
        forced = replace(self, replay=replay, theirs=self.theirs.with_intercept(theirs), want=want)
        return None if (got := forced._laid_out(forced.theirs.run())) is None else (forced, got)

    def _forced(self, ours: Intercept, theirs: Intercept) -> Comparison | None:
        if (made := self._with(ours, theirs)) is None:
            return None
        forced, got = made
        found = forced._compare(got)
        if flawed := next((relation for relation in forced._weights[0] if relation.outliers), None):
            return _outliers(flawed)
        if found.doubt or forced._has_another_threshold():
            return None
        hidden = not found.comparison.failed and any(other_attributes(forced.ours, forced.theirs, forced=True))
        return None if hidden else found.comparison


def _everywhere(xp: ArrayModule) -> Callable[[], Latitude]:
    return lambda: Latitude(xp.asarray(True), "The runtime computes it wrongly.")


def _outliers(relation: Relation) -> Comparison:
    ours, at = relation.ours.values, tuple(map(int, np.unravel_index(relation.worst, relation.ours.values.shape)))
    found, right = told_apart(relation.theirs.values[at].item(), ours[at].item())
    detail = (
        f'these inputs hardly show it, but {relation.outliers} of the {ours.size} weights in "{relation.theirs.name}" '
        f"are not the original's; the worst, at {list(at)}, is {found} where the original has {right}"
    )
    return Comparison(LocalError(UNBOUNDED, UNBOUNDED, list(at)), detail)
