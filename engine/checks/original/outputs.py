"""The outputs have the last word: whatever the regions say, the two models are also compared end to end."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from nodewise.engine.arrays.device import storage_type
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.float_range import first_not_finite
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.original.effect import by_effect
from nodewise.engine.checks.original.loss import Lossy, distance_from, dominant, ranked_losses, saturated_share
from nodewise.engine.compare.comparison import departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.perturb import Keep, pushed
from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, Tensor, holds_numbers, stacked
from nodewise.engine.models.subject import Subject
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import Trait, draws, traits_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.layouts import AS_IT_IS
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FromOriginal, Requirement
from nodewise.engine.report.schema import Distance, Limit, OutputReport
from nodewise.engine.report.wording import listed, title
from nodewise.engine.runtimes.protocol import Runtime

KINDS = {"f": "floats", "i": "integers", "u": "integers", "b": "Booleans"}


def _kind(dtype: DType) -> str:
    return "floats" if is_float(dtype) else KINDS.get(storage_type(dtype).kind, "strings")


def _is_telling(got: Array, right: Array) -> bool:
    """Whether a low signal-to-noise ratio can be no accident: there are enough values, or they have become one."""
    flat = [bool((values == values.reshape(-1)[0]).all()) for values in (got, right)]
    return int((right != 0).sum().item()) >= thresholds.FEW_VALUES or flat == [True, False]


@dataclass
class EndToEnd:
    """`seen` is the derived model's run, with the outputs that it gives as deployed."""

    subject: Subject
    original: Model
    matching: Matching
    seen: Observation
    runtime: Runtime
    _on_the_way: list[FromOriginal] = field(default_factory=list)

    @cached_property
    def losses(self) -> list[Lossy]:
        """The noisiest first."""
        return ranked_losses(self.matching)

    @cached_property
    def losses_by_effect(self) -> list[Lossy]:
        """Those that cost the outputs most come first. That takes runs of the original."""
        losses, device = self.losses, self.matching.pair.device
        if len(losses) < 2 or self.original.proto is None:
            return losses
        for name, target in self.matching.pair.outputs.items():
            got, right = self.seen.trace.tensor(target), self.right.get(name)
            if not (got and right and numeric(got) and is_float(right.dtype)):
                continue
            if snr_db(device, self._laid_out(name, got.data, right.data), right.data) < thresholds.WORTH_RANKING_DB:
                return by_effect(losses, self.matching, self.original.proto, self.runtime)
        return losses

    @cached_property
    def right(self) -> dict[str, Tensor]:
        """The original's outputs in float64, from the derived model's draws, where the engine can give them."""
        return self._run(tensor_of, self._measure)

    def _measure(self, name: str, right: Tensor) -> None:
        matching = self.matching
        if matching.is_cut(name) and not (match := matching.matches[name]).is_missing:
            makers = filter(None, map(matching.pair.derived.graph.producers.get, (match.target, *match.copies)))
            if drift := distance_from(matching, name, right):
                self._on_the_way += [FromOriginal(node.name, drift) for node in makers]

    def _run(self, keep: Keep, see: Callable[[str, Tensor], None] = lambda name, tensor: None) -> dict[str, Tensor]:
        pair, matches = self.matching.pair, self.matching.matches

        def drawn(name: str) -> Tensor | None:
            known = name in matches and draws(pair.original.producers[name]) and not matches[name].doubt
            return self.matching.cut(name) if known else None

        steps = ideal_run(pair.device, pair.original, dict(pair.feeds), drawn, keep)
        given = {**pair.original.constants, **pair.feeds}
        made = {}
        for name, tensor in (item for _, results in steps for item in results.items()):
            see(name, tensor)
            if name in pair.outputs:
                made[name] = tensor
        return made | {name: pair.device.upload(given[name]) for name in pair.outputs if name in given}

    def in_derived_layout(self) -> dict[str, Array | None]:
        """By the derived model's names."""
        pair, laid = self.matching.pair, dict[str, Array | None]()
        for name, target in pair.outputs.items():
            match, right, shape = self.matching.matches.get(name), self.right.get(name), pair.derived.shape(target)
            if right is None or match is None:
                laid[target] = None
            elif match.view == AS_IT_IS or shape is None or math.prod(shape) != right.data.size:
                laid[target] = stacked(pair.device.xp, right.data)
            else:
                laid[target] = (right.data.swapaxes(0, 1) if match.view.order else right.data).reshape(shape)
        return laid

    def evidence(self, faulty: Collection[str]) -> Iterator[Evidence]:
        """`faulty` has the derived tensors whose difference is explained already."""
        for name, target in self.matching.pair.outputs.items():
            got, right = self.seen.trace.tensor(target), self.right.get(name)
            if got is None or right is None:
                continue
            behind = {out for node in self.matching.pair.derived.graph.upstream([target]) for out in node.writes}
            explained = not behind.isdisjoint(faulty)
            if self.original.proto and not explained and _kind(got.dtype) != _kind(right.dtype):
                headline = f'"{target}" holds {_kind(got.dtype)}, where {self.original.name} gives {_kind(right.dtype)}'
                yield Diagnosis("conversion", "error", self.subject.maker(target), headline, "Give it that type.")
            values = self._laid_out(name, got.data, right.data)
            if is_float(right.dtype) and numeric(got) and values.shape == right.data.shape and self.matching.pair.lossy:
                # A quantiser makes a number of NaN, and the regions have left those elements open.
                values = self.matching.pair.device.xp.where(right.data == right.data, values, math.nan)
            found = departure(reducer_for(self.matching.pair.device.xp), values, right.data)()
            if found:
                yield OutputReport(target, None, Distance(found.drift.max_abs, found.drift.snr_db, self.original.name))
            if explained or not holds_numbers(values) or not holds_numbers(right.data):
                continue
            if found is None:
                shapes = f"{list(values.shape)}, and {list(right.data.shape)} in {self.original.name}"
                why = f'"{target}" has the shape {shapes}. It depends on the values, so only the regions were compared.'
                yield Limit("outputs", list(self.subject.maker(target)), why)
            elif found.lost:
                yield from self._not_finite(target, found.lost)
            elif found.drift.snr_db < thresholds.CLOSE_DB:
                yield from self._far(name, target, values, right)
        yield from self._on_the_way

    def _laid_out(self, name: str, got: Array, right: Array) -> Array:
        match, derived = self.matching.matches.get(name), self.matching.pair.derived
        if match is None or not holds_numbers(got) or got.shape != derived.shape(match.target):
            return got
        return self.matching.without_gaps(name, match.view(derived.trace.device.xp, got), right)

    def _not_finite(self, target: str, count: int) -> Iterator[Diagnosis]:
        if (own := self.seen.departures.get(target)) and own.lost:  # The model's own precision finding says so.
            return
        origin = first_not_finite(
            self.subject.graph, self.seen.trace, target, self.matching.pair.derived.wiring.varying
        )
        headline = f'"{target}" has {count} NaN or infinite values where {self.original.name} has none'
        where = f"They arise at {title(origin)}. Look at its constants, or keep it in a wider type." if origin else ""
        yield Diagnosis("conversion", "error", (origin.name,) if origin else (), headline, where)

    def _far(self, name: str, target: str, got: Array, right: Tensor) -> Iterator[Evidence]:
        device, maker = self.matching.pair.device, self.subject.maker(target)
        both = device.xp.isfinite(got) & device.xp.isfinite(right.data)
        got, values = (device.xp.where(both, x.astype(np.float64), 0.0) for x in (got, right.data))
        distance, behind = snr_db(device, got, values), self._behind(name)
        losses = [loss for loss in self.losses if loss.tensor in behind]
        if losses and distance >= thresholds.NOTHING_KEPT_DB:
            yield from self._saturation(target, distance, behind) if distance < thresholds.SPOILT_DB else ()
            return
        figure = f'"{target}" agrees with {self.original.name} to only {distance:.1f} dB'
        if self._stability_db(name) < thresholds.CHAOTIC_DB if losses else self._is_rounding(name, target, distance):
            if distance < thresholds.CHAOTIC_DB:
                why = f"{figure}, but its own rounding moves the original as far. The regions carry the proof."
                yield Limit("outputs", list(maker), why)
            return
        decided = not is_float(right.dtype) or self._follows_a_decision(name)
        if not losses:
            why = f"{figure}, which rounding does not explain, though each region agrees."
            yield Limit("outputs", list(maker), why) if decided else Claim(Requirement("original", name, maker), why)
            return
        wiping = [loss for loss in losses if loss.is_telling and loss.snr_db < thresholds.NOTHING_KEPT_DB]
        if wiping or (not decided and _is_telling(got, values)):
            ranked = (loss for loss in self.losses_by_effect if loss.tensor in {x.tensor for x in wiping or losses})
            nodes = next(ranked).nodes
            headline = f'"{target}" keeps nothing of {self.original.name}: the two agree to {distance:.1f} dB'
            advice = f"Most is lost at {listed(list(map(title, nodes)))}. Keep that in the original's precision."
            yield Diagnosis("conversion", "error", tuple(dict.fromkeys(node.name for node in nodes)), headline, advice)
        else:
            why = "It follows a choice among near values" if decided else "It has too few values to judge that by"
            yield Limit("outputs", list(maker), f"{figure}. {why}, so set a budget.")

    def _saturation(self, target: str, distance: float, behind: Collection[str]) -> Iterator[Diagnosis]:
        shares = {loss.tensor: saturated_share(self.matching, loss) for loss in self.losses if loss.tensor in behind}
        if max(shares.values()) < thresholds.SATURATED_SHARE:
            return
        loss = dominant([loss for loss in self.losses_by_effect if loss.tensor in behind])
        if loss and (share := shares[loss.tensor]) >= thresholds.SATURATED_SHARE:
            headline = f'{listed(list(map(title, loss.nodes)))} saturates: {share:.0%} of "{loss.tensor}" is clipped'
            explanation = (
                f'Mainly for that reason, "{target}" agrees with {self.original.name} to only {distance:.1f} dB. '
                "Correct the scale and the zero point there, or calibrate on data like these inputs."
            )
            yield Diagnosis("conversion", "error", tuple(node.name for node in loss.nodes), headline, explanation)

    def _is_rounding(self, name: str, target: str, distance: float) -> bool:
        """As the derived model's drift shows it, or else as pushed runs of the original do."""
        own, least = self.seen.departures.get(target), distance + thresholds.UNEXPLAINED_DB
        return bool(own and own.drift.snr_db <= least) or self._stability_db(name) <= least

    def _behind(self, name: str) -> set[str]:
        nodes = self.matching.pair.original.upstream([name])
        return {name, *(tensor for node in nodes for tensor in node.reads)}

    def _follows_a_decision(self, name: str) -> bool:
        """An index that is chosen by value, as TopK's is, can select something else altogether after any loss."""
        pair, arrays = self.matching.pair, self.matching.pair.derived.trace.arrays

        def dtype_of(tensor: str) -> DType:
            return np.dtype(getattr(arrays.get(tensor), "dtype", bool))

        return any(
            Trait.DECIDES in traits_of(node)
            and pair.derived.wiring.carries_values(node)
            and is_float(dtype_of(node.inputs[0]))
            and any(dtype_of(tensor) in (np.int32, np.int64) for tensor in node.writes)
            for node in pair.derived.graph.upstream([pair.outputs[name]])
        )

    @cached_property
    def _pushed_runs(self) -> list[dict[str, Tensor]]:
        xp = self.matching.pair.device.xp
        return [self._run(partial(pushed, xp, np.random.default_rng(0), sign)) for sign in (1, -1)]

    def _stability_db(self, name: str) -> float:
        """How well the original agrees with itself when each of its roundings is pushed."""
        device, right = self.matching.pair.device, self.right[name].data
        return min(snr_db(device, run[name].data, right) if name in run else -math.inf for run in self._pushed_runs)
