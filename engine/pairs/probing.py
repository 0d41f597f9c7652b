"""A pushed run of a region at a few thousand of its elements, which is enough to tell its typical spread.

That is possible where all but a region's first nodes work element by element, as behind a fused convolution.
"""

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.perturb import finite, sample_stride, typical
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node, Shape
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.ops.cutting import cutting_of
from nodewise.engine.pairs.replay import Replay, numeric


class _Unsuited(Exception):
    """An element of the region's result depends on more than the same element of its inner tensors."""


def probed_spread(device: Device, replay: Replay, name: str, right: Array) -> tuple[float, float] | None:
    """As `typical` gives it for a whole pushed run with no loss."""
    xp = device.xp
    index = tuple(map(xp.asarray, np.unravel_index(np.arange(0, right.size, sample_stride(right.size)), right.shape)))
    probes: dict[str, Tensor] = {}
    try:
        for node in filter(replay.wiring.carries_values, replay.region(name)):
            probes[node.outputs[0]] = _probe(device, replay, node, probes, right.shape, index)
    except (_Unsuited, Unsupported, Misfit):
        return None
    if name not in probes:
        return None
    with np.errstate(all="ignore"):
        return typical(xp, finite(xp, abs(probes[name].data - right[index].astype(xp.float64))), right[index])


def _probe(
    device: Device, replay: Replay, node: Node, probes: dict[str, Tensor], shape: Shape, index: tuple[Array, ...]
) -> Tensor:
    inputs = [probes.get(name) or replay.operand(name) for name in node.inputs]
    if node.writes != node.outputs[:1] or not all(numeric(t) for n, t in zip(node.inputs, inputs, strict=True) if n):
        raise _Unsuited
    shapes = [shape if n in probes else t.data.shape if t else () for n, t in zip(node.inputs, inputs, strict=True)]
    cutting = cutting_of(node, shapes)
    if cutting is None or not cutting.pointwise or cutting.lead != shape:
        if probes.keys() & node.reads or (first := replay.pushed_at(node, shape, index)) is None:
            raise _Unsuited
        return first
    for place, (name, tensor, axes) in enumerate(zip(node.inputs, inputs, cutting.along, strict=True)):
        if tensor and tensor.data.size > 1:
            along = zip(shapes[place], axes, strict=True)
            data = (
                tensor.data
                if name in probes
                else tensor.data[tuple(index[a or 0] if size > 1 else 0 for size, a in along)]
            )
            inputs[place] = Tensor(data if place else data[None], tensor.dtype)  # As the channels of one sample.
        elif tensor and tensor.data.ndim:
            inputs[place] = Tensor(tensor.data.reshape(1), tensor.dtype)
    pushed = replay.push(node, evaluate(device, node, inputs)[0])
    return Tensor(pushed.data.reshape(-1), pushed.dtype)
