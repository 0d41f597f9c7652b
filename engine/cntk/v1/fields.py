"""What each type of v1 node stores after its name, at each model version."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nodewise.engine.cntk.v1.stream import Damage, Stream
from nodewise.engine.ir.graph import DType, Shape

Fields = dict[str, Any]

PRECISIONS = {"float": "float32", "double": "float64", "half": "float16"}
HWC, CHW = 0, 1
MAX_POOLING, AVERAGE_POOLING = 1, 2
ALL_STATIC_AXES, ALL_AXES, SEQUENCE_AXIS, BATCH_AXIS = 0, -1, -2, -3

OLD_NAMES = {
    "ColumnElementTimes": "ElementTimes",
    "Delay": "PastValue",
    "ErrorPrediction": "ClassificationError",
    "PerDimMeanVarDeNormalizationNode": "PerDimMeanVarDeNormalization",
    "PerDimMeanVarNormalizationNode": "PerDimMeanVarNormalization",
    "ReconcileMBLayout": "ReconcileDynamicAxis",
    "RNN": "OptimizedRNNStack",
    "RowElementTimes": "ElementTimes",
    "RowSlice": "Slice",
    "Scale": "ElementTimes",
    "Transpose": "TransposeDimensions",
}
OLD_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_RELU": "rnnReLU", "RNN_TANH": "rnnTanh"}
WITHOUT_FIELDS = """
    Abs Acos Asin Asinh Assign Atan Atanh Cast ClassBasedCrossEntropyWithSoftmax ClassificationError Clip ConstantOp
    CosDistance CosDistanceWithNegativeSamples Cosh Cosine CrossEntropy CrossEntropyWithSoftmax CustomProxyOp Diagonal
    DiagTimes DummyCriterion DynamicAxis ElementTimes EpochAccumulator Equal Exp ExponentialLinearUnit Floor Gather
    GatherPacked Greater GreaterEqual Hardmax If KhatriRaoProduct LabelsToGraph LambdaRank Less LessEqual Log Logistic
    LogPlus LogSoftmax LookupTable MatrixL1Reg MatrixL2Reg Minus NDCG1Eval Negate NotEqual OneHot OutputMultiplexer
    PackedIndex Padding Pass PerDimMeanVarDeNormalization PerDimMeanVarNormalization Plus Pow Reciprocal
    ReconcileDynamicAxis RectifiedLinear ScatterPacked SequenceWithSoftmax Sigmoid Sin Sinh Softmax Sqrt SquareError
    StableSigmoid StopGradient StraightThrough SumColumnElements SumElements Tan Tanh ToBatchAxisNode TopK
    ToSequenceLike UnpackBatchAxis RandomDistribution
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Geometry:
    """A convolution's or pooling's settings, in the file's order. A list may be shorter than the input's rank."""

    kernel: Shape
    strides: Shape
    layout: int
    maps: Shape = (1,)
    sharing: tuple[bool, ...] = (True,)
    automatic: tuple[bool, ...] = (False,)
    lower: Shape = (0,)
    upper: Shape = (0,)
    pool: int = 0
    transpose: bool = False
    output: Shape = (0,)
    ceil: bool = False
    include_pad: bool = False


@dataclass(frozen=True)
class Record:
    """The stream at one node's fields."""

    stream: Stream
    version: int
    dtype: DType

    def since(self, version: int, code: str, default: Any) -> Any:
        return self.stream.number(code) if self.version >= version else default

    def element(self) -> float:
        return float(self.stream.array(self.dtype, 1)[0])


Reader = Callable[[Record], Fields]
READERS: dict[str, Reader] = {kind: lambda _: {} for kind in WITHOUT_FIELDS}


def fields_of(*kinds: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(kinds, reader))
        return reader

    return register


@fields_of("InputValue", "SparseInputValue")
def _input(r: Record) -> Fields:
    (rows, _), dims = r.stream.numbers("QQ"), r.stream.old_shape()
    if (axes := r.since(8, "I", 0)) > 1:
        raise Damage(f"it has {axes:,} dynamic axes")
    axis = r.stream.text() if axes else ""
    r.since(10, "f", None)  # The learning rate.
    return {"dims": dims if rows in (0, math.prod(dims)) else (rows,), "axis": axis}


