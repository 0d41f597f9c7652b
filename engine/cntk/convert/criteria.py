"""Conversion rules for losses and metrics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nodewise.engine.cntk.convert.builder import BOOL, FLOAT32, FLOAT64, INT64, Region, Value, rule
from nodewise.engine.cntk.convert.elementwise import log, log_plus
from nodewise.engine.cntk.convert.scans import Scan
from nodewise.engine.cntk.convert.sequences import picked, steps_ahead_exist
from nodewise.engine.cntk.ops.criteria import LABEL_START
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.errors import Unsupported


def _vectors(region: Region, x: Value) -> Value:
    return region.reshape(x, (math.prod(x.shape),))


def _rows(region: Region, operands: Sequence[Value]) -> list[Value]:
    """Each operand as [samples, cells], where every step of every sequence is a sample, and no gap is."""
    leader = max(operands, key=lambda x: x.lead)
    values = operands[:-1] if leader.lead == 2 else operands
    rows = [region.as_batch(region.expand(x, leader, x.shape), (math.prod(x.shape),)) for x in values]
    if leader.lead < 2:
        return rows
    real = region.emit("Reshape", region.inside(leader, operands[-1]), [-1])
    return [x.become(region.emit("Compress", x, real, axis=0)) for x in rows]


def _total(region: Region, terms: Value | str) -> str:
    return region.emit("ReduceSum", terms, keepdims=0)


def _scalar(name: str, like: Value) -> Value:
    return Value(name, 0, (), like.dtype)


@rule("SumAll")
def sum_all(region: Region, *operands: Value) -> Value:
    return _scalar(_total(region, *_rows(region, operands)), operands[0])


@rule("SquaredError")
def squared_error(region: Region, *operands: Value) -> Value:
    difference = region.emit("Sub", *_rows(region, operands))
    return _scalar(_total(region, region.emit("Mul", difference, difference)), operands[0])


@rule("CrossEntropyWithSoftmax")
def cross_entropy_with_softmax(region: Region, *operands: Value) -> Value:
    scores, labels = _rows(region, operands)
    terms = region.emit("Mul", labels, region.emit("LogSoftmax", scores, axis=1))
    return _scalar(region.emit("Neg", _total(region, terms)), scores)


@rule("Logistic")
def logistic(region: Region, *operands: Value) -> Value:
    emit, (p, labels, *weights) = region.emit, _rows(region, operands)
    misses = [emit("Sub", region.constant(1, p.dtype), x) for x in (labels, p)]
    terms = log(region, p.become(emit("Add", emit("Mul", labels, p), emit("Mul", *misses)))).name
    for weight in weights:
        scale = emit("Div", region.as_type(region.size(p, 0), p.dtype), _total(region, weight))
        terms = emit("Mul", terms, emit("Mul", weight, scale))
    return _scalar(emit("Neg", _total(region, terms)), p)


@rule("ClassificationError")
def classification_error(region: Region, *operands: Value) -> Value:
    emit, (scores, labels, *top) = region.emit, _rows(region, operands)
    label = emit("ArgMax", labels, axis=1)
    own = emit("GatherElements", scores, label, axis=1)
    tied = emit("And", emit("Equal", scores, own), emit("Less", region.count_to(region.size(scores, 1)), label))
    ahead = region.reduce("ReduceSum", region.as_type(emit("Or", emit("Greater", scores, own), tied), INT64), [1], True)
    wrong = emit("GreaterOrEqual", ahead, region.as_type(top[0], INT64) if top else 1)
    return _scalar(_total(region, region.as_type(wrong, scores.dtype)), scores)


def _cosine(region: Region, a: str, b: str) -> str:
    norms = region.emit("Mul", *(region.reduce("ReduceL2", x, [-1]) for x in (a, b)))
    return region.emit("Div", region.reduce("ReduceSum", region.emit("Mul", a, b), [-1]), norms)


@rule("CosDistance")
def cos_distance(region: Region, a: Value, b: Value) -> Value:
    operands, y = region.align(_vectors(region, a), _vectors(region, b))
    return y.become(_cosine(region, *operands), ())


@rule("CosDistanceWithNegativeSamples")
def cos_distance_with_negative_samples(region: Region, a: Value, b: Value, *settings: Value) -> Value:
    stored = [region.context.graph.constants.get(uid) for uid in region.source.inputs[2:]]
    if not a.lead or stored[0] is None or stored[1] is None:
        raise Unsupported("The converter has it only for a batch, with a constant shift and count.")
    emit, shift, count, size = region.emit, int(stored[0].item()), int(stored[1].item()), region.size(b, 0)
    partners = emit("Add", emit("Unsqueeze", region.count_to(size), [1]), [0, *range(shift, shift + count)])
    if a.lead == 2:  # As in every v1 model. Among longer sequences, CNTK's partners depend on its memory layout.
        region.costs.append("each sequence must have exactly one step")
    first, second = (
        x.name if x.lead == 1 else emit("Squeeze", x, [1]) for x in (_vectors(region, a), _vectors(region, b))
    )
    y = _cosine(region, emit("Unsqueeze", first, [1]), emit("Gather", second, emit("Mod", partners, size)))
    return region.line_up(Value(y, 1, (count + 1,), a.dtype), a.lead, 1)


def _shifted(region: Region, x: str, by: int, fill: str, rank: int = 2) -> str:
    """Moved towards the end of the last axis."""
    padded = region.emit("Pad", x, [*[0] * (rank - 1), by, *[0] * rank], fill)
    return region.emit("Slice", padded, [0], [-by], [-1])


@rule("LambdaRank", "NDCG")
def ranking(region: Region, *operands: Value) -> Value:
    emit, dtype = region.emit, operands[0].dtype
    scores, gains, ids = (emit("Reshape", x, [1, -1]) for x in _rows(region, operands))
    zero, one = region.constant(0, dtype), region.constant(1, dtype)
    index = emit("Unsqueeze", region.count_to(region.size(ids, 1)), [0])
    first = emit("Or", emit("Equal", index, 0), emit("Not", emit("Equal", ids, _shifted(region, ids, 1, zero))))

    def pairs(op: str, row: str) -> str:
        """[i, j]: how sample j compares with sample i."""
        return emit(op, row, emit("Transpose", row))

    def over_peers(values: str) -> str:
        return emit("Transpose", region.reduce("ReduceSum", emit("Where", peers, values, zero), [1], keep=True))

    def worth(before: str) -> str:
        rank = over_peers(region.as_type(before, dtype))
        if region.source.op == "NDCG":
            return over_peers(emit("Where", emit("Equal", rank, zero), gains, zero))
        return over_peers(emit("Div", gains, emit("Log", emit("Add", rank, region.constant(2, dtype)))))

    peers, earlier = pairs("Equal", emit("CumSum", region.as_type(first, INT64), 1)), pairs("Less", index)
    lesser = emit("Or", pairs("Less", gains), emit("And", pairs("Equal", gains), earlier))
    reached, ideal = (
        worth(emit("Or", pairs("Greater", scores), emit("And", pairs("Equal", scores), lesser))),
        worth(earlier),
    )
    counted = emit("And", first, emit("Not", emit("Equal", ideal, zero)))
    ratios = _total(region, emit("Where", counted, emit("Div", reached, ideal), zero))
    mean = emit("Div", ratios, _total(region, region.as_type(first, dtype)))
    scale = region.as_type(emit("Mul", region.size(ids, 1), 100), dtype)
    return _scalar(emit("Mul", mean if region.source.op == "NDCG" else emit("Sub", one, mean), scale), operands[0])


def _kept_tokens(region: Region, tokens: str, keep: str) -> tuple[str, str]:
    steps, counts = picked(region, region.emit("CumSum", region.as_type(keep, FLOAT64), 1))
    return region.emit("GatherElements", tokens, steps, axis=1), region.emit("Unsqueeze", counts, [1])


def _edits(region: Region, a: str, b: str, ends: tuple[str, str], penalties: Sequence[float]) -> str:
    """How many edits the cheapest path has. The table fills by antidiagonals, each [batch, cost and count, cells]."""
    emit, scan, far = region.emit, Scan(region), region.constant(math.inf, FLOAT32)
    a = emit("Pad", a, [0, 1, 0, 0], -1)
    rows, diagonals = region.count_to(region.size(a, 1)), emit("Add", region.size(a, 1), region.size(b, 1))
    columns = emit("Sub", emit("Unsqueeze", region.count_to(emit("Sub", diagonals, 1)), [1]), rows)
    partners = emit("Gather", b, emit("Max", emit("Min", columns, emit("Sub", region.size(b, 1), 1)), 0), axis=1)
    same = emit("Unsqueeze", emit("Equal", partners, emit("Unsqueeze", a, [1])), [2])
    blank = emit("Expand", far, emit("Shape", emit("Expand", emit("Unsqueeze", a, [1]), [1, 2, 1])))
    start = emit("Where", emit("Equal", rows, 0), region.constant(0, FLOAT32), blank)
    shape = (2, Free())
    older, last = (scan.state(Value(name, 1, shape, FLOAT32)) for name in (blank, start))
    equal, body = scan.step_of(Value(same, 2, (1, shape[1]), BOOL)), scan.body

    def cost(x: str) -> str:
        return body.emit("Gather", x, [0], axis=1)

    corner, above = (_shifted(body, x.name, 1, far, 3) for x in (older, last))
    changed, deleted, inserted = (
        body.emit("Add", x, body.constant([[penalty], [1]], FLOAT32))
        for x, penalty in zip((corner, above, last.name), penalties, strict=True)
    )
    best = body.emit("Where", body.emit("Less", cost(deleted), cost(inserted)), deleted, inserted)
    best = body.emit("Where", body.emit("LessOrEqual", cost(changed), cost(best)), changed, best)
    new = last.become(body.emit("Where", body.emit("And", equal, body.emit("Less", cost(corner), far)), corner, best))
    _, (table,) = scan.close([last, new], [new])
    counts = emit("Gather", emit("Concat", emit("Unsqueeze", start, [1]), table, axis=1), 1, axis=2)
    return emit("GatherND", counts, emit("Concat", emit("Add", *ends), ends[0], axis=1), batch_dims=1)


@rule("EditDistanceError")
def edit_distance_error(
    region: Region,
    a: Value,
    b: Value,
    lengths: Value,
    *,
    SquashInputs: bool = False,
    TokensToIgnore: Sequence[int] = (),
    relativeToFirst: bool = False,
    **penalties: Any,
) -> Value:
    emit = region.emit

    def spoken(x: Value) -> tuple[str, str]:
        tokens, keep = emit("ArgMax", _vectors(region, x), axis=2, keepdims=0), region.inside(x, lengths).name
        repeats = [_shifted(region, tokens, 1, region.constant(-1))] if SquashInputs else []
        for dropped in (*map(region.constant, TokensToIgnore), *repeats):
            keep = emit("And", keep, emit("Not", emit("Equal", tokens, dropped)))
        return _kept_tokens(region, tokens, keep)

    (first, first_counts), (second, second_counts) = spoken(a), spoken(b)
    costs = [penalties.get(f"{edit}Penalty", 1.0) for edit in ("Substitution", "Deletion", "Insertion")]
    edits = _edits(region, first, second, (first_counts, second_counts), costs)
    counts = first_counts if relativeToFirst else second_counts
    wrong, frames, tokens = (region.as_type(_total(region, x), a.dtype) for x in (edits, lengths, counts))
    return _scalar(emit("Div", emit("Mul", wrong, frames), tokens), a)


def _last_frames(region: Region, starts: Value, counts: str, index: str, delay: int) -> str:
    """[batch, states]: a state must be left within `delay` frames of the next label's start."""
    emit = region.emit
    following = emit("Add", emit("Div", index, 2), 1)
    limits = emit("Gather", emit("Pad", starts, [0, 0, 0, 2]), following, axis=1)
    limits = emit("Where", emit("Less", following, counts), limits, 2**62)
    if delay:  # For the last blank, CNTK reads a 0 in place of that start.
        limits = emit("Where", emit("Equal", index, emit("Mul", counts, 2)), 0, limits)
    return emit("Add", limits, delay)


