"""OptimizedRNNStack: cuDNN's recurrent layers, with all their weights in one vector."""

from dataclasses import dataclass
from typing import Any

from nodewise.engine.arrays.sequences import filled
from nodewise.engine.cntk.ops.loops import Keep, with_measured_bounds
from nodewise.engine.cntk.ops.operands import primitive
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import LIBRARY, rounded
from nodewise.engine.ops.registry import Result

# An LSTM's gates are stored as input, forget, candidate, output; a GRU's as reset, update, candidate.
GATES = {"lstm": 4, "gru": 3, "rnnTanh": 1, "rnnReLU": 1}


@dataclass(frozen=True)
class Cell:
    """One direction of one layer. Each part has a first axis of gates * hidden."""

    w: Array
    r: Array
    w_bias: Array
    r_bias: Array


def split_weights(
    weights: Array, width: int, *, hiddenSize: int, numLayers: int, bidirectional: bool, recurrentOp: str, **axis: Any
) -> list[list[Cell]]:
    """The cells by layer and direction. The matrices of all of them come first, and then all their biases."""
    if recurrentOp not in GATES:
        raise Unsupported(f"The engine has no OptimizedRNNStack of {recurrentOp} cells.")
    rows, directions = GATES[recurrentOp] * hiddenSize, 1 + bool(bidirectional)
    if isinstance(width, Free):  # The weights leave room for only one width.
        deeper = (numLayers - 1) * hiddenSize * directions + numLayers * (hiddenSize + 2)
        width = weights.size // (rows * directions) - deeper
    widths = [width if index < directions else hiddenSize * directions for index in range(numLayers * directions)]
    matrices = rows * (sum(widths) + hiddenSize * len(widths))
    if weights.size != matrices + 2 * rows * len(widths):
        raise ValueError(f"these layers need {matrices + 2 * rows * len(widths)} weights, not {weights.size}")
    flat = weights.reshape(-1)
    biases, cells = flat[matrices:].reshape(len(widths), 2, rows), []
    for index, size in enumerate(widths):
        middle, end = rows * size, rows * (size + hiddenSize)
        w, r, flat = flat[:middle].reshape(rows, size), flat[middle:end].reshape(rows, hiddenSize), flat[end:]
        cells.append(Cell(w, r, biases[index, 0], biases[index, 1]))
    return [cells[start : start + directions] for start in range(0, len(cells), directions)]


def _step(xp: ArrayModule, kind: str, fed: Array, back: Array, h: Array, c: Array, keep: Keep) -> tuple[Array, Array]:
    def gate(x: Array) -> Array:
        return keep(kernels.sigmoid(xp, x))

    def tanh(x: Array) -> Array:
        return keep(rounded(xp.tanh(x), LIBRARY))

    if kind == "lstm":
        admit, forget, candidate, show = xp.split(fed + back, 4, axis=1)
        c = keep(rounded(gate(forget) * c + gate(admit) * tanh(candidate)))
        return gate(show) * tanh(c), c
    if kind == "gru":  # Unlike CNTK's own GRU layer, cuDNN resets after the product.
        reset, update, _ = xp.split(gate(fed + back), 3, axis=1)
        last = slice(-h.shape[1], None)
        return (1 - update) * tanh(fed[:, last] + reset * back[:, last]) + update * h, c
    return tanh(fed + back) if kind == "rnnTanh" else xp.maximum(fed + back, 0.0), c


def _direction(xp: ArrayModule, kind: str, cell: Cell, x: Array, lengths: Array, backwards: bool, keep: Keep) -> Array:
    fed = keep(kernels.matmul(xp, x, cell.w.T)) + cell.w_bias
    y = xp.zeros((*x.shape[:2], cell.r.shape[1]))
    h = c = xp.zeros_like(y[:, 0])
    for t in range(x.shape[1])[:: -1 if backwards else 1]:
        back = keep(kernels.matmul(xp, h, cell.r.T)) + cell.r_bias
        h, c = (xp.where((t < lengths)[:, None], new, 0.0) for new in _step(xp, kind, fed[:, t], back, h, c, keep))
        y[:, t] = h
    return y


@primitive("OptimizedRNNStack")
def optimized_rnn_stack(xp: ArrayModule, x: Array, weights: Array, lengths: Array, **attributes: Any) -> list[Result]:
    x = filled(xp, x.reshape(*x.shape[:2], -1), lengths)
    layers, kind = split_weights(weights, x.shape[2], **attributes), attributes["recurrentOp"]

    def run(keep: Keep) -> list[Array]:
        y = x
        for cells in layers:
            parts = [_direction(xp, kind, cell, y, lengths, bool(index), keep) for index, cell in enumerate(cells)]
            y = xp.concatenate(parts, axis=2)
        return [y]

    return with_measured_bounds(xp, run)
