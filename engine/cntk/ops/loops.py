"""A CNTK recurrence, computed step by step from its own primitive functions."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from nodewise.engine.arrays.sequences import filled
from nodewise.engine.cntk.ops import axes
from nodewise.engine.cntk.ops.operands import primitive
from nodewise.engine.cntk.ops.sequences import delayed, initial_state
from nodewise.engine.cntk.v2.loops import Loop
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Node, Shape
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import LIBRARY
from nodewise.engine.ops.registry import Call, Result, find_operator

BROADCASTING = ("Plus", "Minus", "ElementTimes", "LogPlus", "Select", "Clip", "Pow", "Greater", "Less")
NEARBY_STEPS, RUNTIMES = 2, 2
Keep = Callable[[Result], Array]


class Watcher(Protocol):
    """Has its say on what each function of a loop reads and gives, at each step."""

    def operands(self, node: Node, arrays: Sequence[Array], time: int) -> list[Array]: ...
    def result(self, node: Node, name: str, y: Array, operands: Sequence[Array], time: int) -> Array: ...


def settle_shapes(
    loop: Loop, outer: Mapping[str, Shape], infer: Callable[[Node, list[Shape]], Sequence[Shape]]
) -> dict[str, Shape]:
    """The static shape of each delay. A state's shape depends on itself, so it is guessed until it stops changing.

    `outer` has each delay's initial state under the delay's own name. `infer` raises where the operands do not fit.
    """
    shapes = {**outer, **loop.stored_shapes}
    states: dict[str, Shape] = {}
    for _ in range(len(loop.delays) + 4):
        before = dict(states)
        for delay in loop.delays:
            name = delay.outputs[0]
            states[name] = shapes[name] = axes.broadcast(outer[name], shapes.get(delay.inputs[0], shapes[name]))
        if states == before:
            break
        for node in loop.steps:
            try:
                shapes.update(zip(node.outputs, infer(node, [shapes[name] for name in node.inputs]), strict=False))
            except (KeyError, ValueError, IndexError, ZeroDivisionError):
                shapes.update(_guess(node, shapes))
    return states


def _guess(node: Node, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    known = [shapes[name] for name in node.inputs if name in shapes]
    if node.op == "Times" and node.inputs[0] in shapes:
        return {node.outputs[0]: known[0][len(known[0]) - node.attributes.get("outputRank", 1) :]}
    return {node.outputs[0]: max(known, key=len)} if known and node.op in BROADCASTING else {}


def _apply(xp: ArrayModule, node: Node, operands: Sequence[Array], ideal: bool) -> list[Result]:
    operator = find_operator(node)
    if any(x.dtype.kind != "f" for x in operands):
        raise Unsupported(f"{node.name} ({node.op}) needs the whole sequence, but lies inside a loop.")
    call = {"call": Call(node, (node.result_type,) * len(operands), ideal)} if "call" in operator.keywords else {}
    returned = operator.function(xp, *operands, **node.attributes, **call)
    results = returned if isinstance(returned, tuple | list) else [returned]
    return [result if isinstance(result, Result) else Result(result) for result in results]


def _unroll(
    xp: ArrayModule,
    loop: Loop,
    given: Mapping[str, Array],
    call: Call,
    keep: Keep,
    states: Mapping[str, Shape],
    watcher: Watcher | None,
) -> list[Array]:
    """Each function sees one step at a time, as a sequence of length 1."""
    lengths = given[loop.lengths]
    ranks = dict(zip(loop.reads, call.node.dynamic_ranks, strict=True))
    sequences = {name: given[name] for node in loop.steps for name in node.inputs if ranks.get(name) == 2}
    width, initials = _width(loop, sequences), _initials(xp, loop, given)
    steps: dict[int, dict[str, Array]] = {}
    for t in range(width)[:: -1 if loop.backwards else 1]:
        now = {**given, **{name: x[:, min(t, x.shape[1] - 1), None] for name, x in sequences.items()}}
        for delay in loop.delays:
            name, source = delay.outputs[0], t + delay.attributes.get("offset", 1) * (1 if loop.backwards else -1)
            earlier = steps[source][delay.inputs[0]] if source in steps else xp.zeros((len(lengths), 1, *states[name]))
            y = delayed(xp, xp.full(1, source), earlier, initials[name], lengths)
            now[name] = watcher.result(delay, name, y, (), t) if watcher else y
        for node in loop.steps:
            operands = [now[name] for name in node.inputs]
            operands = watcher.operands(node, operands, t) if watcher else operands
            for name, y in zip(node.outputs, map(keep, _apply(xp, node, operands, call.ideal)), strict=False):
                now[name] = watcher.result(node, name, y, operands, t) if watcher else y
        steps[t] = now
    joined = (xp.concatenate([steps[t][name] for t in range(width)], axis=1) for name in call.node.outputs)
    return [filled(xp, x, lengths) for x in joined]


def _width(loop: Loop, sequences: Mapping[str, Array]) -> int:
    """A sequence that is only reconciled with the loop's axis may be padded to another width."""
    own = (n for node in loop.steps if node.op != "ReconcileDynamicAxis" for n in node.inputs if n in sequences)
    return int(max(sequences[name].shape[1] for name in list(own) or sequences))


