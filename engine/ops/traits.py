"""What an operator does, as far as anything but its own arithmetic needs to know. A function is its body."""

from collections.abc import Iterator
from enum import Flag, auto
from weakref import WeakKeyDictionary

from onnx import TensorProto

from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import CNTK_DOMAIN, Node
from nodewise.engine.ops.registry import OPERATORS


class Trait(Flag):
    DRAWS = auto()  # Its result may be random.
    READS_SHAPE = auto()  # It looks only at its input's shape.
    PRODUCT = auto()  # It sums products, as a matrix product or a convolution does.
    LOOKUP = auto()  # It reads some rows of a table.
    MOVES = auto()  # It gives the same values in another shape or order.
    CONVERTS = auto()  # It gives the same numbers in another type or memory layout.
    QUANTISED = auto()  # It takes or gives quantised values.
    ROUNDS_INPUT = auto()  # It may quantise a float input by itself.
    DECIDES = auto()  # Its result jumps at a threshold.
    PIECEWISE = auto()  # A constant among its inputs matters only for some data.
    CANCELS = auto()  # Its terms can cancel.


BLOCKED_DOMAIN = "com.microsoft.nchwc"
DOMAINS = ("", "ai.onnx.ml", "com.microsoft", BLOCKED_DOMAIN, "com.ms.internal.nhwc", CNTK_DOMAIN)
NARROW_FLOATS = {code for name, code in TensorProto.DataType.items() if name.startswith(("FLOAT8", "FLOAT6", "FLOAT4"))}
_QUANTISED_PRODUCTS = """ConvInteger MatMulInteger MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul
    QLinearConv QLinearMatMul QGemm QAttention DynamicQuantizeLSTM MatMulNBits MatMulBnb4"""
_OPERATORS = {
    Trait.DRAWS: """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        RandomDistribution RandomSample""",
    Trait.READS_SHAPE: "Shape Size RandomNormalLike RandomUniformLike RandomDistribution",
    Trait.PRODUCT: f"""Conv ConvTranspose DeformConv FusedConv NhwcConv NhwcFusedConv CausalConvWithState MatMul
        FusedMatMul TransposeMatMul GroupedMatMul Gemm FusedGemm Einsum RNN GRU LSTM Attention MultiHeadAttention
        GroupQueryAttention LinearAttention FlexAttention Convolution Times TransposeTimes Recurrence
        OptimizedRNNStack ConvTransposeWithDynamicPads CDist {_QUANTISED_PRODUCTS}""",
    Trait.LOOKUP: """Gather GatherND GatherElements GatherBlockQuantized ArrayFeatureExtractor EmbedLayerNormalization
        QEmbedLayerNormalization""",
    Trait.MOVES: "Transpose Reshape Flatten Squeeze Unsqueeze",
    Trait.CONVERTS: "Cast CastLike Identity ReorderInput ReorderOutput QuantizeLinear DequantizeLinear",
    Trait.QUANTISED: f"""QuantizeLinear DequantizeLinear DynamicQuantizeLinear GatherBlockQuantized QLinearAdd
        QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearConcat QLinearWhere QLinearAveragePool
        QLinearGlobalAveragePool QEmbedLayerNormalization {_QUANTISED_PRODUCTS}""",
    Trait.ROUNDS_INPUT: "MatMulNBits",
    Trait.DECIDES: """Greater GreaterOrEqual Less LessOrEqual Equal ArgMax ArgMin TopK Floor Ceil Round Sign Hardmax
        Cast QuantizeLinear DynamicQuantizeLinear NonMaxSuppression NonZero""",
    Trait.PIECEWISE: "Greater GreaterOrEqual Less LessOrEqual Equal Clip Min Max Where PRelu",
    Trait.CANCELS: "Sub Add Sum MatMul Gemm Conv ReduceSum ReduceMean CDist",
}
_TRAITS: dict[str, Trait] = {}
for _trait, _names in _OPERATORS.items():
    _TRAITS |= {name: _TRAITS.get(name, Trait(0)) | _trait for name in _names.split()}
_OF_A_BODY = Trait.DRAWS | Trait.PRODUCT | Trait.QUANTISED | Trait.ROUNDS_INPUT
_known: WeakKeyDictionary[Node, Trait] = WeakKeyDictionary()

# The inputs that hold quantised codes.
CODES = {
    **dict.fromkeys(("DequantizeLinear", "Gather", "GatherBlockQuantized"), (0,)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"), (0, 1)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "QAttention", "MatMulNBits", "MatMulBnb4"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), (0, 3)),
    "QLinearConv": (0, 3, 8),
    "QGemm": (0, 3, 6),
    "QLinearWhere": (1, 4),
    "QLinearConcat": tuple(range(2, 300, 3)),
    "DynamicQuantizeLSTM": (1, 2),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
}
# The input that holds the scale of the result's codes. Their zero point comes next.
RESULT_SCALE = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
}


def bodies_of(node: Node) -> list[Body]:
    """An operator comes before a model's function of the same name."""
    if isinstance(node, FunctionNode) and (node.domain, node.op) not in OPERATORS:
        return [node.body]
    return [value for _, value in sorted(node.attributes.items()) if isinstance(value, Body)]


def nodes_inside(node: Node) -> Iterator[Node]:
    for body in bodies_of(node):
        for inner in body.graph.nodes:
            yield inner
            yield from nodes_inside(inner)


def operator_of(node: Node) -> str:
    """The name under which this module knows the node. Empty for a function, or in another domain."""
    return node.op if node.domain in DOMAINS and not (isinstance(node, FunctionNode) and bodies_of(node)) else ""


def _traits(node: Node) -> Trait:
    op = operator_of(node)
    traits = _TRAITS.get(op, Trait(0))
    if op == "Dropout" and node.domain != CNTK_DOMAIN and len(node.inputs) > 2:  # It has a training mode.
        traits |= Trait.DRAWS
    if op == "Cast" and node.attributes.get("to") in NARROW_FLOATS:
        traits |= Trait.QUANTISED
    for inner in (inner for body in bodies_of(node) for inner in body.graph.nodes):
        traits |= traits_of(inner) & _OF_A_BODY
    return traits


def traits_of(node: Node) -> Trait:
    if (traits := _known.get(node)) is None:
        traits = _known[node] = _traits(node)
    return traits


def draws(node: Node) -> bool:
    return Trait.DRAWS in traits_of(node)


def is_product(node: Node) -> bool:
    return Trait.PRODUCT in traits_of(node)


def is_quantised(node: Node) -> bool:
    return Trait.QUANTISED in traits_of(node)


def only_copies(node: Node) -> bool:
    return bool(traits_of(node) & (Trait.MOVES | Trait.CONVERTS))


def passes_on(node: Node) -> bool:
    """Whether it computes nothing, so that a difference in its result came from before it."""
    return (only_copies(node) and not is_quantised(node)) or operator_of(node) in ("ZipMap", "SequenceConstruct")
