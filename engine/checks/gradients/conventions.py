"""Where every framework's gradient is by convention, and not what moving an input would show."""

from nodewise.engine.ir.graph import CNTK_DOMAIN, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, holds_numbers
from nodewise.engine.ops.traits import operator_of

# Floats that are read as indices, flags or sizes. They often lie exactly on a threshold, and get no gradient.
_CNTK_INDICES = {"Gather": (0,), "OneHot": (0,), "Select": (0,), "Where": (0,), "ToSequence": (1,)}
_CNTK_INDICES |= dict.fromkeys(("PackedIndex", "GatherPacked", "ScatterPacked", "ROIPooling"), (1,))
_ONNX_INDICES = {"OneHot": (0, 1), "Resize": (1, 2), "Upsample": (1,), "MaxRoiPool": (1,), "Range": (0, 1, 2)}
_STEP_FUNCTIONS = """Floor Ceil Round Sign Hardmax Binarizer Equal NotEqual Less LessEqual Greater GreaterEqual
    ClassificationError EditDistanceError NDCG""".split()  # noqa: SIM905
# A backward pass finds their slope from their result, as y (1 - y) or p - label, which cancels where they saturate.
_SATURATING = """Sigmoid StableSigmoid Tanh Elu ELU Selu Celu Gelu Erf Softmax LogSoftmax LogPlus ReduceLogSumExp
    SoftmaxCrossEntropyLoss CrossEntropyWithSoftmax""".split()  # noqa: SIM905


def holds_floats(value: Array) -> bool:
    return holds_numbers(value) and is_float(value.dtype)


def index_operands(node: Node) -> tuple[int, ...]:
    return (_CNTK_INDICES if node.domain == CNTK_DOMAIN else _ONNX_INDICES).get(operator_of(node), ())


def is_decision(node: Node, result: Array) -> bool:
    """Whether the result only ever jumps, and so passes no gradient."""
    position = node.attributes.get("reductionOpName") in ("Argmax", "Argmin")
    return position or operator_of(node) in _STEP_FUNCTIONS or (holds_numbers(result) and not holds_floats(result))


def saturates(node: Node) -> bool:
    return operator_of(node) in _SATURATING or node.attributes.get("reductionOpName") == "LogSum"


def stated_slope(node: Node, x: Array) -> Array | None:
    """The slope that a CNTK function has by definition, whatever it computes."""
    if node.domain != CNTK_DOMAIN:
        return None
    return 0.0 if node.op == "StopGradient" else abs(x) <= 1 if node.op == "StraightThrough" else None
