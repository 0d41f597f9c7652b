"""Attention, rotary embedding and the gated activations of transformers."""

import math
from dataclasses import replace

from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import attention, fusion
from nodewise.engine.ops.registry import Call, Latitude, Result, op


def _named_precision(code: int | None) -> Precision | None:
    return precision_of(tensor_dtype_to_np_dtype(code)) if code else None


def _mask_bias(xp: ArrayModule, mask: Array, keys: int) -> Array:
    bias = attention.as_bias(xp, mask) if mask.dtype == bool else mask.astype(xp.float64)
    if bias.ndim == 0 or bias.shape[-1] >= keys:
        return bias
    return xp.concatenate([bias, xp.full((*bias.shape[:-1], keys - bias.shape[-1]), -math.inf)], axis=-1)


def _masked_scores(xp: ArrayModule, scores: Result, lowest: float) -> Result:
    y = scores.value
    reason = "A masked score is -inf, for which kernels add the type's lowest number. The softmax is the same."

    def bound(p: Precision) -> Array:  # The score and a float mask are added to that number too.
        return xp.where(y == -math.inf, p.largest / 2, fusion.error(scores, p))

    return Result(y, bound, latitude=lambda: Latitude(y == -math.inf, reason, xp.asarray(lowest)))


def _laid_out(xp: ArrayModule, heads: Result, bias: Array, rank: int, lowest: float) -> Result:
    """The output in the queries' layout, with what a mask leaves open."""

    def lay(x: Result) -> Result:
        return attention.merge_heads(xp, x) if rank == 3 else x

    y = lay(heads)

    def latitudes() -> list[Latitude]:
        buried = (bias <= lowest).all(axis=-1, keepdims=True) & (bias == lowest).any(axis=-1, keepdims=True)
        return [
            Latitude(
                lay(Result(xp.broadcast_to(buried, heads.value.shape))).value,
                "The mask adds the type's lowest number to a whole row of scores, of which rounding leaves nothing.",
            ),
            Latitude(
                xp.isnan(y.value) & xp.isinf(bias).any(),
                "A NaN or an infinity meets a mask, and a kernel may skip what is masked.",
            ),
        ]

    return replace(y, latitude=latitudes)


@op("Attention", since=23)
def scaled_dot_product_attention(
    xp: ArrayModule,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    call: Call,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Result, ...]:
    q = attention.split_heads(xp, Result(query), q_num_heads)
    k = attention.after_past(xp, past_key, attention.split_heads(xp, Result(key), kv_num_heads))
    v = attention.after_past(xp, past_value, attention.split_heads(xp, Result(value), kv_num_heads))
    queries, keys = q.value.shape[2], k.value.shape[2]

    offset = past_key.shape[2] if past_key is not None else 0 if lengths is None else lengths - queries
    allowed = attention.visible(xp, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if lengths is not None:
        allowed = allowed & (xp.arange(keys) < lengths.reshape(-1, 1, 1, 1))
    bias = attention.as_bias(xp, allowed)
    if mask is not None:  # Until opset 24 a short last axis is broadcast, not padded.
        bias = bias + _mask_bias(xp, mask, keys if call.node.opset >= 24 or mask.shape[-1:] != (1,) else 1)

    assert call.types[0] is not None
    lowest = -precision_of(call.types[0]).largest
    raw = attention.scores(xp, q, k, scale)
    capped = attention.capped(xp, raw, softcap)
    logits = fusion.add(capped, bias)
    weights = attention.softmax(xp, logits, _named_precision(softmax_precision))
    y = attention.mix(xp, weights, v)
    y = _laid_out(xp, y, bias, query.ndim, lowest)
    shown = (raw, capped, _masked_scores(xp, logits, lowest), weights.result())[qk_matmul_output_mode]
    return y, k, replace(v, dtype=call.types[2]), shown


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    xp: ArrayModule,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Result:
    if positions is not None:
        cos, sin = attention.rows_of(cos, positions), attention.rows_of(sin, positions)
    return attention.rotate_heads(xp, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@op("SwiGLU", since=28)
def swiglu(xp: ArrayModule, a: Array, b: Array, *, alpha: float = 1.0) -> Result:
    return fusion.multiply(fusion.swish(xp, Result(a), alpha), Result(b))


@op("GeGLU", since=29)
def geglu(xp: ArrayModule, a: Array, b: Array, *, call: Call, approximate: str = "none") -> Result:
    return fusion.multiply(fusion.standard(xp, call, "Gelu", a, approximate=approximate), Result(b))
