"""Single nodes at the sizes that real models have, since cuDNN and cuBLAS pick their algorithms by size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft."


@dataclass(frozen=True)
class Kernel:
    op: str
    title: str
    operands: Callable  # Of a Draw. The first `fed` are the graph's inputs, and the rest its weights.
    attributes: dict
    fed: int = 1
    opset: int = 20

    @property
    def name(self):
        return f"{self.op.removeprefix(MICROSOFT)}-{self.title}".rstrip("-")

    def build(self, dtype, data):
        """The model, and its inputs."""
        given = self.operands(Draw(np.dtype(dtype), data))
        arrays = {f"x{index}": np.asarray(x) for index, x in enumerate(given) if x is not None}
        inputs = dict(list(arrays.items())[: self.fed])
        domain, _, op = self.op.rpartition(".")
        names = [f"x{index}" * (x is not None) for index, x in enumerate(given)]
        graph = helper.make_graph(
            [helper.make_node(op, names, ["y"], "node", domain=domain, **self.attributes)],
            self.name,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in inputs.items()
            ],
            [onnx.ValueInfoProto(name="y")],
            [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in inputs],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def _patchy(x, random):
    """As behind a Relu: zero over whole areas, and a few values far above the rest."""
    along = np.arange(x.shape[-1]) % 16 < 9
    return np.maximum(x, 0) * along * np.where(random.random(x.shape) < 0.002, 30, 1)


DATA = {
    "noise": lambda x, random: x,
    "offset": lambda x, random: 3 + x / 4,
    "patchy": _patchy,
}


class Draw:
    def __init__(self, dtype, data):
        self._dtype, self._data, self._random = dtype, DATA[data], np.random.default_rng(0)

    def data(self, *shape, scale=1.0):
        return (scale * self._data(self._random.standard_normal(shape), self._random)).astype(self._dtype)

    def weight(self, *shape, fan_in=1):
        return (self._random.standard_normal(shape) / fan_in**0.5).astype(self._dtype)

    def positive(self, *shape):
        return self._random.uniform(0.1, 2, shape).astype(self._dtype)

    def constant(self, value):
        return np.asarray(value, self._dtype)


def _kernel(op, title, operands, fed=1, opset=20, **attributes):
    return Kernel(op, title, operands, attributes, fed, opset)


def _title(*shapes):
    return "-".join("x".join(map(str, shape)) for shape in shapes)


def _convolution(op, x, maps, kernel, stride=1, group=1, dilation=1, bias=True):
    w = (maps, x[1] // group, *kernel) if op == "Conv" else (x[1], maps // group, *kernel)

    def operands(d):
        return [d.data(*x), d.weight(*w, fan_in=np.prod(w[1:])), *[d.weight(maps)][:bias]]

    return _kernel(
        op,
        f"{_title(x, w)}-s{stride}d{dilation}{'-bias' * bias}",
        operands,
        strides=[stride] * len(kernel),
        dilations=[dilation] * len(kernel),
        pads=[(size - 1) // 2 * dilation for size in kernel] * 2,
        group=group,
    )


def _convolutions():
    conv, transposed = partial(_convolution, "Conv"), partial(_convolution, "ConvTranspose")
    for bias in (True, False):
        yield conv((2, 3, 64, 64), 32, (7, 7), stride=2, bias=bias)
        yield conv((2, 64, 28, 28), 64, (3, 3), bias=bias)
        yield conv((2, 256, 14, 14), 64, (1, 1), bias=bias)
    yield conv((1, 512, 7, 7), 512, (3, 3))
    yield conv((1, 1, 28, 28), 8, (5, 5))
    yield conv((1, 16, 32, 32), 16, (3, 3), bias=False)
    yield conv((32, 128, 14, 14), 128, (3, 3), bias=False)
    yield conv((32, 64, 56, 56), 64, (3, 3), bias=False)
    yield conv((16, 64, 27, 27), 96, (5, 5), bias=False)
    yield conv((32, 32, 24, 24), 32, (9, 9), bias=False)
    yield conv((8, 16, 48, 48), 16, (17, 17), bias=False)
    yield conv((2, 96, 28, 28), 96, (3, 3), group=96)
    yield conv((2, 96, 14, 14), 96, (7, 7), group=96)
    yield conv((2, 128, 14, 14), 128, (3, 3), group=32)
    yield conv((1, 32, 33, 33), 32, (3, 3), dilation=4)
    yield conv((1, 3, 64, 64), 192, (16, 16), stride=16)
    yield conv((1, 128, 600), 128, (11,))
    yield conv((1, 64, 900), 64, (7,), dilation=3)
    yield conv((1, 1, 8000), 64, (251,), stride=4)
    yield conv((1, 16, 8, 16, 16), 16, (3, 3, 3))
    yield transposed((2, 64, 16, 16), 32, (4, 4), stride=2)
    yield transposed((8, 64, 28, 28), 64, (3, 3), bias=False)
    yield transposed((16, 64, 14, 14), 64, (5, 5), bias=False)
    yield transposed((1, 128, 100), 64, (16,), stride=8)


def _products():
    for a, b in [
        ((1, 2048), (2048, 1000)),
        ((128, 384), (384, 384)),
        ((4, 64, 3072), (3072, 96)),
        ((16, 16384), (16384, 16)),
        ((2, 12, 64, 32), (2, 12, 32, 64)),
        ((37, 61), (61, 43)),
        ((64, 4), (4, 64)),
    ]:
        yield _kernel("MatMul", _title(a, b), lambda d, a=a, b=b: [d.data(*a), d.weight(*b, fan_in=a[-1])])
        yield _kernel("MatMul", f"{_title(a, b)}-fed", lambda d, a=a, b=b: [d.data(*a, scale=0.1), d.data(*b)], 2)
    for rows, depth, columns in [(1, 2048, 1000), (64, 768, 256), (16, 8192, 32)]:
        shapes = (rows, depth), (columns, depth)
        operands = lambda d, a=shapes[0], b=shapes[1]: [d.data(*a), d.weight(*b, fan_in=a[1]), d.weight(b[0])]  # noqa: E731
        yield _kernel("Gemm", _title(*shapes), operands, transB=1)
        yield _kernel("Gemm", f"{_title(*shapes)}-scaled", operands, transB=1, alpha=0.3, beta=0.7)
    pair = lambda d: [d.data(2, 4, 64, 32), d.data(2, 4, 48, 32)]  # noqa: E731
    yield _kernel("Einsum", "scores", pair, 2, equation="bhqd,bhkd->bhqk")
    yield _kernel(f"{MICROSOFT}FusedMatMul", "scores", pair, 2, alpha=0.17677669, transB=1)


def _reductions():
    names = "Sum Mean L1 L2 SumSquare LogSumExp Max"
    for shape, axes in [((64, 768), [1]), ((600, 48), [0]), ((2, 32, 28, 28), [2, 3]), ((8, 40, 24), [1])]:
        for name in names.split():
            operands = lambda d, shape=shape, axes=axes: [d.data(*shape), np.int64(axes)]  # noqa: E731
            yield _kernel(f"Reduce{name}", _title(shape, axes), operands)
    yield _kernel("ReduceProd", "", lambda d: [d.positive(64, 12), np.int64([1])])
    yield _kernel("ReduceLogSum", "", lambda d: [d.positive(64, 300), np.int64([1])])
    yield _kernel("CumSum", "", lambda d: [d.data(8, 500), np.int64(1)])
    for shape, axis in [((24, 64, 64), -1), ((8, 2000), -1), ((2, 32000), -1), ((2, 21, 16, 16), 1)]:
        for op in ("Softmax", "LogSoftmax"):
            yield _kernel(op, _title(shape), lambda d, shape=shape: [d.data(*shape, scale=3)], axis=axis)
    image = lambda d: [d.data(2, 16, 28, 28)]  # noqa: E731
    yield _kernel("GlobalAveragePool", "", image)
    yield _kernel("AveragePool", "", image, kernel_shape=[3, 3], pads=[1] * 4)
    yield _kernel("MaxPool", "", image, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    yield _kernel("LRN", "", image, size=5, alpha=0.01)


def _normalisations():
    def affine(*shape, axis=-1, count=2):
        return lambda d: [d.data(*shape), *[d.positive(shape[axis]), d.weight(shape[axis])][:count]]

    statistics = lambda d: [*affine(2, 32, 14, 14, axis=1)(d), d.weight(32), d.positive(32)]  # noqa: E731
    yield _kernel("BatchNormalization", "", statistics)
    for batch in (1, 3):
        yield _kernel("InstanceNormalization", f"{batch}", affine(batch, 16, 32, 32, axis=1))
    yield _kernel("GroupNormalization", "", affine(2, 32, 16, 16, axis=1), opset=21, num_groups=8)
    for width in (100, 768, 4096):
        yield _kernel("LayerNormalization", f"{width}", affine(2, 8, width))
        yield _kernel("RMSNormalization", f"{width}", affine(2, 8, width, count=1), opset=23)
        for op, count in (("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1)):
            skip = lambda d, w=width, count=count: [d.data(2, 8, w), *affine(2, 8, w, count=count)(d)]  # noqa: E731
            yield _kernel(MICROSOFT + op, f"{width}", skip, 2, epsilon=1e-5)
    yield _kernel("LpNormalization", "", affine(16, 384, count=0))


def _elementwise():
    names = """Tanh Sigmoid Erf Gelu Softplus Softsign Elu Selu Celu Mish HardSigmoid HardSwish LeakyRelu Sin Cos
        Reciprocal Round com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
    for op in names.split():
        yield _kernel(op, "contrib" * op.startswith(MICROSOFT), lambda d: [d.data(64, 129, scale=3)])
    yield _kernel("Exp", "", lambda d: [d.data(64, 129, scale=3).clip(None, 11)])  # Beyond that, float16 overflows.
    yield _kernel("Gelu", "tanh", lambda d: [d.data(64, 128, scale=3)], approximate="tanh")
    for op in ("Sin", "Cos"):
        yield _kernel(op, "far", lambda d: [d.data(64, 129, scale=500)])
    for op in ("Log", "Sqrt"):
        yield _kernel(op, "", lambda d: [d.positive(64, 129)])
    for op in ("Add", "Sub", "Mul", "Div", "PRelu", f"{MICROSOFT}BiasGelu"):
        yield _kernel(op, "", lambda d: [d.data(64, 128), d.weight(128)])
    for exponent in (2, 3, -0.5):
        yield _kernel("Pow", f"{exponent}", lambda d, exponent=exponent: [d.positive(64, 129), d.constant(exponent)])
    yield _kernel("Sum", "", lambda d: [d.data(64, 129) for _ in range(5)], 5)
    for mode in ("linear", "cubic"):
        for title, scale in (("up", 2.5), ("down", 0.6)):
            scales = lambda d, scale=scale: [d.data(1, 4, 30, 30), None, np.float32([1, 1, scale, scale])]  # noqa: E731
            yield _kernel("Resize", f"{mode}-{title}", scales, mode=mode)
    yield _kernel("GridSample", "", lambda d: [d.data(1, 4, 30, 30), d.weight(1, 20, 20, 2, fan_in=4)], 2)


