"""Conversion rules for random primitives. The converted model draws from the same distribution, not the same values."""

import math
from collections.abc import Sequence

import numpy as np

from nodewise.engine.cntk.convert.builder import FLOAT32, Region, Value, rule
from nodewise.engine.cntk.convert.indexing import marked
from nodewise.engine.cntk.ops.draws import BY_SIMULATION
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape


def _draw(region: Region, op: str, like: Value, **parameters: float) -> str:
    """float32 draws in the shape of `like`, which need not exist if it has no name."""
    if like.name:
        return region.emit(f"{op}Like", region.cast(like, FLOAT32), **parameters)
    cells = like.become(region.emit(op, shape=like.shape or (1,), **parameters), like.shape or (1,))
    return region.reshape(cells, like.shape).name


def _gumbel(region: Region, like: Value) -> str:
    uniform = _draw(region, "RandomUniform", like, low=float(np.finfo(np.float32).tiny), high=1 - 2**-24)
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
    like = like or Value("", 0, newShape, FLOAT32)
    match randomDistributionType:
        case "uniform":
            name = _draw(region, "RandomUniform", like, low=first, high=second)
        case "normal":
            name = _draw(region, "RandomNormal", like, mean=first, scale=second)
        case "gumbel":
            scale, centre = (region.constant(value, FLOAT32) for value in (second, first))
            name = emit("Add", emit("Mul", _gumbel(region, like), scale), centre)
        case "bernoulli":
            drawn = emit("Less", _draw(region, "RandomUniform", like), region.constant(first, FLOAT32))
            name = region.as_type(drawn, FLOAT32)
        case _:
            raise Unsupported(f"The converter has no {randomDistributionType} distribution.")
    return region.cast(Value(name, like.lead, like.shape, FLOAT32), region.source.result_type or FLOAT32)


@rule("RandomSample")
def random_sample(region: Region, weights: Value, *, numSamples: int, allowDuplicates: bool) -> Value:
    """The class with the largest noisy log-weight is a fair draw."""
    count = math.prod(weights.shape)
    logarithms = region.emit("Log", region.cast(region.reshape(weights, (count,)), FLOAT32))
    noise = _gumbel(region, Value("", 0, (numSamples, count) if allowDuplicates else (count,), FLOAT32))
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
