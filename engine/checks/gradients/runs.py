"""Float64 runs of a model in which some tensors are moved a little.

A `Point` is a run that is kept whole. A moved run starts from one, and computes only what the move reaches.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.gradients import conventions
from nodewise.engine.checks.gradients.conventions import holds_floats
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.index_arithmetic import in_own_types
from nodewise.engine.interpret.perturb import moved
from nodewise.engine.interpret.walk import Inputs, walk, walk_nodes
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import CNTK_DOMAIN, Graph, Node, Sample
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.ops.registry import Result, tensor_of
from nodewise.engine.ops.traits import bodies_of
from nodewise.engine.report.wording import title

Offsets = Mapping[str, Array]


@dataclass(frozen=True)
class Point:
    tensors: dict[str, Tensor]
    offsets: Offsets = field(default_factory=dict)  # How its inner tensors were moved.


def _in_float64(tensor: Tensor | None) -> Tensor | None:
    """Also for the operators that only move values, since some would round a moved operand to another's type."""
    if tensor is None or not holds_floats(tensor.data):
        return tensor
    return Tensor(tensor.data.astype(np.float64, copy=False), tensor.dtype)


def _kept(node: Node, results: Sequence[Result]) -> list[Tensor]:
    if any(result.support is not None for result in results):
        raise Unsupported(f"{title(node)} draws at random, and the recording was made with other draws.")
    return list(map(tensor_of, results))


def _compute(device: Device, node: Node, inputs: Inputs) -> Sequence[Tensor]:
    if cut := Blockwise.of(device, node, inputs):
        return cut.tensors(partial(_kept, node))
    try:
        results = evaluate(device, node, list(map(_in_float64, inputs)), tensor_of)
    except Unsupported as error:
        raise Unsupported(f"At {title(node)}: {error}") from error
    return _kept(node, results)


class Runs:
    """The runs on one sample, as far as the tensors that are `needed`."""

    def __init__(self, device: Device, graph: Graph, sample: Sample, needed: Collection[str]) -> None:
        self.device, self.graph = device, replace(graph, nodes=tuple(graph.upstream(needed)))
        self._wiring = Wiring(self.graph, sample)
        read = {*needed, *self._wiring.readers}
        self.sources = {n: device.upload(v) for n, v in {**graph.constants, **sample}.items() if n in read}
        step = in_own_types(device, self.graph, partial(_compute, device))
        made = {name: t for _, some in walk(device, self.graph, self.sources, step) for name, t in some.items()}
        self.exact = Point(self.sources | made)

    def shaken(self, offsets: Offsets) -> Point:
        """A point nearby. It may lie on the other side of a kink or a threshold."""
        tensors = self._walk(_Pass(self, self.exact, offsets, decides_anew=True), None)
        return Point(self.exact.tensors | tensors, {n: v for n, v in offsets.items() if n not in self.sources})

    def moved(
        self, point: Point, offsets: Offsets, outputs: Collection[str], rounding: float = 0.0, seed: int = 0
    ) -> dict[str, Tensor]:
        """The outputs that the move reaches. Each node's change is off by the share `rounding`, at random."""
        return self._walk(_Pass(self, point, offsets, rounding=rounding, random=np.random.default_rng(seed)), outputs)

    def _walk(self, run: "_Pass", wanted: Collection[str] | None) -> dict[str, Tensor]:
        reached = {*self._wiring.after(run.offsets), *map(self.graph.producers.get, run.offsets)}
        sources = self.sources.keys() & run.offsets.keys()
        found = {name: run.source(name) for name in sources if wanted is None or name in wanted}

        def given(name: str) -> Tensor | None:
            return found.get(name) or (run.source(name) if name in sources else run.start.tensors.get(name))

        with np.errstate(all="ignore"):
            for _, made in walk_nodes([node for node in self.graph.nodes if node in reached], given, run.step):
                found |= {name: tensor for name, tensor in made.items() if wanted is None or name in wanted}
        return found


