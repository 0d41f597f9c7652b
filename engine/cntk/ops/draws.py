"""CNTK's random primitives. No other program can repeat CNTK's draws, so these give draws of their own."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from nodewise.engine.cntk.ops.operands import primitive
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import QUOTIENT, summed
from nodewise.engine.ops.onnx.creation import NORMAL_REACH
from nodewise.engine.ops.registry import Call, Result

# No generator's draw lies this many scales from its centre.
GUMBEL_REACH = 100
BY_SIMULATION = "Without duplicates, CNTK estimates these frequencies by a random trial that no one else can repeat."


def _generator(call: Call) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(call.node.outputs[0].encode()))


@primitive("RandomDistribution", widen=False)
def random_distribution(
    xp: ArrayModule,
    like: Array | None = None,
    *,
    randomDistributionType: str,
    randomDistributionArgs: Sequence[float],
    newShape: Shape = (),
    newDataType: int = 0,
    call: Call,
) -> Result:
    shape, random = newShape if like is None else like.shape, _generator(call)
    first, second = randomDistributionArgs[0], randomDistributionArgs[-1]
    match randomDistributionType:
        case "uniform":
            draw, support = random.uniform(first, second, shape), (first, second)
        case "normal" | "gumbel":
            draw = getattr(random, randomDistributionType)(first, second, shape)
            reach = NORMAL_REACH if randomDistributionType == "normal" else GUMBEL_REACH
            support = first - reach * second, first + reach * second
        case "bernoulli":
            draw, support = np.asarray(random.random(shape) < first, float), (math.floor(first), math.ceil(first))
        case _:
            raise Unsupported(f"The engine has no CNTK {randomDistributionType} distribution.")
    return Result(xp.asarray(draw), support=support)


@primitive("RandomSample")
def random_sample(xp: ArrayModule, weights: Array, *, numSamples: int, allowDuplicates: bool, call: Call) -> Result:
    """One row for each sample, with a 1 at its class. The class with the largest noisy log-weight is a fair draw."""
    noise = _generator(call).gumbel(size=(numSamples if allowDuplicates else 1, weights.size))
    keys = xp.log(weights.reshape(-1)) + xp.asarray(noise)
    classes = keys.argmax(axis=1) if allowDuplicates else xp.argsort(-keys[0])[:numSamples]
    return Result((classes[:, None] == xp.arange(weights.size)).astype(np.float64), support=(0.0, 1.0))


@primitive("RandomSampleInclusionFrequency")
def inclusion_frequency(xp: ArrayModule, weights: Array, *, numSamples: int, allowDuplicates: bool) -> Result:
    if not allowDuplicates:
        raise Unsupported(BY_SIMULATION)
    y = numSamples * weights / kernels.total(xp, weights, tuple(range(weights.ndim)), False).value
    return summed(y, lambda: abs(y), weights.size + QUOTIENT)
