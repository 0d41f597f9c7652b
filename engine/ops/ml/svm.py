"""Support vector machines. The specification names the attributes of a LIBSVM model, which gives their meaning."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY
from nodewise.engine.ops.ml import ml_op
from nodewise.engine.ops.ml.scores import (
    Floats,
    Ints,
    Texts,
    affine,
    both_sides,
    classified,
    error_of,
    labels_of,
    rows_of,
    top_label,
    transformed,
)
from nodewise.engine.ops.quantising import FLOAT32, SINGLE, as_float32
from nodewise.engine.ops.registry import Latitude, Result

# LIBSVM's limits for turning the odds between pairs of classes into one probability for each class.
LEAST_ODDS = 1e-7
TOLERANCE = 0.005
SWEEPS = 100


def _similarities(x: Array, vectors: Floats, kernel_type: str, kernel_params: Floats) -> Result:
    """The kernel function of each row and each support vector."""
    gamma, offset, degree = kernel_params or (0.0, 0.0, 0.0)
    support = np.reshape(vectors, (-1, x.shape[1]))
    if kernel_type == "RBF":
        return _radial(x, support, gamma)
    if kernel_type == "LINEAR":
        return affine(x, support, 0.0)
    curves: dict[str, Callable[[Array], Array]] = {"POLY": lambda t: t**degree, "SIGMOID": np.tanh}
    if kernel_type not in curves:
        raise ValueError(f'there is no kernel_type "{kernel_type}"')
    curve, inner = curves[kernel_type], affine(x, gamma * support, offset)
    y = curve(inner.value)

    def bound(p: Precision) -> Array:
        ends = (curve(inner.value + side * error_of(inner, p)) for side in (-1, 1))
        return np.fmax(*(abs(end - y) for end in ends)) + (LIBRARY * p.unit) * abs(y)

    return Result(y, bound)


def _radial(x: Array, support: Array, gamma: float) -> Result:
    from scipy.spatial.distance import cdist

    squares = cdist(x, support, "sqeuclidean")
    y = np.exp(-gamma * squares)

    def bound(p: Precision) -> Array:
        # Kernels narrow the features to float32 first, which counts for much when they are close to a vector.
        moved = np.linalg.norm(x - as_float32(np, x), axis=1, keepdims=True)
        error = (x.shape[1] + 2 * ARITHMETIC) * p.sum_unit * squares + moved * (2 * np.sqrt(squares) + moved)
        return np.exp(abs(gamma) * error - gamma * squares) - y + (LIBRARY * p.unit) * y + p.floor

    return Result(y, bound)


def _decisions(similarities: Result, weights: Array, rho: Floats) -> Result:
    own = affine(similarities.value, weights, np.array(rho[: len(weights)]))
    return replace(own, bound=lambda p: error_of(own, p) + error_of(similarities, p) @ abs(weights).T)


@ml_op("SVMRegressor")
def svm_regressor(
    xp: ArrayModule,
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Result:
    x, weights = rows_of(x), np.array([coefficients])
    similarities = _similarities(x, support_vectors, kernel_type, kernel_params) if n_supports else Result(x)
    score = _decisions(similarities, weights, rho)
    if not one_class:
        return transformed(score, post_transform)
    side = np.where(score.value > 0, 1.0, -1.0)
    close = Latitude(abs(score.value) <= error_of(score), "A score is within rounding of zero.", -side, quiet=True)
    return Result(side, dtype=FLOAT32, latitude=lambda: close)


def _pair_weights(coefficients: Floats, counts: Ints) -> Array:
    """A row for each pair of classes. A vector has one coefficient against each class but its own."""
    owner = np.repeat(np.arange(len(counts)), counts)
    table = np.reshape(coefficients, (len(counts) - 1, len(owner)))
    first, second = np.triu_indices(len(counts), 1)
    return table[second - 1] * (owner == first[:, None]) + table[first] * (owner == second[:, None])


def _elected(labels: Array, decisions: Result) -> Result:
    """Each pair votes: for its first class if the decision is positive."""
    first, second = (np.eye(len(labels))[classes] for classes in np.triu_indices(len(labels), 1))
    y, error = decisions.value, error_of(decisions)

    def votes(lean: Array) -> Array:
        return (y + lean > 0) @ first + ~(y - lean > 0) @ second

    return top_label(labels, votes(0.0), votes(-error), votes(error))


def _coupled(odds: Array, classes: int, tolerance: Array) -> Array:
    """The probabilities that best fit the pairs' odds, by the second method of Wu, Lin and Weng (2004)."""
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros((len(odds), classes, classes))
    wins[:, first, second], wins[:, second, first] = odds, 1 - odds
    diagonal = (wins**2).sum(axis=1)
    form = diagonal[:, None] * np.eye(classes) - wins * wins.transpose(0, 2, 1)
    shares = np.full((len(odds), classes), 1 / classes)

    def residual() -> Array:
        slope = np.einsum("nij,nj->ni", form, shares)
        return (shares * slope).sum(axis=1, keepdims=True) - slope

    for _ in range(SWEEPS):
        unsettled = abs(residual()).max(axis=1) >= tolerance
        if not unsettled.any():
            break
        for one in range(classes):
            shares[:, one] += unsettled * residual()[:, one] / diagonal[:, one]
            shares /= shares.sum(axis=1, keepdims=True)
    return shares


def _probabilities(decisions: Result, classes: int, slopes: Array, offsets: Array) -> Result:
    logits = -(decisions.value * slopes + offsets)
    rounding = ARITHMETIC * SINGLE.unit * (abs(logits) + abs(offsets))
    odds = transformed(Result(logits, lambda p: error_of(decisions, p) * abs(slopes) + rounding), "LOGISTIC")
    clipped, tolerance = odds.value.clip(LEAST_ODDS, 1 - LEAST_ODDS), TOLERANCE / classes
    y = _coupled(clipped, classes, tolerance)

    def bound(p: Precision) -> Array:
        # The fit is well conditioned: a probability, and the residual, move by less than twice the odds do in all.
        error = 2 * error_of(odds, p).sum(axis=1) + classes * LIBRARY * p.unit
        # A residual that close to the tolerance may end the sweeps sooner or later.
        ends = (_coupled(clipped, classes, tolerance + side * error) for side in (-1, 1))
        return error[:, None] + np.maximum(*(abs(end - y) for end in ends))

    return Result(y, bound, FLOAT32)


@ml_op("SVMClassifier")
def svm_classifier(
    xp: ArrayModule,
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Result, Result]:
    x, labels = rows_of(x), labels_of(classlabels_ints, classlabels_strings)
    if not sum(vectors_per_class):
        return classified(labels, affine(x, np.reshape(coefficients, (len(labels), -1)), rho[0]), post_transform)
    similarities = _similarities(x, support_vectors, kernel_type, kernel_params)
    scores = decisions = _decisions(similarities, _pair_weights(coefficients, vectors_per_class), rho)
    if prob_a:
        scores = _probabilities(decisions, len(labels), np.array(prob_a), np.array(prob_b))
    elif len(labels) == 2:
        scores = both_sides(decisions, 0, post_transform)
    return _elected(labels, decisions), transformed(scores, post_transform)
