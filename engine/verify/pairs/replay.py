"""The original's tensors, recomputed from the derived model's values, and how far rounding can move them."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.device import Array, Device, Tensor
from engine.errors import Unsupported
from engine.evaluate import Misfit, evaluate, tensor_of
from engine.graph import HostArray, Node
from engine.ops.registry import Result
from engine.perturb import finite, moved, pushed, rounds
from engine.values import holds_numbers
from engine.verify.pairs.wiring import Wiring

# Each draw comes with both signs, so that a value on a threshold is seen on either side of it.
DRAWS = (1, -1, 2, -2, 3, -3)
KEPT_BYTES, KEPT_NODES = 256 << 20, 256


@dataclass(frozen=True)
class Loss:
    """What the derived model gives up on purpose in a region."""

    unit: float = 0.0  # The unit roundoff of a narrower type that it computes in.
    floor: float = 0.0
    # Half a quantisation step, as a share of the tensor's largest value.
    step: float = 0.0
    weight_step: float = 0.0

    def __bool__(self) -> bool:
        return self != EXACT


EXACT = Loss()
Outputs = Sequence[Tensor | None]


def numeric(tensor: Tensor | None) -> bool:
    return tensor is not None and holds_numbers(tensor.data)


def _chance(name: str, draw: int) -> tuple[np.random.Generator, int]:
    """A tensor is pushed the same way whenever it is computed for the same draw."""
    return np.random.default_rng([abs(draw), zlib.crc32(name.encode())]), 1 if draw > 0 else -1


class Replay:
    """`cut` gives the derived model's value for a matched tensor. Everything else is computed on demand."""

    def __init__(
        self,
        device: Device,
        wiring: Wiring,
        feeds: Mapping[str, HostArray],
        is_cut: Callable[[str], bool],
        cut: Callable[[str], Tensor | None],
    ) -> None:
        self._device, self._wiring, self._graph = device, wiring, wiring.graph
        self._is_cut, self._cut = is_cut, cut
        self._given = {**wiring.graph.constants, **feeds}
        self._results: dict[Node, list[Result]] = {}
        self._runs: dict[tuple[Loss, int], dict[Node, Outputs]] = {}
        self._sizes: deque[tuple[Node, int]] = deque()
        self._held = 0

    def value(self, name: str) -> Tensor | None:
        """Computed from the cuts before it, whether or not it is one itself. None if the engine cannot."""
        if node := self._graph.producers.get(name):
            self._forget_oldest(self._wiring.places[node])
        return self._value(name, EXACT, 0)

    def spreads(self, name: str, loss: Loss) -> Iterator[Array]:
        """How far each of a few runs lies from `value`, when every rounding in them is pushed to its bound."""
        xp, ideal = self._device.xp, self._value(name, EXACT, 0)
        assert ideal is not None
        for draw in DRAWS:
            other = self._value(name, loss, draw)
            if len(self._runs.get((loss, draw), ())) > KEPT_NODES:
                del self._runs[loss, draw]
            if other is not None and other.data.shape == ideal.data.shape:
                with np.errstate(all="ignore"):
                    yield abs(other.data.astype(xp.float64, copy=False) - ideal.data)

    def region(self, name: str) -> list[Node]:
        """The nodes between the cuts and this tensor, producers first."""
        return self._wiring.before(name, self._is_cut)

    def result(self, name: str) -> Result | None:
        """The same as `value`, with the bound of the last node alone."""
        node = self._graph.producers.get(name)
        return self._results[node][node.outputs.index(name)] if node and self.value(name) else None

    def is_open(self, node: Node) -> bool:
        """Whether a node has no one right result that the engine knows."""
        self._value(node.writes[0], EXACT, 0)
        results = self._results.get(node)
        return not results or any(r.support or any(not free.quiet for free in r.latitudes()) for r in results)

    def forget_after(self, name: str) -> None:
        """Called when a tensor becomes a cut, since what was computed from it no longer holds."""
        producers = self._graph.producers
        for node in self._wiring.after([name], lambda later: producers[later] not in self._results):
            self._forget(node)

    def _forget(self, node: Node) -> None:
        self._results.pop(node, None)
        for run in self._runs.values():
            run.pop(node, None)

    def _value(self, name: str, loss: Loss, draw: int) -> Tensor | None:
        if name not in self._graph.producers:
            return self._leaf(name, loss, draw)
        run = self._runs.setdefault((loss, draw), {})
        producers = self._graph.producers
        if producers[name] not in run:
            for node in self._wiring.before(name, lambda read: self._is_cut(read) or producers.get(read) in run):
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
        xp = self._device.xp
        if tensor is None or not loss or not rounds(xp, tensor):
            return tensor
        size = abs(finite(xp, tensor.data.astype(np.float64)))
        step = (loss.weight_step if size.ndim > 1 else 0.0) if name in self._graph.constants else loss.step
        return moved(xp, *_chance(name, draw), tensor, size * loss.unit + (size > 0) * loss.floor + size.max() * step)

    def _step(self, node: Node, loss: Loss, draw: int) -> Outputs:
        run, ideal = self._runs[loss, draw], self._runs.get((EXACT, 0), {})
        computed = {
            n: self._graph.producers[n] for n in node.reads if n in self._graph.producers and not self._is_cut(n)
        }
        undisturbed = not loss and all(run.get(source) is ideal.get(source) for source in computed.values())
        if not (draw and undisturbed and node in self._results):
            inputs = [self._read(n, run) if n in computed else self._leaf(n, loss, draw) for n in node.inputs]
            try:
                results = evaluate(self._device, node, inputs)
            except (Unsupported, Misfit):
                results = []
        else:
            results = self._results[node]
            if node in ideal and not any(result.bound or result.latitude for result in results):
                return ideal[node]
        if not draw:
            self._results[node] = results
            self._sizes.append((node, sum(r.value.nbytes for r in results if holds_numbers(r.value))))
            self._held += self._sizes[-1][1]
            return [tensor_of(result) for result in results]
        # A region is short, so each sum in it gets its whole bound.
        named = zip(node.outputs, results, strict=False)
        return [pushed(self._device.xp, *_chance(name, draw), result, 1.0, loss.unit) for name, result in named]

    def _forget_oldest(self, reached: int) -> None:
        """What is needed again is computed again. A tensor that a later node reads stays, or that would never end."""
        places, readers = self._wiring.places, self._wiring.readers
        while self._held > KEPT_BYTES and self._sizes:
            node, size = self._sizes.popleft()
            self._held -= size
            open_names = (name for name in node.writes if not self._is_cut(name))
            if all(places[reader] < reached for name in open_names for reader in readers.get(name, ())):
                self._forget(node)
