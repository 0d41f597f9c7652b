"""Operators that run a body: If, Loop, Scan and SequenceMap. They route tensors and compute nothing."""

import itertools
from collections.abc import Sequence

import numpy as np

from nodewise.engine.errors import Endless
from nodewise.engine.ir.bodies import MOST_COUNTED_ITERATIONS, MOST_ITERATIONS, NOT_ENDED, Body
from nodewise.engine.ir.graph import Port
from nodewise.engine.ir.values import Array, Container, Tensor, holds_numbers, items_of, sequence_of
from nodewise.engine.ops.registry import Flow, flow_op
from nodewise.engine.ops.traits import draws


@flow_op("If")
def branch(flow: Flow, condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    if condition.data.item():
        return flow.run(then_branch, [], "its then branch")
    return flow.run(else_branch, [], "its else branch")


def _scalar(flow: Flow, value: np.generic, port: Port) -> Tensor:
    """Some exporters declare the iteration number and the condition as vectors of one element."""
    return flow.device.upload(np.full([1] * len(port.shape or ()), value))


def _stacked(flow: Flow, parts: Sequence[Tensor], declared: Port, axis: int = 0) -> Tensor:
    if not parts:  # No iteration has shown the shape, so the declared one must do.
        shape = [0, *(size if isinstance(size, int) else 0 for size in declared.shape or ())]
        empty = np.zeros(shape, declared.dtype)
        return flow.device.upload(empty if declared.shape is None else np.moveaxis(empty, 0, axis))
    xp = flow.device.xp if holds_numbers(parts[0].data) else np
    return Tensor(xp.stack([part.data for part in parts], axis=axis), parts[0].dtype)


def _slice(tensor: Tensor, axis: int, index: int) -> Tensor:
    return Tensor(tensor.data[(*[slice(None)] * (axis % tensor.data.ndim), index, ...)], tensor.dtype)


def _only_appends(body: Body, state: int) -> bool:
    """Whether the body passes a carried sequence on with items added at its end, and does nothing else with it."""
    graph = body.graph
    name, last = graph.inputs[2 + state].name, graph.outputs[1 + state]
    for node in graph.nodes:
        if name in node.reads:
            form = node.domain, node.op, len(node.inputs)
            is_step = form in (("", "SequenceInsert", 2), ("", "Identity", 1)) and node.inputs[0] == name
            if not is_step or name in graph.outputs or sum(other.reads.count(name) for other in graph.nodes) > 1:
                return False
            name = node.outputs[0]
    return name == last and graph.outputs.count(last) == 1


def _has_fixed_condition(body: Body) -> bool:
    """Whether the body's condition depends on nothing that changes, but for the condition before it."""
    graph = body.graph
    nodes = graph.upstream(graph.outputs[:1])
    read = {graph.outputs[0], *(name for node in nodes for name in node.reads)}
    changing = (port.name for port in (graph.inputs[0], *graph.inputs[2:]))
    return read.isdisjoint(changing) and not any(map(draws, nodes))


def _is_sequence(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(tensor.data, Container) and tensor.data.kind == "sequence"


@flow_op("Loop")
def loop(
    flow: Flow, trips: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Body
) -> list[Tensor]:
    limit = None if trips is None else trips.data.item()
    counted = limit is not None and limit <= MOST_COUNTED_ITERATIONS
    # With no `cond` input the specification ignores the body's condition. But a loop with no count has no other end.
    heeded = condition is not None or not counted
    going = condition is None or bool(condition.data.item())
    counter_port, condition_port = body.graph.inputs[:2]
    flag, states, rows = _scalar(flow, np.bool_(going), condition_port), list(initial), []
    # A body that only appends is given the last item alone, or each iteration would cost as much as all before it.
    earlier: dict[int, list[Array]] = {
        k: [] for k, x in enumerate(initial) if _is_sequence(x) and _only_appends(body, k)
    }
    for iteration in itertools.count() if limit is None else range(limit):
        if not going:
            break
        if iteration == MOST_ITERATIONS and not counted:
            raise Endless(f"It {NOT_ENDED}")
        for k, items in earlier.items():
            items += items_of(states[k].data)[:-1]
            states[k] = Tensor(sequence_of(items_of(states[k].data)[-1:]), states[k].dtype)
        if iteration == 1 and not counted and _has_fixed_condition(body):
            raise Endless(
                f"It never ends: it has no trip count up to {MOST_COUNTED_ITERATIONS:,}, and its condition stays true."
            )
        counter = _scalar(flow, np.int64(iteration), counter_port)
        flag, *outputs = flow.run(body, [counter, flag, *states], f"iteration {iteration}")
        states = outputs[: len(initial)]
        rows.append(outputs[len(initial) :])
        going = not heeded or bool(flag.data.item())
    for k, items in earlier.items():
        states[k] = Tensor(sequence_of([*items, *items_of(states[k].data)]), states[k].dtype)
    declared = body.results[1 + len(initial) :]
    return [*states, *(_stacked(flow, [row[k] for row in rows], port) for k, port in enumerate(declared))]


def _common_length(lengths: Sequence[int], what: str) -> int:
    if len(set(lengths)) != 1:
        raise ValueError(f"its {what} must be equally long, but have the lengths {list(lengths)}")
    return lengths[0]


def _scan_rows(
    flow: Flow,
    body: Body,
    states: Sequence[Tensor],
    scanned: Sequence[tuple[Tensor, int, int]],
    length: int,
    place: str = "",
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The final states, and each iteration's other outputs. `scanned` has each input with its axis and direction."""
    rows = []
    for step in range(length):
        slices = [_slice(x, axis, length - 1 - step if backwards else step) for x, axis, backwards in scanned]
        outputs = flow.run(body, [*states, *slices], f"iteration {step}{place}")
        rows.append(outputs[len(states) :])
        states = outputs[: len(states)]
    return list(states), rows


@flow_op("Scan", since=9)
def scan(
    flow: Flow,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    count, zeros = len(inputs) - num_scan_inputs, [0] * num_scan_inputs
    scanned = list(zip(inputs[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=True))
    length = _common_length([x.data.shape[axis] for x, axis, _ in scanned], "scan inputs")
    outputs, rows = _scan_rows(flow, body, inputs[:count], scanned, length)
    for k, port in enumerate(body.results[count:]):
        order = reversed(rows) if scan_output_directions and scan_output_directions[k] else rows
        outputs.append(_stacked(flow, [row[k] for row in order], port, scan_output_axes[k] if scan_output_axes else 0))
    return outputs


@flow_op("Scan", since=8)
def scan_8(
    flow: Flow,
    sequence_lens: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """Every input has a batch axis first, and each sample is scanned by itself."""
    count = len(inputs) - num_scan_inputs
    batch = _common_length([len(x.data) for x in inputs], "inputs")
    longest = _common_length([x.data.shape[1] for x in inputs[count:]], "scan inputs")
    runs = []
    for sample, length in enumerate([longest] * batch if sequence_lens is None else sequence_lens.data.tolist()):
        own = [_slice(x, 0, sample) for x in inputs]
        scanned = list(zip(own[count:], [0] * num_scan_inputs, directions or [0] * num_scan_inputs, strict=True))
        runs.append(_scan_rows(flow, body, own[:count], scanned, length, f" of sample {sample}"))
    outputs = [_stacked(flow, [states[k] for states, _ in runs], body.results[k]) for k in range(count)]
    for k, port in enumerate(body.results[count:]):
        like = next((rows[0][k] for _, rows in runs if rows), None)
        shape = _stacked(flow, [], port).data.shape[1:] if like is None else like.data.shape
        dtype = port.dtype if like is None else like.dtype
        gap = flow.device.upload(np.full(shape, "" if dtype.kind == "O" else 0, dtype))
        padded = [[*(row[k] for row in rows), *[gap] * (longest - len(rows))] for _, rows in runs]
        outputs.append(_stacked(flow, [_stacked(flow, steps, port) for steps in padded], port))
    return outputs


@flow_op("SequenceMap", since=17)
def sequence_map(flow: Flow, *inputs: Tensor, body: Body) -> list[Tensor]:
    mapped = {k: items_of(x.data) for k, x in enumerate(inputs) if k == 0 or isinstance(x.data, Container)}
    rows = []
    for index in range(_common_length([len(items) for items in mapped.values()], "sequences")):
        arguments = [Tensor(mapped[k][index], x.dtype) if k in mapped else x for k, x in enumerate(inputs)]
        rows.append(flow.run(body, arguments, f"iteration {index}"))
    return [
        Tensor(sequence_of(row[k].data for row in rows), rows[0][k].dtype if rows else port.dtype)
        for k, port in enumerate(body.results)
    ]
