"""CNTK's losses and metrics, which a training graph holds beside its network."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nodewise.engine.arrays.sequences import filled, inside
from nodewise.engine.cntk.ops.elementwise import log
from nodewise.engine.cntk.ops.operands import primitive, split_shape
from nodewise.engine.cntk.ops.sequences import picked, samples_of
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import LIBRARY, QUOTIENT, rounded, scaled, summed
from nodewise.engine.ops.registry import Call, Result

LABEL_START = 2  # In the labels of ForwardBackward, the value that marks the first frame of a label.


def _rows(xp: ArrayModule, call: Call, operands: Sequence[Array]) -> list[Array]:
    return [x.reshape(len(x), math.prod(x.shape[1:])) for x in samples_of(xp, call, operands)]


def _total(terms: Array, slack: Array = 0.0) -> Result:
    """The sum of terms that each took a few roundings of their own, relative to themselves plus `slack`."""
    return summed(terms.sum(), lambda: (abs(terms) + slack).sum(), terms.size + LIBRARY)


@primitive("SumAll")
def sum_all(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    return _total(*_rows(xp, call, operands))


@primitive("SquaredError")
def squared_error(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    a, b = _rows(xp, call, operands)
    return _total((a - b) ** 2)


@primitive("CrossEntropyWithSoftmax")
def cross_entropy_with_softmax(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    scores, labels = _rows(xp, call, operands)
    return _total(-labels * kernels.log_softmax(xp, scores, (1,)).value, abs(labels))


@primitive("Logistic")
def logistic(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    p, labels, *weights = _rows(xp, call, operands)
    weight = weights[0] * len(p) / weights[0].sum() if weights else 1.0  # The weights are scaled to a mean of 1.
    return _total(-weight * log(xp, labels * p + (1 - labels) * (1 - p)).value, abs(weight))


@primitive("ClassificationError")
def classification_error(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    scores, labels, *top = _rows(xp, call, operands)
    label = labels.argmax(axis=1)[:, None]
    own = xp.take_along_axis(scores, label, axis=1)
    ahead = (scores > own) | ((scores == own) & (xp.arange(scores.shape[1]) < label))
    return rounded((ahead.sum(axis=1, keepdims=True) >= (top[0] if top else 1)).sum().astype(np.float64))


def _cosine(xp: ArrayModule, a: Array, b: Array) -> Result:
    y = (a * b).sum(axis=-1) / (kernels.norm(xp, a, -1) * kernels.norm(xp, b, -1))[..., 0]
    return summed(y, lambda: xp.ones_like(y), 2 * (a.shape[-1] + QUOTIENT))  # The terms' magnitudes sum to at most 1.


def _vectors(call: Call, *operands: Array) -> list[Array]:
    splits = [split_shape(call, index, x)[0] for index, x in enumerate(operands)]
    rank = max(map(len, splits))
    return [x.reshape(*own, *[1] * (rank - len(own)), -1) for x, own in zip(operands, splits, strict=True)]


@primitive("CosDistance")
def cos_distance(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    return _cosine(xp, *_vectors(call, a, b))


@primitive("CosDistanceWithNegativeSamples")
def cos_distance_with_negative_samples(
    xp: ArrayModule, a: Array, b: Array, shift: Array, count: Array, *, call: Call
) -> Result:
    if any(x.shape[1:rank] not in ((), (1,)) for x, rank in zip((a, b), call.node.dynamic_ranks, strict=False)):
        raise Unsupported("Among sequences, its negative samples depend on how CNTK packs the batch in memory.")
    dynamic, _ = split_shape(call, 0, a)
    a, b = a.reshape(len(a), 1, -1), b.reshape(len(b), -1)
    shifts = xp.asarray([0, *range(int(shift.item()), int(shift.item() + count.item()))])
    result = _cosine(xp, a, b[(xp.arange(len(b))[:, None] + shifts) % len(b)])
    return kernels.rearranged(result, lambda y: y.reshape(*dynamic, -1))


@primitive("LambdaRank", "NDCG")
def ranking(xp: ArrayModule, *operands: Array, call: Call) -> Result:
    """A query is a run of samples with one id, listed best first. Both metrics are percentages times the samples."""
    scores, gains, ids = (x.reshape(-1) for x in _rows(xp, call, operands))
    first = xp.concatenate([xp.ones(1, bool), ids[1:] != ids[:-1]])
    query, index = xp.cumsum(first), xp.arange(len(ids))
    peers, earlier = query[:, None] == query, index < index[:, None]
    # Among equal scores, the lower gain is ranked first.
    tied = (scores == scores[:, None]) & ((gains < gains[:, None]) | ((gains == gains[:, None]) & earlier))
    ranks = [(peers & before).sum(axis=1) for before in ((scores > scores[:, None]) | tied, earlier)]
    worth = [(rank == 0) * gains if call.node.op == "NDCG" else gains / xp.log(2.0 + rank) for rank in ranks]
    reached, ideal = ((peers * values).sum(axis=1)[first] for values in worth)
    mean = xp.where(ideal == 0, 0.0, reached / ideal).mean()
    y = 100 * len(ids) * (mean if call.node.op == "NDCG" else 1 - mean)
    return scaled(y, lambda: 100 * len(ids) * (1 + abs(mean)), LIBRARY + len(ids))


def _kept_tokens(xp: ArrayModule, tokens: Array, keep: Array) -> tuple[Array, Array]:
    steps, counts = picked(xp, xp.cumsum(keep, axis=1))
    return xp.take_along_axis(tokens, steps, axis=1), counts


def _shifted(xp: ArrayModule, x: Array, by: int, fill: float) -> Array:
    """Moved towards the end of the last axis."""
    return xp.concatenate([xp.full((*x.shape[:-1], by), fill, x.dtype), x], axis=-1)[..., : x.shape[-1]]


def _edits(xp: ArrayModule, a: Array, b: Array, ends: tuple[Array, Array], penalties: Sequence[float]) -> Array:
    """How many edits the cheapest path has. The table fills by antidiagonals: cell i of number d is (i, d - i)."""
    rows = xp.arange(a.shape[1] + 1)
    a = xp.concatenate([a[:, :1], a], axis=1)
    # CNTK adds the penalties in float32, which decides ties between paths.
    older = xp.full((2, *a.shape), math.inf, np.float32)  # The cost, and the count of edits.
    last, edits = xp.where(rows == 0, xp.zeros_like(older), older), xp.zeros(len(a))
    substitution, deletion, insertion = (xp.asarray([p, 1], np.float32).reshape(2, 1, 1) for p in penalties)
    for diagonal in range(1, a.shape[1] + b.shape[1]):
        corner = _shifted(xp, older, 1, math.inf)
        changed, deleted, inserted = corner + substitution, _shifted(xp, last, 1, math.inf) + deletion, last + insertion
        best = xp.where(deleted[0] < inserted[0], deleted, inserted)
        best = xp.where(changed[0] <= best[0], changed, best)
        same = (a == b[:, xp.clip(diagonal - rows - 1, 0, b.shape[1] - 1)]) & xp.isfinite(corner[0])
        older, last = last, xp.where(same, corner, best)
        edits = xp.where(ends[0] + ends[1] == diagonal, last[1][xp.arange(len(a)), ends[0]], edits)
    return edits


@primitive("EditDistanceError")
def edit_distance_error(
    xp: ArrayModule,
    a: Array,
    b: Array,
    lengths: Array,
    *,
    SquashInputs: bool = False,
    TokensToIgnore: Sequence[int] = (),
    relativeToFirst: bool = False,
    **penalties: Any,
) -> Result:
    """Edits per token of `b`, times the frames. No file stores `relativeToFirst`, which is the rule of v1."""

    def spoken(x: Array) -> tuple[Array, Array]:
        tokens = x.reshape(*x.shape[:2], -1).argmax(axis=2)
        keep = inside(xp, lengths, x.shape[1])
        for token in TokensToIgnore:
            keep = keep & (tokens != token)
        return _kept_tokens(xp, tokens, keep & (tokens != _shifted(xp, tokens, 1, -1)) if SquashInputs else keep)

    (first, first_counts), (second, second_counts) = spoken(a), spoken(b)
    costs = [penalties.get(f"{edit}Penalty", 1.0) for edit in ("Substitution", "Deletion", "Insertion")]
    edits = _edits(xp, first, second, (first_counts, second_counts), costs)
    return rounded(edits.sum() * lengths.sum() / (first_counts if relativeToFirst else second_counts).sum(), QUOTIENT)


@primitive("ForwardBackward")
def forward_backward(
    xp: ArrayModule, labels: Array, scores: Array, lengths: Array, *, BlankTokenId: int, DelayConstraint: int = -1
) -> Result:
    """The CTC loss. A path's states are the labels, with a blank before, between and after them."""
    labels, scores = (filled(xp, x.reshape(*x.shape[:2], -1), lengths) for x in (labels, scores))
    starts, counts = picked(xp, xp.cumsum(labels.max(axis=2) == LABEL_START, axis=1))
    tokens = xp.take_along_axis(labels.argmax(axis=2), starts, axis=1)
    states = xp.full((len(tokens), 2 * tokens.shape[1] + 1), BlankTokenId)
    states[:, 1::2] = tokens
    sources = _shifted(xp, states, 2, -1)
    may_skip = (sources != BlankTokenId) & (sources != states)
    emitted = xp.take_along_axis(kernels.log_softmax(xp, scores, (2,)).value, states[:, None], axis=2)
    index = xp.arange(states.shape[1])
    if DelayConstraint >= 0:  # A state must be left within that many frames of the next label's start.
        following = index // 2 + 1
        limits = xp.where(following < counts[:, None], starts[:, xp.minimum(following, starts.shape[1] - 1)], math.inf)
        if DelayConstraint:  # For the last blank, CNTK reads a 0 in place of that start.
            limits = xp.where(index == 2 * counts[:, None], 0.0, limits)
        late = xp.arange(scores.shape[1])[:, None] > (limits + DelayConstraint - (states == BlankTokenId))[:, None]
        emitted = xp.where(late & inside(xp, lengths - 1, scores.shape[1])[..., None], -math.inf, emitted)
    paths = xp.where(index == 0, xp.zeros(states.shape), -math.inf)
    for t in range(scores.shape[1]):
        skipped = xp.where(may_skip, _shifted(xp, paths, 2, -math.inf), -math.inf)
        onward = xp.logaddexp(xp.logaddexp(paths, _shifted(xp, paths, 1, -math.inf)), skipped) + emitted[:, t]
        paths = xp.where((t < lengths)[:, None], onward, paths)
    final = (index == 2 * counts[:, None]) | (index == 2 * counts[:, None] - 1)
    losses = -kernels.log_sum_exp(xp, xp.where(final, paths, -math.inf), (1,), False).value
    return scaled(losses.sum(), lambda: (abs(losses) + 1).sum(), LIBRARY * scores.shape[1] + len(losses))
