"""The local check: each node is recomputed from onnxruntime's own inputs to it, so no error can travel."""

from dataclasses import dataclass, replace

import numpy as np

from engine.device import Array, ArrayModule, Tensor
from engine.errors import Unsupported
from engine.evaluate import Misfit, evaluate
from engine.graph import Node
from engine.ops.registry import Latitude, Result
from engine.precision import precision_of
from engine.report import LocalError, Status
from engine.verify.compare import compare, compare_result
from engine.verify.trace import Trace

MILDEST_FIRST: tuple[Status, ...] = ("ok", "random", "ambiguous", "unchecked", "wrong")


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: str | None = None
    error: LocalError | None = None

    @property
    def gravity(self) -> tuple[int, float]:
        return MILDEST_FIRST.index(self.status), self.error.ratio if self.error else 0.0


def check_node(node: Node, trace: Trace) -> Judgement:
    trace = trace.rounded or trace
    inputs = [trace.tensor(name) for name in node.inputs]
    try:
        results = evaluate(trace.device, node, inputs)
    except Unsupported as error:
        return Judgement("unchecked", str(error))
    except Misfit as misfit:
        return Judgement("unchecked", f"onnxruntime ran it, but the engine cannot: {misfit}")
    judgements = [
        _judge(trace.device.xp, name, trace.tensor(name), result)
        for name, result in zip(node.outputs, results, strict=False)
        if name
    ]
    return max(judgements, key=lambda judgement: judgement.gravity, default=Judgement("ok"))


def _judge(xp: ArrayModule, name: str, got: Tensor | None, result: Result) -> Judgement:
    if got is None:
        return Judgement("unchecked", f'onnxruntime cannot hand over "{name}" as a tensor of numbers.')
    status: Status = "ok"
    reason = excused = None
    if result.support is not None:
        status, reason = "random", "Its values are drawn at random, so only their shape and range were checked."
        low, high = result.support
        slack = precision_of(got.dtype).unit * max(abs(low), abs(high))
        comparison = compare(xp, got.data, xp.full(result.value.shape, (low + high) / 2), abs(high - low) / 2 + slack)
    else:
        with np.errstate(all="ignore"):
            latitude = result.latitude() if result.latitude else None
        if latitude is not None and latitude.where.any():
            status, reason = "ambiguous", latitude.reason
            if latitude.other is None:
                excused = latitude.where
            elif got.data.shape == result.value.shape:
                result = replace(result, value=_nearer(xp, got.data, result.value, latitude))
        comparison = compare_result(xp, got.data, result, excused)
    if comparison.failed:
        status, reason = "wrong", f'In "{name}", {comparison.detail}.'
    return Judgement(status, reason, comparison.error)


def _nearer(xp: ArrayModule, got: Array, first: Array, latitude: Latitude) -> Array:
    """Of the two allowed answers for each element, the one that onnxruntime came closer to."""
    to_first, to_other = (abs(got.astype(xp.float64) - answer) for answer in (first, latitude.other))
    return xp.where(latitude.where & (to_other < to_first), latitude.other, first)
