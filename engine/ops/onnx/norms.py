"""Normalisation."""

from engine.device import Array, ArrayModule
from engine.errors import Unsupported
from engine.ops import kernels
from engine.ops.registry import Result, op


@op("BatchNormalization", since=7)
def batch_normalization(
    xp: ArrayModule,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Result:
    if training_mode:
        raise Unsupported("The engine has no BatchNormalization in training mode.")
    # With spatial = 0 the statistics already have a sample's whole shape.
    shape = (-1, *[1] * (x.ndim - 2)) if spatial else x.shape[1:]
    scale, bias, mean, variance = (values.reshape(shape) for values in (scale, bias, mean, variance))
    return kernels.normalise(xp, x, scale, bias, mean, variance + epsilon)
