"""Conversion rules for recurrences: a standard cell where that is exact, and else a Scan of the loop's functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nodewise.engine.cntk.convert.builder import FLOAT32, FLOAT64, INT64, Region, Value, rule
from nodewise.engine.cntk.convert.cells import Cell, recognise
from nodewise.engine.cntk.convert.layouts import TIME_FIRST
from nodewise.engine.cntk.convert.scans import Scan
from nodewise.engine.cntk.convert.sequences import initial_state, steps_ahead_exist, with_width_of
from nodewise.engine.cntk.ops import stack
from nodewise.engine.cntk.ops.loops import settle_shapes
from nodewise.engine.cntk.v2.loops import Loop
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Node, Shape

# For each kind of cuDNN cell: the ONNX operator, where each of its gates is stored, and its attributes.
STACKED: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnnTanh": ("RNN", [0], {}),
    "rnnReLU": ("RNN", [0], {"activations": ["Relu"]}),
}


def _time_first(region: Region, uid: str) -> Value:
    """Vectors, as onnxruntime's recurrent kernels take them. The region's results stay in that layout."""
    region.layout, x = TIME_FIRST, region.sequence(uid, TIME_FIRST)
    return region.reshape(x, (math.prod(x.shape),))


def _layer(region: Region, cells: Sequence[Cell], x: str, lengths: str, states: Sequence[str], backwards: bool) -> str:
    """[time, directions, batch, hidden]"""
    first = cells[0]
    w, r, b = (region.constant([getattr(cell, part) for cell in cells], FLOAT32) for part in "wrb")
    rest = [*states] if first.peepholes is None else [*states, region.constant([first.peepholes], FLOAT32)]
    direction = "bidirectional" if len(cells) == 2 else "reverse" if backwards else "forward"
    settings = {key: value * len(cells) if key == "activations" else value for key, value in first.attributes.items()}
    return region.emit(
        first.op, x, w, r, b, lengths, *rest, direction=direction, hidden_size=first.r.shape[1], **settings
    )


@rule("OptimizedRNNStack")
def optimized_rnn_stack(region: Region, x: Value, weights: Value, lengths: Value, **attributes: Any) -> Value:
    stored = region.context.graph.constants.get(region.source.inputs[1])
    if stored is None:
        raise Unsupported("The converter has no OptimizedRNNStack whose weights are computed.")
    layers = stack.split_weights(stored, math.prod(x.shape), **attributes)
    op, order, settings = STACKED[attributes["recurrentOp"]]

    def gates(part: Any) -> Any:
        return np.concatenate([np.split(part, len(order))[index] for index in order])

    y = region.cast(region.narrowed(_time_first(region, region.source.inputs[0]), op), FLOAT32).name
    steps, width = region.as_type(lengths, np.dtype("int32")), len(layers[0]) * attributes["hiddenSize"]
    for layer in layers:
        biases = [np.concatenate([gates(cell.w_bias), gates(cell.r_bias)]) for cell in layer]
        cells = [Cell(op, gates(c.w), gates(c.r), b, settings) for c, b in zip(layer, biases, strict=True)]
        y = _layer(region, cells, y, steps, (), False)
        if len(cells) == 1:
            y = region.emit("Squeeze", y, [1])
        else:
            y = region.emit("Reshape", region.emit("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width])
    return region.cast(Value(y, 2, (width,), FLOAT32), x.dtype)


def _as_cell(
    region: Region, loop: Loop, initials: Mapping[str, Value], shapes: Mapping[str, Shape], lengths: Value
) -> dict[str, Value] | None:
    context = region.context
    match = recognise(context, loop, shapes) if region.source.result_type == FLOAT32 else None
    if match is None or any(uid in context.needed and uid not in match.results for uid in region.source.outputs):
        return None
    region.absorbed = match.absorbed
    parts = [_time_first(region, uid) for uid in match.sources]
    x = parts[0]
    if len(parts) > 1:
        x = x.become(region.emit("Concat", *parts, axis=2), (match.cell.w.shape[1],))
    hidden, states = match.cell.r.shape[1], []
    for delay in match.delays:
        stored, name = context.graph.constants.get(delay.inputs[1]), delay.outputs[0]
        if stored is not None and not stored.any():
            states.append("")
        else:
            state = region.reshape(region.expand(initials[name], lengths, shapes[name]), (hidden,))
            states.append(region.emit("Unsqueeze", state, [0]))
    steps = region.as_type(lengths, np.dtype("int32"))
    y = _layer(region, [match.cell], x.name, steps, states, loop.backwards)
    y = region.emit("Squeeze", y, [1])
    value = region.reshape(Value(y, 2, (hidden,), FLOAT32), shapes[match.delays[0].outputs[0]])
    return {uid: value for uid in match.results if uid in context.needed}


def _step_shapes(
    region: Region, loop: Loop, given: Mapping[str, Value], initials: Mapping[str, Value]
) -> dict[str, Shape]:
    """The static shapes of the delays."""
    names = region.names.copy()  # The trial's nodes are thrown away, and must use up no names.

    def infer(node: Node, shapes: list[Shape]) -> list[Shape]:
        ranked = zip(node.dynamic_ranks, shapes, strict=True)
        operands = [Value("", min(rank, 1), shape, FLOAT64) for rank, shape in ranked]
        return [x.shape for x in Region(node, region.context, names).convert(operands) if x]

    return settle_shapes(loop, {uid: x.shape for uid, x in {**given, **initials}.items()}, infer)


def _scanned(region: Region, scan: Scan, loop: Loop, given: Mapping[str, Value]) -> tuple[dict[str, Value], Value]:
    """The loop's operands as its body sees them, and a sequence that has the loop's own time axis."""
    holders = {
        uid: region.context.graph.lengths.get(outer)
        for uid, outer in zip(loop.reads, region.source.inputs, strict=True)
    }
    axis = region.source.inputs[loop.reads.index(loop.lengths)]
    read = {uid: given[uid] for node in loop.steps for uid in node.inputs if uid in given}
    if any(x.dtype == INT64 for x in read.values()):
        raise Unsupported("One of its functions needs the whole sequence.")
    sequences = {uid: x for uid, x in read.items() if x.lead == 2}
    if not sequences:
        raise Unsupported("No sequence enters it.")
    leader = next((x for uid, x in sequences.items() if holders[uid] == axis), next(iter(sequences.values())))
    fitted = {uid: x if holders[uid] == axis else with_width_of(region, x, leader) for uid, x in sequences.items()}
    return read | {uid: scan.step_of(x) for uid, x in fitted.items()}, leader


def _as_scan(
    region: Region, loop: Loop, given: Mapping[str, Value], initials: Mapping[str, Value], shapes: Mapping[str, Shape]
) -> dict[str, Value]:
    scan, lengths, needed = Scan(region, loop.backwards), given[loop.lengths], region.context.needed
    (now, leader), queues = _scanned(region, scan, loop, given), []
    for delay in loop.delays:
        name, offset = delay.outputs[0], delay.attributes.get("offset", 1)
        initial = region.expand(initials[name], lengths, shapes[name])
        queues.append([scan.state(initial) for _ in range(offset)])  # The oldest first.
        now[name] = queues[-1][0]
        if loop.backwards:  # A shorter sequence begins later, when the states hold what its gaps made.
            exists = scan.step_of(steps_ahead_exist(region, leader, lengths, offset))
            operands, y = scan.body.align(exists, now[name], initial)
            now[name] = y.become(scan.body.emit("Where", *operands))
    for node in loop.steps:
        inner = Region(node, region.context, region.names)
        for uid, value in zip(node.outputs, inner.convert([now[uid] for uid in node.inputs]), strict=False):
            assert value is not None
            name = region.names.of[uid]
            now[uid] = inner.finish(value, region.names.fresh(f"{name}/step") if uid in needed else name)
        scan.adopt(inner)
    onward = [
        state
        for delay, queue in zip(loop.delays, queues, strict=True)
        for state in (*queue[1:], scan.body.expand(now[delay.inputs[0]], queue[0], queue[0].shape))
    ]
    shown = [uid for uid in region.source.outputs if uid in needed]
    return dict(zip(shown, scan.close(onward, [now[uid] for uid in shown])[1], strict=True))


@rule("Recurrence")
def recurrence(region: Region, *operands: Value, loop: Loop) -> tuple[Value | None, ...]:
    """Only the results that something outside the loop reads are kept for every step."""
    given, initials = dict(zip(loop.reads, operands, strict=True)), {}
    for delay in loop.delays:
        state = initial_state(region, delay, given[delay.inputs[1]], given.get("".join(delay.inputs[3:])))
        initials[delay.outputs[0]] = region.cast(state, delay.result_type or state.dtype)
    shapes = _step_shapes(region, loop, given, initials)
    results = _as_cell(region, loop, initials, shapes, replace(given[loop.lengths], lead=1))
    return tuple(map((results or _as_scan(region, loop, given, initials, shapes)).get, region.source.outputs))
