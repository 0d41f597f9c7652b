"""Rules for v1's inputs and parameters, elementwise nodes, products and normalisations."""

import math
from typing import Any

import numpy as np

from nodewise.engine.cntk.v1.builder import BATCH, STATIC, TYPE_CODES, Builder, Value, rule
from nodewise.engine.cntk.v1.fields import CHW
from nodewise.engine.cntk.v1.stream import Damage
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray, Shape

SUM_OVER_SEQUENCE = -2
UNARY = """
    Abs Acos Asin Asinh Atan Atanh Cosh Cosine Dropout Exp ExponentialLinearUnit EyeLikeOp Floor LabelsToGraph Log
    Negate Pass Reciprocal RectifiedLinear Sigmoid Sin Sinh Sqrt StableSigmoid StopGradient StraightThrough Tan
    Tanh Trace
""".split()  # noqa: SIM905
BINARY = "ElementTimes Equal Greater GreaterEqual Less LessEqual LogPlus Minus NotEqual Plus Pow".split()  # noqa: SIM905
V2_NAMES = {"Cosine": "Cos", "ExponentialLinearUnit": "ELU", "RectifiedLinear": "ReLU", "Trace": "NoOp"}


@rule("InputValue", "SparseInputValue")
def input_value(b: Builder, *, dims: Shape, axis: str) -> Value:
    return b.input(dims, axis)


@rule("LearnableParameter")
def parameter(b: Builder, *, dims: Shape, values: HostArray) -> Value:
    return b.constant(values, dims, b.node.name)


@rule("Mean", "InvStdDev")
def statistic(b: Builder, x: Value, *, computed: bool, values: HostArray) -> Value:
    if not computed:
        raise Unsupported("it was saved before it had been computed from the training data")
    return b.constant(values, x.dims if x.size == values.size else (values.size,), b.node.name)


@rule("EnvironmentInput")
def environment(b: Builder, *, setting: str) -> Value:
    if setting != "isTraining":
        raise Unsupported("it reads an unknown setting")
    return b.constant(np.zeros(1, b.node.dtype), (1,), b.node.name)


@rule(*UNARY)
def unary(b: Builder, x: Value) -> Value:
    return b.elementwise(V2_NAMES.get(b.node.kind, b.node.kind), x)


@rule("Cast")
def cast(b: Builder, x: Value) -> Value:
    return b.apply("Cast", [x], x.dims, newDataType=TYPE_CODES[b.node.dtype])


@rule(*BINARY)
def binary(b: Builder, left: Value, right: Value) -> Value:
    # Version 1 computed with columns, and declared a vector as [1, 1, n] as readily as [n, 1].
    vectors = b.network.version == 1 and all(max(x.dims, default=1) == x.size == left.size for x in (left, right))
    if vectors and left.dims[:1] != right.dims[:1]:
        b.remark("In {}, two vectors meet element by element. CNTK 2.7 differs: it broadcasts one across the other.")
        left, right = (b.view(x, (right if right.dynamic > left.dynamic else left).dims) for x in (left, right))
    return b.elementwise(b.node.kind, left, right)


@rule("If")
def select(b: Builder, flag: Value, then: Value, otherwise: Value) -> Value:
    return b.elementwise("Select", flag, then, otherwise)


@rule("Clip")
def clip(b: Builder, low: Value, high: Value, x: Value) -> Value:
    return b.elementwise("Clip", x, low, high)


@rule("Assign")
def assign(b: Builder, target: Value, x: Value) -> Value:
    return b.view(x, target.dims)


def column(x: Value) -> Value:
    """Several nodes work on columns. A sample is one column, but a parameter has a column for each row vector."""
    if x.dynamic == STATIC and math.prod(x.dims[1:]) > 1:
        raise Unsupported("it works on each column of a matrix that has no dynamic axis")
    return x


def flat(b: Builder, x: Value) -> Value:
    return b.view(column(x), (x.size,))


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, x: Value) -> Value:
    return b.elementwise(b.node.kind, column(x))


@rule("Times", "QuantizedTimes")
def times(b: Builder, w: Value, x: Value, *, output_rank: int, rank_to_map: int) -> Value:
    if b.node.kind == "QuantizedTimes":
        b.remark("QuantizedTimes {} is computed as an exact product; CNTK first rounds its operands to 16 bits.")
    if not (w.dims and x.dims) and rank_to_map != SUM_OVER_SEQUENCE:
        return b.elementwise("ElementTimes", w, x)
    kept, summed = w.dims[:output_rank], w.dims[output_rank:]
    if x.dims[: len(summed)] != summed:  # Old models hold a plain matrix whose columns span several axes.
        starts = (x.dims[:rank] for rank in range(len(x.dims) + 1))
        if (spanned := next((dims for dims in starts if math.prod(dims) == math.prod(summed)), None)) is None:
            raise Damage(f"{list(w.dims)} cannot multiply {list(x.dims)}")
        w, summed = b.view(w, (*kept, *spanned)), spanned
    dims = (*kept, *x.dims[len(summed) :])
    if rank_to_map == SUM_OVER_SEQUENCE:
        return b.apply("Times", [w, x], dims, BATCH, outputRank=len(kept), inferInputRankToMap=rank_to_map)
    return b.apply("Times", [w, x], dims, outputRank=len(kept))


