"""Holding one tensor to its region, with the rounding that the runtime is allowed."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from nodewise.engine.checks.regions.noise import rounded_runs
from nodewise.engine.compare.comparison import AGREEMENT, Comparison, compare
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.deployment import FloatFormat
from nodewise.engine.interpret.choices import left_open, open_elements
from nodewise.engine.interpret.evaluate import has_body
from nodewise.engine.interpret.perturb import Keep, finite, smoothed
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import DType, Graph, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Tensor, holds_numbers
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import draws, is_product, is_quantised, operator_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import agreement, snr_db
from nodewise.engine.pairs.pair import Doubt
from nodewise.engine.pairs.replay import Loss, Replay
from nodewise.engine.runtimes.trace import Trace

HALVES: dict[FloatFormat, DType] = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
# How many nodes back a fused kernel is supposed to begin. A layer normalisation, written out, is 9 deep.
FUSION_DEPTHS = (1, 3, 9)
# In a narrow float, a longer region's tolerance could hide a fault. But a fault is as far from the longer region's
# result as from the node's own, whereas a fused kernel is nearer to it, since it has skipped a rounding.
FUSED_GAIN_DB = 0.5
# Real kernels come within 3 dB of the noise of a rounded run. One that truncates has 6 dB more, and a second rounding
# of each result 3 dB. Beyond this there is no verdict, and beyond UNEXPLAINED_DB a fault, if it shows in that share.
NOISE_DB, FAULTY_SHARE = 12.0, 0.1
# So many nodes behind a tensor that a file holds in a narrow type may have been computed in that type too.
LAST_LAYER = 12
LARGEST_GROUP = 1024  # A larger size stands for a whole row, in which one value rarely holds all the power.


@dataclass(frozen=True)
class Held:
    """What came of holding one tensor to its region."""

    name: str
    nodes: Sequence[Node]
    comparison: Comparison = AGREEMENT
    doubt: Doubt | None = None
    snr_db: float = 0.0
    is_noisy: bool = False  # The doubt is that it is farther off than real rounding leaves it.

    @property
    def passed(self) -> bool:
        return not (self.doubt or self.comparison.failed)


@dataclass
class Regions:
    graph: Graph
    trace: Trace

    @cached_property
    def _feeds(self) -> dict[str, Array]:
        given = (port.name for port in self.graph.inputs if port.name in self.trace.arrays)
        return {name: self.trace.on_host(name) for name in given}

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.graph, self._feeds)

    def is_shown(self, name: str) -> bool:
        return name in self.graph.producers and name in self.trace.arrays

    def _replay(self, skipped: Container[str] = ()) -> Replay:
        def is_cut(name: str) -> bool:
            return self.is_shown(name) and name not in skipped

        return Replay(self.trace.device, self.wiring, self._feeds, is_cut, self.trace.tensor)

    @cached_property
    def between_shown(self) -> Replay:
        return self._replay()

    def loss(self, nodes: Sequence[Node]) -> Loss:
        """A runtime may hand over a rounded copy of a half-precision tensor, and go on from the unrounded one."""
        arithmetic, arrays = self.trace.arithmetic, self.trace.arrays
        read = {getattr(arrays.get(name), "dtype", None) for node in nodes for name in node.reads}
        near = [name for node in nodes[-1:] for name in node.writes]
        near += _read_by(nodes) if arithmetic.narrowed and self._length(nodes) <= LAST_LAYER else ()
        used = {arithmetic.precision, *map(arithmetic.narrowed.get, near)}
        halves = [dtype for name, dtype in HALVES.items() if name in used or dtype in read]
        narrow = max(map(precision_of, halves), key=lambda precision: precision.unit, default=None)
        unit = narrow.unit if narrow else arithmetic.narrow_unit * any(map(is_product, nodes))
        unit = max(unit, self._quantising_unit(nodes))
        return Loss(unit, (2 * narrow.floor if narrow else 0.0) + sum(map(self._offset_rounding, nodes)))

    def _quantising_unit(self, nodes: Sequence[Node]) -> float:
        """A step is 1/127 of a group's largest value, which is at most sqrt(group) times their root mean square."""
        group = min(self.trace.arithmetic.quantised_group, LARGEST_GROUP)
        if not (group and has_compressed_product(self.graph, nodes)):
            return 0.0
        return math.sqrt(group * thresholds.ROUNDING_POWER) / 127

    def _offset_rounding(self, node: Node) -> float:
        """A compiler turns (x - zero) * scale into x * scale - zero * scale, which rounds at the size of its terms."""
        if operator_of(node) != "DequantizeLinear" or len(node.reads) < 3:
            return 0.0
        scale, zero = map(self.between_shown.operand, node.inputs[1:])
        if not (scale and zero and scale.data.size and zero.data.size):
            return 0.0
        offset = abs(finite(self.trace.device.xp, scale.data)).max().item() * abs(zero.data.astype(float)).max().item()
        return float(2 * ARITHMETIC * precision_of(np.dtype(np.float32)).unit * offset)

    def tolerance(self, name: str) -> Array | None:
        """For each element of a float tensor, how far the arithmetic alone can move it."""
        replay, xp = self.between_shown, self.trace.device.xp
        if (want := replay.value(name)) is None or not (holds_numbers(want.data) and is_float(want.dtype)):
            return None
        loss, sizes = self.loss(replay.region(name)), abs(finite(xp, want.data))
        spread = sizes * loss.unit + loss.floor
        with np.errstate(all="ignore"):
            for other in replay.pushed_values(name, loss):
                spread = xp.maximum(spread, finite(xp, abs(other - want.data)))
        return thresholds.MARGIN * smoothed(xp, spread, sizes)

    def held(self, name: str, replay: Replay | None = None) -> Held:
        replay, device, xp = replay or self.between_shown, self.trace.device, self.trace.device.xp
        nodes, want, got = replay.region(name), replay.value(name), self.trace.tensor(name)
        if want is None or got is None:
            return Held(name, nodes, doubt="unsupported")
        if not (holds_numbers(want.data) and holds_numbers(got.data)) or got.data.shape != want.data.shape:
            is_drawn = any(map(draws, nodes[:-1]))  # A draw may decide a length.
            return Held(name, nodes, doubt="open") if is_drawn else Held(name, nodes, compare(xp, got.data, want.data))
        # A quantised kernel may round differently on its way, and so land on the next step.
        steps = int(is_quantised(nodes[-1]) and want.dtype.itemsize <= 2)
        loss, values = self.loss(nodes), self._within_range(name, got.data, want)
        agrees = partial(agreement, device, replay, name, want=want, loss=loss, steps=steps)
        comparison = agrees(values)
        if comparison.failed and any(map(replay.is_open, nodes)):
            if (is_open := self._open_elements(replay, name, want)).all():
                return Held(name, nodes, doubt="open")
            comparison = agrees(values := xp.where(is_open, want.data, values))
        doubt = None if comparison.failed else self._doubt(replay, name, values, want, loss)
        held = Held(name, nodes, comparison, doubt, snr_db(device, values, want.data))
        if comparison.failed or not (loss.unit and is_float(want.dtype)) or self._length(nodes) < 2:
            return held
        return self._held_to_noise(held, replay, values, want.data, loss)

    def _length(self, nodes: Sequence[Node]) -> int:
        return sum(map(self.wiring.carries_values, nodes))

    def _held_to_noise(self, held: Held, replay: Replay, got: Array, right: Array, loss: Loss) -> Held:
        """What is within a region's tolerance must also be about as near as the region is when really rounded."""
        device, xp, noisiest_db = self.trace.device, self.trace.device.xp, -20 * math.log10(loss.unit)
        known = xp.isfinite(got) & xp.isfinite(right)  # The tolerance has had the last word on the others.
        got, right = (xp.where(known, values, 0.0) for values in (got, right))
        own_db, measured = snr_db(device, got, right), False
        if own_db >= noisiest_db - NOISE_DB:
            return held
        for run in rounded_runs(replay.as_region(held.name), loss):
            if run.shape == right.shape:
                noisiest_db, measured = min(noisiest_db, snr_db(device, xp.where(known, run, 0.0), right)), True
            if own_db >= noisiest_db - NOISE_DB:
                return held
        gap_db = noisiest_db - own_db
        # One value on a threshold can make all that noise, so a fault has to show in more than a few.
        rms = math.sqrt(xp.mean(xp.square(right.astype(np.float64))).item()) * 10 ** (-noisiest_db / 20)
        far = abs(got - right) > rms * 10 ** (NOISE_DB / 20)
        if not measured or gap_db <= thresholds.UNEXPLAINED_DB or far.mean().item() < FAULTY_SHARE:
            return replace(held, doubt=held.doubt or "tolerance", is_noisy=measured)
        error = replace(compare(xp, got, right).error, ratio=10 ** ((gap_db - thresholds.UNEXPLAINED_DB) / 20))
        detail = (
            f"the values agree with the right ones to only {own_db:.1f} dB, where rounding leaves {noisiest_db:.1f} dB"
        )
        return replace(held, comparison=Comparison(error, detail), doubt=None)

    def _within_range(self, name: str, got: Array, want: Tensor) -> Array:
        """What outgrows the narrow float, as a mask of -3e38 does, is rightly infinite or the largest there is."""
        arithmetic = self.trace.arithmetic
        if (half := HALVES.get(arithmetic.narrowed.get(name, arithmetic.precision))) is None or not is_float(
            want.dtype
        ):
            return got
        xp, narrow = self.trace.device.xp, precision_of(half)
        limit, right = np.float64(narrow.largest * (1 - 2 * narrow.unit)), want.data
        beyond = ((right >= limit) & (got >= limit)) | ((right <= -limit) & (got <= -limit))
        return xp.where(beyond, right, got) if beyond.any() else got

    def _open_elements(self, replay: Replay, name: str, want: Tensor) -> Array:
        xp, region = self.trace.device.xp, replay.as_region(name)

        def run(keep: Keep) -> dict[str, Array]:
            found = region.run(keep, lambda node, _: tensor_of if has_body(node) else keep)
            return {} if found is None else {name: found}

        found = open_elements(xp, run, partial(left_open, xp)).get(name)
        return found if found is not None and found.shape == want.data.shape else xp.ones(want.data.shape, dtype=bool)

    def _doubt(self, replay: Replay, name: str, got: Array, want: Tensor, loss: Loss) -> Doubt | None:
        """An agreement is no evidence if there was no number to compare, or if zeros would have agreed too."""
        device, right = self.trace.device, want.data
        if not is_float(want.dtype) or not right.size:
            return None
        if (right != right).all():
            return "not_finite" if len(replay.region(name)) > 1 else None
        gap = reducer_for(device.xp).gap(got, right)()
        if gap.noise <= gap.signal * 10 ** (-thresholds.CONCLUSIVE_DB / 10):
            return None
        inputs = (tensor.data for tensor in replay.as_region(name).inputs() if is_float(tensor.dtype))
        largest = max((abs(finite(device.xp, x)).max().item() for x in inputs if x.size), default=0.0)
        rounding = max(precision_of(want.dtype).unit, loss.unit) * largest + loss.floor
        if gap.signal < gap.noise and gap.max_abs <= thresholds.CANCELLED_UNITS * rounding:  # It has cancelled.
            return None
        zeros = device.xp.where(device.xp.isfinite(right), 0.0, right)
        return None if agreement(device, replay, name, zeros, want, loss, 0).failed else "tolerance"

    def as_fused(self, failed: Held, wrong: Container[Node]) -> Held:
        """A runtime that compiles may compute a tensor from earlier ones, beside the copies that it was asked for."""
        producers, skipped, edge = self.graph.producers, set[str](), failed.nodes
        if (narrowed := self.trace.arithmetic.narrowed).keys() & set(_read_by(failed.nodes)):
            # Only the file's copies may have been rounded, and then the whole way must be right in the wide type.
            longer = self.held(failed.name, self._replay(narrowed))
            if longer.passed and not self.loss(longer.nodes).unit:
                return replace(longer, nodes=failed.nodes)
        for depth in range(1, FUSION_DEPTHS[-1] + 1):
            reads = {name for node in edge for name in node.reads if self.is_shown(name)} - skipped
            reads = {name for name in reads if producers[name] not in wrong}
            skipped |= reads
            edge = [node for name in reads for node in self.between_shown.region(name)]
            if reads and (depth in FUSION_DEPTHS or not any(map(self.is_shown, _read_by(edge)))):
                longer = self.held(failed.name, self._replay(skipped))
                is_nearer = longer.snr_db >= failed.snr_db + FUSED_GAIN_DB
                if longer.passed and (is_nearer or not self.loss(longer.nodes).unit):
                    return replace(longer, nodes=failed.nodes)
        return failed


def has_compressed_product(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether there is a matrix product among them, and a matrix of weights in 8 bits or fewer."""
    weights = (graph.stored(name) for name in _read_by(nodes))
    is_compressed = any(
        isinstance(w, np.ndarray) and w.ndim > 1 and w.itemsize == 1 and w.dtype != bool for w in weights
    )
    return is_compressed and any(is_product(node) and "Conv" not in node.op for node in nodes)


def _read_by(nodes: Sequence[Node]) -> Iterator[str]:
    return (name for node in nodes for name in node.reads)
