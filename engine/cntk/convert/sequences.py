"""Conversion rules for primitives that work along the batch or the sequence axis."""

from dataclasses import replace
from typing import Any

from nodewise.engine.cntk.convert.builder import BOOL, FLOAT64, INT64, Region, Value, rule
from nodewise.engine.cntk.ops import windows
from nodewise.engine.cntk.ops.sequences import where_margin
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.v2.dynamic import DELAYS
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Graph, Node


def _within(region: Region, steps: Value | str, x: Value) -> str:
    """The nearest steps that `x` has."""
    return region.emit("Max", region.emit("Min", steps, region.emit("Sub", region.size(x, 1), 1)), 0)


def _steps_at(region: Region, x: Value, steps: Value) -> Value:
    """For each sample, its steps with these indices: [batch] or [batch, n]."""
    indices = region.emit("Unsqueeze", _within(region, steps, x), [-1])
    return replace(x, name=region.emit("GatherND", x, indices, batch_dims=1), lead=steps.lead)


def with_width_of(region: Region, x: Value, like: Value) -> Value:
    """The time axis cut or extended. A sequence of one step is repeated."""
    return x.become(region.emit("Gather", x, _within(region, region.count_to(region.size(like, 1)), x), axis=1))


def _first_step(region: Region, x: Value) -> Value:
    return replace(x, name=region.emit("Gather", x, 0, axis=1), lead=1)


def _to_longest(region: Region, x: Value, lengths: Value) -> Value:
    return x.become(region.emit("Slice", x, [0], region.reduce("ReduceMax", lengths, [0], keep=True), [1]))


def initial_state(region: Region, delay: Node, initial: Value, lengths: Value | None) -> Value:
    """What a delay gives beyond the sequence's end. A sequence lends its nearest step."""
    if lengths is None:
        return initial
    if delay.attributes.get("offset", 1) != 1:
        raise Unsupported("The converter has no delay of several steps whose initial state is a sequence.")
    if delay.op == "FutureValue":
        return _first_step(region, initial)
    return _steps_at(region, initial, lengths.become(region.emit("Sub", lengths, 1)))


def steps_ahead_exist(region: Region, x: Value, lengths: Value, offset: int) -> Value:
    return region.inside(x, region.emit("Sub", lengths, offset))


@rule("PastValue", "FutureValue")
def delay(
    region: Region, x: Value, initial: Value, lengths: Value, initial_lengths: Value | None = None, *, offset: int = 1
) -> Value:
    ahead = region.source.op == "FutureValue"
    source = region.emit("Add", region.count_to(region.size(x, 1)), offset if ahead else -offset)
    if ahead:
        exists = steps_ahead_exist(region, x, lengths, offset)
    else:
        exists = Value(region.emit("Unsqueeze", region.emit("GreaterOrEqual", source, 0), [0]), 2, (), BOOL)
    values = x.become(region.emit("Gather", x, _within(region, source, x), axis=1))
    operands, y = region.align(exists, values, initial_state(region, region.source, initial, initial_lengths))
    return y.become(region.emit("Where", *operands))


def picked(region: Region, wanted: str, single: bool = False) -> tuple[Value, Value]:
    """The steps at which a float64 running count first passes 0, 1, 2 and so on, and how many there are of those."""
    emit = region.emit
    counts = emit("Max", region.as_type(emit("Ceil", region.reduce("ReduceMax", wanted, [1])), INT64), 0)
    if single:
        passed = emit("Greater", wanted, region.constant(0, FLOAT64))
    else:
        places = region.count_to(emit("Max", region.reduce("ReduceMax", counts, [0]), 1))
        passed = emit(
            "Greater", emit("Unsqueeze", wanted, [1]), emit("Unsqueeze", region.as_type(places, FLOAT64), [1])
        )
    steps = emit("ArgMax", emit("Cast", passed, to=6), axis=-1, keepdims=0)  # 6 is int32.
    return Value(steps, 1 if single else 2, (), INT64), Value(counts, 1, (), INT64)


def _flagged_end(graph: Graph, flags: str) -> str | None:
    """CNTK marks a sequence's first or last step by delaying zeros, with 1 as the initial state. Gives that delay."""
    delay = graph.producers.get(flags)
    if delay is None or delay.op not in DELAYS or delay.attributes.get("offset", 1) != 1:
        return None
    spread = graph.producers.get(delay.inputs[0])
    if spread is None or spread.op != "ReconcileDynamicAxis":
        return None
    stored = [
        graph.constants[uid].ravel().tolist() for uid in (spread.inputs[0], delay.inputs[1]) if uid in graph.constants
    ]
    return delay.op if stored == [[0], [1]] else None


