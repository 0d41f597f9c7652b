"""Activation functions."""

import math

from engine.device import Array, ArrayModule
from engine.ops import kernels
from engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, rounded, scaled, unless_nan
from engine.ops.registry import Call, Latitude, Result, op
from engine.precision import is_float, precision_of

FLOAT32_MAX = 3.4028234663852886e38


@op("Relu", widen=False)
def relu(xp: ArrayModule, x: Array) -> Result:
    return unless_nan(xp, xp.maximum(x, 0), "Relu")


@op("LeakyRelu")
def leaky_relu(xp: ArrayModule, x: Array, *, alpha: float = 0.01) -> Result:
    return rounded(xp.where(x < 0, alpha * x, x), 2 * ARITHMETIC)  # The kernel rounds alpha too.


@op("PRelu", since=7)
def prelu(xp: ArrayModule, x: Array, slope: Array) -> Result:
    return rounded(xp.where(x < 0, slope * x, x))


@op("Elu")
def elu(xp: ArrayModule, x: Array, *, alpha: float = 1.0) -> Result:
    return kernels.elu(xp, x, alpha)


@op("Selu", since=6)
def selu(xp: ArrayModule, x: Array, *, alpha: float = 1.67326319217681885, gamma: float = 1.0507010221481323) -> Result:
    return kernels.elu(xp, x, alpha, gamma)


@op("Sigmoid")
def sigmoid(xp: ArrayModule, x: Array) -> Result:
    return kernels.sigmoid(xp, x)


@op("Softplus")
def softplus(xp: ArrayModule, x: Array) -> Result:
    y = xp.logaddexp(x, 0.0)
    # The specification's log(exp(x) + 1) rounds a number near 1, which costs the tail an absolute error.
    return scaled(y, lambda: y + 1, LIBRARY)


@op("HardSigmoid")
def hard_sigmoid(xp: ArrayModule, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Result:
    # Where the line is not clipped, |alpha * x| is at most 1 + |beta|.
    return Result(xp.clip(alpha * x + beta, 0.0, 1.0), lambda p: QUOTIENT * p.unit * (1 + abs(beta)))


@op("HardSwish", since=14)
def hard_swish(xp: ArrayModule, x: Array) -> Result:
    return scaled(x * xp.clip(x / 6 + 0.5, 0.0, 1.0), lambda: abs(xp.maximum(x, -3.0)), 2 * QUOTIENT)


@op("Gelu", since=20)
def gelu(xp: ArrayModule, x: Array, *, approximate: str = "none") -> Result:
    if approximate == "tanh":
        gate = xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        gate = kernels.erf(xp, x / math.sqrt(2))
    return scaled(x / 2 * (1 + gate), lambda: abs(x), LIBRARY)  # 1 + gate cancels for negative x.


@op("Clip", since=6)
def clip_6(xp: ArrayModule, x: Array, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Result:
    exact = unless_nan(xp, xp.minimum(xp.maximum(x, min), max), "Clip")
    # The limits are float32 attributes, which a narrower kernel has to round.
    return Result(
        exact.value, lambda p: xp.where(exact.value == x, 0.0, p.unit * abs(exact.value)), None, exact.latitude
    )


@op("Clip", since=11)
def clip(xp: ArrayModule, x: Array, low: Array | None = None, high: Array | None = None, *, call: Call) -> Result:
    dtype = call.types[0]
    assert dtype is not None
    # The default limits are the type's finite ones, so they clip an infinity.
    top = precision_of(dtype).largest if is_float(dtype) else xp.iinfo(dtype).max
    bottom = -top if is_float(dtype) else xp.iinfo(dtype).min
    x = xp.maximum(x, bottom if low is None else low.reshape(()))
    x = xp.minimum(x, top if high is None else high.reshape(()))
    return unless_nan(xp, x, "Clip")


def _as_matrix(x: Array, axis: int) -> Array:
    """Before opset 13, Softmax and its kin span `axis` and every later axis together."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Softmax")
def softmax_1(xp: ArrayModule, x: Array, *, axis: int = 1) -> Result:
    return kernels.rearranged(kernels.softmax(xp, _as_matrix(x, axis), (1,)), lambda y: y.reshape(x.shape))


@op("Softmax", since=13)
def softmax(xp: ArrayModule, x: Array, *, axis: int = -1) -> Result:
    return kernels.softmax(xp, x, (axis,))


@op("LogSoftmax")
def log_softmax_1(xp: ArrayModule, x: Array, *, axis: int = 1) -> Result:
    return kernels.rearranged(kernels.log_softmax(xp, _as_matrix(x, axis), (1,)), lambda y: y.reshape(x.shape))


@op("LogSoftmax", since=13)
def log_softmax(xp: ArrayModule, x: Array, *, axis: int = -1) -> Result:
    return kernels.log_softmax(xp, x, (axis,))


@op("Hardmax", since=13, widen=False)
def hardmax(xp: ArrayModule, x: Array, *, axis: int = -1) -> Result:
    y = xp.moveaxis(kernels.hardmax(xp, xp.moveaxis(x, axis, -1)), -1, axis)
    reason = "The specification does not define the maximum of NaN."
    return Result(y, latitude=lambda: Latitude(xp.isnan(x).any(axis=axis, keepdims=True), reason))
