"""Whole layers that onnxruntime's dynamic quantiser writes. Each is its float layer on dequantised operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import recurrence
from nodewise.engine.ops.microsoft.attention import projected_attention
from nodewise.engine.ops.microsoft.norms import embed_layer_normalization
from nodewise.engine.ops.onnx import recurrent
from nodewise.engine.ops.onnx.quantisers import dynamic_quantize_linear
from nodewise.engine.ops.quantising import centred, dequantised
from nodewise.engine.ops.recurrence import PUSH_UNIT, Activation, Arithmetic, Cell, State, Weights
from nodewise.engine.ops.registry import Call, Latitude, Result, Saturation, op

DOMAIN = "com.microsoft"
# Rounding to steps errs by 0.29 steps in the root mean square, and a push by 1.4 times its magnitude.
STEP_NOISE = 0.21


@op("QAttention", domain=DOMAIN)
def quantised_attention(
    xp: ArrayModule,
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> list[Result]:
    x, weights = dequantised(xp, x, x_scale, x_zero), centred(xp, weights, weight_zero) * weight_scale
    return projected_attention(xp, x, weights, bias, mask, past, **attributes)


@op("QEmbedLayerNormalization", domain=DOMAIN)
def quantised_embed_layer_normalization(
    xp: ArrayModule, ids: Array, segment_ids: Array | None, *inputs: Array, epsilon: float = 1e-12
) -> tuple[Result, Array]:
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, segments, gamma, beta = (
        None if table is None else dequantised(xp, table, scale, zero)
        for table, scale, zero in zip(tables, scales, zeros, strict=True)
    )
    results = embed_layer_normalization(
        xp, ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )
    return results[:2]


def _matrices(xp: ArrayModule, codes: Array, scale: Array, zero: Array) -> Array:
    """Dequantised weights, laid out as LSTM has them."""
    scale, zero = (parameter.reshape(len(codes), 1, -1) for parameter in (scale, zero))
    return (centred(xp, codes, zero) * scale).swapaxes(1, 2)


def _with_quantised_state(xp: ArrayModule, cell: Cell) -> Cell:
    """Count the quantising of the hidden state as rounding.

    It cannot be followed: its range depends on how a kernel shares the batch among threads, and one code that goes
    the other way on a boundary changes every later step.
    """

    def noisy(arithmetic: Arithmetic, drive: Array, state: State) -> State:
        h, c = state

        def magnitude() -> Array:
            span = xp.maximum(h, 0.0).max() - xp.minimum(h, 0.0).min()
            return (STEP_NOISE / PUSH_UNIT) * span / 255

        return cell(arithmetic, drive, (arithmetic.pushed(h, magnitude), c))

    return noisy


@op("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    xp: ArrayModule, x: Array, w: Array, r: Array, *inputs: Array, call: Call, input_forget: int = 0, **attributes: Any
) -> list[Result]:
    bias, lengths, initial_h, initial_c, peepholes, w_scale, w_zero, r_scale, r_zero = inputs
    longest = len(x) if lengths is None else lengths.max().item()
    codes, scale, zero = (part.value for part in dynamic_quantize_linear(xp, x[:longest]))
    matrices = _matrices(xp, w, w_scale, w_zero), _matrices(xp, r, r_scale, r_zero)

    def cell(direction: int, matrix: Array, offsets: Array, activations: Sequence[Activation]) -> Cell:
        seen = None if peepholes is None else peepholes[direction].reshape(3, -1)
        exact = recurrence.lstm_cell(Weights(xp, matrix, offsets), seen, activations, bool(input_forget))
        return _with_quantised_state(xp, exact)

    def layer(x: Array) -> list[Result]:
        tensors, defaults = (x, *matrices, bias, lengths), ["Sigmoid", "Tanh", "Tanh"]
        return list(recurrent.layer(xp, tensors, [initial_h, initial_c], cell, defaults, call=call, **attributes))

    def unrounded(output: int, _: Saturation) -> Array:
        return layer(x)[output].value

    results = layer(xp.concatenate([dequantised(xp, codes, scale, zero), x[longest:]]))
    return [replace(_within_noise(xp, y), unrounded=partial(unrounded, output)) for output, y in enumerate(results)]


def _within_noise(xp: ArrayModule, result: Result) -> Result:
    reason = "Kernels quantise the hidden state in different ways, so it was only checked to within that noise."
    everywhere = Latitude(xp.ones((), bool), reason, result.value)
    return replace(result, latitude=lambda: [*result.latitudes(), everywhere])
