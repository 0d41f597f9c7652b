"""How far one array of numbers lies from another, in one pass over cache-sized blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.blocks import Box, blocks_of, corner_plus
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule

# What each element may be off by: one number, an array that broadcasts, or a function that gives either for a block.
Allowed = Array | Callable[[Box], Array]


@dataclass(frozen=True)
class Excess:
    ratio: float = 0.0  # The largest of distance over bound. Equal elements count as 0, and so do two NaNs.
    at: tuple[int, ...] = ()  # The first element that has it. Empty if an exact comparison found none that differ.
    max_abs: float = 0.0
    off: int = 0  # How many elements are beyond their bound.
    irregular: bool = False  # Always set if an element is NaN or, where there is a bound, infinite.


@dataclass(frozen=True)
class Gap:
    """The first three count only the elements that are finite in both arrays."""

    max_abs: float = 0.0
    noise: float = 0.0  # Sums of squares.
    signal: float = 0.0
    lost: int = 0  # The elements that are finite only in the ideal array,
    gained: int = 0  # and only in the other. Where both are 0, each element is finite in both or in neither.


def distance_of(xp: ArrayModule, got: Array, want: Array) -> Array:
    if got.dtype.kind == "c" or want.dtype.kind == "c":
        return abs(got - want).astype(xp.float64)
    if got.dtype.kind == "f" or want.dtype.kind == "f":
        distance = xp.asarray(got.astype(xp.float64, order="C"))
        distance -= want
        return xp.absolute(distance, out=distance)
    # float64 would lose the low bits of large integers. The unsigned difference is exact even where it wraps.
    high, low = got.astype(xp.uint64), want.astype(xp.uint64)
    return xp.where(got > want, high - low, low - high).astype(xp.float64)


def overflowed(xp: ArrayModule, got: Array, want: Array, bound: Array, precision: Precision) -> Array:
    """Where an honest kernel gives no finite number: the result, or a term on the way to it, outgrows the type."""
    itself = xp.isinf(got) & (xp.where(got > 0, 1.0, -1.0) * want + bound >= precision.largest)
    on_the_way = ~xp.isfinite(got) & (bound >= precision.sum_unit * precision.sum_largest)
    return xp.isfinite(want) & (itself | on_the_way)


def part_of(xp: ArrayModule, allowed: Allowed, shape: tuple[int, ...], box: Box) -> Array:
    if callable(allowed):
        return allowed(box)
    return xp.broadcast_to(allowed, shape)[box] if box and getattr(allowed, "ndim", 0) > 0 else allowed


def excess_of(
    xp: ArrayModule,
    got: Array,
    want: Array,
    bound: Allowed | None,
    floor: float = 0.0,
    *,
    excused: Array | None = None,
    overflow: Precision | None = None,
    until_failure: bool = False,
) -> Excess:
    """With no bound, the arrays must be equal. `floor` is added to the bound.

    Elements where `excused` is true are not judged. With `overflow`, neither are those that outgrow that type.
    """
    worst, at, max_abs, off, irregular = -1.0, list[int](), 0.0, 0, False
    with np.errstate(all="ignore"):
        for box in blocks_of(xp, got.shape) if got.size else ():
            ours, theirs = (want[box], got[box]) if box else (want, got)
            if bound is None and (theirs == ours).all():
                continue
            allowed = 0.0 if bound is None else part_of(xp, bound, got.shape, box)
            allowed = allowed + floor if floor else allowed
            distance = distance_of(xp, theirs, ours)
            ratios = (distance / allowed).reshape(-1)
            ratio = ratios[place := ratios.argmax().item()].item()
            if excused is not None or not math.isfinite(ratio):
                irregular = irregular or not xp.isfinite(distance).all()
                fine = (theirs == ours) | (xp.isnan(theirs) & xp.isnan(ours))
                if excused is not None:
                    fine = fine | part_of(xp, excused, got.shape, box)
                if overflow is not None:
                    fine = fine | overflowed(xp, theirs, ours, allowed, overflow)
                distance = xp.where(fine, 0.0, xp.where(xp.isnan(distance), math.inf, distance))
                ratios = xp.where(fine.reshape(-1), 0.0, xp.where(xp.isnan(ratios), math.inf, ratios))
                ratio = ratios[place := ratios.argmax().item()].item()
            if ratio > worst:
                worst, at = ratio, corner_plus(box, place, theirs.shape)
            max_abs = max(max_abs, distance.max().item())
            off += (ratios > 1).sum().item() if ratio > 1 else 0
            if off and until_failure:
                break
    return Excess(max(worst, 0.0), tuple(at if off or bound is not None else ()), max_abs, off, bool(irregular))


def gap_of(xp: ArrayModule, got: Array, ideal: Array) -> Gap:
    max_abs, noise, signal, lost, gained = 0.0, 0.0, 0.0, 0, 0
    with np.errstate(all="ignore"):
        for box in blocks_of(xp, got.shape) if got.size else ():
            ours, theirs = (ideal[box], got[box]) if box else (ideal, got)
            values = xp.asarray(ours.real.astype(xp.float64, order="C", copy=False))
            distance = distance_of(xp, theirs, values if ours.dtype.kind == "f" else ours).reshape(-1)
            values, largest = values.reshape(-1), distance.max().item()
            if not math.isfinite(largest):
                known, kept = xp.isfinite(ours).reshape(-1), xp.isfinite(theirs).reshape(-1)
                lost, gained = lost + (known & ~kept).sum().item(), gained + (kept & ~known).sum().item()
                distance, values = xp.where(known & kept, distance, 0.0), xp.where(known & kept, values, 0.0)
                largest = distance.max().item()
            max_abs = max(max_abs, largest)
            noise, signal = noise + xp.dot(distance, distance).item(), signal + xp.dot(values, values).item()
    return Gap(max_abs, noise, signal, lost, gained)
