"""Small models that every sound installation runs: one for each family of kernels, and so for each library behind them.

A runtime's error reads much the same whether the model or the machine is at fault. If it cannot get through these
either, its error says nothing of the model.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser

from nodewise.engine.ir.graph import HostArray, Node, Shape
from nodewise.engine.ops.traits import nodes_inside
from nodewise.engine.runtimes.protocol import Crash, Session

Opener = Callable[[onnx.ModelProto], Session]
Case = tuple[onnx.ModelProto, dict[str, HostArray]]
IMAGE = (2, 32, 14, 14)


@dataclass(frozen=True)
class Family:
    name: str
    shape: Shape  # Of the input, `x`.
    body: str  # In ONNX's text form. It ends in `y`.
    weights: Mapping[str, Shape] = field(default_factory=dict)
    kin: str = ""  # Operators that are not in the body, and run on the same library.

    def case(self, dtype: str = "float32") -> Case:
        random, element = np.random.default_rng(0), dtype.removesuffix("32")
        signature = f"({element}{list(self.shape)} x) => (y)"
        proto = _parsed(f"{signature} {{ {self.body} }}")
        for name, shape in self.weights.items():
            # A vector is a bias, a gain or a variance. Other weights keep their results near 1.
            values = random.uniform(0.5, 1.5, shape) if len(shape) < 2 else random.normal(size=shape)
            values /= math.sqrt(math.prod(shape[1:]))
            proto.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(dtype), name))
        return proto, {"x": random.normal(size=self.shape).astype(dtype)}

    @property
    def operators(self) -> frozenset[str]:
        return frozenset([*(node.op_type for node in self.case()[0].graph.node), *self.kin.split()]) - {"Constant"}


def _parsed(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> known_good {graph}')


FAMILIES = (
    Family(
        "elementwise arithmetic",
        IMAGE,
        """a = Mul (x, x)  b = Add (a, k)  c = Sqrt (b)  d = Div (x, c)  e = Exp (d)  f = Log (e)  g = Erf (f)
        h = Tanh (g)  i = Sigmoid (h)  j = Sub (i, d)  y = Relu (j)""",
        {"k": (14,)},
    ),
    Family(
        "data movement",
        IMAGE,
        """a = Transpose <perm = [0, 2, 3, 1]> (x)  b = Concat <axis = 1> (a, a)  c = Flatten (b)
        rows = Constant <value_ints = [1, 0, 1]> ()  y = Gather (c, rows)""",
    ),
    Family(
        "matrix products",
        (48, 128),
        "a = MatMul (x, w)  y = Gemm <transB = 1> (a, v, b)",
        {"w": (128, 96), "v": (64, 96), "b": (64,)},
        "Einsum FusedMatMul FusedGemm Attention MultiHeadAttention",
    ),
    Family(
        "convolutions",
        IMAGE,
        """a = Conv <pads = [1, 1, 1, 1]> (x, w, b)  c = Conv <group = 32> (a, v)
        y = ConvTranspose <strides = [2, 2]> (c, u)""",
        {"w": (32, 32, 3, 3), "b": (32,), "v": (32, 1, 3, 3), "u": (32, 8, 2, 2)},
        "FusedConv NhwcConv",
    ),
    Family(
        "pooling",
        IMAGE,
        """a = MaxPool <kernel_shape = [2, 2]> (x)  b = AveragePool <kernel_shape = [3, 3]> (a)
        y = GlobalAveragePool (b)""",
        kin="GlobalMaxPool",
    ),
    Family(
        "normalisation",
        IMAGE,
        "a = BatchNormalization (x, k, k, k, k)  b = InstanceNormalization (a, k, k)  y = LayerNormalization (b, g, g)",
        {"k": (32,), "g": (14,)},
        "SkipLayerNormalization SimplifiedLayerNormalization RMSNormalization",
    ),
    Family(
        "reductions",
        IMAGE,
        """last = Constant <value_ints = [-1]> ()  a = Softmax (x)  b = ReduceMax (a, last)
        rows = Constant <value_ints = [2]> ()  c = ReduceMean (b, rows)  y = ReduceSum (c)""",
        kin="LogSoftmax ReduceMin ReduceL2",
    ),
    Family(
        "recurrences",
        (6, 2, 16),
        "y = LSTM <hidden_size = 16> (x, w, r)",
        {"w": (1, 64, 16), "r": (1, 64, 16)},
        "GRU RNN",
    ),
)


def locale_case(locale: str = "") -> Case:
    """StringNormalizer asks the system for a locale: by default, for en_US.UTF-8."""
    proto = _parsed('(string[1] x) => (y) { y = StringNormalizer <case_change_action = "LOWER"> (x) }')
    proto.graph.node[0].attribute.extend([onnx.helper.make_attribute("locale", locale)] if locale else [])
    return proto, {"x": np.array(["Word"], object)}


def setup_fault(open_session: Opener, suspects: Iterable[Node] = ()) -> str | None:
    """Why a crash at one of these nodes says nothing of the model, if it does not.

    To be called while the crash is still held, and with it the session that may have filled a GPU.
    """
    cases = {f"a known-good model of {family.name}": family.case() for family in FAMILIES}
    for node in (inner for suspect in suspects for inner in (suspect, *nodes_inside(suspect))):
        if node.op == "StringNormalizer":
            cases["a known-good StringNormalizer"] = locale_case(node.attributes.get("locale", ""))
    for name, (proto, feeds) in cases.items():
        try:
            open_session(proto).run(feeds)
        except Crash as crash:
            return (
                f"onnxruntime cannot run even {name} here, so its failure says nothing of this model. "
                f"`nodewise doctor` says how to mend the installation. onnxruntime says: {crash}"
            )
    return None
