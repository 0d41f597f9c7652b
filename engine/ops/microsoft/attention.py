"""Attention and MultiHeadAttention, as onnxruntime's transformer optimiser writes them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import attention, fusion
from nodewise.engine.ops.registry import Latitude, Result, op

DOMAIN = "com.microsoft"


def _unpadded(xp: ArrayModule, mask: Array, batch: int, queries: int, keys: int) -> Array:
    """Which keys a mask, in any of its forms, leaves to each query."""
    if mask.ndim == 4:  # [batch, 1, longest, longest], of which the present positions count.
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim > 1:
        return mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]) > 0
    if mask.size not in (batch, 2 * batch, 3 * batch + 2):
        raise ValueError(f"{mask.size} mask indices do not suit a batch of {batch}")
    limits, position = mask.reshape(-1, 1, 1, 1), xp.arange(keys)
    # The ends come first. The longest form goes on with offsets into a packed batch, which add nothing.
    return (position < limits[:batch]) & (position >= (limits[batch:] if mask.size == 2 * batch else 0))


def _attend(
    xp: ArrayModule,
    qkv: Sequence[Result],
    mask: Array | None,
    bias: Array | None,
    past: int,
    *,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> tuple[Result, Result]:
    """The output, and the scores that the softmax was given."""
    q, k, v = qkv
    batch, queries, keys = q.value.shape[0], q.value.shape[2], k.value.shape[2]
    offset = max(past, keys - queries)
    allowed = attention.visible(xp, queries, keys, offset, right=0 if unidirectional else -1)
    penalty = attention.as_bias(xp, allowed)
    if mask is not None:
        unpadded = _unpadded(xp, mask, batch, queries, keys)
        allowed, penalty = allowed & unpadded, penalty + attention.as_bias(xp, unpadded, mask_filter_value)
    logits = fusion.add(attention.scores(xp, q, k, scale or None), bias, penalty)
    y = attention.merge_heads(xp, attention.mix(xp, attention.softmax(xp, logits), v))
    empty = Latitude(
        ~allowed.any(axis=-1)[:, 0, :, None], "The mask leaves a query no key, so its result is undefined."
    )
    unaligned = Latitude(
        xp.arange(queries)[:, None] < (queries - 1 if unidirectional and offset > past else 0),
        "There are more new keys than queries, and the operator does not say which keys are previous to a query.",
    )
    return replace(y, latitude=lambda: (empty, unaligned)), logits


def _columns(xp: ArrayModule, x: Result, widths: Sequence[int]) -> list[Result]:
    if sum(widths) != x.value.shape[-1]:
        raise ValueError(f"{x.value.shape[-1]} features do not split into queries, keys and values of {list(widths)}")
    cuts = [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
    return [fusion.moved(xp, x, lambda v, cut=cut: v[..., cut]) for cut in cuts]  # type: ignore[misc]


@op("Attention", domain=DOMAIN)
def projected_attention(
    xp: ArrayModule,
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Result]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("The engine's com.microsoft.Attention has neither do_rotary nor past_present_share_buffer.")
    projected = fusion.onto(bias, fusion.dot(xp, Result(x), Result(weights)), x.shape[-1])
    parts = _columns(xp, projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    q, k, v = (attention.split_heads(xp, part, num_heads) for part in parts)
    if past is not None:
        k, v = attention.after_past(xp, past[0], k), attention.after_past(xp, past[1], v)
    before = 0 if past is None else past.shape[3]
    y, _ = _attend(
        xp,
        (q, k, v),
        mask,
        attention_bias,
        before,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    if k.value.shape != v.value.shape:  # They cannot be stacked.
        return [y]
    return [y, fusion.joined(xp, [fusion.moved(xp, part, lambda t: t[None]) for part in (k, v)], 0)]


def _unpacked(query: Array, key: Array | None, value: Array | None) -> list[Array]:
    """Packed inputs are [batch, position, head, which, feature]."""
    given = [x for x in (query, key, value) if x is not None]
    parts = [
        [x[:, :, :, i].reshape(*x.shape[:2], -1) for i in range(x.shape[3])] if x.ndim == 5 else [x] for x in given
    ]
    return [x for part in parts for x in part]


def _biased(qkv: Sequence[Array], bias: Array | None) -> list[Result]:
    if bias is None:
        return [Result(x) for x in qkv]
    width = qkv[0].shape[-1]
    parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
    # Keys and values that are already split into heads come from a cache, and have had their bias.
    return [fusion.add(x, part if x.ndim == 3 else None) for x, part in zip(qkv, parts, strict=True)]


@op("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    xp: ArrayModule,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Result, ...]:
    if past_sequence_length is not None or cache_indirection is not None:
        raise Unsupported("The engine's MultiHeadAttention has no cache that past and present share.")
    q, k, v = (attention.split_heads(xp, x, num_heads) for x in _biased(_unpacked(query, key, value), bias))
    k, v = attention.after_past(xp, past_key, k), attention.after_past(xp, past_value, v)
    before = 0 if past_key is None else past_key.shape[2]
    y, logits = _attend(
        xp,
        (q, k, v),
        mask,
        attention_bias,
        before,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return y, k, v, logits
