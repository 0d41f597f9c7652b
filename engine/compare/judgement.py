"""Holding what onnxruntime gave for a node to the engine's results, with their bounds and latitudes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.arrays.device import Device, on_host
from nodewise.engine.compare.comparison import Comparison, compare, compare_result, nearer
from nodewise.engine.compare.statistics import distance_of
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import DType, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, holds_numbers, layout
from nodewise.engine.ops.bounds import on_cuda
from nodewise.engine.ops.registry import Latitude, Result
from nodewise.engine.report.evidence import gravity
from nodewise.engine.report.schema import LocalError, Status
from nodewise.engine.runtimes.trace import Trace


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: str | None = None
    error: LocalError | None = None
    bodies: frozenset[Body] = frozenset()  # Those inside the node that ran.

    @property
    def gravity(self) -> tuple[int, float]:
        return gravity(self.status, self.error)


DRAWN = Judgement("random", "Its values are drawn at random, so they were only checked to be a possible draw.")
LOSSY_KERNEL = (
    "It has lost half its digits. The CUDA provider's way of computing it can do that, and would hide a fault as small."
)


def gravest(judgements: Iterable[Judgement]) -> Judgement:
    return max(judgements, key=lambda judgement: judgement.gravity, default=Judgement("ok"))


def judge(device: Device, node: Node, outputs: Inputs, results: Sequence[Result]) -> Judgement:
    """Hold what onnxruntime gave for a node to the engine's results."""
    judgements = []
    for name, got, result in zip(node.outputs, outputs, results, strict=False):
        if name and got is None:
            judgements.append(Judgement("unchecked", f'onnxruntime cannot hand over "{name}".'))
        elif got is not None and layout(got.data) != layout(result.value):
            judgements.append(_concluded(name, compare(device.xp, got.data, result.value), Judgement("ok")))
    if judgements:  # A latitude's `accept` counts on whole outputs of the right shapes.
        return gravest(judgements)
    arrays = [None if got is None else got.data for got in outputs]
    return gravest(
        _judge_output(device.xp, name, got, result, arrays)
        for name, got, result in zip(node.outputs, arrays, results, strict=False)
        if name
    )


def judge_as_run(trace: Trace, node: Node, outputs: Inputs, results: Sequence[Result]) -> Judgement:
    """As `judge`, but a node that the CUDA provider ran gets that provider's wider bound if it needs it.

    In places that bound is wide enough to hide a fault. So a result that has lost half its digits gets no verdict.
    """
    plain = judge(trace.device, node, outputs, results)
    if plain.status != "wrong" or not trace.ran_on(node, "CUDA"):
        return plain
    wider = judge(trace.device, node, outputs, list(map(on_cuda, results)))
    if wider.status != "ok":
        return wider
    for got, result in zip(outputs, results, strict=False):
        if got and is_float(got.dtype) and holds_numbers(got.data) and got.data.size:
            assert result.dtype is not None
            if lost_digits(trace.device.xp, got.data, result.value, result.dtype).any():
                return replace(wider, status="unchecked", reason=LOSSY_KERNEL)
    return wider


def lost_digits(xp: ArrayModule, got: Array, right: Array, dtype: DType) -> Array:
    """The elements that have lost half the digits of the largest value: 1/2048 of it in float32, 1/23 in float16."""
    precision = precision_of(dtype)
    allowed = 2 * math.sqrt(precision.unit) * abs(finite(xp, right)).max() + precision.floor
    with np.errstate(all="ignore"):
        return xp.isfinite(right) & ~(distance_of(xp, got, right) <= allowed)


def _judge_output(xp: ArrayModule, name: str, got: Array, result: Result, outputs: Sequence[Array | None]) -> Judgement:
    if result.support is not None and result.latitude is None:
        return _concluded(name, _within_support(xp, got, result), DRAWN)
    latitudes = result.latitudes()
    reported = (Judgement("ambiguous", latitude.reason) for latitude in latitudes if not latitude.quiet)
    mildest = next(reported, Judgement("ok")) if result.support is None else DRAWN
    right, excused = nearest_allowed(xp, got, result.value, latitudes, outputs)
    return _concluded(name, compare_result(xp, got, replace(result, value=right), excused), mildest)


def nearest_allowed(
    xp: ArrayModule, got: Array, right: Array, latitudes: Sequence[Latitude], outputs: Sequence[Array | None]
) -> tuple[Array, Array | None]:
    """The allowed answer that is nearest to `got`, and the elements at which any answer is allowed."""
    excused = None
    for latitude in latitudes:
        if latitude.accept is not None:
            with np.errstate(all="ignore"):
                right = latitude.accept(outputs)
        elif latitude.other is not None:
            right = _nearer_answer(xp, got, right, latitude)
        else:
            excused = latitude.where if excused is None else excused | latitude.where
    return right, excused


def _nearer_answer(xp: ArrayModule, got: Array, first: Array, latitude: Latitude) -> Array:
    if not holds_numbers(got):
        return np.where(on_host(latitude.where) & (got == latitude.other), got, first)
    return xp.where(latitude.where & nearer(xp, got, first, latitude.other), latitude.other, first)


def _within_support(xp: ArrayModule, got: Array, result: Result) -> Comparison:
    assert result.support is not None
    assert result.dtype is not None
    low, high = sorted(result.support)
    slack = precision_of(result.dtype).unit * max(abs(low), abs(high)) if is_float(result.dtype) else 0.0
    return compare(xp, got, xp.full(got.shape, (low + high) / 2), (high - low) / 2 + slack)


def _concluded(name: str, comparison: Comparison, mildest: Judgement) -> Judgement:
    if comparison.failed:
        return Judgement("wrong", f'In "{name}", {comparison.detail}.', comparison.error)
    return replace(mildest, error=comparison.error)
