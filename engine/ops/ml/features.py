"""Preparing numeric features: scaling, filling in, choosing and joining."""

from dataclasses import replace

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT, rounded, unless_nan
from nodewise.engine.ops.ml import ml_op
from nodewise.engine.ops.ml.scores import Floats, Ints
from nodewise.engine.ops.quantising import FLOAT32, as_float32
from nodewise.engine.ops.registry import Result


@ml_op("Scaler")
def scaler(xp: ArrayModule, x: Array, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Result:
    x = x.astype(np.float64)
    y = (x - offset) * scale
    # A kernel may narrow its input to float32 before the subtraction, which can cancel.
    narrowing = abs((x - as_float32(np, x)) * scale)
    return Result(y, lambda p: (2 * ARITHMETIC * p.unit) * abs(y) + narrowing, FLOAT32)


@ml_op("Normalizer")
def normalizer(xp: ArrayModule, x: Array, *, norm: str = "MAX") -> Result:
    x = x.astype(np.float64)
    if norm not in ("MAX", "L1", "L2"):
        raise ValueError(f'there is no norm "{norm}"')
    if norm == "MAX":
        divisor, units = x.max(axis=-1, keepdims=True), QUOTIENT
    else:
        divisor, units = np.linalg.norm(x, int(norm[1]), axis=-1, keepdims=True), x.shape[-1] + 2 * QUOTIENT
    y = x / np.where(divisor == 0, 1.0, divisor)
    latitude = unless_nan(np, divisor, "the maximum").latitude if norm == "MAX" else None
    return replace(rounded(y, units), dtype=FLOAT32, latitude=latitude)


@ml_op("Binarizer", widen=False)
def binarizer(xp: ArrayModule, x: Array, *, threshold: float = 0.0) -> Array:
    return (x > np.float64(threshold)).astype(x.dtype)


@ml_op("Imputer", widen=False)
def imputer(
    xp: ArrayModule,
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    if x.dtype.kind != "f":
        return np.where(x == replaced_value_int64, np.array(imputed_value_int64s).astype(x.dtype), x)
    missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return np.where(missing, np.array(imputed_value_floats, x.dtype), x)


@ml_op("ArrayFeatureExtractor", widen=False)
def array_feature_extractor(xp: ArrayModule, x: Array, indices: Array) -> Array:
    return np.atleast_2d(x)[..., indices.ravel()]


@ml_op("FeatureVectorizer")
def feature_vectorizer(xp: ArrayModule, *inputs: Array, inputdimensions: Ints = ()) -> Result:
    tables = [x[None] if x.ndim == 1 else x.reshape(len(x), np.prod(x.shape[1:])) for x in inputs]
    widths = inputdimensions or [table.shape[1] for table in tables]
    # An input is cut, or filled with zeros, to its stated width.
    fitted = [np.pad(x[:, :n], [(0, 0), (0, max(n - x.shape[1], 0))]) for x, n in zip(tables, widths, strict=True)]
    return Result(np.concatenate([x.astype(np.float32) for x in fitted], axis=1), dtype=FLOAT32)
