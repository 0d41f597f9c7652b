"""Measuring a bound where no formula gives one, because it depends on how a graph amplifies rounding.

The graph is run with every rounded result pushed up or down at random by its own bound, and the spread is watched.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers
from nodewise.engine.ops.registry import Result, tensor_of

Keep = Callable[[Result], Tensor]  # What a run makes of each result before the next node reads it.
Key = TypeVar("Key")

# Each draw is run with both signs, so that a value on a threshold is seen on either side of it.
DRAWS = 2
# A sum's bound has all its roundings lean one way. Pushing every sum in a deep model that far would hide real faults.
SUM_SHARE = 1 / 16
RUNTIMES = 2
MEDIAN_OF = 4096  # Elements, about.
PERIOD = 65537  # A prime, so that the signs repeat along no axis of a tensor.


def measure_spread(
    xp: ArrayModule, run: Callable[[Keep], Mapping[Key, Array]], draws: int = DRAWS, sum_share: float = SUM_SHARE
) -> dict[Key, Array]:
    """How far two honest runtimes may differ in each array of numbers that `run` gives."""

    def numbers(keep: Keep) -> dict[Key, Array]:
        return {key: values.astype(xp.float64) for key, values in run(keep).items() if holds_numbers(values)}

    with np.errstate(all="ignore"):
        ideal = numbers(tensor_of)
        spreads = {key: xp.zeros_like(values) for key, values in ideal.items()}
        for seed in range(draws):
            for sign in (1, -1):
                push = partial(pushed, xp, np.random.default_rng(seed), sign, sum_share=sum_share)
                for key, values in numbers(push).items():
                    if key in ideal and values.shape == ideal[key].shape:
                        spreads[key] = xp.maximum(spreads[key], finite(xp, abs(values - ideal[key])))
        return {key: RUNTIMES * smoothed(xp, spreads[key], abs(finite(xp, ideal[key]))) for key in ideal}


def finite(xp: ArrayModule, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def pushed(
    xp: ArrayModule,
    random: np.random.Generator,
    sign: int,
    result: Result,
    sum_share: float = SUM_SHARE,
    unit: float = 0.0,
) -> Tensor:
    """`unit` is the roundoff of a narrower type, if the result may have been computed in one."""
    tensor = tensor_of(result)
    if not holds_numbers(tensor.data):
        return tensor
    for latitude in result.latitudes() if sign > 0 else ():
        if latitude.quiet and latitude.other is not None:  # A rounding boundary is seen from both sides too.
            other = xp.where(latitude.where, latitude.other, tensor.data).astype(tensor.data.dtype)
            tensor = Tensor(other, tensor.dtype)
    if result.bound is None or not rounds(xp, tensor):
        return tensor
    own = precision_of(tensor.dtype)
    with np.errstate(all="ignore"):
        push = result.bound(replace(own, unit=max(own.unit, unit), sum_unit=own.sum_unit * sum_share))
    return moved(xp, random, sign, tensor, push)


def smoothed(xp: ArrayModule, spread: Array, size: Array) -> Array:
    """A few draws can happen to cancel at one element, so each also gets the tensor's typical spread."""
    absolute, relative = typical(xp, spread, size)
    return spread + absolute + size * relative


def sample_stride(size: int) -> int:
    return size // MEDIAN_OF | 1


def typical(xp: ArrayModule, spread: Array, values: Array) -> tuple[float, float]:
    """The median, absolute and relative to the values: one huge or flipped element must not excuse the others."""
    stride = sample_stride(spread.size)
    some, sizes = spread.reshape(-1)[::stride], abs(finite(xp, values.reshape(-1)[::stride]))
    live = sizes > 0
    if not live.any():
        return 0.0, 0.0
    with np.errstate(over="ignore"):
        return xp.median(some[live]).item(), xp.median(some[live] / sizes[live]).item()


def rounds(xp: ArrayModule, tensor: Tensor) -> bool:
    """Arithmetic on small whole numbers is exact in any runtime, and models compute shapes with it."""
    x = tensor.data
    if not holds_numbers(x) or not is_float(tensor.dtype) or not x.size:
        return False
    some = x.reshape(-1)[:: x.size // 64 | 1]
    if (some != xp.rint(some)).any():
        return True
    return not ((x == xp.rint(x)) & (abs(x).astype(xp.float64) <= 1 / precision_of(tensor.dtype).unit)).all()


@cache
def _directions(xp: ArrayModule) -> Array:
    """Random signs, twice over. Drawing one for each element would take longer than all the rest of a pushed run."""
    return xp.asarray(np.tile(np.random.default_rng(0).choice([-1.0, 1.0], PERIOD), 2))


def moved(xp: ArrayModule, random: np.random.Generator, sign: int, tensor: Tensor, distance: Array) -> Tensor:
    """Each element that far up or down, at random. The other sign gives the mirror image."""
    start, data, distance = int(random.integers(PERIOD)), tensor.data, xp.asarray(distance)
    directions = _directions(xp)[start : start + PERIOD]
    directions = xp.tile(directions, -(-data.size // PERIOD)) if data.size > PERIOD else directions
    with np.errstate(all="ignore"):
        distance = distance if not distance.size or xp.isfinite(distance.max()) else finite(xp, distance)
        step = directions[: data.size].reshape(data.shape) * distance
        return Tensor(xp.asarray(data + step if sign > 0 else data - step), tensor.dtype)
