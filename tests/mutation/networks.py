"""Small random networks of the usual families, with their inputs."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from tests.mutation.builder import PROBES, Builder
from tests.mutation.editing import pick

BATCH, LENGTH = 4, 6


@dataclass(frozen=True)
class Network:
    model: onnx.ModelProto
    description: str
    probes: list  # The first is the input that nodewise gets. Together they take every branch and read every row.
    calibration: list


def signal(b, *shape):
    """An input whose last axis is correlated, and may have outlier channels, as real activations do."""
    width = shape[-1]
    mixing = 0.6 * np.eye(width) + b.rng.standard_normal((width, 4)) @ b.rng.normal(0, 0.4, (4, width)) / width**0.5
    if b.chance(0.3):
        mixing[:, b.rng.integers(width, size=2)] *= 5
    return b.input("x", lambda rng, _: (rng.standard_normal(shape) @ mixing).astype("float32"))


def activation(b, x):
    match pick(b.rng, ("Relu", "Relu", "Tanh", "LeakyRelu", "gelu", "silu", "relu6")):
        case "gelu":
            cumulative = b.op("Add", b.op("Erf", b.op("Div", x, b.constant(2**0.5))), b.constant(1))
            return b.op("Mul", b.op("Mul", x, cumulative), b.constant(0.5))
        case "silu":
            return b.op("Mul", x, b.op("Sigmoid", x))
        case "relu6":
            return b.op("Clip", x, b.constant(0), b.constant(6))
        case "LeakyRelu":
            return b.op("LeakyRelu", x, alpha=0.1)
        case op_type:
            return b.op(op_type, x)


def linear(b, x, width, out, gemm=False):
    if gemm:
        return b.op("Gemm", x, b.weight(out, width, fan_in=width), b.bias(out), transB=1)
    if b.chance(0.1):
        weight = b.op("Transpose", b.weight(out, width, fan_in=width), perm=[1, 0])
    else:
        weight = b.weight(width, out, fan_in=width)
    y = b.op("MatMul", x, weight)
    return b.op("Add", y, b.bias(out)) if b.chance(0.8) else y


def layer_norm(b, x, width):
    if b.chance(0.7):
        return b.op("LayerNormalization", x, b.gain(width), b.bias(width), axis=-1, epsilon=1e-5)
    centred = b.op("Sub", x, b.op("ReduceMean", x, b.integers([-1])))
    variance = b.op("ReduceMean", b.op("Pow", centred, b.constant(2)), b.integers([-1]))
    unit = b.op("Div", centred, b.op("Sqrt", b.op("Add", variance, b.constant(1e-5))))
    return b.op("Add", b.op("Mul", unit, b.gain(width)), b.bias(width))


def feed_forward(b, x, width, flat=False):
    hidden = width * pick(b.rng, (1, 2))
    y = layer_norm(b, x, width) if b.chance(0.4) else x
    y = linear(b, activation(b, linear(b, y, width, hidden, flat and b.chance(0.3))), hidden, width)
    return b.op("Add", y, x) if b.chance(0.7) else y


def self_attention(b, x, width, mask):
    heads = pick(b.rng, (2, 4))
    normed = layer_norm(b, x, width)
    q, k, v = (
        b.op("Transpose", b.op("Reshape", linear(b, normed, width, width), b.integers([0, 0, heads, -1])), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = b.op("Mul", b.op("MatMul", q, k), b.constant((width / heads) ** -0.5))
    masked = pick(b.rng, (-1e4, -30))
    if mask:
        scores = b.op("Where", mask, scores, b.constant(masked))
    else:
        scores = b.op("Add", scores, b.constant(np.triu(np.full((LENGTH, LENGTH), masked), 1)))
    mixed = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
    return b.op("Add", linear(b, b.op("Reshape", mixed, b.integers([0, 0, width])), width, width), x)


def convolution(b, x, channels, out):
    size, group = pick(b.rng, (1, 3, 3)), pick(b.rng, (1, 1, 2, channels)) if channels == out else 1
    weight = b.weight(out, channels // group, size, size, fan_in=channels // group * size**2)
    bias = [b.bias(out)] if b.chance(0.6) else []
    y = b.op("Conv", x, weight, *bias, kernel_shape=[size] * 2, pads=[size // 2] * 4, group=group)
    if b.chance(0.7):
        y = b.op("BatchNormalization", y, b.gain(out), b.bias(out), b.bias(out), b.gain(out), epsilon=1e-5)
    return y


def residual(b, x, channels):
    y = convolution(b, activation(b, convolution(b, x, channels, channels)), channels, channels)
    return b.op("Relu", b.op("Add", y, x))


# A family gives its features, their width and their rank.
def mlp(b):
    features, width = pick(b.rng, (20, 32, 64)), pick(b.rng, (32, 48, 64))
    x = activation(b, linear(b, signal(b, 2 * BATCH, features), features, width))
    for _ in range(b.rng.integers(1, 4)):
        x = b.nested(x, lambda inner: feed_forward(b, inner, width, flat=True))
    return x, width, 2


def convolutional(b):
    channels = pick(b.rng, (8, 16))
    x = b.op("Relu", convolution(b, signal(b, BATCH, 3, 8, 8), 3, channels))
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    if b.chance(0.25):
        b.features.add("ties")
        x, indices = b.op("MaxPool", x, outputs=2, **window)
        b.side_outputs[indices] = (TensorProto.INT64, 4)
    else:
        x = b.op(pick(b.rng, ("MaxPool", "AveragePool")), x, **window)
    for _ in range(b.rng.integers(1, 3)):
        x = b.nested(x, lambda inner: residual(b, inner, channels))
    if b.chance(0.5):
        return b.op("Flatten", b.op("GlobalAveragePool", x)), channels, 2
    return b.op("Flatten", x), channels * 16, 2


def lookup(b, width):
    """Each sample reads a third of the table's rows."""
    thirds = b.rng.permutation(3 * BATCH * LENGTH).reshape(3, BATCH, LENGTH)
    ids = b.input("ids", lambda rng, number: rng.permuted(thirds[number % 3].ravel()).reshape(BATCH, LENGTH))
    x = b.op("Gather", b.weight(thirds.size, width, fan_in=1), ids)
    return b.op("Add", x, b.bias(LENGTH, width)) if b.chance(0.6) else x


