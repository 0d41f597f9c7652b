"""Rules for the v1 nodes that work along dynamic axes."""

from nodewise.engine.cntk.v1.builder import BATCH, FREE, SEQUENCE, Builder, Value, dynamic_axes, rule
from nodewise.engine.cntk.v1.stream import Damage
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape

UNNAMED_AXES = ("", "WhereNodeAxis")  # Each such Where has an axis of its own.
GATES = {"lstm": 4, "gru": 3, "rnnReLU": 1, "rnnTanh": 1}


@rule("PastValue", "FutureValue")
def delay(b: Builder, x: Value, state: Value | None = None, *, steps: int, dims: Shape, initial: float) -> Value:
    if steps < 1:
        raise Damage(f"it reaches {steps} steps away")
    if state is None:
        state = b.scalar(initial)
    elif set(state.dims[len(x.dims) :]) == {1}:
        state = b.view(state, state.dims[: len(x.dims)])
    b.refer_ahead(x)
    return b.apply(b.node.kind, [x, state], x.dims, offset=steps)


@rule("ReconcileDynamicAxis")
def reconcile(b: Builder, x: Value, like: Value) -> Value:
    return b.apply("ReconcileDynamicAxis", [x, like], x.dims, like.dynamic)


@rule("Where")
def where(b: Builder, flags: Value, *, axis: str) -> Value:
    axes = dynamic_axes(f"axis of {b.node.name}" if axis in UNNAMED_AXES else axis)
    return b.apply("Where", [flags], (), len(axes), newDynamicAxes=axes)


@rule("PackedIndex")
def packed_index(b: Builder, x: Value, steps: Value) -> Value:
    return b.apply("PackedIndex", [x, steps], steps.dims, steps.dynamic)


@rule("GatherPacked")
def gather_packed(b: Builder, index: Value, x: Value) -> Value:
    return b.apply("GatherPacked", [x, index], x.dims, index.dynamic)


@rule("ScatterPacked")
def scatter_packed(b: Builder, like: Value, index: Value, x: Value) -> Value:
    return b.apply("ScatterPacked", [x, index, like], x.dims, like.dynamic)


@rule("ToSequence")
def to_sequence(b: Builder, x: Value, lengths: Value | None = None, *, axis: str) -> Value:
    inputs = [x] if lengths is None else [x, lengths]
    return b.apply("ToSequence", inputs, x.dims[:-1], SEQUENCE, sequenceAxis=axis, newDynamicAxes=dynamic_axes(axis))


@rule("ToSequenceLike")
def to_sequence_like(b: Builder, x: Value, like: Value) -> Value:
    return b.apply("ToSequenceLike", [x, like], x.dims[:-1], SEQUENCE)


@rule("UnpackSequence")
def unpack_sequence(b: Builder, x: Value, *, padding: float) -> Value:
    attributes = {"sequenceUnpackPaddingValue": padding, "sequenceUnpackSuppressMaskOutput": True}
    return b.apply("UnpackSequence", [x], (*x.dims, FREE), BATCH, **attributes)


@rule("ToBatchAxisNode")
def to_batch(b: Builder, x: Value) -> Value:
    return b.apply("ToBatch", [x], x.dims[:-1], BATCH)


@rule("UnpackBatchAxis")
def unpack_batch(b: Builder, x: Value) -> Value:
    return b.apply("UnpackBatch", [x], (*x.dims, FREE), 0)


@rule("OptimizedRNNStack")
def rnn_stack(
    b: Builder, weights: Value, x: Value, *, bidirectional: bool, layers: int, hidden: int, cell: str, axis: int
) -> Value:
    if b.network.version < 14:
        weights, x = x, weights
    if axis != -1:
        raise Unsupported("it runs along a static axis")
    if cell not in GATES:
        raise Damage("it names no known cell")
    # Each gate of each layer and direction has weights for its input and its state, and two biases.
    width = hidden * (1 + bidirectional)
    if weights.size != GATES[cell] * width * (x.size + (layers - 1) * width + layers * (hidden + 2)) or not layers:
        raise Damage(f"{weights.size:,} weights do not suit {layers:,} layers of {hidden:,} cells")
    attributes = {"bidirectional": bidirectional, "numLayers": layers, "hiddenSize": hidden, "recurrentOp": cell}
    y = b.apply("OptimizedRNNStack", [b.view(x, (x.size,)), weights], (width,), None, **attributes)
    return b.view(y, (width, *[1] * (len(x.dims) - 1)))
