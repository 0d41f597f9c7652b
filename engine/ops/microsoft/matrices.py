"""Distances between rows, and inverses. docs/bounds.md derives both bounds."""

import functools
import math

import numpy as np

from nodewise.engine.arrays.blocks import block_size
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT
from nodewise.engine.ops.registry import Call, Latitude, Result, op

DOMAIN = "com.microsoft"
# Where a squared distance is a smaller part of the squared norms, expanding it has cost more than ten bits.
CANCELLED = 2.0**-10


def _own_precision(call: Call) -> Precision:
    assert call.types[0] is not None
    return precision_of(call.types[0])


def _squared_distances(xp: ArrayModule, a: Array, b: Array) -> Array:
    """By one matrix product, and from the differences for the pairs that it serves badly."""
    norms = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)
    squares = norms - 2 * xp.matmul(a, b.T)
    rows, columns = xp.nonzero(~(squares > CANCELLED * norms))
    most = block_size(xp, a.shape[1])
    for start in range(0, len(rows), most):
        i, j = rows[start : start + most], columns[start : start + most]
        squares[i, j] = ((a[i] - b[j]) ** 2).sum(axis=1)
    return squares


@op("CDist", domain=DOMAIN)
def cdist(xp: ArrayModule, a: Array, b: Array, *, call: Call, metric: str = "sqeuclidean") -> Result:
    if metric not in ("sqeuclidean", "euclidean"):
        raise Unsupported(f"The engine's CDist has no metric {metric}.")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError("it takes two matrices whose rows have one length")
    squares, count = _squared_distances(xp, a, b), a.shape[1]
    y = squares if metric == "sqeuclidean" else xp.sqrt(squares)

    def terms() -> Array:
        """Kernels expand the square into |a|² - 2a·b + |b|². No partial sum of that exceeds (|a| + |b|)²."""
        return (xp.linalg.norm(a, axis=1)[:, None] + xp.linalg.norm(b, axis=1)) ** 2

    def bound(p: Precision) -> Array:
        error = ((count + 2 * ARITHMETIC) * p.sum_unit) * terms() + 4 * count * p.sum_floor
        if metric == "sqeuclidean":
            return error + (ARITHMETIC * p.unit) * y
        # The root is steepest below the square. Near zero, it turns an error e into one of √e.
        lowest = xp.sqrt(xp.maximum(squares - error, 0.0))
        return error / xp.maximum(y + lowest, xp.sqrt(error)) + (QUOTIENT * p.unit) * y

    def latitude() -> Latitude:
        reason = "A row's squared norm overflows, so the distance depends on the order of the arithmetic."
        return Latitude(terms() > _own_precision(call).sum_largest, reason)

    return Result(y, bound, latitude=latitude)


def _column_sizes(a: HostArray) -> Array:
    """Each column's norm before elimination or after it, whichever is larger. Orthogonal matrices grow much."""
    from scipy.linalg import lu

    upper = lu(a, permute_l=True, check_finite=False)[1]
    return np.maximum(np.linalg.norm(a, axis=-2), np.linalg.norm(upper, axis=-2))


@op("Inverse", domain=DOMAIN, host=True)
def inverse(xp: ArrayModule, x: Array, *, call: Call) -> Result:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("it takes square matrices")
    if not x.size:
        return Result(x)
    identity = xp.eye(x.shape[-1])
    finite = xp.isfinite(x).all(axis=(-2, -1), keepdims=True)
    invertible = finite & (xp.linalg.slogdet(xp.where(finite, x, identity))[0] != 0)[..., None, None]
    a = xp.where(invertible, x, identity)
    y = xp.linalg.inv(a)

    @functools.cache
    def residuals(p: Precision) -> Array:
        """For each column of the result, how far its product with the matrix may be from the identity's column.

        Elimination is exact for a matrix in which each column has moved by a few roundings of its own size.
        The unit is the type's own, since onnxruntime eliminates float16 in float16.
        """
        columns = _column_sizes(a)[..., None]
        moved = (p.unit * columns + p.floor) * abs(y) + p.floor * columns
        return (4 + 2 * math.sqrt(x.shape[-1])) * xp.linalg.norm(moved, axis=-2, keepdims=True)

    def feedback(residual: Array) -> Array:
        """The share of itself by which the error adds to the residuals. At 1, the moved matrix may be singular."""
        return xp.linalg.norm(residual, axis=-1, keepdims=True)

    def bound(p: Precision) -> Array:
        residual = residuals(p)
        first_order = xp.linalg.norm(y, axis=-1, keepdims=True) * residual
        return first_order / (1 - xp.minimum(feedback(residual), 0.5)) + (ARITHMETIC * p.unit) * abs(y)

    def latitude() -> Latitude:
        held = invertible & (feedback(residuals(_own_precision(call))) < 0.5)
        reason = "The matrix is singular to within rounding, or not finite, so it has no inverse in this type."
        return Latitude(xp.broadcast_to(~held, y.shape), reason)

    return Result(xp.where(invertible, y, math.nan), bound, latitude=latitude)
