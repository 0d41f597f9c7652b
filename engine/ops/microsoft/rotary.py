"""Rotary embeddings that look their angles up by position."""

from collections.abc import Sequence

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import attention
from nodewise.engine.ops.registry import Result, op

DOMAIN = "com.microsoft"


def _rotated(xp: ArrayModule, x: Array, cos: Array, sin: Array, heads: int, width: int, interleaved: int) -> Result:
    if width:  # The tables may be as wide as a whole head.
        cos, sin = cos[..., : width // 2], sin[..., : width // 2]
    heads = heads if width else x.shape[-1] // (2 * cos.shape[-1])
    return attention.rotate_heads(xp, x, cos, sin, heads, width, interleaved)


def _require_plain(is_packed_batching: int, scale: float) -> None:
    if is_packed_batching or scale != 1:
        raise Unsupported("The engine's rotary embedding has neither packed batches nor a scale.")


@op("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    xp: ArrayModule,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Result:
    _require_plain(is_packed_batching, scale)
    if positions.ndim < 2:  # The position of the first token.
        positions = positions.reshape(1, 1) + xp.arange(x.shape[-2])
    cos, sin = attention.rows_of(cos, positions), attention.rows_of(sin, positions)
    return _rotated(xp, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@op("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    xp: ArrayModule,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Result:
    _require_plain(is_packed_batching, scale)
    pair, (time, height, _) = xp.arange(sum(mrope_section)), mrope_section
    # Which of a token's three positions (time, height, width) each pair of features follows.
    if mrope_layout:
        stream = xp.where(pair < 3 * xp.asarray(mrope_section)[pair % 3], pair % 3, 0)
    else:
        stream = (pair >= time).astype(xp.int64) + (pair >= time + height)
    cos, sin = (attention.rows_of(table, positions)[stream, :, :, pair].transpose(1, 2, 0) for table in (cos, sin))
    return _rotated(xp, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)