def _sequences():
    for op, gates, attributes in (("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})):
        for steps, batch, width in ((20, 1, 64), (12, 16, 128)):

            def operands(d, rows=gates * width, steps=steps, batch=batch, width=width):
                weights = (d.weight(1, rows, width, fan_in=2 * width) for _ in range(2))
                return [d.data(steps, batch, width), *weights, d.weight(1, 2 * rows, fan_in=16)]

            yield _kernel(op, _title((steps, batch, width)), operands, hidden_size=width, **attributes)
    for length in (16, 200):
        heads = lambda d, length=length: [d.data(2, 4, length, 64) for _ in range(3)]  # noqa: E731
        joined = lambda d, length=length: [d.data(2, length, 256) for _ in range(3)]  # noqa: E731
        packed = lambda d, length=length: [d.data(2, length, 128), d.weight(128, 384, fan_in=128), d.weight(384)]  # noqa: E731
        yield _kernel("Attention", f"{length}", heads, 3, opset=23, is_causal=1)
        yield _kernel(f"{MICROSOFT}MultiHeadAttention", f"{length}", joined, 3, num_heads=4)
        yield _kernel(f"{MICROSOFT}Attention", f"packed-{length}", packed, num_heads=4)
    for rows in (1, 48):

        def blocks(d, rows=rows):
            codes = np.random.default_rng(1).integers(0, 256, (128, 16, 16), np.uint8)
            return [d.data(rows, 512), codes, d.positive(128, 16) / 100]

        yield _kernel(f"{MICROSOFT}MatMulNBits", f"{rows}", blocks, K=512, N=128, bits=4, block_size=32)


FAMILIES = (_convolutions, _products, _reductions, _normalisations, _elementwise, _sequences)
KERNELS = {kernel.name: kernel for family in FAMILIES for kernel in family()}
