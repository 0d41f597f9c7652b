"""What classifiers and regressors share: rows of features in, and scores and labels out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import STRING, Array
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, dot_bound
from nodewise.engine.ops.quantising import FLOAT32, SINGLE
from nodewise.engine.ops.registry import Latitude, Result

Ints = Sequence[int]
Floats = Sequence[float]
Texts = Sequence[str | bytes]

# SOFTMAX_ZERO leaves out scores of zero, and kernels count anything this small as zero.
NEARLY_ZERO = 1e-7
# The specification sets no accuracy for PROBIT, and kernels use a closed form of the inverse error function that is
# good to this part of the result.
PROBIT_ACCURACY = 2.5e-3


def rows_of(x: Array) -> Array:
    if x.ndim not in (1, 2):
        raise ValueError("the features must be a vector or a matrix")
    return np.atleast_2d(x).astype(np.float64, copy=False)


def strings_of(texts: Texts) -> Array:
    return np.array([text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts], STRING)


def labels_of(numbers: Ints, texts: Texts) -> Array:
    return strings_of(texts) if texts else np.array(numbers, np.int64)


def error_of(scores: Result, p: Precision = SINGLE) -> Array:
    return np.broadcast_to(0.0 if scores.bound is None else scores.bound(p), scores.value.shape)


def affine(x: Array, weights: Array, offsets: Array) -> Result:
    """One score for each row of `weights`."""
    y = x @ weights.T + offsets
    bound = dot_bound(y, lambda: abs(x) @ abs(weights).T + abs(offsets), x.shape[1])
    return Result(y, bound, FLOAT32)


def both_sides(score: Result, total: float, post_transform: str) -> Result:
    """The two classes' scores from the second's alone: they add up to 1 as probabilities, and to 0 as margins."""
    if post_transform.startswith("SOFTMAX"):
        raise Unsupported(f"The specification does not say how {post_transform} treats one score for two classes.")
    y = np.concatenate([total - score.value, score.value], axis=1)
    return replace(score, value=y, bound=lambda p: error_of(score, p) + (ARITHMETIC * p.unit) * abs(y))


def transformed(scores: Result, post_transform: str) -> Result:
    transforms = {"LOGISTIC": _logistic, "SOFTMAX": _softmax, "SOFTMAX_ZERO": _softmax_zero, "PROBIT": _probit}
    if post_transform == "NONE":
        return scores
    if post_transform not in transforms:
        raise ValueError(f'there is no post_transform "{post_transform}"')
    return replace(transforms[post_transform](scores), dtype=scores.dtype)


def _logistic(scores: Result) -> Result:
    from scipy import special

    own = kernels.sigmoid(np, scores.value)

    def bound(p: Precision) -> Array:
        size = abs(scores.value)
        return error_of(own, p) + special.expit(error_of(scores, p) - size) - special.expit(-size)

    return Result(own.value, bound)


def _softmax(scores: Result) -> Result:
    own = kernels.softmax(np, scores.value, (1,))

    def bound(p: Precision) -> Array:
        # A share moves with its own score, and against the average of all scores.
        error = error_of(scores, p)
        shift = (own.value * np.expm1(error)).sum(axis=1, keepdims=True)
        return error_of(own, p) + own.value * (np.exp(error) * (1 + shift) - 1)

    return Result(own.value, bound)


def _softmax_zero(scores: Result) -> Result:
    x = scores.value

    def latitude() -> Latitude:
        error = error_of(scores)
        unclear = (abs(x) <= NEARLY_ZERO + error) & ((x != 0) | (error > NEARLY_ZERO))
        rows = unclear.any(axis=1, keepdims=True) | (x == 0).all(axis=1, keepdims=True)
        return Latitude(rows, "SOFTMAX_ZERO is not defined where a score is nearly zero, or where all are zero.")

    return replace(_softmax(replace(scores, value=np.where(x == 0, -np.inf, x))), latitude=latitude)


def _probit(scores: Result) -> Result:
    from scipy import special

    y = special.ndtri(scores.value)

    def bound(p: Precision) -> Array:
        # Kernels start from 2x - 1, which rounds x on the scale of 1.
        error = error_of(scores, p) + ARITHMETIC * p.sum_unit
        ends = (special.ndtri(np.clip(scores.value + side * error, 0, 1)) for side in (-1, 1))
        # The closed form is the root of a difference that cancels near the median.
        cancelling = 16 * p.sum_unit / np.maximum(abs(y), 4 * p.sum_unit**0.5 / 3)
        return np.maximum(*(abs(end - y) for end in ends)) + PROBIT_ACCURACY * abs(y) + cancelling

    return Result(y, bound, latitude=lambda: Latitude(~np.isfinite(y), "PROBIT is defined only between 0 and 1."))


def top_label(labels: Array, scores: Array, low: Array, high: Array) -> Result:
    """The label with the best score in each row. An honest kernel finds each score between `low` and `high`."""
    if scores.shape[1] != len(labels):
        raise ValueError(f"there are {len(labels)} labels for {scores.shape[1]} classes")
    best = labels[scores.argmax(axis=1)]
    contenders = high >= low.max(axis=1, keepdims=True)

    def accept(outputs: Sequence[Array]) -> Array:
        got = outputs[0]
        return best if got is None else np.where((contenders & (labels == got[:, None])).any(axis=1), got, best)

    def latitude() -> list[Latitude]:
        return [
            Latitude(contenders.sum(axis=1) > 1, "Two classes' scores are within rounding.", quiet=True, accept=accept),
            Latitude(np.isnan(low + high).any(axis=1), "The specification names no top class among scores of NaN."),
        ]

    return Result(best, dtype=labels.dtype, latitude=latitude)


def classified(labels: Array, scores: Result, post_transform: str) -> tuple[Result, Result]:
    error = np.where(np.isfinite(scores.value), error_of(scores), 0.0)
    label = top_label(labels, scores.value, scores.value - error, scores.value + error)
    return label, transformed(scores, post_transform)
