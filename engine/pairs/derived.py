"""The derived model's side of a pair: its tensors, and what its graph says about them."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, HostArray, Node, Shape
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Tensor, is_numbers
from nodewise.engine.pairs.layouts import AS_IT_IS, BLOCK_SIZES, View
from nodewise.engine.pairs.replay import EXACT, Loss, numeric
from nodewise.engine.runtimes.trace import Trace

BLOCKED_DOMAIN = "com.microsoft.nchwc"
PRODUCTS = ("Conv", "MatMul", "Gemm", "Attention", "Einsum", "LSTM", "GRU", "RNN", "Times", "Recurrence")
QUANTISED = ("uantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
COPIES = ("Cast", "Transpose", "ReorderOutput")
KEPT_VIEWS, KEPT_VIEW_BYTES = 4, 16 << 20
BYTE_STEP, NIBBLE_STEP = 1 / 254, 1 / 14


def is_product(node: Node) -> bool:
    return any(word in node.op for word in PRODUCTS) and node.op != "ElementTimes"


def is_quantised(node: Node) -> bool:
    return any(word in node.op for word in QUANTISED)


class Derived:
    def __init__(self, graph: Graph, trace: Trace, feeds: Iterable[str], doubted: Container[str] = ()) -> None:
        """`doubted` tensors come from another run than the trace, so that they are always compared by value."""
        self.graph, self.trace, self.doubted = graph, trace, doubted
        self.wiring = Wiring(graph, feeds)
        self._seen: dict[tuple[str, View], Tensor] = {}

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
            copies = (node.outputs[0] for node in self.wiring.readers.get(read, ()) if node.op in COPIES)
            return read in boundary or any(copy in boundary and copy != name for copy in copies)

        return self.wiring.before(name, lambda read: read in self.wiring.varying and reached(read))

    def weight(self, name: str) -> HostArray | None:
        return None if name in self.wiring.varying or self.shape(name) is None else self.trace.on_host(name)

    def requantised(self, name: str) -> str:
        """What the model reads in this tensor's place: its quantised copy, if nothing else reads the tensor itself."""
        readers = self.wiring.readers.get(name, [])
        if readers and all(node.op == "QuantizeLinear" and node.inputs[0] == name for node in readers):
            for node in self.wiring.readers.get(readers[0].outputs[0], []):
                if node.op == "DequantizeLinear" and self.shape(node.outputs[0]) == self.shape(name):
                    return node.outputs[0]
        return name

    def quantisation(self, nodes: Iterable[Node]) -> Loss:
        """How coarse the quantised nodes among these are."""
        quantised = list(filter(is_quantised, nodes))
        if not quantised:
            return EXACT
        types = {self.trace.arrays[n].dtype.name for node in quantised for n in node.reads if self.shape(n) is not None}
        bits = min(
            [node.attributes.get("bits", 8) for node in quantised]
            + [b for b in (4, 2) if types & {f"int{b}", f"uint{b}"}]
        )
        coarse = any(name.startswith(("float8", "float4")) for name in types)
        return Loss(step=NIBBLE_STEP if coarse else BYTE_STEP, weight_step=max(1 / (2**bits - 2), coarse * NIBBLE_STEP))

    def narrowing(self, nodes: Iterable[Node], original: Tensor) -> Loss:
        """Whether these nodes compute in a narrower float than the original does."""
        names = (n for node in nodes for n in (*node.reads, *node.writes) if self.shape(n) is not None)
        types = {dtype for name in names if is_float(dtype := self.trace.arrays[name].dtype) and dtype.itemsize > 1}
        widest = precision_of(original.dtype if is_float(original.dtype) else np.dtype(np.float32))
        narrow = max(map(precision_of, types), key=lambda precision: precision.unit, default=widest)
        # Converters to float16 raise tiny weights to about twice its smallest number, to keep them from vanishing.
        return Loss(unit=narrow.unit, floor=2 * narrow.floor) if narrow.unit > widest.unit else EXACT


def energy(trace: Trace, tensor: Tensor) -> float:
    """The sum of squares, which no change of layout alters. Quantised values count from the middle of their range."""
    xp = trace.device.xp
    total = 0.0
    with np.errstate(all="ignore"):
        for box in blocks_of(xp, tensor.data.shape):
            values = tensor.data[box].astype(xp.float64, copy=False).reshape(-1)
            values = values - 128 if tensor.dtype == np.uint8 else values
            total += xp.dot(values, values).item()
    return total


# Given the derived region, the original region and the original's value, says what may be lost there on purpose.
Allowance = Callable[[Derived, list[Node], list[Node], Tensor], Loss]
