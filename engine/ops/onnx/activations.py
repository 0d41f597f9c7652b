"""Activation functions."""

import math

from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, either_neighbour, rounded, scaled, unless_nan
from nodewise.engine.ops.registry import Call, Latitude, Result, op

FLOAT32_MAX = 3.4028234663852886e38
# The function bodies in the specification hold their constants in float32, even for a float64 input.
BODY_CONSTANT = 2.0**-24


@op("Relu", widen=False)
def relu(xp: ArrayModule, x: Array) -> Result:
    y = xp.zeros_like(x)  # NumPy's maximum is several times slower against a scalar.
    return unless_nan(xp, xp.maximum(x, y, out=y), "Relu")


@op("LeakyRelu")
def leaky_relu(xp: ArrayModule, x: Array, *, alpha: float = 0.01) -> Result:
    return rounded(xp.where(x < 0, alpha * x, x), 2 * ARITHMETIC)  # The kernel rounds alpha too.


@op("PRelu")
def prelu_1(xp: ArrayModule, x: Array, slope: Array) -> Result:
    if slope.ndim == 1 and slope.shape == x.shape[1:2]:  # Before broadcasting came, a vector held one for each channel.
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return prelu(xp, x, slope)


@op("PRelu", since=7)
def prelu(xp: ArrayModule, x: Array, slope: Array) -> Result:
    return rounded(xp.where(x < 0, slope * x, x))


@op("Elu")
def elu(xp: ArrayModule, x: Array, *, alpha: float = 1.0) -> Result:
    return kernels.elu(xp, x, alpha)


@op("Selu")
def selu_1(xp: ArrayModule, x: Array, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Result:
    return kernels.elu(xp, x, alpha, gamma)


@op("Selu", since=6)
def selu(xp: ArrayModule, x: Array, *, alpha: float = 1.67326319217681885, gamma: float = 1.0507010221481323) -> Result:
    return kernels.elu(xp, x, alpha, gamma)


@op("Sigmoid")
def sigmoid(xp: ArrayModule, x: Array) -> Result:
    return kernels.sigmoid(xp, x)


@op("Softplus")
def softplus(xp: ArrayModule, x: Array) -> Result:
    return kernels.softplus(xp, x)


@op("Softsign")
def softsign(xp: ArrayModule, x: Array) -> Result:
    return rounded(x / (1 + abs(x)), ARITHMETIC + QUOTIENT)


@op("Celu", since=12)
def celu(xp: ArrayModule, x: Array, *, alpha: float = 1.0) -> Result:
    y = xp.where(x > 0, x, alpha * xp.expm1(x / alpha))
    # As for Elu. With a negative alpha the exponential grows, and so does the effect of its rounded argument.
    return scaled(y, lambda: xp.where(x > 0, x, abs(alpha) + abs(y) * (1 + xp.maximum(x / alpha, 0.0))), LIBRARY)


@op("Swish", since=24)
def swish(xp: ArrayModule, x: Array, *, alpha: float = 1.0) -> Result:
    return scaled(x * kernels.sigmoid(xp, alpha * x).value, lambda: abs(x), LIBRARY)  # Sigmoid's error is absolute.


@op("Mish", since=18)
def mish(xp: ArrayModule, x: Array) -> Result:
    return scaled(x * xp.tanh(xp.logaddexp(x, 0.0)), lambda: abs(x), 2 * LIBRARY)  # Softplus's error is absolute.


@op("ThresholdedRelu")
def thresholded_relu(xp: ArrayModule, x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x > alpha, x, 0.0)


@op("Shrink", since=9)
def shrink(xp: ArrayModule, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Result:
    real = x.astype(xp.float64, copy=False)
    step = xp.where(real < -lambd, bias, -bias)
    live = (real < -lambd) | (real > lambd)
    if x.dtype.kind == "f":
        # A narrower kernel rounds the bias too.
        return scaled(xp.where(live, x + step, 0.0), lambda: xp.where(live, abs(x) + abs(bias), 0.0), ARITHMETIC)
    below = xp.where(live, x + xp.floor(step).astype(xp.int64).astype(x.dtype), xp.zeros_like(x))
    limits = xp.iinfo(x.dtype)
    return either_neighbour(
        xp, below, live & (bias % 1 != 0), lambda: live & ((real + step < limits.min) | (real + step > limits.max))
    )


@op("HardSigmoid")
def hard_sigmoid(xp: ArrayModule, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Result:
    # Where the line is not clipped, |alpha * x| is at most 1 + |beta|.
    return Result(xp.clip(alpha * x + beta, 0.0, 1.0), lambda p: QUOTIENT * p.unit * (1 + abs(beta)))


@op("HardSwish", since=14)
def hard_swish(xp: ArrayModule, x: Array) -> Result:
    y = x * xp.clip(x / 6 + 0.5, 0.0, 1.0)
    return Result(y, lambda p: (2 * QUOTIENT * p.unit + BODY_CONSTANT) * abs(xp.maximum(x, -3.0)))


@op("Gelu", since=20)
def gelu(xp: ArrayModule, x: Array, *, approximate: str = "none") -> Result:
    if approximate != "tanh":
        return scaled(x / 2 * (1 + kernels.erf(xp, x / math.sqrt(2))), lambda: abs(x), LIBRARY)  # The sum cancels.
    gate = xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return Result(x / 2 * (1 + gate), lambda p: (LIBRARY * p.unit + BODY_CONSTANT) * abs(x))


@op("Clip")
def clip_1(xp: ArrayModule, x: Array, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Result:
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


@op("Hardmax", widen=False)
def hardmax_1(xp: ArrayModule, x: Array, *, axis: int = 1) -> Result:
    return kernels.rearranged(hardmax(xp, _as_matrix(x, axis)), lambda y: y.reshape(x.shape))


@op("Hardmax", since=13, widen=False)
def hardmax(xp: ArrayModule, x: Array, *, axis: int = -1) -> Result:
    if not x.size:
        return Result(x)
    y = xp.moveaxis(kernels.hardmax(xp, xp.moveaxis(x, axis, -1)), -1, axis)
    reason = "The specification does not define the maximum of NaN."
    return Result(y, latitude=lambda: Latitude(xp.broadcast_to(xp.isnan(x).any(axis, keepdims=True), x.shape), reason))
