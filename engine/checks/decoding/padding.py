"""A batch of a longer row and a padded one, and batches in which each of those rows must give the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.feeds.decoder import Decoder
from nodewise.engine.ir.graph import HostArray, Sample

PADDING = 2  # Tokens.


@dataclass(frozen=True)
class Batch:
    rows: list[list[int]]
    real: HostArray  # 0 at padding.
    following: Sequence[Sequence[int]] = ()  # Each row's token for one step.
    context: Sample | None = None  # In the place of the decoder's own.

    def decoder_of(self, decoder: Decoder) -> Decoder:
        return replace(decoder, context=self.context or decoder.context)


def padded_batch(decoder: Decoder, tokens: Sequence[int]) -> Batch:
    longer, filler, real = [*tokens[::-1], *[tokens[0]] * PADDING], [0] * PADDING, [1] * len(tokens)
    padded, mask = ([*filler, *x] if decoder.pads_on_the_left else [*x, *filler] for x in (tokens, real))
    return Batch([longer, padded], np.array([[1] * len(longer), mask]))


def counterparts(decoder: Decoder, batch: Batch) -> Iterator[tuple[int, Batch]]:
    """For each row, a batch that holds it twice. With padding on the right, the last logits are not the prompt's."""
    for row in range(1 + decoder.pads_on_the_left):
        tokens, real = batch.rows[row], batch.real[row]
        if row and decoder.is_told_positions:
            tokens, real = tokens[PADDING:], real[PADDING:]
        elif row:  # A model that counts the positions itself cannot skip padding. What that holds must not matter.
            tokens = [*[next((token for token in tokens if token), 1)] * PADDING, *tokens[PADDING:]]
        yield row, Batch([tokens] * 2, np.array([real] * 2), [*batch.following[row : row + 1]] * 2)


def padded_source(decoder: Decoder, tokens: Sequence[int], following: Sequence[int]) -> tuple[Batch, Batch] | None:
    """For an encoder-decoder model: the end of the source is masked, and it is cut off. The two must give the same."""
    context = decoder.context
    masks = [name for name, x in context.items() if "mask" in name and x.ndim == 2 and x[:, :-PADDING].any()]
    if len(masks) != 1 or not decoder.takes_many:
        return None
    length = context[masks[0]].shape[1]
    masked = context[masks[0]] * (np.arange(length) < length - PADDING)
    # The encoder's result is [batch, source, width], and its cache [batch, heads, source, width].
    axes = {name: axis for name, x in context.items() if x.shape[(axis := max(x.ndim - 2, 1)) :][:1] == (length,)}
    short = {name: context[name].take(range(length - PADDING), axis) for name, axis in axes.items()}
    batch = Batch([list(tokens)], np.ones((1, len(tokens)), np.int64), [[token] for token in following[:1]])
    return replace(batch, context=context | {masks[0]: masked}), replace(batch, context=context | short)