@rule("ForwardBackward")
def forward_backward(
    region: Region, labels: Value, scores: Value, lengths: Value, *, BlankTokenId: int, DelayConstraint: int = -1
) -> Value:
    """The CTC loss. A path's states are the labels, with a blank before, between and after them."""
    emit, dtype, scan = region.emit, scores.dtype, Scan(region)
    labels, never = region.filled(_vectors(region, labels), lengths), region.constant(-np.inf, dtype)
    marks = emit("Equal", region.reduce("ReduceMax", labels, [2]), region.constant(LABEL_START, dtype))
    starts, found = picked(region, emit("CumSum", region.as_type(marks, FLOAT64), 1))
    tokens = emit("GatherElements", emit("ArgMax", labels, axis=2, keepdims=0), starts, axis=1)
    counts = emit("Unsqueeze", found, [1])
    spaced = emit("Reshape", emit("Pad", emit("Unsqueeze", tokens, [2]), [0, 0, 1, 0, 0, 0], BlankTokenId), [0, -1])
    states = emit("Pad", spaced, [0, 0, 0, 1], BlankTokenId)
    sources, index = _shifted(region, states, 2, region.constant(-1)), region.count_to(region.size(states, 1))
    no_skip = emit("Or", emit("Equal", sources, BlankTokenId), emit("Equal", sources, states))
    start = emit(
        "Expand", emit("Where", emit("Equal", index, 0), region.constant(0, dtype), never), emit("Shape", states)
    )
    paths, body = scan.state(Value(start, 1, (Free(),), dtype)), scan.body
    frame = scan.step_of(_vectors(region, scores))
    real = scan.step_of(region.line_up(region.inside(scores, lengths), 2, 1))
    skipped = paths.become(body.emit("Where", no_skip, never, _shifted(body, paths.name, 2, never)))
    arrived = log_plus(body, log_plus(body, paths, paths.become(_shifted(body, paths.name, 1, never))), skipped)
    emitted = body.emit("GatherElements", body.emit("LogSoftmax", frame, axis=1), states, axis=1)
    if DelayConstraint >= 0:
        limits = _last_frames(region, starts, counts, index, DelayConstraint)
        limits = emit("Sub", limits, region.as_type(emit("Equal", states, BlankTokenId), INT64))
        # The last frame is exempt, which a frame number below every limit expresses.
        numbers = emit(
            "Where", steps_ahead_exist(region, scores, lengths, 1), region.count_to(region.size(scores, 1)), -1
        )
        late = body.emit("Greater", scan.step_of(region.line_up(Value(numbers, 2, (), INT64), 2, 1)), limits)
        emitted = body.emit("Where", late, never, emitted)
    (paths,), _ = scan.close([paths.become(body.emit("Where", real, body.emit("Add", arrived, emitted), paths))])
    final = emit("Equal", emit("Div", emit("Add", index, 1), 2), counts)
    likelihoods = region.reduce("ReduceLogSumExp", emit("Where", final, paths, never), [1])
    return _scalar(emit("Neg", _total(region, likelihoods)), scores)