def _initials(xp: ArrayModule, loop: Loop, given: Mapping[str, Array]) -> dict[str, Array]:
    return {
        delay.outputs[0]: initial_state(xp, delay, given[delay.inputs[1]], given.get("".join(delay.inputs[3:])))
        for delay in loop.delays
    }


def _state_shapes(xp: ArrayModule, loop: Loop, given: Mapping[str, Array], call: Call) -> dict[str, Shape]:
    def infer(node: Node, shapes: list[Shape]) -> list[Shape]:
        ranked = zip(node.inputs, node.dynamic_ranks, shapes, strict=True)
        operands = [given[n] if n in given and not rank else xp.zeros((*[1] * rank, *s)) for n, rank, s in ranked]
        return [result.value.shape[2:] for result in _apply(xp, node, operands, True)]

    outer = {name: given[name].shape[rank:] for name, rank in zip(loop.reads, call.node.dynamic_ranks, strict=True)}
    return settle_shapes(loop, outer | {name: x.shape[2:] for name, x in _initials(xp, loop, given).items()}, infer)


def _largest_nearby(xp: ArrayModule, move: Array) -> Array:
    """One draw can cancel at one element or step. Farther steps do not count: late chaos must not excuse the start."""
    steps = move.max(axis=tuple(range(2, move.ndim)), keepdims=True)
    near = xp.clip(xp.arange(move.shape[1])[:, None] + xp.arange(-NEARBY_STEPS, NEARBY_STEPS + 1), 0, move.shape[1] - 1)
    return RUNTIMES * steps[:, near].max(axis=2)


def with_measured_bounds(xp: ArrayModule, run: Callable[[Keep], list[Array]]) -> list[Result]:
    """The sequences that `run` gives, each bounded by how far it moves when every step errs by its own bound.

    No formula gives that, since a recurrence may damp or amplify the rounding of earlier steps.
    """
    values = run(lambda result: result.value)

    @cache
    def spreads(precision: Precision) -> list[Array]:
        random = np.random.default_rng(0)

        def pushed(result: Result) -> Array:
            y = result.value
            if result.bound is None or (y == xp.rint(y)).all():  # Counting is exact in any runtime.
                return y
            push = xp.nan_to_num(xp.asarray(result.bound(precision)), nan=0.0, posinf=0.0)
            return y + push * xp.asarray(random.choice((-1.0, 1.0), y.shape))

        moves = (xp.nan_to_num(abs(x - y), nan=0.0, posinf=0.0) for x, y in zip(run(pushed), values, strict=True))
        return [_largest_nearby(xp, move) for move in moves]

    def bounded(index: int, y: Array) -> Result:
        return Result(y, lambda p: spreads(p)[index] + LIBRARY * p.unit * abs(y))

    return [bounded(index, y) for index, y in enumerate(values)]


@primitive("Recurrence")
def recurrence(
    xp: ArrayModule, *operands: Array, loop: Loop, call: Call, watcher: Watcher | None = None
) -> list[Result]:
    given = dict(zip(loop.reads, operands, strict=True))
    states = _state_shapes(xp, loop, given, call)
    return with_measured_bounds(xp, lambda keep: _unroll(xp, loop, given, call, keep, states, watcher))
