"""GroupQueryAttention: attention over a cache in which each sequence of the batch has its own length."""

from dataclasses import dataclass

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import attention, fusion
from nodewise.engine.ops.registry import Result, op


@dataclass(frozen=True)
class Cache:
    """Where each sequence's tokens lie. The counts are [batch, 1]."""

    xp: ArrayModule
    before: Array
    after: Array
    capacity: int  # The rows of the present cache.
    window: int  # Above 0, a full cache evicts the tokens that have left this window.

    def evicted(self, tokens: Array) -> Array:
        if self.window <= 0:
            return 0
        batch = self.capacity - self.window + 1
        return -batch * (self.xp.minimum(self.capacity - tokens, 0) // batch)

    def read(self, stored: Result, past_rows: int, positions: Array) -> Result:
        """The tokens at these positions, out of the past's rows followed by the new ones. Absent tokens are zeros."""
        xp, first = self.xp, self.evicted(self.before)
        rows = xp.where(positions < self.before, positions - first, past_rows + positions - self.before)
        held = (positions >= first) & (positions < self.after)
        rows, held = xp.where(held, rows, 0)[:, None, :, None], held[:, None, :, None]
        return fusion.moved(xp, stored, lambda v: xp.where(held, xp.take_along_axis(v, rows, axis=2), 0.0))

    def present(self, stored: Result, past_rows: int) -> Result:
        positions = self.xp.arange(self.capacity) + self.evicted(self.after)
        unused = (positions >= self.after)[:, None, :, None]
        reason = "The operator does not define the rows of the cache that hold no token."
        return attention.open_where(self.read(stored, past_rows, positions), lambda: unused, reason)


def _heads(xp: ArrayModule, query: Array, key: Array | None, value: Array | None, heads: int, kv: int) -> list[Result]:
    if key is None or value is None:
        packed = attention.split_heads(xp, Result(query), heads + 2 * kv).value
        return [Result(part) for part in xp.split(packed, [heads, heads + kv], axis=1)]
    if key.shape[1] != query.shape[1]:
        raise Unsupported("The engine's GroupQueryAttention needs a new key for each query.")
    return [attention.split_heads(xp, Result(x), count) for x, count in ((query, heads), (key, kv), (value, kv))]


def _softmax_with_sink(xp: ArrayModule, logits: Result, sink: Array | None) -> attention.Weights:
    """A sink is one more score for each head, which takes its share of the weight and has no value."""
    if sink is None:
        return attention.softmax(xp, logits)
    column = xp.broadcast_to(sink.reshape(-1, 1, 1), (*logits.value.shape[:-1], 1))
    weights = attention.softmax(xp, fusion.joined(xp, [logits, Result(column)], -1))
    return attention.Weights(fusion.moved(xp, weights.each, lambda w: w[..., :-1]))


@op("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    xp: ArrayModule,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    bias: Array | None = None,
    sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_lengths: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Result]:
    if (k_quant_type, v_quant_type) != ("NONE", "NONE") or q_norm_weight is not None:
        raise Unsupported("The engine's GroupQueryAttention has neither a quantised cache nor normalised heads.")
    q, k, v = _heads(xp, query, key, value, num_heads, kv_num_heads)
    queries, total, past_rows = query.shape[1], int(total_length.item()), 0 if past_key is None else past_key.shape[2]
    after = last_positions.reshape(-1, 1).astype(xp.int64) + 1
    new = xp.minimum(after, queries) if query_lengths is None else query_lengths.reshape(-1, 1)
    capacity, window = (past_rows, local_window_size) if sliding_window_cache else (max(past_rows, total), 0)
    cache = Cache(xp, after - new, after, capacity, window)
    padding = xp.arange(queries) >= new

    if do_rotary and cos is not None and sin is not None:
        if position_ids is None:
            position_ids = xp.where(padding, 0, cache.before + xp.arange(queries))
        elif total == queries and query_lengths is None:  # In a first prompt only the first position is read.
            position_ids = position_ids.ravel()[:1, None] + xp.arange(queries)
        angles = attention.rows_of(cos, position_ids), attention.rows_of(sin, position_ids)
        q, k = (attention.rotate(xp, x, *angles, rotary_interleaved) for x in (q, k))
    stored = attention.after_past(xp, past_key, k), attention.after_past(xp, past_value, v)
    k, v = (cache.read(x, past_rows, xp.arange(total)) for x in stored)

    allowed = attention.visible(xp, queries, total, cache.before, max(local_window_size, 0) - 1, 0 if causal else -1)
    allowed = allowed & (xp.arange(total) < after)[:, None, None]
    capped = attention.capped(xp, attention.scores(xp, q, k, scale or None), softcap)
    logits = fusion.add(capped, None if bias is None else bias[:, :, :queries, :total], attention.as_bias(xp, allowed))
    weights = _softmax_with_sink(xp, logits, xp.zeros(1) if sink is None and smooth_softmax == 1 else sink)
    y = attention.merge_heads(xp, attention.mix(xp, weights, v))
    results = [
        attention.open_where(y, lambda: padding[..., None], "The operator does not define its result for padding."),
        *(cache.present(x, past_rows) for x in stored),
    ]
    if qk_output:
        shown = logits if qk_output == 1 else weights.result()
        undefined = padding[:, None, :, None] | (~allowed & (qk_output == 1))
        results.append(attention.open_where(shown, lambda: undefined, "The operator does not define masked scores."))
    return results