@dataclass(frozen=True)
class _Pass:
    """What one run does around each node. Inside a CNTK loop it does the same around each function, at each `time`."""

    runs: Runs
    start: Point
    offsets: Offsets
    decides_anew: bool = False
    rounding: float = 0.0
    random: np.random.Generator | None = None

    def source(self, name: str) -> Tensor:
        tensor = self.start.tensors[name]
        return Tensor(self.runs.device.xp.add(tensor.data, self.offsets[name], dtype=np.float64), tensor.dtype)

    def step(self, node: Node, inputs: Inputs) -> Sequence[Tensor]:
        device = self.runs.device
        if self._is_unmoved(node, inputs):
            return [self.start.tensors[name] for name in node.outputs]
        if node.domain == CNTK_DOMAIN and "loop" in node.attributes:
            return _compute(device, replace(node, attributes={**node.attributes, "watcher": self}), inputs)
        arrays = self.operands(node, [tensor and tensor.data for tensor in inputs], None)
        results = _compute(device, node, [t and Tensor(x, t.dtype) for t, x in zip(inputs, arrays, strict=True)])
        return [
            Tensor(device.place(self.result(node, name, t.data, arrays, None)), t.dtype) if name else t
            for name, t in zip(node.outputs, results, strict=False)
        ]

    def _is_unmoved(self, node: Node, inputs: Inputs) -> bool:
        """As behind a Shape. Its results stay, since the run that it starts from has rounded its index arithmetic."""
        before = self.start.tensors
        if not all(name in before and name not in self.offsets for name in node.outputs) or bodies_of(node):
            return False
        return all(t is None or t.data is before[name].data for name, t in zip(node.inputs, inputs, strict=False))

    def operands(self, node: Node, arrays: Sequence[Array], time: int | None) -> list[Array]:
        held = conventions.index_operands(node)
        return [
            self._value(self.runs.exact, name, time) if name and place in held else array
            for place, (name, array) in enumerate(zip(node.inputs, arrays, strict=True))
        ]

    def result(self, node: Node, name: str, y: Array, operands: Sequence[Array], time: int | None) -> Array:
        if not self.decides_anew:
            y = self._linearised(node, name, y, operands, time)
        elif conventions.is_decision(node, y) and all(map(self._is_whole, node.reads)):
            y = self._value(self.runs.exact, name, time)  # Any runtime decides alike on whole numbers.
        return y + self._at(name, self.offsets[name], time) if name in self.offsets else y

    def _linearised(self, node: Node, name: str, y: Array, operands: Sequence[Array], time: int | None) -> Array:
        before = self._value(self.start, name, time)
        if conventions.is_decision(node, y):
            return before
        if not holds_floats(y):
            return y
        x = self._value(self.start, node.inputs[0], time) if operands and node.inputs[0] else None
        if (slope := conventions.stated_slope(node, x)) is not None:
            return before + self.runs.device.xp.where(slope, operands[0] - x, 0.0)
        if name in self.start.offsets:
            y = y + self._at(name, self.start.offsets[name], time)
        if self.random is None or not self.rounding or y.shape != before.shape:
            return y
        # A backward pass is the transpose of these changes, so rounding them costs what rounding it does.
        xp, change = self.runs.device.xp, abs(y - before)
        if conventions.saturates(node) and x is not None and x.size:
            inner = abs(operands[0] - x)
            change = change + (inner if inner.shape == y.shape else xp.where(xp.isfinite(inner), inner, 0.0).max())
        return moved(xp, self.random, 1, Tensor(y, y.dtype), self.rounding * change).data

    def _is_whole(self, name: str) -> bool:
        x = self.runs.exact.tensors[name].data
        return not holds_floats(x) or bool((x == self.runs.device.xp.rint(x)).all())

    def _value(self, point: Point, name: str, time: int | None) -> Array:
        return self._at(name, point.tensors[name].data, time)

    def _at(self, name: str, x: Array, time: int | None) -> Array:
        return x if time is None or name not in self.runs.graph.lengths else x[:, min(time, x.shape[1] - 1), None]
