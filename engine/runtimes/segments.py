"""Cutting a graph into runs of nodes whose tensors fit in memory together."""

import math
from collections.abc import Mapping, Sequence

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.runtimes.protocol import Session

Segment = Sequence[Node]

# A model with more weights than this is never held twice over: it is traced in segments whatever the budget.
HEAVY_BYTES = 1 << 30
# A size that onnxruntime does not infer is guessed from the node's inputs, and may be this many times larger.
DOUBT = 16


def room_for_a_trace(device: Device) -> int:
    """A third of the budget. The optimised graph's trace takes another, and the engine's own tensors the last."""
    return device.memory // 3


def weight_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.constants.values())


def guessed_bytes(session: Session, graph: Graph, sample: Mapping[str, HostValue], strict: bool) -> float:
    """A generous guess at the size of the trace, from the shapes in a session that has every tensor as an output."""
    named = {
        size: given
        for port in session.inputs
        for size, given in zip(port.shape, getattr(sample.get(port.name), "shape", ()), strict=False)
        if isinstance(size, str)
    }
    outputs = {output.name: output for output in session.outputs}
    counts, total = {name: getattr(value, "size", 1) for name, value in sample.items()}, 0
    for node in graph.nodes:
        for name in filter(outputs.__contains__, node.writes):
            sizes = [named.get(size) if isinstance(size, str) else size for size in outputs[name].shape]
            known = [size for size in sizes if isinstance(size, int)]
            sure = 0 < len(known) == len(sizes)  # A scalar cannot be told from a tensor of unknown rank.
            if strict and not sure:
                return math.inf
            counts[name] = max([math.prod(known), *(0 if sure else counts.get(read, 0) for read in node.reads)])
            total += counts[name] * (4 if outputs[name].type == "tensor(float)" else 8) * (1 if sure else DOUBT)
    return total


def measured_segments(
    sizes: Mapping[str, int], graph: Graph, sample: Mapping[str, HostValue], device: Device
) -> list[Segment]:
    """`sizes` has the bytes that each node gives, by its name."""
    segments: list[list[Node]] = [[]]
    known = {name: getattr(value, "nbytes", 0) for name, value in sample.items()}
    tensors = weights = 0
    for node in graph.nodes:
        # A function's call is not in the profile, since its nodes took its place. It is taken to keep the size.
        own = sizes.get(node.name, max((known.get(name, 0) for name in node.reads), default=0))
        known |= dict.fromkeys(node.writes, own)
        # onnxruntime maps a weight, and packs a copy of it for its kernel.
        read = 2 * sum(graph.constants[name].nbytes for name in node.reads if name in graph.constants)
        if segments[-1] and (tensors + own + weights + read > room_for_a_trace(device) or weights + read > HEAVY_BYTES):
            segments.append([])
            tensors = weights = 0
        segments[-1].append(node)
        tensors, weights = tensors + own, weights + read
    return list(segments)
