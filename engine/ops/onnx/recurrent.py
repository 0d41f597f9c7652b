"""RNN, GRU and LSTM: ONNX's inputs and attributes, read into the shared recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import recurrence
from nodewise.engine.ops.bounds import ARITHMETIC, SHORTEST_PART
from nodewise.engine.ops.recurrence import Activation, Arithmetic, Cell, Recurrence, Weights
from nodewise.engine.ops.registry import Call, Latitude, Result, op

# A direction's cell, from its index, its recurrent weights and their bias, and its activations.
CellMaker = Callable[[int, Array, Array, Sequence[Activation]], Cell]

BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# A bound beyond this many roots of the unit roundoff, 0.4% for float32, says little about a kernel.
CHAOTIC = 16

AMPLIFIED = "The recurrence amplifies rounding so much that honest kernels differ widely, and little was checked."
SATURATED = "NaN reaches an activation, and the specification does not say whether one that saturates keeps it."
EMPTY = "A sequence is empty, and the specification does not say whether its initial state is kept."


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Array]  # Of the array module, x, and those of alpha and beta that it has.
    defaults: tuple[float | None, ...] = ()
    floor: Callable[..., float] = lambda *_: 0.0


FORMULAS = {
    "relu": Formula(lambda xp, x: xp.maximum(x, 0.0)),
    "tanh": Formula(lambda xp, x: xp.tanh(x), floor=lambda: 0.5),  # Some kernels take 2 sigmoid(2x) - 1.
    "sigmoid": Formula(lambda xp, x: 1 / (1 + xp.exp(-x)), floor=lambda: 0.5),
    "affine": Formula(lambda xp, x, a, b: a * x + b, (1.0, 0.0), lambda a, b: abs(b)),
    "leakyrelu": Formula(lambda xp, x, a: xp.where(x >= 0, x, a * x), (0.01,)),
    "thresholdedrelu": Formula(lambda xp, x, a: xp.where(x >= a, x, 0.0), (1.0,)),
    "scaledtanh": Formula(lambda xp, x, a, b: a * xp.tanh(b * x), (None, None), lambda a, b: abs(a) / 2),
    "hardsigmoid": Formula(lambda xp, x, a, b: xp.clip(a * x + b, 0.0, 1.0), (0.2, 0.5), lambda a, b: abs(b)),
    "elu": Formula(lambda xp, x, a: xp.where(x >= 0, x, a * xp.expm1(x)), (1.0,), abs),
    "softsign": Formula(lambda xp, x: x / (1 + abs(x))),
    "softplus": Formula(lambda xp, x: xp.logaddexp(0.0, x), floor=lambda: 1.0),
}


def _activations(
    xp: ArrayModule, names: Sequence[str | bytes], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one, or its default when none is left."""
    supplies = iter(alphas), iter(betas)

    def build(name: str) -> Activation:
        if (formula := FORMULAS.get(name.lower())) is None:
            raise Unsupported(f"The engine has no recurrent activation {name}.")
        given = [next(supply, default) for supply, default in zip(supplies, formula.defaults, strict=False)]
        if None in given:
            raise Unsupported(f"{name} is given no alpha or no beta, and the specification has no default.")
        values = [float(np.float32(value)) for value in given]
        return Activation(
            lambda x: formula.function(xp, x if clip is None else xp.clip(x, -clip, clip), *values),
            formula.floor(*values),
        )

    return [build(name.decode() if isinstance(name, bytes) else name) for name in names]


def _live(xp: ArrayModule, lengths: Array | None, steps: int, batch: int) -> Array | None:
    if lengths is None:
        return None
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {steps}")
    return (xp.arange(steps)[:, None] < lengths)[..., None]


def layer(
    xp: ArrayModule,
    tensors: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    make_cell: CellMaker,
    defaults: Sequence[str],
    *,
    call: Call,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str | bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
    **unknown: Any,
) -> list[Result]:
    if unknown:
        raise Unsupported(f"The engine's {call.node.op} has no attribute {min(unknown)}.")
    x, w, r, b, lengths = tensors
    if direction not in BACKWARDS or len(BACKWARDS[direction]) != len(w):
        raise ValueError(f"the direction {direction} does not suit weights for {len(w)} directions")
    x, size, rows = x.swapaxes(0, 1) if layout else x, r.shape[2], r.shape[1]
    if hidden_size not in (None, size):
        raise ValueError(f"hidden_size is {hidden_size}, but the weights are for {size}")
    b = xp.zeros((len(w), 2 * rows)) if b is None else b
    zeros = xp.zeros((len(w), x.shape[1], size))
    states = [zeros if state is None else state.swapaxes(0, 1) if layout else state for state in initial]
    functions = _activations(xp, activations or [*defaults] * len(w), activation_alpha, activation_beta, clip)
    live, each = _live(xp, lengths, *x.shape[:2]), len(defaults)
    directions = [
        Recurrence(
            make_cell(d, r[d], b[d, rows:], functions[d * each : (d + 1) * each]),
            x,
            Weights(xp, w[d], b[d, :rows]),
            tuple(state[d] for state in states),
            live,
            backwards,
        )
        for d, backwards in enumerate(BACKWARDS[direction])
    ]
    assert call.types[0] is not None
    return _results(xp, directions, bool(layout), precision_of(call.types[0]))