@rule("TransposeTimes")
def transpose_times(b: Builder, w: Value, x: Value, **_: Any) -> Value:
    if len(w.dims) > 2 or (w.dims or (1,))[0] != (x.dims or (1,))[0]:
        raise Damage(f"the transpose of {list(w.dims)} cannot multiply {list(x.dims)}")
    return b.apply("TransposeTimes", [w, x], (math.prod(w.dims[1:]), *x.dims[1:]), outputRank=1)


@rule("LookupTable")
def lookup_table(b: Builder, table: Value, x: Value) -> Value:
    """A sample may hold several words, one after another, and so does the result."""
    width, vocabulary = math.prod(table.dims[:1]), math.prod(table.dims[1:])
    words = (column(x).size // vocabulary,) if x.size > vocabulary else ()
    operands = [b.view(table, (width, vocabulary)), b.view(x, (vocabulary, *words))]
    return flat(b, b.apply("Times", operands, (width, *words), outputRank=1))


@rule("DiagTimes")
def diagonal_times(b: Builder, diagonal: Value, x: Value) -> Value:
    return b.elementwise("ElementTimes", b.view(diagonal, x.dims if x.dynamic else x.dims[:1]), x)


@rule("KhatriRaoProduct")
def khatri_rao(b: Builder, left: Value, right: Value) -> Value:
    outer = b.elementwise("ElementTimes", flat(b, left), b.view(column(right), (1, right.size)))
    return b.view(outer, (outer.size,))


@rule("CosDistance")
def cosine_distance(b: Builder, left: Value, right: Value) -> Value:
    return b.reshape(b.apply("CosDistance", [flat(b, left), b.view(right, (left.size,))], ()), (1,))


@rule("CosDistanceWithNegativeSamples")
def cosine_distances(b: Builder, left: Value, right: Value, shift: Value, negatives: Value) -> Value:
    counts = [b.view(x, ()) for x in (shift, negatives)]
    if negatives.values is None or not np.isfinite(negatives.values[0]):
        raise Unsupported("its number of negative samples is not a constant")
    dims, operands = (int(negatives.values[0]) + 1,), [flat(b, left), b.view(right, (left.size,)), *counts]
    return b.reshape(b.apply("CosDistanceWithNegativeSamples", operands, dims), dims)


def _per_dimension(b: Builder, values: Value, x: Value) -> Value:
    """The result keeps the shape of `x`, although statistics are often stored as [n, 1]."""
    return b.view(values, x.dims if values.size == x.size else values.dims[: len(x.dims)])


@rule("PerDimMeanVarNormalization")
def normalize(b: Builder, x: Value, mean: Value, inverse_deviation: Value) -> Value:
    centred = b.elementwise("Minus", x, _per_dimension(b, mean, x))
    return b.elementwise("ElementTimes", centred, _per_dimension(b, inverse_deviation, x))


@rule("PerDimMeanVarDeNormalization")
def denormalize(b: Builder, x: Value, mean: Value, inverse_deviation: Value) -> Value:
    deviation = b.elementwise("Reciprocal", _per_dimension(b, inverse_deviation, x))
    return b.elementwise("Plus", b.elementwise("ElementTimes", x, deviation), _per_dimension(b, mean, x))


@rule("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    count: Value | None = None,
    *,
    spatial: bool,
    layout: int,
    epsilon: float,
) -> Value:
    if spatial and layout != CHW:
        raise Unsupported("CNTK itself has no spatial batch normalisation of HWC images")
    if b.network.version < 13:
        variance = _variance(b, variance, epsilon)
    # CNTK goes by the sizes: each statistic covers one run of neighbouring cells.
    maps, flagged, spatial = scale.size, spatial, scale.size != x.size
    runs = b.view(x, (x.size // maps, maps)) if spatial and x.dims[-1:] != (maps,) else x
    if flagged and x.dims[-1:] != (maps,):
        b.remark(
            "BatchNormalization {} has its maps on another axis than the last. CNTK 2.7 differs on a CPU, "
            "where it takes the last axis for the maps all the same."
        )
    statistics = [b.view(values, (maps,) if spatial else x.dims) for values in (scale, bias, mean, variance)]
    y = b.apply("BatchNormalization", [runs, *statistics], runs.dims, spatial=spatial, epsilon=epsilon)
    return b.view(y, x.dims)


def _variance(b: Builder, inverse_deviation: Value, epsilon: float) -> Value:
    """As CNTK converts it on loading. Normalising then adds epsilon once more."""
    if (stored := inverse_deviation.values) is None:
        raise Unsupported("its inverse deviation is not a parameter")
    with np.errstate(all="ignore"):
        variance = (1 / stored.astype(np.float64) ** 2 + epsilon).astype(stored.dtype)
    return b.constant(variance, inverse_deviation.dims)
