"""The original's tensors, recomputed from the derived model's values, and how far rounding can move them."""

import heapq
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import Intercept, evaluate, has_body
from nodewise.engine.interpret.perturb import Keep, finite, moved, pushed, rounds
from nodewise.engine.interpret.walk import Inputs, Misfit
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import HostArray, Node, Shape
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers
from nodewise.engine.ops.bounds import on_cuda
from nodewise.engine.ops.registry import Result, WhereNotFinite, tensor_of
from nodewise.engine.ops.traits import bodies_of, draws, nodes_inside
from nodewise.engine.pairs.region import Region, in_turn

# Each draw comes with both signs, so that a value on a threshold is seen on either side of it.
DRAWS = (1, -1, 2, -2, 3, -3)
# Equal values round alike, so over a flat area the errors of a sum add up. This last draw really rounds the operands.
REALLY_ROUNDED = 4
WHOLE_BOUND = 1.0  # A region is short, so each sum in it is pushed by all of its bound.
KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Loss:
    """The narrower float that a derived region computes in."""

    unit: float = 0.0  # Its unit roundoff.
    floor: float = 0.0
    in_kernels: bool = True  # Otherwise only the region's inputs and weights are in that float.
    cuda: bool = False  # Each result is pushed by the bound of the CUDA provider's kernel.

    @property
    def kernel_unit(self) -> float:
        return self.unit * self.in_kernels

    def pushed(self, xp: ArrayModule, chance: tuple[np.random.Generator, int], result: Result) -> Tensor:
        return pushed(xp, *chance, on_cuda(result) if self.cuda else result, WHOLE_BOUND, self.kernel_unit)

    def __bool__(self) -> bool:
        return self != EXACT


EXACT = Loss()
Outputs = Sequence[Tensor | None]


def numeric(tensor: Tensor | None) -> bool:
    return tensor is not None and holds_numbers(tensor.data)


def _chance(name: str, draw: int) -> tuple[np.random.Generator, int]:
    """A tensor is pushed the same way whenever it is computed for the same draw."""
    return np.random.default_rng([abs(draw), zlib.crc32(name.encode())]), 1 if draw > 0 else -1


def _narrowed(xp: ArrayModule, chance: tuple[np.random.Generator, int], tensor: Tensor, loss: Loss) -> Tensor:
    if not rounds(xp, tensor):
        return tensor
    size = abs(finite(xp, tensor.data.astype(np.float64)))
    return moved(xp, *chance, tensor, size * loss.unit + (size > 0) * loss.floor)


def _really_rounded(xp: ArrayModule, tensor: Tensor, loss: Loss) -> Tensor:
    if not rounds(xp, tensor):
        return tensor
    fraction, exponent = xp.frexp(tensor.data.astype(np.float64))
    return Tensor(xp.ldexp(xp.rint(fraction / loss.unit) * loss.unit, exponent), tensor.dtype)


def _stored_in_bodies(node: Node) -> Iterator[str]:
    for body in bodies_of(node):
        yield from body.graph.constants
        yield from (inner.outputs[0] for inner in body.graph.nodes if inner.op == "Constant")


def _is_settled(xp: ArrayModule, result: Result) -> bool:
    """True only where it is plain that the result is the one right answer."""
    if not isinstance(result.latitude, WhereNotFinite):
        return result.latitude is None and result.support is None
    with np.errstate(all="ignore"):
        return result.support is None and math.isfinite(xp.vdot(result.value, result.value).item())


