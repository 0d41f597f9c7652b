"""Rules for v1's criteria, which take the labels first and give one number for the whole batch."""

from collections.abc import Sequence

from nodewise.engine.cntk.v1.builder import STATIC, Builder, Value, rule
from nodewise.engine.cntk.v1.layers import flat

V2_NAMES = {"SquareError": "SquaredError", "NDCG1Eval": "NDCG"}


def _criterion(b: Builder, labels: Value, prediction: Value, *more: Value) -> Value:
    """CNTK compares columns, so the shapes may differ: a prediction often has a trailing 1 from its bias."""
    operands = [prediction, *(b.view(x, prediction.dims) for x in (labels, *more))]
    return b.apply(V2_NAMES.get(b.node.kind, b.node.kind), operands, (), STATIC)


@rule("SumElements")
def sum_all(b: Builder, x: Value) -> Value:
    return b.apply("SumAll", [x], (), STATIC)


@rule("SquareError", "CrossEntropyWithSoftmax")
def loss(b: Builder, labels: Value, prediction: Value) -> Value:
    return _criterion(b, labels, prediction)


@rule("Logistic")
def logistic(b: Builder, labels: Value, prediction: Value, weights: Value | None = None) -> Value:
    return _criterion(b, labels, prediction, *([] if weights is None else [weights]))


@rule("LambdaRank", "NDCG1Eval")
def ranking(b: Builder, gains: Value, scores: Value, queries: Value) -> Value:
    return _criterion(b, gains, scores, queries)


@rule("ClassificationError")
def classification_error(b: Builder, labels: Value, prediction: Value, top: Value | None = None) -> Value:
    operands = [prediction, b.view(labels, prediction.dims), *([] if top is None else [b.view(top, ())])]
    return b.apply("ClassificationError", operands, (), STATIC)


@rule("CrossEntropy")
def cross_entropy(b: Builder, labels: Value, probabilities: Value) -> Value:
    terms = b.elementwise("ElementTimes", b.view(labels, probabilities.dims), b.elementwise("Log", probabilities))
    return b.elementwise("Negate", sum_all(b, terms))


@rule("MatrixL1Reg")
def l1_norm(b: Builder, x: Value) -> Value:
    return sum_all(b, b.elementwise("Abs", x))


@rule("MatrixL2Reg")
def l2_norm(b: Builder, x: Value) -> Value:
    return b.elementwise("Sqrt", sum_all(b, b.elementwise("ElementTimes", x, x)))


@rule("DummyCriterion")
def given_criterion(b: Builder, objective: Value, gradient: Value, prediction: Value) -> Value:
    return sum_all(b, objective)


@rule("EditDistanceError")
def edit_distance(
    b: Builder, first: Value, second: Value, *, penalties: Sequence[float], squash: bool, ignored: Sequence[int]
) -> Value:
    costs = dict(zip(("SubstitutionPenalty", "DeletionPenalty", "InsertionPenalty"), penalties, strict=True))
    attributes = {"SquashInputs": squash, "TokensToIgnore": list(ignored), "relativeToFirst": True, **costs}
    return b.apply("EditDistanceError", [flat(b, first), flat(b, second)], (), STATIC, **attributes)


@rule("ForwardBackward")
def forward_backward(b: Builder, labels: Value, scores: Value, *, delay: int, blank: int) -> Value:
    blank = min(blank, scores.size - 1)  # The largest integer stands for the last class.
    operands = [flat(b, labels), flat(b, scores)]
    return b.apply("ForwardBackward", operands, (), STATIC, BlankTokenId=blank, DelayConstraint=delay)


@rule("RandomSample", "RandomSampleInclusionFrequency")
def random_sample(b: Builder, weights: Value, *, duplicates: bool, samples: int) -> Value:
    dims = (weights.size, samples) if b.node.kind == "RandomSample" else (weights.size,)
    return b.apply(b.node.kind, [flat(b, weights)], dims, numSamples=samples, allowDuplicates=duplicates)
