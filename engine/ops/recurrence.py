"""Recurrent cells run over time, and how far rounding can move what they give.

A worst-case bound grows by the norm of the recurrent weights at every step, and soon allows anything. So the
sensitivity is measured: the cell runs a few more times, with every rounded value pushed by a seeded amount.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.kernels import norm

State = tuple[Array, ...]  # Each part is [..., batch, hidden]. The first is what the cell puts out.

# A narrow cell has few units to average over, and gets more draws instead.
DRAWS, DRAWN_UNITS = 8, 64
# Pushes are as large as float32 makes them, whatever the type: float64's would drown in our own rounding.
PUSH_UNIT = 2.0**-24
# After this many steps the pushes repeat, so that their table stays small.
PUSH_PERIOD = 61
# The pushes are typical roundings, and the worst of a million real ones lies about five times as far out.
MARGIN = 6


@dataclass(frozen=True)
class Activation:
    function: Callable[[Array], Array]
    # What its error is relative to, beside its own value. Formulas such as exp(x) - 1 cancel near zero.
    floor: float = 0.0


class Arithmetic:
    """The steps at which a kernel rounds. Here they are exact."""

    def begin(self, step: int) -> None:
        pass

    def dot(self, x: Array, weights: "Weights") -> Array:
        y = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weights.matrix.T
        return y.reshape(*x.shape[:-1], weights.matrix.shape[0]) + weights.bias

    def pushed(self, y: Array, magnitude: Callable[[], Array]) -> Array:
        return y

    def activate(self, activation: Activation, x: Array) -> Array:
        y = activation.function(x)
        return self.pushed(y, lambda: 2 * (abs(y) + activation.floor))

    def stored(self, y: Array) -> Array:
        return y


class Pushed(Arithmetic):
    """Several runs at once, along a new leading axis. `narrowing` is the model's roundoff over that of its sums."""

    def __init__(self, xp: ArrayModule, draws: int, narrowing: float) -> None:
        self._xp, self._draws, self._narrowing = xp, draws, narrowing
        self._random = np.random.default_rng(0)
        self._tables: list[Array] = []
        self._step = self._site = 0

    def begin(self, step: int) -> None:
        self._step, self._site = step % PUSH_PERIOD, 0

    def dot(self, x: Array, weights: "Weights") -> Array:
        y = super().dot(x, weights)
        return self.pushed(y, lambda: weights.rounding(self._xp, x, y))

    def pushed(self, y: Array, magnitude: Callable[[], Array]) -> Array:
        if self._site == len(self._tables):
            # A cell that has settled rounds the same way at every step, so half of each push stays the same.
            shape = (self._draws, 1, y.shape[-1])
            lasting = self._random.choice([-1.0, 1.0], shape)
            self._tables.append(
                self._xp.asarray(PUSH_UNIT * (lasting + self._random.normal(size=(PUSH_PERIOD, *shape))))
            )
        self._site += 1
        push = self._tables[self._site - 1][self._step] * magnitude()
        return y + self._xp.where(self._xp.isfinite(push), push, 0.0)

    def stored(self, y: Array) -> Array:
        return self.pushed(y, lambda: self._narrowing / 2 * abs(y))


