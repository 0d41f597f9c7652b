"""A batch of a longer row and a padded one, and batches in which each of those rows must give the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.feeds.decoder import Decoder
from nodewise.engine.ir.graph import HostArray

PADDING = 2  # Tokens.


@dataclass(frozen=True)
class Batch:
    rows: list[list[int]]
    real: HostArray  # 0 at padding.
    following: Sequence[Sequence[int]] = ()  # Each row's token for one step.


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