@rule("Where")
def where(region: Region, flags: Value, lengths: Value | None = None, **axis: Any) -> tuple[Value, ...]:
    single, end = len(region.source.outputs) == 1, _flagged_end(region.context.graph, region.source.inputs[0])
    if single and end and lengths is not None:
        step = (
            region.emit("Mul", lengths, 0)
            if end == "PastValue"
            else region.emit("Max", region.emit("Sub", lengths, 1), 0)
        )
        return (region.cast(lengths.become(step), flags.dtype),)
    if lengths is None:
        each = replace(region.reshape(flags, (1,)), lead=2, shape=())
    else:
        each = region.filled(region.reshape(flags, ()), lengths)
    total = region.emit("CumSum", region.cast(each, FLOAT64), 1)
    wanted = region.emit("Mul", total, region.constant(where_margin(flags.dtype), FLOAT64))
    steps, counts = picked(region, wanted, single)
    return region.cast(steps, flags.dtype), counts


@rule("PackedIndex")
def packed_index(region: Region, source: Value, steps: Value) -> Value:
    return steps


@rule("GatherPacked")
def gather_packed(region: Region, x: Value, steps: Value) -> Value:
    steps = region.cast(region.reshape(steps, ()), INT64)
    if x.lead == 0:
        rows = region.reshape(x, (x.shape[0], *(x.shape[1:] or (1,))))
        indices = region.emit("Max", region.emit("Min", steps, x.shape[0] - 1), 0)
        return Value(region.emit("Gather", rows, indices), steps.lead, rows.shape[1:], x.dtype)
    return _steps_at(region, region.line_up(x, 2, len(x.shape)), steps)


@rule("ScatterPacked")
def scatter_packed(region: Region, x: Value, steps: Value, like: Value, lengths: Value | None = None) -> Value:
    region.require_opset(16)
    x, steps = region.line_up(x, 2, len(x.shape)), region.line_up(region.reshape(steps, ()), 2, 0)
    if lengths is not None:
        x, steps = region.filled(x, lengths), region.filled(steps, lengths)
    indices = region.expand(region.cast(steps, INT64), x, x.shape)
    zeros = region.emit("Expand", region.constant(0, x.dtype), region.shape_of(like, x.shape))
    return x.become(region.emit("ScatterElements", zeros, indices, x, axis=1, reduction="add"))


@rule("ReconcileDynamicAxis")
def reconcile_dynamic_axis(region: Region, x: Value, like: Value) -> Value:
    if x.lead < 2:
        return region.expand(x, like, x.shape)
    return with_width_of(region, x, like) if like.lead == 2 else _first_step(region, x)


@rule("UnpackSequence")
def unpack_sequence(
    region: Region,
    x: Value,
    lengths: Value,
    *,
    sequenceUnpackPaddingValue: float = 0.0,
    sequenceUnpackSuppressMaskOutput: bool = False,
) -> tuple[Value, ...]:
    padded, steps = _to_longest(region, region.filled(x, lengths, sequenceUnpackPaddingValue), lengths), Free()
    values = Value(padded.name, 1, (steps, *x.shape), x.dtype)
    if sequenceUnpackSuppressMaskOutput:
        return (values,)
    mask = _to_longest(region, region.inside(x, lengths), lengths)
    return values, values.become(region.as_type(mask, x.dtype), (steps,))


@rule("ToSequence")
def to_sequence(region: Region, x: Value, given: Value | None = None, **axis: Any) -> tuple[Value, Value]:
    y = Value(x.name, 2, x.shape[1:], x.dtype)
    if given is None:
        return y, Value(region.emit("Expand", region.size(x, 1), region.shape_of(x, ())), 1, (), INT64)
    lengths = region.cast(region.reshape(given, ()), INT64)
    return _to_longest(region, y, lengths), lengths


@rule("ToSequenceLike")
def to_sequence_like(region: Region, x: Value, like: Value) -> Value:
    return with_width_of(region, Value(x.name, 2, x.shape[1:], x.dtype), like)


@rule("ToBatch")
def to_batch(region: Region, x: Value) -> Value:
    return Value(x.name, 1, x.shape[1:], x.dtype)


@rule("UnpackBatch")
def unpack_batch(region: Region, x: Value) -> Value:
    return Value(x.name, 0, (Free(), *x.shape), x.dtype)


@rule("ConvolutionSequenceShape")
def convolution_sequence_shape(region: Region, w: Value, x: Value, lengths: Value, **attributes: Any) -> Value:
    extra, stride = windows.sequence_growth(x.shape, w.shape, **attributes)
    counts = region.emit("Div", region.emit("Max", region.emit("Add", lengths, extra), 0), stride)
    return region.cast(region.reshape(lengths.become(counts), (1,)), x.dtype)
