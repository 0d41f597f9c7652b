"""Comparing two tensors on the device. Only statistics reach the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.compare.reducer import Reducer, reducer_for
from nodewise.engine.compare.statistics import Allowed, Gap, distance_of, excess_of, part_of
from nodewise.engine.ir.precision import Precision, is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Container, elements, holds_numbers, layout, stacked
from nodewise.engine.ops.registry import Result
from nodewise.engine.report.schema import SNR_LIMIT_DB, UNBOUNDED, Drift, LocalError


@dataclass(frozen=True)
class Comparison:
    error: LocalError
    detail: str = ""  # What differs, in words, when the error is beyond its bound.

    @property
    def failed(self) -> bool:
        return self.error.ratio > 1


AGREEMENT = Comparison(LocalError(0.0, 0.0, []))


def compare_result(xp: ArrayModule, got: Array, result: Result, excused: Array | None = None) -> Comparison:
    """Hold `got` to a recomputed result and its bound."""
    assert result.dtype is not None
    if result.bound is None or not is_float(result.dtype):
        return compare(xp, got, result.value, excused=excused)
    precision = precision_of(result.dtype)
    with np.errstate(all="ignore"):
        bound = result.bound(precision)
    return compare(xp, got, result.value, bound, precision.floor, excused=excused, overflow=precision)


def compare(
    xp: ArrayModule,
    got: Array,
    want: Array,
    bound: Allowed | None = None,
    floor: float = 0.0,
    *,
    excused: Array | None = None,
    overflow: Precision | None = None,
) -> Comparison:
    """Find the element that is farthest beyond `bound` plus `floor`. With no bound, the tensors must be equal.

    Elements where `excused` is true are not judged. With `overflow`, neither are those that outgrow that type.
    """
    got = got if isinstance(want, Container) else stacked(xp, got)
    if isinstance(got, Container) or isinstance(want, Container):
        if layout(got) != layout(want):
            return unlike(f"it is {layout(got):.200} where {layout(want):.200} is right")
        got, want = elements(xp, got), elements(xp, want)
    if got.shape != want.shape:
        return unlike(f"the shape is {list(got.shape)} where {list(want.shape)} is right")
    if not (holds_numbers(got) and holds_numbers(want)):
        return _compare_strings(on_host(got), on_host(want), False if excused is None else on_host(excused))
    excess = None
    if xp is not np and excused is None and not callable(bound):
        excess = reducer_for(xp).excess(got, want, bound, floor)()
    if excess is None or (excess.off and excess.irregular and overflow):
        excess = excess_of(xp, got, want, bound, floor, excused=excused, overflow=overflow)
    at = excess.at
    error = LocalError(min(excess.ratio, UNBOUNDED), min(excess.max_abs, UNBOUNDED), list(at))
    if not excess.off:
        return Comparison(error)
    cell = tuple(slice(index, index + 1) for index in at)
    with np.errstate(all="ignore"):
        allowed = xp.asarray(part_of(xp, 0.0 if bound is None else bound, got.shape, cell)).item() + floor
    margin = f", give or take {allowed:.2g}" if 0 < allowed < math.inf else ""
    found, right = told_apart(got[at].item(), want[at].item())
    off = f"{excess.off} of {got.size} values are off"
    return Comparison(error, f"{off}; the worst, at {list(at)}, is {found} where {right} is right{margin}")


def unlike(detail: str, at: Sequence[int] = ()) -> Comparison:
    return Comparison(LocalError(UNBOUNDED, UNBOUNDED, list(at)), detail)


def _compare_strings(got: Array, want: Array, excused: Array) -> Comparison:
    differs = np.asarray(got != want) & np.logical_not(excused)
    if not differs.any():
        return AGREEMENT
    at = [int(index) for index in np.unravel_index(differs.argmax(), got.shape)]
    found, right = (f"{values[tuple(at)]!r:.200}" for values in (got, want))
    return unlike(
        f"{differs.sum()} of {got.size} values are off; the first, at {at}, is {found} where {right} is right", at
    )


def told_apart(*values: float) -> list[str]:
    """As short as they can be while they still differ."""
    short = [f"{value:.9g}" if isinstance(value, float) else str(value) for value in values]
    return short if len(set(short)) > 1 else list(map(str, values))


def nearer(xp: ArrayModule, got: Array, first: Array, other: Array) -> Array:
    """Where `got` is closer to `other` than to `first`."""
    with np.errstate(all="ignore"):
        closer = (distance_of(xp, got, other) < distance_of(xp, got, first)) | (xp.isfinite(got) & ~xp.isfinite(first))
    return (
        (got != first)
        & ~(xp.isnan(got) & xp.isnan(first))
        & (closer | (got == other) | (xp.isnan(got) & xp.isnan(other)))
    )


@dataclass(frozen=True)
class Departure:
    """How onnxruntime's tensor differs from the one in the float64 run."""

    drift: Drift
    lost: int = 0  # The elements that are NaN or infinite only in onnxruntime's.
    blank: bool = False  # Every finite element of the float64 run is 0.


def departure(reducer: Reducer, got: Array, ideal: Array) -> Callable[[], Departure | None]:
    if layout(got) != layout(ideal):
        return lambda: None
    got, ideal = elements(reducer.xp, got), elements(reducer.xp, ideal)
    if holds_numbers(got) and holds_numbers(ideal):
        measured = reducer.gap(got, ideal)
        return lambda: _departure(measured())
    same = np.array_equal(on_host(got), on_host(ideal))
    return lambda: _departure(Gap()) if same else None


def _departure(gap: Gap) -> Departure:
    if gap.lost or gap.gained:
        return Departure(Drift(UNBOUNDED, -SNR_LIMIT_DB), gap.lost)
    with np.errstate(all="ignore"):
        snr_db = float(10 * np.log10(np.float64(gap.signal) / gap.noise))
    snr_db = SNR_LIMIT_DB if not gap.max_abs or math.isnan(snr_db) else max(min(snr_db, SNR_LIMIT_DB), -SNR_LIMIT_DB)
    return Departure(Drift(min(gap.max_abs, UNBOUNDED), snr_db), blank=not gap.signal)
