"""Comparing two tensors on the device. Only statistics reach the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.device import Array, ArrayModule, on_host
from engine.ops.registry import Result
from engine.precision import Precision, is_float, precision_of
from engine.report import SNR_LIMIT_DB, UNBOUNDED, Drift, LocalError
from engine.values import Container, elements, holds_numbers, layout, stacked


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
        bound = result.bound(precision) + precision.floor
    return compare(xp, got, result.value, bound, excused=excused, overflow=precision)


def compare(
    xp: ArrayModule,
    got: Array,
    want: Array,
    bound: Array | None = None,
    *,
    excused: Array | None = None,
    overflow: Precision | None = None,
) -> Comparison:
    """Find the element that is farthest beyond `bound`. With no bound, the tensors must be equal.

    Elements where `excused` is true are not judged. With `overflow`, neither are those that outgrow that type.
    """
    got = got if isinstance(want, Container) else stacked(xp, got)
    if isinstance(got, Container) or isinstance(want, Container):
        if layout(got) != layout(want):
            return _unlike(f"it is {layout(got):.200} where {layout(want):.200} is right")
        got, want = elements(xp, got), elements(xp, want)
    if got.shape != want.shape:
        return _unlike(f"the shape is {list(got.shape)} where {list(want.shape)} is right")
    if not (holds_numbers(got) and holds_numbers(want)):
        return _compare_strings(on_host(got), on_host(want), False if excused is None else on_host(excused))
    if not got.size or (bound is None and (got == want).all()):
        return AGREEMENT
    bound = 0.0 if bound is None else bound
    with np.errstate(all="ignore"):
        distance = distance_of(xp, got, want)
        ratio = distance / bound
        if excused is not None or not math.isfinite(ratio.max().item()):
            fine = (got == want) | (xp.isnan(got) & xp.isnan(want))
            if excused is not None:
                fine = fine | excused
            if overflow is not None:
                fine = fine | overflowed(xp, got, want, bound, overflow)
            distance = xp.where(fine, 0.0, xp.where(xp.isnan(distance), math.inf, distance))
            ratio = xp.where(fine, 0.0, xp.where(xp.isnan(ratio), math.inf, ratio))
    at = tuple(int(index) for index in np.unravel_index(ratio.argmax().item(), got.shape))
    error = LocalError(min(ratio[at].item(), UNBOUNDED), min(distance.max().item(), UNBOUNDED), list(at))
    if error.ratio <= 1:
        return Comparison(error)
    allowed = xp.broadcast_to(xp.asarray(bound), got.shape)[at].item()
    margin = f", give or take {allowed:.2g}" if 0 < allowed < math.inf else ""
    found, right = told_apart(got[at].item(), want[at].item())
    off = f"{(ratio > 1).sum().item()} of {got.size} values are off"
    return Comparison(error, f"{off}; the worst, at {list(at)}, is {found} where {right} is right{margin}")


def _unlike(detail: str, at: Sequence[int] = ()) -> Comparison:
    return Comparison(LocalError(UNBOUNDED, UNBOUNDED, list(at)), detail)


def _compare_strings(got: Array, want: Array, excused: Array) -> Comparison:
    differs = np.asarray(got != want) & np.logical_not(excused)
    if not differs.any():
        return AGREEMENT
    at = [int(index) for index in np.unravel_index(differs.argmax(), got.shape)]
    found, right = (f"{values[tuple(at)]!r:.200}" for values in (got, want))
    return _unlike(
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


def distance_of(xp: ArrayModule, got: Array, want: Array) -> Array:
    if got.dtype.kind == "c" or want.dtype.kind == "c":
        return abs(got - want).astype(xp.float64)
    if got.dtype.kind == "f" or want.dtype.kind == "f":
        return abs(got - want.astype(xp.float64, copy=False))
    # float64 would lose the low bits of large integers. The unsigned difference is exact even where it wraps.
    high, low = got.astype(xp.uint64), want.astype(xp.uint64)
    return xp.where(got > want, high - low, low - high).astype(xp.float64)


def overflowed(xp: ArrayModule, got: Array, want: Array, bound: Array, precision: Precision) -> Array:
    """Where an honest kernel gives no finite number: the result, or a term on the way to it, outgrows the type."""
    itself = xp.isinf(got) & (xp.sign(got) * want + bound >= precision.largest)
    on_the_way = ~xp.isfinite(got) & (bound >= precision.sum_unit * precision.sum_largest)
    return xp.isfinite(want) & (itself | on_the_way)


@dataclass(frozen=True)
class Departure:
    """How onnxruntime's tensor differs from the one in the float64 run."""

    drift: Drift
    lost: int = 0  # The elements that are NaN or infinite only in onnxruntime's.


def departure(xp: ArrayModule, got: Array, ideal: Array) -> Departure | None:
    if layout(got) != layout(ideal):
        return None
    got, ideal = elements(xp, got), elements(xp, ideal)
    if not (holds_numbers(got) and holds_numbers(ideal)):
        same = np.array_equal(on_host(got), on_host(ideal))
        return Departure(Drift(0.0, SNR_LIMIT_DB)) if same else None
    if not got.size:
        return Departure(Drift(0.0, SNR_LIMIT_DB))
    with np.errstate(all="ignore"):
        distance, signal = distance_of(xp, got, ideal).ravel(), ideal.real.astype(xp.float64, copy=False).ravel()
        worst = distance.max().item()
        if not math.isfinite(worst):
            if lost := (xp.isfinite(ideal) & ~xp.isfinite(got)).sum().item():
                return Departure(Drift(UNBOUNDED, -SNR_LIMIT_DB), lost)
            if (~xp.isfinite(ideal) & xp.isfinite(got)).any():
                return Departure(Drift(UNBOUNDED, -SNR_LIMIT_DB))
            distance, signal = (xp.where(xp.isfinite(signal), values, 0.0) for values in (distance, signal))
            worst = distance.max().item()
        snr_db = (10 * xp.log10(xp.dot(signal, signal) / xp.dot(distance, distance))).item()
    snr_db = SNR_LIMIT_DB if worst == 0 or math.isnan(snr_db) else max(min(snr_db, SNR_LIMIT_DB), -SNR_LIMIT_DB)
    return Departure(Drift(min(worst, UNBOUNDED), snr_db))
