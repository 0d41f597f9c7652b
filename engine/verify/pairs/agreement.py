"""Whether a derived tensor is what the original's region gives."""

import math

import numpy as np

from engine.device import Array, Device, Tensor
from engine.ops.bounds import ARITHMETIC
from engine.perturb import finite, smoothed
from engine.precision import is_float, precision_of
from engine.verify.compare import AGREEMENT, Comparison, compare, departure
from engine.verify.pairs.replay import Loss, Replay

# The pushed runs move each rounding by its whole bound, but a few draws can fall short of the worst case.
MARGIN = 2
# Quantisation noise is judged by its power, and not element by element. The pushed runs are already three times
# as noisy as rounding to the nearest step; this margin is for scales that were not taken from the largest value.
NOISE_MARGIN = 3
# No pushed run is needed to know that noise this far below the signal is within what 8 bits cost.
PLAINLY_QUANTISATION_DB = 30


def snr_db(device: Device, got: Array, want: Array) -> float:
    distance = departure(device.xp, got, want)
    return distance.drift.snr_db if distance else -math.inf


def agreement(
    device: Device, replay: Replay, name: str, got: Array, want: Tensor, loss: Loss, steps: int
) -> Comparison:
    """Most tensors are settled by the first pushed run. More are made only while they disagree.

    `steps` is how far an integer may be off in any case.
    """
    xp = device.xp
    if got.shape != want.data.shape or not got.size:
        return compare(xp, got, want.data)
    precision = precision_of(want.dtype) if is_float(want.dtype) else None
    size = abs(finite(xp, want.data.astype(np.float64, copy=False)))
    own = (
        steps
        if precision is None
        else ARITHMETIC * max(precision.unit, loss.unit) * size + precision.floor + loss.floor
    )
    comparison = compare(xp, got, want.data, own or None if precision is None else own, overflow=precision)
    if not comparison.failed or (loss.step and snr_db(device, got, want.data) > PLAINLY_QUANTISATION_DB):
        return AGREEMENT if comparison.failed else comparison
    spread, unstable = xp.zeros(size.shape), xp.zeros(size.shape, dtype=bool)
    for distance in replay.spreads(name, loss):
        spread = xp.maximum(spread, finite(xp, distance))
        # Where rounding alone decides between a number and NaN, as for the root of a variance near 0, either is right.
        unstable = unstable | (~xp.isfinite(distance) & (size > 0))
        if loss.step and _within_noise(device, got, want.data, spread + size.max() * loss.step):
            return AGREEMENT
        bound = own + MARGIN * smoothed(xp, spread, size)
        comparison = compare(
            xp, got, want.data, bound, excused=unstable if unstable.any() else None, overflow=precision
        )
        if not comparison.failed:
            break
    return comparison


def _within_noise(device: Device, got: Array, want: Array, noise: Array) -> bool:
    error = got.astype(np.float64) - want
    return bool((error * error).sum() <= NOISE_MARGIN**2 * (noise * noise).sum())