def _results(xp: ArrayModule, directions: Sequence[Recurrence], batch_first: bool, own: Precision) -> list[Result]:
    def joined(parts: Sequence[Sequence[Array]]) -> list[Array]:
        stacks = [xp.stack(list(same), axis=-3) for same in zip(*parts, strict=True)]
        return [xp.moveaxis(stack, -2, 0) if batch_first else stack for stack in stacks]

    exact = [one.run(xp, Arithmetic(), one.initial) for one in directions]
    values, live = joined(exact), directions[0].live
    # onnxruntime asks cuDNN for half arithmetic throughout. A gate's sum then rounds after each step of a tensor core,
    # at half its final square on average, and the cell's own steps about four times, where a CPU's kernel rounds once.
    terms = directions[0].x.shape[-1] + directions[0].initial[0].shape[-1]
    in_half = math.sqrt(4 + terms / SHORTEST_PART / 2)

    @functools.cache
    def sensitivities(narrowing: float) -> list[Array]:
        return joined([one.sensitivity(xp, results, narrowing) for one, results in zip(directions, exact, strict=True)])

    def bound(index: int, p: Precision) -> Array:
        narrowing = p.unit / p.sum_unit * (in_half if p.cuda_half else 1)
        return p.sum_unit * sensitivities(narrowing)[index] + (ARITHMETIC * p.unit) * abs(values[index])

    def latitudes(index: int) -> list[Latitude]:
        y = values[index]
        size = max(float(xp.where(xp.isfinite(y), abs(y), 0.0).max()), 1.0) if y.size else 1.0
        chaotic = xp.isfinite(y) & (bound(index, own) > CHAOTIC * own.unit**0.5 * size)
        found = [Latitude(chaotic, AMPLIFIED, y), Latitude(xp.isnan(y), SATURATED)]
        if index and live is not None:
            empty = ~live.any(axis=0)
            found.append(Latitude((empty[:, None] if batch_first else empty) & (y != 0), EMPTY, xp.zeros_like(y)))
        return found

    return [
        Result(y, functools.partial(bound, index), latitude=functools.partial(latitudes, index))
        for index, y in enumerate(values)
    ]


@op("RNN")
def rnn(
    xp: ArrayModule,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    call: Call,
    **attributes: Any,
) -> list[Result]:
    def cell(_: int, matrix: Array, bias: Array, activations: Sequence[Activation]) -> Cell:
        return recurrence.rnn_cell(Weights(xp, matrix, bias), *activations)

    return layer(xp, (x, w, r, b, sequence_lens), [initial_h], cell, ["Tanh"], call=call, **attributes)


@op("GRU")
def gru(
    xp: ArrayModule,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    call: Call,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Result]:
    def cell(_: int, matrix: Array, bias: Array, activations: Sequence[Activation]) -> Cell:
        cut = 2 * matrix.shape[1]
        gates, candidate = Weights(xp, matrix[:cut], bias[:cut]), Weights(xp, matrix[cut:], bias[cut:])
        return recurrence.gru_cell(gates, candidate, activations, bool(linear_before_reset))

    return layer(xp, (x, w, r, b, sequence_lens), [initial_h], cell, ["Sigmoid", "Tanh"], call=call, **attributes)


@op("LSTM")
def lstm(
    xp: ArrayModule,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *,
    call: Call,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Result]:
    def cell(direction: int, matrix: Array, bias: Array, activations: Sequence[Activation]) -> Cell:
        peepholes = None if p is None else p[direction].reshape(3, -1)
        return recurrence.lstm_cell(Weights(xp, matrix, bias), peepholes, activations, bool(input_forget))

    tensors, defaults = (x, w, r, b, sequence_lens), ["Sigmoid", "Tanh", "Tanh"]
    return layer(xp, tensors, [initial_h, initial_c], cell, defaults, call=call, **attributes)
