"""CNTK's primitives that work along the batch or the sequence axis. What the gaps hold never reaches a result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nodewise.engine.arrays.sequences import filled, inside
from nodewise.engine.cntk.ops import windows
from nodewise.engine.cntk.ops.axes import with_rank
from nodewise.engine.cntk.ops.operands import primitive, split_shape
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, Node, Shape
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import rounded
from nodewise.engine.ops.registry import Call, Result


def where_margin(dtype: DType) -> float:
    """Flags of a third may add up to a little over one, and still stand for one step."""
    return 1 - float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)


def _steps_at(xp: ArrayModule, x: Array, steps: Array) -> Array:
    """For each sample, its steps with these indices: [batch] or [batch, n]. An index in a gap may be anything."""
    samples = xp.arange(len(x)).reshape(-1, *[1] * (steps.ndim - 1))
    return x[samples, xp.clip(steps.astype(np.int64), 0, x.shape[1] - 1)]


def _with_width(xp: ArrayModule, x: Array, width: int) -> Array:
    """The time axis cut or extended. A sequence of one step is repeated."""
    return x if x.shape[1] == width else x[:, xp.minimum(xp.arange(width), x.shape[1] - 1)]


def _lifted(x: Array, rank: int, static_rank: int) -> Array:
    """An array with `rank` dynamic axes as one with two, ready to be broadcast."""
    return x.reshape((*x.shape[:rank], *[1] * (2 - rank), *with_rank(x.shape[rank:], static_rank)))


def initial_state(xp: ArrayModule, delay: Node, initial: Array, lengths: Array | None) -> Array:
    """What a delay gives beyond the sequence's end, with two dynamic axes. A sequence lends its nearest step."""
    rank = delay.dynamic_ranks[1]
    if lengths is not None:
        if delay.attributes.get("offset", 1) != 1:
            raise Unsupported("The engine has no CNTK delay of several steps whose initial state is a sequence.")
        initial, rank = _steps_at(xp, initial, lengths - 1) if delay.op == "PastValue" else initial[:, 0], 1
    return _lifted(initial, rank, 0)


def delayed(xp: ArrayModule, source: Array, values: Array, initial: Array, lengths: Array) -> Array:
    """`values` where the steps `source` that they were taken from exist, and `initial` elsewhere."""
    exists = (source >= 0) & (source < lengths[:, None])
    rank = max(values.ndim, initial.ndim) - 2
    return xp.where(*(_lifted(x, 2, rank) for x in (exists, values, initial)))


@primitive("PastValue", "FutureValue", widen=False)
def delay(
    xp: ArrayModule,
    x: Array,
    initial: Array,
    lengths: Array,
    initial_lengths: Array | None = None,
    *,
    offset: int = 1,
    call: Call,
) -> Array:
    source = xp.arange(x.shape[1]) + (offset if call.node.op == "FutureValue" else -offset)
    values = x[:, xp.clip(source, 0, x.shape[1] - 1)]
    return delayed(xp, source, values, initial_state(xp, call.node, initial, initial_lengths), lengths)


def picked(xp: ArrayModule, wanted: Array) -> tuple[Array, Array]:
    """The steps at which a running count first passes 0, 1, 2 and so on, and how many there are of those."""
    counts = xp.maximum(xp.ceil(wanted.max(axis=1)), 0).astype(np.int64)
    places = xp.arange(max(int(counts.max()), 1))
    return (wanted[:, None, :] > places[:, None]).argmax(axis=2), counts


@primitive("Where")
def where(xp: ArrayModule, flags: Array, lengths: Array | None = None, *, call: Call, **axis: Any) -> tuple[Array, ...]:
    flags = flags.reshape(-1, 1) if lengths is None else filled(xp, flags.reshape(flags.shape[:2]), lengths)
    steps, counts = picked(xp, xp.cumsum(flags, axis=1) * where_margin(call.node.result_type or flags.dtype))
    if len(call.node.outputs) == 1:
        return (steps[:, 0].astype(np.float64),)
    return steps.astype(np.float64), counts


@primitive("PackedIndex", widen=False)
def packed_index(xp: ArrayModule, source: Array, steps: Array) -> Array:
    """To CNTK this is a place in its own packing of the batch. A padded batch needs only the step."""
    return steps


