"""Recognising a loop as an LSTM, GRU or RNN by what it computes. A block's name is only a label, and is not read."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nodewise.engine.cntk.convert.affine import Affine, Forms, NoMatch
from nodewise.engine.cntk.convert.builder import Context
from nodewise.engine.cntk.v2.loops import Loop
from nodewise.engine.ir.graph import HostArray, Node, Shape

SIGMOID = ("Sigmoid", "StableSigmoid")
ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu"} | dict.fromkeys(SIGMOID, "Sigmoid")


@dataclass(frozen=True)
class Cell:
    """One direction's weights, laid out as the ONNX operator takes them."""

    op: str
    w: HostArray
    r: HostArray
    b: HostArray
    attributes: Mapping[str, Any] = field(default_factory=dict)
    peepholes: HostArray | None = None


@dataclass(frozen=True)
class Match:
    cell: Cell
    sources: list[str]  # The sequences that, side by side, are the cell's input.
    delays: Sequence[Node]  # That of the hidden state first.
    results: list[str]  # The loop's uids for the hidden state.
    absorbed: set[str]


def recognise(context: Context, loop: Loop, shapes: Mapping[str, Shape]) -> Match | None:
    if len(loop.delays) > 2 or any(delay.attributes.get("offset", 1) != 1 for delay in loop.delays):
        return None
    try:
        forms = Forms(context, loop, shapes)
    except NoMatch:
        return None
    for delays in itertools.permutations(loop.delays):
        for matcher in (_lstm,) if len(delays) == 2 else (_gru, _rnn):
            try:
                cell, sources = matcher(forms, *delays)
            except NoMatch:
                continue
            hidden = forms.origin(delays[0].inputs[0])
            results = [uid for node in loop.steps for uid in node.outputs if forms.origin(uid) == hidden]
            return Match(cell, sources, delays, results, forms.absorbed)
    return None


def _factors(forms: Forms, uid: str, op: str = "ElementTimes") -> Iterator[tuple[str, str]]:
    """The two operands of the function that makes `uid`, in both orders."""
    if node := forms.maker(uid, op):
        a, b = map(forms.origin, node.inputs)
        yield from ((a, b), (b, a))


def _gate(forms: Forms, uid: str, *ops: str) -> Affine:
    if node := forms.maker(uid, *ops):
        return forms.of(node.inputs[0])
    raise NoMatch


def _weights(
    forms: Forms, gates: Sequence[Affine], states: Sequence[Sequence[str]]
) -> tuple[list[HostArray], list[str]]:
    """W, R and B. Each gate's first state is the one that R multiplies, and it may read the others too."""
    hidden = len(gates[0].bias)
    sources = list(dict.fromkeys(uid for gate in gates for uid in gate.terms if uid in forms.sources))
    for gate, own in zip(gates, states, strict=True):
        if len(gate.bias) != hidden or forms.width(own[0]) != hidden or not set(gate.terms) <= {*sources, *own}:
            raise NoMatch
    if not sources:
        raise NoMatch
    w = np.block([[forms.matrix(gate, uid).T for uid in sources] for gate in gates])
    r = np.concatenate([forms.matrix(gate, own[0]).T for gate, own in zip(gates, states, strict=True)])
    return [w, r, np.concatenate([*(gate.bias for gate in gates), np.zeros(len(r))])], sources


def _rnn(forms: Forms, delay: Node) -> tuple[Cell, list[str]]:
    gate, node = _gate(forms, delay.inputs[0], *ACTIVATIONS), forms.maker(delay.inputs[0], *ACTIVATIONS)
    assert node is not None
    (w, r, b), sources = _weights(forms, [gate], [delay.outputs])
    return Cell("RNN", w, r, b, {"activations": [ACTIVATIONS[node.op]]}), sources


def _gru(forms: Forms, delay: Node) -> tuple[Cell, list[str]]:
    """h = (1 - z) * tanh(W x + R (r * h') + b) + z * h'"""
    before = delay.outputs[0]
    for kept, fresh in _factors(forms, delay.inputs[0], "Plus"):
        for (state, z), (rest, candidate) in itertools.product(_factors(forms, kept), _factors(forms, fresh)):
            if state == before and forms.maker(candidate, "Tanh") and _is_complement(forms, rest, z):
                inner = _gate(forms, candidate, "Tanh")
                for reset in inner.terms:
                    for r in (r for state, r in _factors(forms, reset) if state == before):
                        gates = [_gate(forms, z, *SIGMOID), _gate(forms, r, *SIGMOID), inner]
                        weights, sources = _weights(forms, gates, [[before], [before], [reset]])
                        return Cell("GRU", weights[0], weights[1], weights[2]), sources
    raise NoMatch


def _is_complement(forms: Forms, uid: str, z: str) -> bool:
    form = forms.of(uid)
    return set(form.terms) == {z} and (form.bias == 1).all() and (_diagonal(forms, form, z) == -1).all()


def _diagonal(forms: Forms, gate: Affine, uid: str) -> HostArray:
    matrix = forms.matrix(gate, uid)
    if matrix.shape != (len(gate.bias),) * 2 or np.count_nonzero(matrix) != np.count_nonzero(np.diagonal(matrix)):
        raise NoMatch
    return np.diagonal(matrix)


def _lstm(forms: Forms, h: Node, c: Node) -> tuple[Cell, list[str]]:
    """c = f * c' + i * tanh(g) and h = o * tanh(c). Peepholes let i and f see c', and o see c."""
    memory, (h_before, c_before) = forms.origin(c.inputs[0]), (h.outputs[0], c.outputs[0])
    for o, shown in _factors(forms, h.inputs[0]):
        squashed = forms.maker(shown, "Tanh")
        if squashed is None or forms.origin(squashed.inputs[0]) != memory:
            continue
        for kept, fresh in _factors(forms, memory, "Plus"):
            for (state, f), (i, g) in itertools.product(_factors(forms, kept), _factors(forms, fresh)):
                if state == c_before and forms.maker(g, "Tanh"):
                    gates = [*(_gate(forms, uid, *SIGMOID) for uid in (i, o, f)), _gate(forms, g, "Tanh")]
                    seen = [c_before, memory, c_before]
                    (w, r, b), sources = _weights(forms, gates, [*([h_before, uid] for uid in seen), [h_before]])
                    peepholes = np.concatenate([_diagonal(forms, *pair) for pair in zip(gates, seen, strict=False)])
                    return Cell("LSTM", w, r, b, peepholes=peepholes if peepholes.any() else None), sources
    raise NoMatch