@fields_of("LearnableParameter")
def _parameter(r: Record) -> Fields:
    if r.version >= 3:
        r.stream.number("f")  # The learning rate.
        dims = r.stream.shape()
    else:
        _, rows, columns = r.stream.numbers("?QQ")
        dims = (rows, columns) if rows else (*r.stream.old_shape(), *([columns] if columns > 1 else []))
    return {"dims": dims, "values": r.stream.matrix()}


@fields_of("Mean", "InvStdDev")
def _statistic(r: Record) -> Fields:
    return {"computed": r.stream.number("?"), "values": r.stream.matrix()}


@fields_of("Times", "TransposeTimes")
def _times(r: Record) -> Fields:
    return {"output_rank": r.since(3, "Q", 1), "rank_to_map": r.since(12, "i", -1)}


@fields_of("QuantizedTimes")
def _quantized_times(r: Record) -> Fields:
    fields = _times(r)
    r.stream.numbers("QQ")  # The quantisers' bit shifts.
    return fields


@fields_of("Pooling", "MaxUnpooling")
def _window(r: Record) -> Fields:
    s = r.stream
    kernel, maps, strides, sharing, automatic = s.shape(), s.shape(), s.shape(), s.flags(), s.flags()
    lower, upper, (pool, layout, _) = s.shape(), s.shape(), s.numbers("iiQ")
    later = r.since(9, "?", False), s.shape() if r.version >= 20 else (0,), r.since(21, "?", False)
    settings = (maps, sharing, automatic, lower, upper, pool, *later, r.since(23, "?", False))
    return {"geometry": Geometry(kernel, strides, layout, *settings)}


@fields_of("Convolution", "ConvolutionSequenceShape")
def _convolution(r: Record) -> Fields:
    if r.version >= 5:
        fields = _window(r) | {"planar": r.stream.number("?")}
        return fields | {"dilation": r.stream.shape() if r.version >= 18 else (1,)}
    kernel, strides, (maps, layout, pad, _) = r.stream.numbers("QQ"), r.stream.numbers("QQ"), r.stream.numbers("II?Q")
    return {"geometry": Geometry(kernel, strides, layout, (maps,), automatic=(pad,)), "planar": True, "dilation": (1,)}


@fields_of("MaxPooling", "AveragePooling")
def _planar_pooling(r: Record) -> Fields:
    width, layout, height = r.stream.numbers("IIQ")
    return {"geometry": Geometry((width, height), r.stream.numbers("QQ"), layout)}


@fields_of("ROIPooling")
def _roi_pooling(r: Record) -> Fields:
    return {"output": r.stream.shape(), "pool": r.since(26, "i", MAX_POOLING), "scale": r.since(26, "d", 1 / 16)}


@fields_of("BatchNormalization")
def _batch_normalization(r: Record) -> Fields:
    if r.version >= 6:
        # Version 19 alone stores a flag in place of the count of samples.
        spatial, _, _, layout, _, epsilon, _ = r.stream.numbers("?ddi?d?" if r.version == 19 else "?ddiQd?")
    else:  # The node had versions of its own.
        written, _, _, spatial, _ = r.stream.numbers("ii??d")
        layout = r.stream.numbers("iQ")[0] if written >= 0x10002 else CHW
        epsilon = r.stream.numbers("d?")[0] if written >= 0x10003 else 0.0
    return {"spatial": spatial, "layout": layout, "epsilon": epsilon}


@fields_of("PastValue", "FutureValue")
def _delay(r: Record) -> Fields:
    steps = r.stream.number("i")
    dims = r.stream.shape() if r.version >= 4 else r.stream.numbers("QQ")[:1]
    return {"steps": steps, "dims": dims, "initial": r.element() if r.version >= 2 else 0.1}


@fields_of("Slice")
def _slice(r: Record) -> Fields:
    count = r.stream.count("i", 20) if r.version >= 22 else 1
    return {"cuts": [(*r.stream.numbers("qq"), r.since(3, "i", 1), r.since(27, "i", 1)) for _ in range(count)]}


