"""Whether a derived tensor is what the original's region gives."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from nodewise.engine.arrays.blocks import Box, blocks_of
from nodewise.engine.arrays.device import Device
from nodewise.engine.compare.comparison import AGREEMENT, Comparison, compare, departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.compare.statistics import distance_of, excess_of
from nodewise.engine.interpret.perturb import finite, typical
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Tensor
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.pairs.layouts import View, views
from nodewise.engine.pairs.probing import probed_spread
from nodewise.engine.pairs.replay import Loss, Replay
from nodewise.engine.pairs.thresholds import LARGE, MARGIN, PLAINLY_SAME_DB, QUICK_RUNS


def snr_db(device: Device, got: Array, want: Array) -> float:
    distance = departure(reducer_for(device.xp), got, want)()
    return distance.drift.snr_db if distance else -math.inf


def agreement(
    device: Device, replay: Replay, name: str, got: Array, want: Tensor, loss: Loss, steps: int, quick: bool = False
) -> Comparison:
    """Most tensors are settled by the first pushed run. More are made only while they disagree.

    `steps` is how far an integer may be off in any case. A `quick` judgement gives up early, so it may fail wrongly.
    """
    xp = device.xp
    if got.shape != want.data.shape or not got.size:
        return compare(xp, got, want.data)
    precision = precision_of(want.dtype) if is_float(want.dtype) else None
    right = want.data

    def bound(box: Box, spread: Array | None = None, absolute: float = 0.0, relative: float = 0.0) -> Array:
        """The last rounding, and the margin times each element's spread and the typical one."""
        share = MARGIN * relative + (ARITHMETIC * max(precision.unit, loss.unit) if precision else 0.0)
        allowed = _sizes(xp, right[box]) * share
        allowed += MARGIN * absolute + (precision.floor + loss.floor if precision else steps)
        return allowed if spread is None else allowed + MARGIN * spread[box]

    if not excess_of(xp, got, right, bound if precision or steps else None, overflow=precision, until_failure=True).off:
        return AGREEMENT
    # Without each element's own spread the bound is only tighter, and a large tensor rarely needs that part.
    if not loss and right.size > LARGE and (probed := probed_spread(device, replay, name, right)):
        tighter = partial(bound, absolute=probed[0], relative=probed[1])
        if not excess_of(xp, got, right, tighter, overflow=precision, until_failure=True).off:
            return AGREEMENT
    spread, unstable, comparison = xp.zeros(right.shape), xp.zeros(right.shape, dtype=bool), None
    # A transform errs as much at faint elements as at loud ones. As a share of the faint, that would excuse the loud.
    most = _typical_share(xp, replay, name, right, replace(loss, cuda=False)) if loss.cuda else math.inf
    for other in itertools.islice(replay.pushed_values(name, loss), QUICK_RUNS if quick else None):
        any_unstable = _widen(xp, spread, unstable, other, right) or bool(comparison and unstable.any())
        absolute, relative = typical(xp, spread, right)
        measured = partial(bound, spread=spread, absolute=absolute, relative=min(relative, most))
        comparison = compare(xp, got, right, measured, excused=unstable if any_unstable else None, overflow=precision)
        if not comparison.failed:
            break
    return comparison or compare(xp, got, right, bound, overflow=precision)


def _typical_share(xp: ArrayModule, replay: Replay, name: str, right: Array, loss: Loss) -> float:
    spread, unstable = xp.zeros(right.shape), xp.zeros(right.shape, dtype=bool)
    for other in replay.pushed_values(name, loss):
        _widen(xp, spread, unstable, other, right)
    return typical(xp, spread, right)[1]


def _sizes(xp: ArrayModule, values: Array) -> Array:
    sizes = xp.asarray(abs(values.astype(np.float64, copy=False)))
    return sizes if math.isfinite(sizes.max().item()) else finite(xp, sizes)


def _widen(xp: ArrayModule, spread: Array, unstable: Array, other: Array, right: Array) -> bool:
    """Take one pushed run into the first two arrays, and tell whether it has unstable elements.

    Where rounding alone decides between a number and NaN, as for the root of a variance near 0, either is right.
    """
    found = False
    with np.errstate(all="ignore"):
        for box in blocks_of(xp, right.shape):
            distance = distance_of(xp, other[box].astype(xp.float64, copy=False), right[box])
            if not math.isfinite(distance.max().item()):
                unstable[box] |= ~xp.isfinite(distance) & (_sizes(xp, right[box]) > 0)
                distance, found = finite(xp, distance), True
            spread[box] = xp.maximum(spread[box], distance)
    return found


def closest_view(options: Iterable[View], likeness: Callable[[View], float]) -> tuple[float, View] | None:
    """The layout in which two tensors agree best, and how well. The search ends at one that is plainly right."""
    best = None
    for view in options:
        found = likeness(view)
        best = (found, view) if best is None or found > best[0] else best
        if found > PLAINLY_SAME_DB:
            break
    return best


def closest_layout(device: Device, values: Array, other: Array) -> tuple[float, Array] | None:
    """`values` in the shape of `other`. None if their sizes differ."""
    best = closest_view(views(values.shape, other.shape), lambda view: snr_db(device, other, view(device.xp, values)))
    return best and (best[0], best[1](device.xp, values))