class Replay:
    """`cut` gives the derived model's value for a matched tensor. Everything else is computed on demand."""

    def __init__(
        self,
        device: Device,
        wiring: Wiring,
        feeds: Mapping[str, HostArray],
        is_cut: Callable[[str], bool],
        cut: Callable[[str], Tensor | None],
        intercept: Intercept | None = None,
    ) -> None:
        self._device, self.wiring, self._graph = device, wiring, wiring.graph
        self._is_cut, self._cut, self._feeds, self._intercept = is_cut, cut, feeds, intercept
        self._given = {**wiring.graph.constants, **feeds}
        self._results: dict[Node, list[Result]] = {}  # Of the exact run, for the nodes that it computed whole.
        self._runs: dict[tuple[Loss, int], dict[Node, Outputs]] = {}
        self._exact = self._runs.setdefault((EXACT, 0), {})
        self._bytes: Counter[Node] = Counter()
        self._held = 0
        self._settled: set[Node] = set()  # Those that were seen to have one right result.
        self._expiries: list[tuple[int, int]] = []  # A heap of places: that of a node's last reader, and its own.

    def value(self, name: str) -> Tensor | None:
        """Computed from the cuts before it, whether or not it is one itself. None if the engine cannot."""
        return self._value(name, EXACT, 0)

    def pushed_values(self, name: str, loss: Loss) -> Iterator[Array]:
        """The tensor in each of a few runs in which every rounding is pushed to its bound."""
        ideal = self.value(name)
        assert ideal is not None
        for draw in (*DRAWS, REALLY_ROUNDED) if loss.unit else DRAWS:
            other = self._value(name, loss, draw)
            if other is not None and other.data.shape == ideal.data.shape:
                yield other.data

    def operand(self, name: str) -> Tensor | None:
        """As a node reads it: a cut has the derived model's value."""
        return self.value(name) if self._is_computed(name) else self._leaf(name, EXACT, 0)

    def push(self, node: Node, result: Result) -> Tensor:
        """The node's first result, as the first pushed run moves it."""
        return pushed(self._device.xp, *_chance(node.outputs[0], DRAWS[0]), result, WHOLE_BOUND)

    def pushed_at(self, node: Node, shape: Shape, index: tuple[Array, ...]) -> Tensor | None:
        """Some elements of a node's first output in a pushed run, if that has this shape."""
        xp, results = self._device.xp, self._results.get(node)
        if not results:
            whole = self._value(node.outputs[0], EXACT, DRAWS[0])
            return Tensor(whole.data[index], whole.dtype) if whole and whole.data.shape == shape else None
        value, bound, dtype = results[0].value, results[0].bound, results[0].dtype
        if value.shape != shape or not holds_numbers(value):
            return None
        some = bound and (lambda precision: xp.broadcast_to(xp.asarray(bound(precision)), shape)[index])
        return self.push(node, Result(value[index], some, dtype))

    def region(self, name: str) -> list[Node]:
        """The nodes between the cuts and this tensor, producers first."""
        return self.wiring.before(name, self._is_cut)

    def as_region(self, name: str) -> Region:
        leaf = partial(self._leaf, loss=EXACT, draw=0)
        return Region(self._device, self.region(name), name, leaf, self.wiring.varying, self._intercept)

    def with_intercept(self, intercept: Intercept) -> "Replay":
        return Replay(self._device, self.wiring, self._feeds, self._is_cut, self._cut, intercept)

    def results(self, node: Node) -> list[Result]:
        """Empty if the engine cannot compute it."""
        return self._whole(node) if self.value(node.writes[0]) else []

    def result(self, name: str) -> Result | None:
        """The same as `value`, with the bound of the last node alone."""
        node = self._graph.producers.get(name)
        return self._whole(node)[node.outputs.index(name)] if node and self.value(name) else None

    def is_open(self, node: Node) -> bool:
        """Whether a node has no one right result that the engine knows."""
        if node in self._settled:
            return False
        results = self._whole(node)
        return not results or any(r.support or any(not free.quiet for free in r.latitudes()) for r in results)

    def forget_after(self, name: str) -> None:
        """Called when a tensor becomes a cut, since what was computed from it no longer holds."""
        producers = self._graph.producers
        for node in self.wiring.after([name], lambda later: producers[later] not in self._bytes):
            self._forget(node)
            self._settled.discard(node)
        if name in producers and producers[name] in self._bytes:
            self._expire(producers[name])

    def _whole(self, node: Node) -> list[Result]:
        if node not in self._results:
            return self._evaluated(node, list(map(self.operand, node.inputs)))
        return self._results[node]

    def _is_computed(self, name: str) -> bool:
        return name in self._graph.producers and not self._is_cut(name)

    def _forget(self, node: Node) -> None:
        self._results.pop(node, None)
        self._held -= self._bytes.pop(node, 0)
        for run in self._runs.values():
            run.pop(node, None)

    def _value(self, name: str, loss: Loss, draw: int) -> Tensor | None:
        if name not in self._graph.producers:
            return self._leaf(name, loss, draw)
        run = self._runs.setdefault((loss, draw), {})
        producers = self._graph.producers
        if producers[name] not in run:
            for node in self.wiring.before(name, lambda read: self._is_cut(read) or producers.get(read) in run):
                self._forget_passed(self.wiring.places[node])
                run[node] = self._step(node, loss, draw)
        return self._read(name, run)

    def _read(self, name: str, run: Mapping[Node, Outputs]) -> Tensor | None:
        node = self._graph.producers[name]
        outputs, index = run.get(node, ()), node.outputs.index(name)
        return outputs[index] if index < len(outputs) else None

    def _leaf(self, name: str, loss: Loss, draw: int) -> Tensor | None:
        tensor = self._cut(name) if self._is_cut(name) else None
        if tensor is None and name in self._given:
            tensor = self._device.upload(self._given[name])
        if tensor and draw == REALLY_ROUNDED:
            return _really_rounded(self._device.xp, tensor, loss)
        return _narrowed(self._device.xp, _chance(name, draw), tensor, loss) if tensor and loss else tensor

    def _step(self, node: Node, loss: Loss, draw: int) -> Outputs:
        run, xp = self._runs[loss, draw], self._device.xp
        if draw and draws(node) and node in self._exact:  # Another draw would pass for the spread of rounding.
            return self._exact[node]
        sources = {name: self._graph.producers[name] for name in node.reads if self._is_computed(name)}
        undisturbed = not loss and all(run.get(source) is self._exact.get(source) for source in sources.values())
        results = self._results.get(node) if draw and undisturbed else None
        if results is not None and not any(result.bound or result.latitude for result in results):
            return self._exact[node]
        chances, settled = [_chance(name, draw) for name in node.outputs if draw], list[bool]()

        def keep(some: Sequence[Result]) -> list[Tensor]:
            if not draw:
                settled.extend(_is_settled(xp, result) for result in some)
                return list(map(tensor_of, some))
            return [loss.pushed(xp, chance, result) for chance, result in zip(chances, some, strict=False)]

        kept_inputs: Inputs = ()
        if results is not None:
            outputs = keep(results)
        else:
            inputs = [self._read(n, run) if n in sources else self._leaf(n, loss, draw) for n in node.inputs]
            if loss and has_body(node):
                outputs = self._in_a_narrower_float(node, inputs, loss, draw)
            elif cut := Blockwise.of(self._device, node, inputs):
                try:
                    outputs = cut.tensors(keep)
                except (Unsupported, Misfit):
                    outputs = []
            else:
                outputs = keep(results := self._evaluated(node, inputs))
                if not draw:  # A result's bound holds on to the inputs, in float64.
                    self._results[node], kept_inputs = results, inputs
        if outputs and settled and all(settled):
            self._settled.add(node)
        if node not in self._bytes:
            self._expire(node)
        size = sum(8 * tensor.data.size for tensor in (*outputs, *kept_inputs) if tensor and numeric(tensor))
        self._bytes[node] += size
        self._held += size
        return outputs

    def _in_a_narrower_float(self, node: Node, inputs: Inputs, loss: Loss, draw: int) -> list[Tensor]:
        """A pushed run of a body, in which that float is used as `loss` says."""
        xp, chance = self._device.xp, _chance(node.outputs[0], draw)

        stored = {name for inner in (node, *nodes_inside(node)) for name in _stored_in_bodies(inner)}

        def rounded(inner: Node, given: Inputs) -> Inputs:
            narrow = (loss.in_kernels or name in stored for name in inner.inputs)
            return [_narrowed(xp, chance, t, loss) if t and n else t for t, n in zip(given, narrow, strict=True)]

        return list(map(tensor_of, self._evaluated(node, inputs, partial(loss.pushed, xp, chance), rounded)))

    def _evaluated(
        self, node: Node, inputs: Inputs, keep: Keep | None = None, intercept: Intercept | None = None
    ) -> list[Result]:
        try:
            return evaluate(self._device, node, inputs, keep, intercept=in_turn(self._intercept, intercept))
        except (Unsupported, Misfit):
            return []

    def _expire(self, node: Node) -> None:
        places, readers = self.wiring.places, self.wiring.readers
        later = (places[reader] for name in node.writes if not self._is_cut(name) for reader in readers.get(name, ()))
        heapq.heappush(self._expiries, (max(later, default=places[node]), places[node]))

    def _forget_passed(self, reached: int) -> None:
        """What is needed again is computed again. A tensor that a later node reads stays, or that would never end."""
        while self._held > KEPT_BYTES and self._expiries and self._expiries[0][0] < reached:
            self._forget(self._graph.nodes[heapq.heappop(self._expiries)[1]])
