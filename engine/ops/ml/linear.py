"""Linear models."""

from dataclasses import replace

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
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
    transformed,
)
from nodewise.engine.ops.registry import Latitude, Result


def _scores(x: Array, coefficients: Floats, intercepts: Floats) -> Result:
    x = rows_of(x)
    return affine(x, np.reshape(coefficients, (-1, x.shape[1])), np.array(intercepts or 0.0))


@ml_op("LinearRegressor")
def linear_regressor(
    xp: ArrayModule,
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Result:
    if len(coefficients) != targets * x.shape[-1]:
        raise ValueError(f"{len(coefficients)} coefficients do not make {targets} targets of {x.shape[-1]} features")
    return transformed(_scores(x, coefficients, intercepts), post_transform)


@ml_op("LinearClassifier")
def linear_classifier(
    xp: ArrayModule,
    x: Array,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    intercepts: Floats = (),
    multi_class: int = 0,  # It tells how the model was trained, and changes no score.
    post_transform: str = "NONE",
) -> tuple[Result, Result]:
    labels, scores = labels_of(classlabels_ints, classlabels_strings), _scores(x, coefficients, intercepts)
    if scores.value.shape[1] > 1 or len(labels) != 2:
        return classified(labels, scores, post_transform)
    label, margins = classified(labels, both_sides(scores, 0, post_transform), post_transform)
    if post_transform != "NONE":
        return label, margins
    other = both_sides(scores, 1, post_transform)
    reason = "There is one score for two classes, and the specification does not say whether they add up to 0 or 1."
    return label, replace(
        margins,
        bound=lambda p: np.maximum(error_of(margins, p), error_of(other, p)),
        latitude=lambda: Latitude(other.value != margins.value, reason, other.value),
    )