def padding_mask(rng, _):
    return np.arange(LENGTH) < rng.integers(2, LENGTH + 1, (BATCH, 1, 1, 1))


def attention(b):
    width = pick(b.rng, (16, 32))
    x = lookup(b, width) if b.chance(0.4) else signal(b, BATCH, LENGTH, width)
    mask = b.input("mask", padding_mask) if b.chance(0.5) else None
    x = b.nested(x, lambda inner: self_attention(b, inner, width, mask))
    return b.nested(x, lambda inner: feed_forward(b, inner, width)), width, 3


def embedding(b):
    width = pick(b.rng, (16, 32, 64))
    x = b.nested(layer_norm(b, lookup(b, width), width), lambda inner: feed_forward(b, inner, width))
    if b.chance(0.3):
        return b.op("ReduceMean", x, b.integers([1]), keepdims=0), width, 2
    return x, width, 3


def recurrent(b):
    width = pick(b.rng, (16, 32))
    x = b.op("Transpose", signal(b, BATCH, LENGTH, width), perm=[1, 0, 2])
    cell, gates = pick(b.rng, (("LSTM", 4), ("GRU", 3), ("RNN", 1), ("Loop", 1)))
    if cell == "Loop":
        b.features.add("loop")
        projected = linear(b, x, width, width)

        def step(state, number):
            return b.op("Tanh", b.op("Add", linear(b, state, width, width), b.op("Gather", projected, number)))

        return b.steps(b.bias(BATCH, width), LENGTH, step), width, 2
    weights = [b.weight(1, gates * width, width, fan_in=width) for _ in range(2)]
    y = b.op(cell, x, *weights, b.bias(1, 2 * gates * width), hidden_size=width)
    y = b.op("Transpose", b.op("Squeeze", y, b.integers([1])), perm=[1, 0, 2])
    return b.nested(y, lambda inner: feed_forward(b, inner, width)), width, 3


def with_noise(b, x):
    """The noise is not symmetric about zero, or a copy that subtracted it would be faithful."""
    b.features.add("random")
    size = pick(b.rng, (0.05, 0.3))
    if b.chance(0.5):
        return b.op("Add", x, b.op("RandomNormalLike", x, mean=size, scale=size, seed=1.0))
    return b.op("Add", x, b.op("RandomUniformLike", x, low=0.0, high=2 * size, seed=1.0))


def ranking(b, scores):
    """Indices among scores that are clipped, so that many are equal."""
    b.features.add("ties")
    clipped = b.op("Clip", scores, b.constant(0), b.constant(pick(b.rng, (0.5, 6))))
    if b.chance(0.5):
        return b.op("ArgMax", clipped, axis=-1)
    return b.op("TopK", clipped, b.integers([3]), outputs=2, axis=-1)[1]


def draw_network(rng):
    b = Builder(rng)
    family = pick(rng, (mlp, convolutional, attention, embedding, recurrent))
    x, width, rank = family(b)
    if b.chance(0.15):
        x = with_noise(b, x)
    classes = pick(rng, (10, 16, 24))
    scores = linear(b, x, width, classes)
    y = b.op(pick(rng, ("Softmax", "LogSoftmax", "Sigmoid")), scores) if b.chance(0.3) else scores
    if not b.side_outputs and b.chance(0.4):
        b.side_outputs = (
            {x: (TensorProto.FLOAT, rank)} if b.chance(0.5) else {ranking(b, scores): (TensorProto.INT64, rank)}
        )
    samples = [{name: sample(rng, number) for name, sample in b.samplers.items()} for number in range(PROBES + 8)]
    if "x" in b.samplers and b.chance(0.15):
        b.features.add("NaN")
        first_item = samples[0]["x"][0]
        first_item.flat[rng.integers(first_item.size)] = np.nan
    model = b.model({y: (TensorProto.FLOAT, rank)} | b.side_outputs)
    return Network(model, "+".join([family.__name__, *sorted(b.features)]), samples[:PROBES], samples[PROBES:])