class Weights:
    """A matrix with one row for each result, and the bias that goes with it."""

    def __init__(self, xp: ArrayModule, matrix: Array, bias: Array) -> None:
        self.matrix, self.bias, self._norms = matrix, bias, norm(xp, matrix, -1)[:, 0]

    def rounding(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        """A typical error of `y`, the product with `x`, in unit roundoffs. Sums of one sign round at their own size."""
        return (norm(xp, x, -1) * self._norms + math.sqrt(x.shape[-1]) * abs(y - self.bias)) / 2 + abs(self.bias)


class Cell(Protocol):
    def __call__(self, arithmetic: Arithmetic, drive: Array, state: State) -> State:
        """The next state. `drive` is the step's input times its weights."""


def rnn_cell(r: Weights, f: Activation) -> Cell:
    return lambda arithmetic, drive, state: (arithmetic.activate(f, drive + arithmetic.dot(state[0], r)),)


def gru_cell(gates: Weights, candidate: Weights, activations: Sequence[Activation], linear_before_reset: bool) -> Cell:
    """The drive is in the order update, reset, candidate."""
    f, g = activations

    def cell(arithmetic: Arithmetic, drive: Array, state: State) -> State:
        (h,), size = state, state[0].shape[-1]
        both = arithmetic.activate(f, drive[..., : 2 * size] + arithmetic.dot(h, gates))
        update, reset = both[..., :size], both[..., size:]
        echo = reset * arithmetic.dot(h, candidate) if linear_before_reset else arithmetic.dot(reset * h, candidate)
        fresh = arithmetic.activate(g, drive[..., 2 * size :] + echo)
        return ((1 - update) * fresh + update * h,)

    return cell


def lstm_cell(r: Weights, peepholes: Array | None, activations: Sequence[Activation], coupled: bool) -> Cell:
    """The drive is in the order input, output, forget, candidate. `peepholes` is [3, hidden], in the same order."""
    f, g, squash = activations

    def cell(arithmetic: Arithmetic, drive: Array, state: State) -> State:
        (h, c), size = state, state[0].shape[-1]
        sums = drive + arithmetic.dot(h, r)

        def gate(index: int, seen: Array) -> Array:
            x = sums[..., index * size : (index + 1) * size]
            return arithmetic.activate(f, x if peepholes is None else x + peepholes[index] * seen)

        admit = gate(0, c)
        c = (1 - admit if coupled else gate(2, c)) * c + admit * arithmetic.activate(g, sums[..., 3 * size :])
        return gate(1, c) * arithmetic.activate(squash, c), c

    return cell


@dataclass(frozen=True)
class Recurrence:
    """One direction of one layer. `x` is [time, batch, features], and `live` [time, batch, 1] marks real steps."""

    cell: Cell
    x: Array
    weights: Weights
    initial: State
    live: Array | None
    backwards: bool

    def run(self, xp: ArrayModule, arithmetic: Arithmetic, state: State) -> list[Array]:
        """The output at every step, which is zero past a sequence's end, and then each part of the last state."""
        drives = Arithmetic().dot(self.x, self.weights)
        outputs = xp.zeros((len(drives), *state[0].shape))
        for step in reversed(range(len(drives))) if self.backwards else range(len(drives)):
            arithmetic.begin(step)
            after = self.cell(arithmetic, self._drive(xp, arithmetic, self.x[step], drives[step]), state)
            after = tuple(arithmetic.stored(part) for part in after)
            if self.live is None:
                outputs[step], state = after[0], after
            else:
                outputs[step] = xp.where(self.live[step], after[0], 0.0)
                state = tuple(xp.where(self.live[step], new, old) for new, old in zip(after, state, strict=True))
        return [outputs, *state]

    def _drive(self, xp: ArrayModule, arithmetic: Arithmetic, x: Array, drive: Array) -> Array:
        return arithmetic.stored(arithmetic.pushed(drive, lambda: self.weights.rounding(xp, x, drive)))

    def sensitivity(self, xp: ArrayModule, exact: Sequence[Array], narrowing: float) -> list[Array]:
        """How far each of `exact`, the results of `run`, can move, in unit roundoffs of the kernel's sums."""
        draws = max(DRAWS, DRAWN_UNITS // self.initial[0].shape[-1])
        start = tuple(xp.broadcast_to(part, (draws, *part.shape)) for part in self.initial)
        reaches = []
        for moved, value in zip(self.run(xp, Pushed(xp, draws, narrowing), start), exact, strict=True):
            squares = (moved - value[..., None, :, :]) ** 2
            squares = xp.where(xp.isnan(squares), 0.0, squares).mean(axis=-3)
            # A few draws can all come out small at one unit, so each also gets the mean over its step's units.
            reaches.append(MARGIN / PUSH_UNIT * xp.sqrt(squares + squares.mean(axis=-1, keepdims=True)))
        return reaches
