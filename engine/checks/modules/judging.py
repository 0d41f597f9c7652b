"""Each module from its own inputs: the engine goes on from the recorded value of every tensor that is tied."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.checks.modules.ties import Ties, form_of, glimpse
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.diagnosis import Difference
from nodewise.engine.compare.comparison import Comparison, compare, told_apart
from nodewise.engine.formats.module_recording import Run
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.graph import DType, HostArray, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers, is_numbers
from nodewise.engine.ops.traits import Trait, draws, is_quantised, traits_of
from nodewise.engine.pairs.agreement import agreement, snr_db
from nodewise.engine.pairs.replay import Loss, Replay
from nodewise.engine.pairs.thresholds import CONCLUSIVE_DB, LOSSY_LIKENESS_DB, RECOVERY_DB, TELLING_SIZE

FLOAT32_UNIT = 2.0**-24
# PyTorch's kernels have no stated bounds, and an exporter folds constants with kernels of its own. So in float32 every
# operand and result may be this many roundings off. A narrower type is accumulated in float32, and rounded once.
KERNEL_UNITS = 8
# Two float32 runs of a whole model agree plainly if each element is within this share of its size and the median's.
# That is 90 dB, where honest runs of deep models give 100 to 130 dB.
PLAIN_SHARE = 2.0**-15
LOOSE_SHARE = 0.1
MOST_FOLLOWERS = 3
IDLE_DB = 0.5  # What follows may come this much nearer by chance.


@dataclass(frozen=True)
class Departure:
    """A tensor of the graph that is not what the module gave, from the same inputs."""

    name: str
    key: str
    comparison: Comparison
    region: list[Node]
    snr_db: float
    lacks: str | None = None  # A recorded tensor that the graph does not compute, and which explains the difference.


def loose_rows(xp: ArrayModule, spread: Array, values: Array) -> Array:
    """Those that rounding alone decides. A position that a mask hides whole attends to whatever rounding leaves."""
    size = math.sqrt((finite(xp, values.astype(np.float64)) ** 2).mean().item())
    marked = spread > LOOSE_SHARE * size
    return xp.broadcast_to(marked.any(axis=-1, keepdims=True), marked.shape) if marked.ndim > 1 else marked


class Judging:
    def __init__(self, run: Run, tensor: Callable[[str], HostArray], seen: Observation, ties: Ties) -> None:
        self._run, self._recorded, self._seen, self._ties = run, tensor, seen, ties
        self._device, self._wiring = seen.trace.device, ties.wiring
        self.cuts: dict[str, str] = {}  # From the graph's names to the recording's keys.
        self._replay = self._replay_with(self.cuts)
        self.departures: list[Departure] = []
        self.lossy: list[Departure] = []  # Where the graph is quantised.
        self.obstacles: dict[str, Node] = {}  # Tensors with no one right value, each with the node that is the reason.
        self.harmless: list[Departure] = []  # Differences on which nothing depends, on these inputs.
        self.plain: set[str] = set()
        self.tied: dict[str, Node] = {}  # Positions that differ only in the choice among equal values.
        self.narrowed: list[Departure] = []  # Where the graph computes in a narrower float than the module.

    def recorded(self, name: str, key: str) -> Tensor:
        """With the type that `name` has in the graph, and the module's digits."""
        tensor, own = self._device.upload(self._recorded(key)), self._seen.trace.tensor(name)
        if own is None or not holds_numbers(own.data) or own.dtype == tensor.dtype:
            return tensor
        return Tensor(tensor.data.astype(np.float64 if is_float(own.dtype) else own.data.dtype), own.dtype)

    def _replay_with(self, cuts: Mapping[str, str]) -> Replay:
        def cut(name: str) -> Tensor:
            return self.recorded(name, cuts[name])

        return Replay(self._device, self._wiring, self._seen.sample, cuts.__contains__, cut)

    def _want(self, key: str) -> Array:
        return self._device.upload(self._recorded(key)).data

    def judge(self) -> None:
        candidates, outputs = self._ties.candidates, self._ties.outputs
        for name, key in self._ties.draws():
            self._cut(name, key)
        for name in [
            *(name for name in outputs if name not in self._seen.graph.producers),
            *self._seen.graph.producers,
        ]:
            if name not in self.cuts and (keys := [outputs[name]] if name in outputs else candidates.get(name)):
                self._judge(name, keys)

    def _judge(self, name: str, keys: Sequence[str]) -> None:
        traced = self._seen.trace.arrays.get(name)
        if is_numbers(traced) and self._is_plain(name, traced, key := self._nearest(traced, keys)):
            self.plain.add(name)
            return self._cut(name, key)
        region, value = self._replay.region(name), self._replay.value(name)
        if value is None or not holds_numbers(value.data) or any(map(draws, region)):
            return self._cannot_compute(name, self._nearest(traced, keys) if is_numbers(traced) else keys[0], region)
        key = self._nearest(value.data, keys)
        comparison = self.agreement(self._replay, name, key)
        found = Departure(name, key, comparison, region, snr_db(self._device, value.data, self._want(key)))
        if not comparison.failed:
            if self.loss(region, key).unit > max(self.loss((), key).unit, KERNEL_UNITS * FLOAT32_UNIT):
                got = self._seen.trace.tensor(name) or value
                self._note_narrowing(replace(found, snr_db=snr_db(self._device, got.data, self._want(key))))
            return self._cut(name, key)
        if name not in self._ties.outputs and not self._matters(found):
            return None
        if any(map(is_quantised, region)):
            self.lossy.append(found)
        elif tied := self._tied_at(name, key):
            self.tied[name] = tied
        elif opened := next(filter(self._is_open, region), None):
            self.obstacles[name] = opened
        else:
            self.departures.append(self._explained(found, value.data))
        return self._cut(name, key) if value.data.shape == self._ties.forms[key][0] else None

    def _note_narrowing(self, found: Departure) -> None:
        arrays = self._seen.trace.arrays
        casts = [n for n in found.region if n.op == "Cast" and n in self._ties.origins and n.outputs[0] in arrays]
        narrow = [n for n in casts if is_float(kind := arrays[n.outputs[0]].dtype) and kind.itemsize < 4]
        if not (narrow and self._has_stray_casts):
            self.narrowed.append(found)
            return
        detail = f"the graph rounds to {arrays[narrow[0].outputs[0]].dtype}, and the module does not"
        self.departures.append(replace(found, comparison=replace(found.comparison, detail=detail), region=narrow))

    def _cut(self, name: str, key: str) -> None:
        self.cuts[name] = key
        self._replay.forget_after(name)

    def _tied_at(self, name: str, key: str) -> Node | None:
        recorded = self._recorded(key)
        return Difference(self._seen, self._seen.sample, name, recorded, np.ones(recorded.shape, bool), ()).tied_at()

    def _is_open(self, node: Node) -> bool:
        """Its result is open on these very inputs. Among equal values, PyTorch's topk may take any."""
        if node.op == "TopK" and (best := self._replay.value(node.outputs[0])):
            scores, axis = self._replay.operand(node.inputs[0]), node.attributes.get("axis", -1)
            last = best.data.take([-1], axis)
            is_last_tied = scores is not None and ((scores.data == last).sum(axis) > 1).any()
            return bool(is_last_tied or (self._device.xp.diff(best.data, axis=axis) == 0).any())
        decides = Trait.DECIDES in traits_of(node) and self._seen.judgements[node].status == "ambiguous"
        return decides and self._replay.is_open(node)

    def _cannot_compute(self, name: str, key: str, region: list[Node]) -> None:
        drawn = next((node for node in region if self._seen.judgements[node].status == "random"), None)
        traced, is_output = self._seen.trace.tensor(name), name in self._ties.outputs
        if traced is None or not holds_numbers(traced.data):
            self.obstacles |= dict.fromkeys([name] * bool(region), *region[-1:])
            return
        value = None if drawn else self._replay.value(name)
        comparison = (
            self.agreement(self._replay, name, key) if value else compare(self._device.xp, traced.data, self._want(key))
        )
        unknown = next((node for node in region if self._seen.judgements[node].status == "unchecked"), None)
        if comparison.failed and (reason := unknown or (drawn if self._run.is_random else None)):
            self.obstacles[name] = reason
        elif comparison.failed and (drawn or is_output):
            distance = snr_db(self._device, traced.data, self._want(key))
            self.departures.append(Departure(name, key, comparison, region, distance))
        elif comparison.failed:
            return
        if traced.data.shape == self._ties.forms[key][0]:
            self._cut(name, key)

    def _nearest(self, values: Array, keys: Sequence[str]) -> str:
        """Among those that are no nearer than others, the first that no tensor has taken yet."""
        if len(keys) == 1:
            return keys[0]
        scores, taken = {key: self._ties.likeness(values, key) for key in keys}, set(self.cuts.values())
        best = max(scores.values())
        near = [key for key in keys if scores[key] >= (best if best > RECOVERY_DB else -math.inf)]
        return self._last_made([key for key in near if key not in taken] or near)

    def _last_made(self, keys: Sequence[str]) -> str:
        """The first, or what was made of it next: a folded normalisation gives its result, and not the product's."""
        chosen, calls = keys[0], self._run.calls
        for key in keys[1:]:
            if key in self._run.makers and chosen in calls[self._run.makers[key]].inputs:
                chosen = key if "Norm" in calls[self._run.makers[key]].kind else chosen
        return chosen

    def _is_plain(self, name: str, traced: Array, key: str) -> bool:
        """Whether onnxruntime's own run is so near the module's that no tolerance needs to be measured."""
        xp, want = self._device.xp, self._want(key)
        got = self._device.upload(traced).data
        if got.shape != want.shape:
            return False
        if not (is_float(got.dtype) and is_float(want.dtype)):
            return not compare(xp, got, want).failed
        sizes = abs(self._ties.glimpses[key])
        median = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
        if median > 1 / PLAIN_SHARE and sizes.min() < 1:  # A mask's huge values must not excuse the others.
            median = 0.0
        return not compare(
            xp, got, want, lambda box: PLAIN_SHARE * abs(finite(xp, want[box])), PLAIN_SHARE * median
        ).failed

    @cached_property
    def _has_stray_casts(self) -> bool:
        """A model that is narrow on purpose keeps some weight or input so. A cast alone is code that differs."""
        graph = self._seen.graph
        weights = [
            weight for name in (*graph.constants, *graph.producers) if (weight := graph.stored(name)) is not None
        ]
        types = [array.dtype for array in (*weights, *self._seen.sample.values()) if is_float(array.dtype)]
        return (
            bool(types)
            and all(precision_of(kind).unit <= FLOAT32_UNIT for kind in types)
            and any(weight.size > 1 and is_float(weight.dtype) for weight in weights)
        )

    def loss(self, region: Sequence[Node], key: str) -> Loss:
        """The narrowest type in which either side computes this part."""
        arrays, calls = self._seen.trace.arrays, self._run.calls
        types = {getattr(arrays.get(name), "dtype", None) for node in region for name in (*node.reads, *node.writes)}
        stored = (self._seen.graph.stored(name) for node in region for name in node.reads)
        types |= {weight.dtype for weight in stored if weight is not None}
        types.add(np.dtype(calls[self._run.makers.get(key, 0)].narrowest))
        types.add(self._recorded(key).dtype)
        narrow: DType = max(
            (kind for kind in (np.dtype(np.float64), *types) if kind is not None and is_float(kind)),
            key=lambda kind: precision_of(kind).unit,
        )
        unit, floor = precision_of(narrow).unit, precision_of(narrow).floor
        return Loss(unit if unit > FLOAT32_UNIT else KERNEL_UNITS * unit, floor)

    def agreement(self, replay: Replay, name: str, key: str) -> Comparison:
        value, want = replay.value(name), self._want(key)
        assert value is not None
        if value.data.shape != want.shape:
            return compare(self._device.xp, value.data, want)
        loss = self.loss(region := replay.region(name), key)
        found = agreement(self._device, replay, name, want, value, loss, 0)
        if found.failed and is_float(value.dtype) and any(node.op == "Softmax" for node in region):
            xp, pushed = self._device.xp, replay.pushed_values(name, loss)
            spread = functools.reduce(xp.maximum, (abs(other - value.data) for other in pushed), xp.zeros(want.shape))
            if (is_loose := loose_rows(xp, spread, want)).any() and not is_loose.all():
                found = agreement(self._device, replay, name, xp.where(is_loose, value.data, want), value, loss, 0)
        if not found.failed:
            return found
        at = tuple(found.error.at)
        got, right = told_apart(value.data[at].item(), want[at].item())
        off = found.detail.partition(";")[0]
        return Comparison(found.error, f"{off}; the worst, at {list(at)}, is {got} where the module gives {right}")

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        return self._ties.candidates | {name: [key] for name, key in self._ties.outputs.items()}

    def _followers(self, name: str) -> Iterator[str]:
        after = self._wiring.after([name], self._keys.__contains__)
        return (later for node in after for later in node.writes if later in self._keys)

    def _distance(self, replay: Replay, name: str) -> float:
        value = replay.value(name)
        if value is None or not holds_numbers(value.data):
            return -math.inf
        return snr_db(self._device, value.data, self._want(self._nearest(value.data, self._keys[name])))

    def _matters(self, found: Departure) -> bool:
        """A tie is only a guess. It is given up if what follows is the module's without it.

        Few distinct values, as behind an ArgMax, may hide a difference, so they do not count as that.
        """
        tied = self._replay_with({**self.cuts, found.name: found.key})
        followers, is_idle, all_tell = list(self._followers(found.name))[:MOST_FOLLOWERS], True, True
        for name in followers:
            without, with_it = self._distance(self._replay, name), self._distance(tied, name)
            if abs(with_it - without) > RECOVERY_DB:
                return with_it > without
            value = self._replay.value(name)
            if not (value and holds_numbers(value.data) and len(np.unique(glimpse(value.data))) >= TELLING_SIZE):
                is_idle = all_tell = False
            elif is_idle:
                agrees = not self.agreement(self._replay, name, self._nearest(value.data, self._keys[name])).failed
                is_idle = agrees and without >= CONCLUSIVE_DB and with_it <= without + IDLE_DB
        self.harmless += [found] * (is_idle and bool(followers))
        # If both ways are wrong, only a likely partner is blamed. Otherwise the difference shows again in what follows.
        return not is_idle and (found.snr_db >= LOSSY_LIKENESS_DB or not all_tell)

    def _explained(self, found: Departure, value: Array) -> Departure:
        """The graph may be right as far as it goes, and lack a step that the module takes before or after it."""
        if self._ties.forms[found.key][0] != value.shape:
            return found
        taken, order = set(self.cuts.values()), list(self._ties.forms)
        earlier = [key for key in order[: order.index(found.key)] if key not in taken][-2 * MOST_FOLLOWERS :]
        for key in earlier:
            is_last_step = self._ties.likeness(value, key) > found.snr_db + RECOVERY_DB
            if is_last_step and not self.agreement(self._replay, found.name, key).failed:
                return replace(found, lacks=found.key)
        known = self.cuts.keys() | self._seen.sample.keys()
        for leaf in dict.fromkeys(name for node in found.region for name in node.reads if name in known):
            for key in earlier:
                if self._ties.forms[key] == form_of(self._seen.trace.arrays[leaf]):
                    replay = self._replay_with({**self.cuts, leaf: key})
                    if replay.value(found.name) and not self.agreement(replay, found.name, found.key).failed:
                        readers = [node for node in found.region if leaf in node.reads]
                        return replace(found, lacks=key, region=readers)
        return found
