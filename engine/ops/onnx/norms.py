"""Normalisation."""

import math
from collections.abc import Sequence
from dataclasses import replace

from numpy.lib.array_utils import normalize_axis_index
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion, kernels
from nodewise.engine.ops.bounds import QUOTIENT, wider_on_cuda
from nodewise.engine.ops.moments import Moments
from nodewise.engine.ops.registry import Call, Latitude, Result, op

MVN_EPSILON = 1e-9


def _per_channel(x: Array, values: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op("BatchNormalization")
def batch_normalization(
    xp: ArrayModule,
    x: Array,
    *parameters: Array,
    call: Call,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
    consumed_inputs: Sequence[int] = (),
) -> list[Result]:
    # With spatial = 0 the statistics already have a sample's whole shape.
    scale, bias, mean, variance = (_per_channel(x, v) if spatial else v.reshape(x.shape[1:]) for v in parameters)
    if not (training_mode or any(call.node.outputs[1:])):  # Before opset 14, further outputs ask for training.
        return [kernels.normalise(xp, x, scale, bias, mean, variance + epsilon)]
    moments = Moments(xp, Result(x), (0, *range(2, x.ndim)) if spatial else (0,), epsilon)

    def stored(statistic: Result) -> Result:
        return replace(fusion.moved(xp, statistic, lambda v: v.reshape(parameters[2].shape)), dtype=call.types[3])

    def running(old: Array, new: Result) -> Result:
        return stored(fusion.add(old * momentum, fusion.multiply(new, Result(1 - momentum))))

    batch_mean, batch_variance = moments.mean_result(), moments.variance_result()
    saved_variance, saved_gain = stored(batch_variance), stored(moments.gain_result())
    reason = "The specification does not say whether saved_var is the variance or one over the standard deviation."
    return [
        moments.normalised(scale, bias),
        running(mean, batch_mean),
        running(variance, batch_variance),
        stored(batch_mean),
        replace(
            saved_variance,
            bound=lambda p: xp.maximum(fusion.error(saved_variance, p), fusion.error(saved_gain, p)),
            latitude=lambda: Latitude(saved_variance.value != saved_gain.value, reason, saved_gain.value),
        ),
    ]


@op("InstanceNormalization")
def instance_normalization(
    xp: ArrayModule, x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5, consumed_inputs: Sequence[int] = ()
) -> Result:
    moments = Moments(xp, Result(x), tuple(range(2, x.ndim)), epsilon)
    y = moments.normalised(scale := _per_channel(x, scale), _per_channel(x, bias))
    # With one sample cuDNN does it all, in float32. With more, onnxruntime's own kernel applies the statistics.
    return wider_on_cuda(y, lambda p: moments.in_half_steps(scale, p) if p.cuda_half and len(x) > 1 else 0.0)


def _trailing(x: Array, axis: int) -> kernels.Axes:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


@op("LayerNormalization")  # It is standard from opset 17, but onnxruntime's optimiser writes it at any.
def layer_normalization(
    xp: ArrayModule,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Result, Result, Result]:
    stash = tensor_dtype_to_np_dtype(stash_type)
    moments = Moments(xp, Result(x), _trailing(x, axis), epsilon, stash=precision_of(stash))
    mean, gain = (replace(statistic, dtype=stash) for statistic in (moments.mean_result(), moments.gain_result()))
    return moments.normalised(scale, bias), mean, gain


@op("RMSNormalization", since=23)
@op("SimplifiedLayerNormalization")  # onnxruntime's name for it, also in the default domain.
def rms_normalization(
    xp: ArrayModule, x: Array, scale: Array, *, call: Call, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Result, Result]:
    stash = tensor_dtype_to_np_dtype(stash_type)
    moments = Moments(xp, Result(x), _trailing(x, axis), epsilon, centred=False, stash=precision_of(stash))
    return replace(moments.normalised(scale), dtype=call.types[1]), replace(moments.gain_result(), dtype=stash)


def _grouped(
    xp: ArrayModule, x: Array, scale: Array, bias: Array, groups: int, epsilon: float, stash: Precision | None
) -> Result:
    """`scale` and `bias` have a value for each group, or for each channel."""
    if x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not make {groups} equal groups")
    blocks = x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    # The standard's function body takes the variance in one pass.
    moments = Moments(xp, Result(blocks), (2, 3), epsilon, one_pass=True, stash=stash)
    y = moments.normalised(scale.reshape(groups, -1, 1), bias.reshape(groups, -1, 1))
    return kernels.rearranged(y, lambda values: values.reshape(x.shape))


@op("GroupNormalization", since=18)
def group_normalization_18(
    xp: ArrayModule, x: Array, scale: Array, bias: Array, *, call: Call, num_groups: int, epsilon: float = 1e-5
) -> Result:
    assert call.types[0] is not None
    return _grouped(xp, x, scale, bias, num_groups, epsilon, precision_of(call.types[0]))


@op("GroupNormalization", since=21)
def group_normalization(
    xp: ArrayModule, x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Result:
    return _grouped(xp, x, scale, bias, num_groups, epsilon, precision_of(tensor_dtype_to_np_dtype(stash_type)))


@op("LpNormalization")
def lp_normalization(xp: ArrayModule, x: Array, *, axis: int = -1, p: int = 2) -> Result:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    count, total = x.shape[axis], (abs(x) ** p).sum(axis=axis, keepdims=True)
    y = xp.where(total == 0, 0.0, x / total ** (1 / p))

    def bound(precision: Precision) -> Array:
        # Powers that underflow drop out of the sum, and a sum that overflows turns the result into zeros.
        lost = xp.where(total < precision.sum_largest, count * precision.sum_floor / total, 1.0)
        share = count * precision.sum_unit / p + 2 * QUOTIENT * precision.unit + lost
        return xp.where(y == 0, 0.0, share * abs(y))

    return Result(y, bound)


def _standardised(xp: ArrayModule, x: Array, axes: kernels.Axes) -> Result:
    """Before opset 29 the definition takes the variance in one pass, and was first published without its epsilon."""
    moments = Moments(xp, Result(x), axes, MVN_EPSILON, one_pass=True, after_root=True)
    y = moments.normalised()
    share = xp.where(moments.variance > 0, MVN_EPSILON / xp.sqrt(moments.variance), 0.0)
    return Result(y.value, lambda p: (1 + share) * fusion.error(y, p) + share * abs(y.value))


@op("MeanVarianceNormalization")  # The experimental form, which old exports hold.
def mean_variance_normalization_1(
    xp: ArrayModule, x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Result:
    axes = (0, *range(1 if across_channels else 2, x.ndim))
    if normalize_variance:
        return _standardised(xp, x, axes)
    return fusion.add(x, fusion.multiply(Moments(xp, Result(x), axes, 0.0).mean_result(), Result(-1.0)))


@op("MeanVarianceNormalization", since=9)
def mean_variance_normalization_9(xp: ArrayModule, x: Array, *, axes: Sequence[int] = (0, 2, 3)) -> Result:
    return _standardised(xp, x, tuple(axes or range(x.ndim)))


@op("MeanVarianceNormalization", since=29)
def mean_variance_normalization(
    xp: ArrayModule, x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = MVN_EPSILON
) -> Result:
    return Moments(xp, Result(x), tuple(axes or range(x.ndim)), epsilon, after_root=True).normalised()