@fields_of("RowStack")
def _row_stack(r: Record) -> Fields:
    return {"axis": r.since(3, "i", 1)}


@fields_of("Reshape")
def _reshape(r: Record) -> Fields:
    return {"begin": r.stream.number("i"), "end": r.stream.number("i"), "dims": r.stream.shape()}


@fields_of("LegacyReshape")
def _legacy_reshape(r: Record) -> Fields:
    return {"rows": r.stream.number("Q"), "dims": r.stream.old_shape()}


@fields_of("TransposeDimensions")
def _transpose(r: Record) -> Fields:
    pair = r.since(3, "i", 1), r.since(3, "i", 2)
    permuted = r.version >= 25 and pair == (0, 0)
    return {"pair": pair, "order": r.stream.numbers(f"{r.stream.count('Q', 8)}Q") if permuted else None}


@fields_of("ReduceElements")
def _reduction(r: Record) -> Fields:
    axes = r.stream.numbers(f"{r.stream.count('i', 4) if r.version >= 27 else 1}i")
    operation = r.stream.text()
    return {"axes": axes, "operation": operation, "keep": r.since(24, "?", not {ALL_STATIC_AXES, ALL_AXES} & {*axes})}


@fields_of("Dropout")
def _random_state(r: Record) -> Fields:
    if r.version >= 16:
        # In version 16 the seed is a C long, which has 4 bytes on Windows. What follows shows which it was.
        short = r.version == 16 and r.stream.is_at(*PRECISIONS, "ENodeList", ahead=12)
        r.stream.take(12 if short else 16)
    return {}


@fields_of("RandomSample", "RandomSampleInclusionFrequency")
def _random_sample(r: Record) -> Fields:
    return {"duplicates": r.stream.number("?"), "samples": r.stream.number("Q")} | _random_state(r)


@fields_of("Where")
def _where(r: Record) -> Fields:
    return {"axis": r.stream.text() if r.version >= 11 else ""}


@fields_of("ToSequence")
def _to_sequence(r: Record) -> Fields:
    return {"axis": r.stream.text()}


@fields_of("UnpackSequence")
def _unpack_sequence(r: Record) -> Fields:
    padding, _ = r.element(), r.stream.number("?")
    return {"padding": padding}


@fields_of("OptimizedRNNStack")
def _rnn_stack(r: Record) -> Fields:
    (both, layers, hidden), cell = r.stream.numbers("3Q"), r.stream.text()
    fields = {"bidirectional": bool(both), "layers": layers, "hidden": hidden, "cell": OLD_CELLS.get(cell, cell)}
    return fields | {"axis": r.since(14, "i", -1)}


@fields_of("EditDistanceError")
def _edit_distance(r: Record) -> Fields:
    penalties, squash = r.stream.numbers("3f"), r.stream.number("?")
    return {"penalties": penalties, "squash": squash, "ignored": r.stream.numbers(f"{r.stream.count('Q', 8)}Q")}


@fields_of("EnvironmentInput")
def _environment(r: Record) -> Fields:
    return {"setting": r.stream.text()}


@fields_of("NCEBasedCrossEntropyWithSoftmax")
def _noise_contrastive(r: Record) -> Fields:
    if r.stream.number("I") > 2:  # No mode of evaluation, so the file is older than that field.
        r.stream.position -= 4
    return {}


def _plain(**codes: str) -> Reader:
    return lambda r: {name: r.stream.number(code) for name, code in codes.items()}


def _ignored(codes: str) -> Reader:
    """For fields that say nothing of a node's value. `T` is a text, and `S` a text of single bytes."""

    def read(r: Record) -> Fields:
        for code in codes:
            if code in "TS":
                r.stream.text(wide=code == "T")
            else:
                r.stream.number(code)
        return {}

    return read


READERS |= {
    "Crop": _plain(x_offset="d", y_offset="d"),
    "EyeLikeOp": _ignored("?"),
    "ForwardBackward": _plain(delay="i", blank="Q"),
    "LatticeSequenceWithSoftmax": _ignored("TTTTTdddddd??"),
    "RowRepeat": _plain(repeats="Q"),
    "Trace": _ignored("TQQ??T??SSSSSSSSQQ"),
}