@primitive("GatherPacked", widen=False)
def gather_packed(xp: ArrayModule, x: Array, steps: Array, *, call: Call) -> Array:
    steps = steps.reshape(split_shape(call, 1, steps)[0])
    rank = call.node.dynamic_ranks[0]
    if rank == 0:  # With no dynamic axes, the first static one is indexed.
        x = xp.broadcast_to(x.reshape(1, len(x), *(x.shape[1:] or (1,))), (len(steps), len(x), *(x.shape[1:] or (1,))))
    return _steps_at(xp, x[:, None] if rank == 1 else x, steps)


@primitive("ScatterPacked")
def scatter_packed(
    xp: ArrayModule, x: Array, steps: Array, like: Array, lengths: Array | None = None, *, call: Call
) -> Result:
    steps = steps.reshape(len(steps), -1)
    if lengths is None:
        x = x[:, None]
    else:
        x, steps = filled(xp, x, lengths), filled(xp, steps, lengths)
    y = xp.zeros((*like.shape[:2], *x.shape[2:]))
    xp.add.at(y, (xp.arange(len(x))[:, None], steps.astype(np.int64)), x)
    return rounded(y)


@primitive("ReconcileDynamicAxis", widen=False)
def reconcile_dynamic_axis(xp: ArrayModule, x: Array, like: Array, *, call: Call) -> Array:
    (own, shape), (dynamic, _) = split_shape(call, 0, x), split_shape(call, 1, like)
    if len(own) == 2:
        return _with_width(xp, x, dynamic[1]) if len(dynamic) == 2 else x[:, 0]
    return xp.broadcast_to(x.reshape((*own, *[1] * (len(dynamic) - len(own)), *shape)), (*dynamic, *shape))


@primitive("UnpackSequence", widen=False)
def unpack_sequence(
    xp: ArrayModule,
    x: Array,
    lengths: Array,
    *,
    sequenceUnpackPaddingValue: float = 0.0,
    sequenceUnpackSuppressMaskOutput: bool = False,
    call: Call,
) -> tuple[Array, Array]:
    x = x[:, : int(lengths.max())]  # The new axis is as long as the longest sequence, however wide the padding is.
    padding = float(np.asarray(sequenceUnpackPaddingValue, call.node.result_type))
    return filled(xp, x, lengths, padding), inside(xp, lengths, x.shape[1]).astype(x.dtype)


@primitive("ToSequence", widen=False)
def to_sequence(xp: ArrayModule, x: Array, lengths: Array | None = None, **axis: Any) -> tuple[Array, Array]:
    if lengths is None:
        return x, xp.full(len(x), x.shape[1], np.int64)
    lengths = lengths.reshape(len(x)).astype(np.int64)
    if int(lengths.min()) < 0 or int(lengths.max()) > x.shape[1]:
        raise ValueError(f"the lengths must lie between 0 and {x.shape[1]}")
    return x[:, : int(lengths.max())], lengths


@primitive("ToSequenceLike", widen=False)
def to_sequence_like(xp: ArrayModule, x: Array, like: Array) -> Array:
    return _with_width(xp, x, like.shape[1])


@primitive("ToBatch", "UnpackBatch", "LabelsToGraph", widen=False)
def same_array(xp: ArrayModule, x: Array) -> Array:
    return x


@primitive("ConvolutionSequenceShape", widen=False)
def convolution_sequence_shape(
    xp: ArrayModule, w: Array, x: Array, lengths: Array, *, call: Call, **attributes: Any
) -> Array:
    extra, stride = windows.sequence_growth(split_shape(call, 1, x)[1], w.shape, **attributes)
    return xp.maximum((lengths + extra) // stride, 0).astype(np.float64)[:, None]


def samples_of(xp: ArrayModule, call: Call, operands: Sequence[Array]) -> list[Array]:
    """Each operand as [samples, ...], where every step of every sequence is a sample, and no gap is."""
    ranks = call.node.dynamic_ranks
    lengths = operands[-1] if max(ranks) == 2 else None
    values = list(zip(operands[: None if lengths is None else -1], ranks, strict=False))
    dynamic: Shape = max((x.shape[:rank] for x, rank in values), key=len)
    grid = (*dynamic, 1, 1)[:2]
    real = xp.ones(grid, bool) if lengths is None else inside(xp, lengths, grid[1])
    return [xp.broadcast_to(_lifted(x, rank, 0), (*grid, *x.shape[rank:]))[real] for x, rank in values]
