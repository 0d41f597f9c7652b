"""Conversion rules for random primitives. The converted model draws from the same distribution, not the same values."""

import math
from collections.abc import Sequence

import numpy as np

from engine.convert.builder import FLOAT32, Region, Value, rule
from engine.convert.indexing import marked
from engine.errors import Unsupported
from engine.graph import Shape
from engine.ops.cntk.draws import BY_SIMULATION


def _zeros(region: Region, shape: Shape) -> str:
    return region.emit("ConstantOfShape", list(shape))


def _gumbel(region: Region, like: str) -> str:
    uniform = region.emit("RandomUniformLike", like, low=float(np.finfo(np.float32).tiny), high=1 - 2**-24)
    return region.emit("Neg", region.emit("Log", region.emit("Neg", region.emit("Log", uniform))))


@rule("RandomDistribution")
def random_distribution(
    region: Region,
    like: Value | None = None,
    *,
    randomDistributionType: str,
    randomDistributionArgs: Sequence[float],
    newShape: Shape = (),
    newDataType: int = 0,
) -> Value:
    emit, first, second = region.emit, float(randomDistributionArgs[0]), float(randomDistributionArgs[-1])
    like = Value(_zeros(region, newShape), 0, newShape, FLOAT32) if like is None else region.cast(like, FLOAT32)
    match randomDistributionType:
        case "uniform":
            name = emit("RandomUniformLike", like, low=first, high=second)
        case "normal":
            name = emit("RandomNormalLike", like, mean=first, scale=second)
        case "gumbel":
            scale, centre = (region.constant(value, FLOAT32) for value in (second, first))
            name = emit("Add", emit("Mul", _gumbel(region, like.name), scale), centre)
        case "bernoulli":
            drawn = emit("Less", emit("RandomUniformLike", like), region.constant(first, FLOAT32))
            name = region.as_type(drawn, FLOAT32)
        case _:
            raise Unsupported(f"The converter has no {randomDistributionType} distribution.")
    return region.cast(like.become(name), region.source.result_type or FLOAT32)


@rule("RandomSample")
def random_sample(region: Region, weights: Value, *, numSamples: int, allowDuplicates: bool) -> Value:
    """The class with the largest noisy log-weight is a fair draw."""
    count = math.prod(weights.shape)
    logarithms = region.emit("Log", region.cast(region.reshape(weights, (count,)), FLOAT32))
    noise = _gumbel(region, _zeros(region, (numSamples, count) if allowDuplicates else (count,)))
    keys = region.emit("Add", logarithms, noise)
    if allowDuplicates:
        classes = region.emit("ArgMax", keys, axis=1, keepdims=0)
    else:
        _, classes = region.emit_all("TopK", 2, keys, [numSamples])
    return weights.become(marked(region, classes, count, weights.dtype), (numSamples, count))


@rule("RandomSampleInclusionFrequency")
def inclusion_frequency(region: Region, weights: Value, *, numSamples: int, allowDuplicates: bool) -> Value:
    if not allowDuplicates:
        raise Unsupported(BY_SIMULATION)
    shares = region.emit("Div", weights, region.emit("ReduceSum", weights, keepdims=0))
    return weights.become(region.emit("Mul", shares, region.constant(numSamples, weights.dtype)))
