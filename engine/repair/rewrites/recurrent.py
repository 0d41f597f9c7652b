"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nodewise.engine.repair.editing import Builder, attributes_of, inputs_of
from nodewise.engine.repair.facts import require

ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# The activations that are operators too, with the parameters that each takes.
PARAMETERS = dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()) | {
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
SWAPPED = [1, 0, 2]
Activation = tuple[str, dict[str, float]]


def _with_time_first(b: Builder, node: onnx.NodeProto, run: Callable[[list[str]], list[str]]) -> list[str]:
    if not attributes_of(node).get("layout"):
        return run(list(node.input))
    swapped = [b("Transpose", x, perm=SWAPPED) if x and place in (0, 5, 6) else x for place, x in enumerate(node.input)]
    return [y and b("Transpose", y, perm=SWAPPED if place else [2, 0, 1, 3]) for place, y in enumerate(run(swapped))]


def time_first(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type in GATES and attributes_of(node).get("layout"))
    return _with_time_first(b, node, lambda inputs: b.again(node, inputs, layout=None))


def _activations(node: onnx.NodeProto, directions: int) -> Iterator[Activation]:
    given, known = attributes_of(node), {name.lower(): name for name in PARAMETERS}
    supplies = {key: iter(given.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in [name.decode() for name in given.get("activations", ())] or ACTIVATIONS[node.op_type] * directions:
        require(name.lower() in known)
        values = {key: next(supplies[key], None) for key in PARAMETERS[known[name.lower()]]}
        yield known[name.lower()], {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class _Cell:
    """One step of one direction. `b` builds the Scan's body, which reads the weights from outside."""

    b: Builder
    node: onnx.NodeProto
    size: int
    activations: list[Activation]
    recurrence: str  # R, transposed.
    bias: str
    peepholes: str

    def _part(self, x: str, gate: int) -> str:
        return self.b("Slice", x, [gate * self.size], [(gate + 1) * self.size], [-1])

    def _activated(self, which: int, x: str) -> str:
        if (limit := attributes_of(self.node).get("clip")) is not None:
            x = self.b("Clip", x, *(self.b.like(self.node.input[0], sign * limit) for sign in (-1, 1)))
        return self.b(self.activations[which][0], x, **self.activations[which][1])

    def _recurrent(self, h: str) -> str:
        product = self.b("MatMul", h, self.recurrence)
        return self.b("Add", product, self.bias) if self.bias else product

    def step(self, projected: str, h: str, c: str = "") -> list[str]:
        b, given, one = self.b, attributes_of(self.node), self.b.like(self.node.input[0], 1)
        total = b("Add", projected, recurrent := self._recurrent(h))
        if self.node.op_type == "RNN":
            return [self._activated(0, total)]
        if self.node.op_type == "GRU":
            update, reset = (self._activated(0, self._part(total, gate)) for gate in (0, 1))
            if given.get("linear_before_reset"):
                recalled = b("Mul", reset, self._part(recurrent, 2))
            else:
                recalled = self._part(self._recurrent(b("Mul", reset, h)), 2)
            new = self._activated(1, b("Add", self._part(projected, 2), recalled))
            return [b("Add", b("Mul", b("Sub", one, update), new), b("Mul", update, h))]

        def gate(place: int, cell: str) -> str:
            x = self._part(total, place)
            x = b("Add", x, b("Mul", self._part(self.peepholes, place), cell)) if self.peepholes else x
            return self._activated(0, x)

        admitted = gate(0, c)
        kept = b("Sub", one, admitted) if given.get("input_forget") else gate(2, c)
        c = b("Add", b("Mul", kept, c), b("Mul", admitted, self._activated(1, self._part(total, 3))))
        return [b("Mul", gate(1, c), self._activated(2, c)), c]


def _direction(b: Builder, node: onnx.NodeProto, inputs: list[str], way: int, backward: bool, chosen: Any) -> list[str]:
    """Y and the last states, each with an axis for the direction."""
    x, lengths, dtype = inputs[0], inputs[4], b.facts.dtype(node.input[0])
    w, r, biases, h, c, peepholes = (inputs[n] and b("Gather", inputs[n], way) for n in (1, 2, 3, 5, 6, 7))
    size = attributes_of(node).get("hidden_size") or b.facts.fixed(node.input[2], slice(2, 3))[0]
    width, zero = GATES[node.op_type] * size, b.constant(0, dtype)
    own, recurrent = (biases and b("Slice", biases, [start], [start + width]) for start in (0, width))
    projected = b("MatMul", x, b("Transpose", w, perm=[1, 0]))
    scanned = [b("Add", projected, own) if own else projected]
    zeros = b("Expand", zero, b.joined(b("Gather", b("Shape", x), [1]), [size]))
    starts = [state or zeros for state in (h, c)][: 1 + (node.op_type == "LSTM")]
    inner, states, projection, live = b.inner(), [b.fresh("state") for _ in starts], b.fresh("x"), b.fresh("live")
    news = _Cell(inner, node, size, chosen, b("Transpose", r, perm=[1, 0]), recurrent, peepholes).step(
        projection, *states
    )
    y = inner("Where", live, news[0], zero) if lengths else inner("Identity", news[0])
    if lengths:
        times = b("Unsqueeze", b("Range", 0, b("Gather", b("Shape", x), 0), 1), axes=[1, 2])
        scanned.append(b("Less", times, b("Unsqueeze", b.cast(lengths, np.int64), axes=[1])))
        news = [inner("Where", live, new, old) for new, old in zip(news, states, strict=True)]

    def declared(names: list[str]) -> list[onnx.ValueInfoProto]:
        code = helper.np_dtype_to_tensor_dtype(dtype)
        return [helper.make_tensor_value_info(n, onnx.TensorProto.BOOL if n == live else code, None) for n in names]

    taken = [*states, *[projection, live][: len(scanned)]]
    *lasts, ys = b.many(
        len(starts) + 1,
        "Scan",
        *starts,
        *scanned,
        body=helper.make_graph(inner.nodes, b.fresh("body"), declared(taken), declared([*news, y])),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(backward)] * len(scanned),
        scan_output_directions=[int(backward)],
    )
    return [b("Unsqueeze", ys, axes=[1]), *(b("Unsqueeze", last, axes=[0]) for last in lasts)]


def as_scan(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type in GATES and b.facts.opset >= 11)
    direction, each = attributes_of(node).get("direction", "forward"), len(ACTIVATIONS[node.op_type])
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = list(_activations(node, len(ways)))

    def run(given: list[str]) -> list[str]:
        inputs = [*given, *inputs_of(node, 8)[len(given) :]]
        results = [_direction(b, node, inputs, n, way, activations[n * each :][:each]) for n, way in enumerate(ways)]
        joined = enumerate(zip(*results, strict=True))
        return [b.joined(*parts, axis=int(not place)) if parts[1:] else parts[0] for place, parts in joined]

    return _with_time_first(b, node, run)
