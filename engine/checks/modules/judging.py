"""Each module from its own inputs: the engine goes on from the recorded value of every tensor that is tied."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.checks.modules.ties import Ties, form_of, glimpse
from nodewise.engine.checks.observe import Observation
from nodewise.engine.compare.comparison import Comparison, compare, told_apart
from nodewise.engine.formats.module_recording import Run
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.graph import DType, HostArray, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Tensor, holds_numbers, is_numbers
from nodewise.engine.ops.traits import Trait, draws, is_quantised, traits_of
from nodewise.engine.pairs.agreement import agreement, snr_db
from nodewise.engine.pairs.replay import Loss, Replay
from nodewise.engine.pairs.thresholds import RECOVERY_DB, TELLING_SIZE

FLOAT32_UNIT = 2.0**-24
# PyTorch's kernels have no stated bounds, and an exporter folds constants with kernels of its own. So in float32 every
# operand and result may be this many roundings off. A narrower type is accumulated in float32, and rounded once.
KERNEL_UNITS = 8
# Two float32 runs of a whole model agree plainly if each element is within this share of its size and the median's.
# That is 90 dB, where honest runs of deep models give 100 to 130 dB.
PLAIN_SHARE = 2.0**-15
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
        for name in [
            *(name for name in outputs if name not in self._seen.graph.producers),
            *self._seen.graph.producers,
        ]:
            if keys := [outputs[name]] if name in outputs else candidates.get(name):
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
        if not comparison.failed:
            return self._cut(name, key)
        found = Departure(name, key, comparison, region, snr_db(self._device, value.data, self._want(key)))
        if name not in self._ties.outputs and not self._matters(found):
            return None
        if any(map(is_quantised, region)):
            self.lossy.append(found)
        elif opened := next(filter(self._is_open, region), None):
            self.obstacles[name] = opened
        else:
            self.departures.append(self._explained(found, value.data))
        return self._cut(name, key) if value.data.shape == self._ties.forms[key][0] else None

    def _cut(self, name: str, key: str) -> None:
        self.cuts[name] = key
        self._replay.forget_after(name)

    def _is_open(self, node: Node) -> bool:
        """The specification leaves its result open, as among ties, on these very inputs."""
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
        if comparison.failed and (reason := unknown or (drawn if self._run.draws else None)):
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
        found = agreement(self._device, replay, name, want, value, self.loss(replay.region(name), key), 0)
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
        followers, is_idle = list(self._followers(found.name))[:MOST_FOLLOWERS], True
        for name in followers:
            without, with_it = self._distance(self._replay, name), self._distance(tied, name)
            if with_it > without + RECOVERY_DB:
                return True
            if without > with_it + RECOVERY_DB:
                return False
            value = self._replay.value(name)
            is_telling = value and holds_numbers(value.data) and len(np.unique(glimpse(value.data))) >= TELLING_SIZE
            key = self._nearest(value.data, self._keys[name]) if value and is_telling else None
            is_idle &= (
                key is not None and with_it <= without + IDLE_DB and not self.agreement(self._replay, name, key).failed
            )
        self.harmless += [found] * (is_idle and bool(followers))
        return not is_idle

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
