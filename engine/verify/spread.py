"""How far two honest runtimes may differ at a tensor deep in a model.

No formula gives that, since it depends on how the model amplifies rounding. So it is measured: the model is run
with every rounded result pushed up or down at random by its own bound, and the spread of the tensor is watched.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from engine.device import Array, ArrayModule, Tensor
from engine.evaluate import tensor_of
from engine.graph import Graph
from engine.ops.registry import Result
from engine.precision import is_float, precision_of
from engine.samples import Sample
from engine.values import holds_numbers
from engine.verify.drift import ideal_run
from engine.verify.trace import Trace

# Each draw is run with both signs, so that a value on a threshold is seen on either side of it.
DRAWS = 2
# A sum's bound has all its roundings lean one way. Pushing every sum in a deep model that far would hide real faults.
SUM_SHARE = 1 / 16
RUNTIMES = 2


def measure_tolerances(graph: Graph, sample: Sample, trace: Trace, names: Collection[str]) -> dict[str, Array]:
    xp = trace.device.xp

    def run(keep: Callable[[Result], Tensor]) -> dict[str, Array]:
        steps = ideal_run(trace.device, graph, sample, lambda: trace, keep)
        wanted = ((name, made[name].data) for _, made in steps for name in made if name in names)
        return {name: values.astype(xp.float64) for name, values in wanted if holds_numbers(values)}

    with np.errstate(all="ignore"):
        ideal = run(tensor_of)
        spreads = {name: xp.zeros_like(values) for name, values in ideal.items()}
        for seed in range(DRAWS):
            for sign in (1, -1):
                for name, values in run(partial(_pushed, xp, np.random.default_rng(seed), sign)).items():
                    if name in ideal and values.shape == ideal[name].shape:
                        spreads[name] = xp.maximum(spreads[name], _finite(xp, abs(values - ideal[name])))
        return {name: RUNTIMES * _smoothed(xp, spreads[name], abs(_finite(xp, ideal[name]))) for name in ideal}


def _finite(xp: ArrayModule, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def _pushed(xp: ArrayModule, random: np.random.Generator, sign: int, result: Result) -> Tensor:
    tensor = tensor_of(result)
    if result.bound is None or not is_float(tensor.dtype) or not holds_numbers(tensor.data):
        return tensor
    precision = precision_of(tensor.dtype)
    push = _finite(xp, xp.asarray(result.bound(replace(precision, sum_unit=precision.sum_unit * SUM_SHARE))))
    directions = xp.asarray(sign * (2 * random.integers(0, 2, tensor.data.shape, np.int8) - 1))
    # Arithmetic on whole numbers is exact in any runtime, and models compute shapes with it.
    whole = (tensor.data == xp.rint(tensor.data)).all() and (abs(tensor.data) * precision.unit <= 1).all()
    return tensor if whole else Tensor(xp.asarray(tensor.data + directions * push), tensor.dtype)


def _smoothed(xp: ArrayModule, spread: Array, size: Array) -> Array:
    """A few draws can happen to cancel at one element, so each also gets the tensor's typical spread.

    Typical means the median, absolute and relative: one huge or flipped element must not excuse the others.
    """
    live = size > 0
    if not live.any():
        return spread
    return spread + xp.median(spread[live]) + size * xp.median(spread[live] / size[live])
