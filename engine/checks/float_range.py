"""Nodes whose right result does not fit its floating-point type: overflow and underflow."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import DType, Graph, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import holds_numbers
from nodewise.engine.ops.traits import draws
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.trace import Trace


@dataclass(frozen=True)
class OutOfRange:
    node: Node
    kind: Literal["overflow", "underflow"]
    dtype: DType
    value: float  # The size of the right value that is farthest out.
    is_mask: bool = False  # A score was added to a mask. As -inf it does harm only if a whole row is masked.

    @property
    def words(self) -> str:
        if self.kind == "underflow":
            return f"{title(self.node)} underflows {self.dtype.name}: {self.value:.3g} becomes 0"
        largest = precision_of(self.dtype).largest
        limit = f"{largest:,.0f}" if largest < 1e6 else f"{largest:.2g}"
        return f"{title(self.node)} overflows {self.dtype.name}: it reaches {self.value:.3g}, and the limit is {limit}"

    @property
    def advice(self) -> str:
        wider = "float32" if self.dtype.itemsize < 4 else "a wider type"
        return f"Keep that part in {wider}, or rescale it."


def out_of_range(node: Node, trace: Trace) -> OutOfRange | None:
    """From the node's own inputs."""
    xp = trace.device.xp
    try:
        results = [] if draws(node) else evaluate(trace.device, node, list(map(trace.tensor, node.inputs)))
    except (Unsupported, Misfit):
        return None
    for name, result in zip(node.outputs, results, strict=False):
        got, right = trace.tensor(name), result.value
        if not (got and holds_numbers(got.data) and is_float(got.dtype) and got.data.shape == right.shape):
            continue
        sizes, precision = abs(finite(xp, right.astype(np.float64))), precision_of(got.dtype)
        if (over := (sizes > precision.largest) & ~xp.isfinite(got.data)).any():
            is_mask = node.op == "Add" and bool((right[over] < 0).all()) and sizes[over].max() < 1.1 * precision.largest
            return OutOfRange(node, "overflow", got.dtype, sizes[over].max().item(), bool(is_mask))
        if (under := (sizes > 0) & (sizes < precision.floor) & (got.data == 0)).any():
            return OutOfRange(node, "underflow", got.dtype, sizes[under].min().item())
    return None


def first_not_finite(graph: Graph, trace: Trace, name: str, varying: Container[str]) -> Node | None:
    """The node at which this tensor's NaN or infinite values arise. A weight, such as a mask, may hold them rightly."""

    def is_spoilt(read: str) -> bool:
        tensor = trace.tensor(read) if read in varying and read in graph.producers else None
        return bool(tensor and holds_numbers(tensor.data) and not trace.device.xp.isfinite(tensor.data).all())

    origin = graph.producers.get(name)
    while origin and (earlier := next(filter(is_spoilt, origin.reads), None)):
        origin = graph.producers[earlier]
    return origin
