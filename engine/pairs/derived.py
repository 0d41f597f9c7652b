"""The derived model's side of a pair: its tensors, and what its graph says about them."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, HostArray, Node, Shape
from nodewise.engine.ir.values import Array, Tensor, is_numbers
from nodewise.engine.ops.traits import BLOCKED_DOMAIN, draws, operator_of
from nodewise.engine.pairs.layouts import AS_IT_IS, BLOCK_SIZES, View
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.runtimes.trace import Trace

Grid = tuple[float, float]  # A scale and a zero point.
GRID_AXES = (("axis", 1), ("block_size", 0))
COPIES = ("Cast", "Transpose", "ReorderOutput", "DequantizeLinear")
KEPT_VIEWS, KEPT_VIEW_BYTES = 4, 16 << 20


class Derived:
    def __init__(
        self,
        graph: Graph,
        trace: Trace,
        feeds: Iterable[str],
        doubted: Container[str] = (),
        grids: Mapping[str, Grid] | None = None,
    ) -> None:
        """`doubted` tensors are always compared by value. Those with `grids` count as the numbers that they encode."""
        self.graph, self.doubted, self._stored, self._grids = graph, doubted, trace, grids or {}
        real = {name: self.as_real(name, trace.on_host(name).astype(np.float32)) for name in self._grids}
        self.trace = replace(trace, arrays={**trace.arrays, **real}) if real else trace
        self.wiring = Wiring(graph, feeds)
        self._seen: dict[tuple[str, View], Tensor] = {}

    def as_real(self, name: str, values: Array) -> Array:
        if name not in self._grids:
            return values
        scale, zero = self._grids[name]
        with np.errstate(all="ignore"):  # A quantised attention mask can have an infinite scale.
            return ((values if values.dtype.kind == "f" else values.astype(np.float64)) - zero) * scale

    def stored(self, name: str) -> Tensor | None:
        """As the runtime holds it, which for a tensor with a grid is as codes."""
        return self._stored.tensor(name)

    def tensor(self, name: str) -> Tensor | None:
        return self.trace.tensor(name)

    def seen(self, name: str, view: View) -> Tensor | None:
        """The tensor in the original's layout. That takes a copy, and the last few are kept."""
        tensor = self.tensor(name)
        if tensor is None or not numeric(tensor) or view == AS_IT_IS:
            return tensor
        seen = self._seen.pop((name, view), None)
        seen = seen or Tensor(view(self.trace.device.xp, tensor.data), view.eight_bit or tensor.dtype)
        while len(self._seen) > KEPT_VIEWS or sum(kept.data.nbytes for kept in self._seen.values()) > KEPT_VIEW_BYTES:
            del self._seen[next(iter(self._seen))]
        self._seen[name, view] = seen
        return seen

    def shape(self, name: str) -> Shape | None:
        """None unless it is an array of numbers."""
        return self.trace.arrays[name].shape if is_numbers(self.trace.arrays.get(name)) else None

    @cached_property
    def draws(self) -> list[Node]:
        return list(filter(draws, self.graph.nodes))

    @cached_property
    def blocked(self) -> set[str]:
        names: set[str] = set()
        for node in self.graph.nodes:
            if node.op != "ReorderOutput" and (node.domain == BLOCKED_DOMAIN or not names.isdisjoint(node.inputs)):
                names.update(node.writes)
        return names

    @cached_property
    def by_size(self) -> dict[int, list[str]]:
        index = defaultdict(list)
        for name in self.graph.producers:
            if name in self.wiring.varying and (shape := self.shape(name)) is not None:
                index[math.prod(shape)].append(name)
        return index

    def sizes_like(self, shape: Shape) -> list[int]:
        """The counts of elements that a tensor of this shape can have here, where its channels may be padded."""
        size = math.prod(shape)
        if not (self.blocked and len(shape) == 4 and shape[1]):
            return [size]
        return sorted({size, *(size // shape[1] * -(-shape[1] // block) * block for block in BLOCK_SIZES)})

    def energy(self, name: str) -> float:
        tensor = self.tensor(name)
        assert tensor is not None
        return energy(self.trace, tensor)

    def region(self, name: str, boundary: Container[str]) -> list[Node]:
        """The nodes between the boundary and this tensor, those that make its weights included.

        A tensor counts as on the boundary if a copy of it does: an optimiser may keep a name on a side branch.
        """

        def reached(read: str) -> bool:
            copies = (node.outputs[0] for node in self.wiring.readers.get(read, ()) if operator_of(node) in COPIES)
            return read in boundary or any(copy in boundary and copy != name for copy in copies)

        return self.wiring.before(name, lambda read: read in self.wiring.varying and reached(read))

    def with_sources(self, name: str) -> list[str]:
        """The tensor, and those of which it is only a copy."""
        maker = self.graph.producers.get(name)
        return [name, *(self.with_sources(maker.inputs[0]) if maker and operator_of(maker) in COPIES else ())]

    def weight(self, name: str) -> HostArray | None:
        return None if name in self.wiring.varying or self.shape(name) is None else self.trace.on_host(name)

    def as_region(self, name: str, boundary: Container[str]) -> Region:
        return Region(self.trace.device, self.region(name, boundary), name, self.stored, self.wiring.varying).shortened(
            self.stored
        )

    def requantised(self, name: str) -> tuple[str, ...]:
        """The quantised copy that the model reads in this tensor's place, and its codes, if it has just one."""
        packs = self.wiring.readers.get(name, [])
        if not packs or any(operator_of(node) != "QuantizeLinear" or node.inputs[0] != name for node in packs):
            return ()
        readers = (node for pack in packs for node in self.wiring.readers.get(pack.outputs[0], []))
        unpacks = [node for node in readers if operator_of(node) == "DequantizeLinear"]
        if not unpacks or not all(self.same_grid(packs[0], node) for node in (*packs, *unpacks)):
            return ()
        return unpacks[0].outputs[0], *(pack.outputs[0] for pack in packs)

    def same_grid(self, a: Node, b: Node) -> bool:
        grids = [[self.trace.on_host(name) for name in node.inputs[1:] if name] for node in (a, b)]
        for grid in grids:
            grid += [np.zeros(())] * (2 - len(grid))
        same_axis = grids[0][0].size == 1 or all(a.attributes.get(k, d) == b.attributes.get(k, d) for k, d in GRID_AXES)
        return same_axis and all(
            (x.size == y.size or 1 in (x.size, y.size))
            and bool((x.astype(float).ravel() == y.astype(float).ravel()).all())
            for x, y in zip(*grids, strict=True)
        )


def energy(trace: Trace, tensor: Tensor) -> float:
    """The numbers' sum of squares, which no layout alters. Quantised values count from the middle of their range."""
    xp = trace.device.xp
    total = 0.0
    with np.errstate(all="ignore"):
        for box in blocks_of(xp, tensor.data.shape):
            values = tensor.data[box].astype(xp.float64, copy=False).reshape(-1)
            values = values - 128 if tensor.dtype == np.uint8 else values
            part = xp.dot(values, values).item()
            total += part if part == part else xp.nansum(values * values).item()
    return total
