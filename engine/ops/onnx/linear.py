"""Matrix products and determinants."""

import math

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, as_integers, dot_bound, unless_overflow, within_float64
from nodewise.engine.ops.quantising import accumulated
from nodewise.engine.ops.registry import Latitude, Result, op


def _require_fit(a: Array, b: Array) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"rows of {a.shape[-1]} cannot multiply columns of {b.shape[-2]}")


@op("MatMul")
def matmul(xp: ArrayModule, a: Array, b: Array) -> Result:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    _require_fit(left, right)
    added = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    return kernels.rearranged(kernels.matmul(xp, left, right), lambda y: xp.squeeze(y, axis=added))


def _integer_gemm(xp: ArrayModule, a: Array, b: Array, c: Array, alpha: float, beta: float) -> Result:
    def real() -> Array:
        return alpha * xp.matmul(a.astype(xp.float64), b.astype(xp.float64)) + beta * c.astype(xp.float64)

    if alpha % 1 or beta % 1:
        return as_integers(xp, real(), a.dtype)
    whole_alpha, whole_beta = (xp.asarray(factor).astype(xp.int64).astype(a.dtype) for factor in (alpha, beta))
    return unless_overflow(xp, whole_alpha * xp.matmul(a, b) + whole_beta * c, real)


@op("Gemm")
def gemm_1(
    xp: ArrayModule,
    a: Array,
    b: Array,
    c: Array,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Result:
    return gemm(xp, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@op("Gemm", since=7)
def gemm(
    xp: ArrayModule,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Result:
    """A must be a matrix. PyTorch exports a vector all the same, and onnxruntime takes that for one row."""
    a = (a[:, None] if transA else a[None]) if a.ndim == 1 else a
    return gemm_29(xp, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@op("Gemm", since=29)
def gemm_29(
    xp: ArrayModule,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Result:
    a = xp.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a  # A may have any rank above zero.
    b = b.T if transB else b
    _require_fit(a, b)
    if a.dtype.kind != "f":
        return _integer_gemm(xp, a, b, xp.zeros((), dtype=a.dtype) if c is None else c, alpha, beta)
    offset = 0.0 if c is None or beta == 0 else beta * c  # With beta = 0, even a NaN in C must not reach Y.
    y = alpha * xp.matmul(a, b) + offset

    def norms() -> Array:
        return abs(alpha) * kernels.norm(xp, a, -1) * kernels.norm(xp, b, 0)[0] + abs(offset)

    return within_float64(xp, Result(y, dot_bound(y, norms, a.shape[-1], offset)), a, b, xp.asarray(offset))


@op("MatMulInteger", since=10)
def matmul_integer(
    xp: ArrayModule, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Result:
    # Products of 8-bit numbers add up exactly in float64, which has a fast matrix product where integers do not.
    a, b = a.astype(xp.float64), b.astype(xp.float64)
    if a_zero is not None:
        a = a - (a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero)
    if b_zero is not None:
        b = b - b_zero
    return accumulated(xp, matmul(xp, a, b).value)


@op("GroupedMatMul", since=29)
def grouped_matmul(
    xp: ArrayModule, x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int = 0
) -> Result:
    weights = xp.swapaxes(weights, 1, 2) if transB else weights
    _require_fit(x, weights)
    if ((groups < 0) | (groups >= len(weights))).any():
        raise IndexError(f"a group index is outside the {len(weights)} groups")
    offset = 0.0 if bias is None else bias[groups]
    y = xp.zeros((*groups.shape, weights.shape[2]))
    for group in xp.unique(groups).tolist():  # One product for each group spares a copy of its weights for each row.
        rows, choices = xp.nonzero(groups == group)
        y[rows, choices] = xp.matmul(x[rows], weights[group])
    y = y + offset

    def norms() -> Array:
        return kernels.norm(xp, x, 1)[:, None] * kernels.norm(xp, weights, 1)[:, 0][groups] + abs(offset)

    return Result(y, dot_bound(y, norms, x.shape[1]))


@op("Det", since=11)
def det(xp: ArrayModule, x: Array) -> Result:
    finite = xp.isfinite(x)

    def bound(p: Precision) -> Array:
        # Elimination gives the exact determinant of a matrix whose singular values are each within `shift` of these.
        singular = xp.linalg.svd(xp.where(finite, x, 0.0), compute_uv=False)
        shift = (4 * math.sqrt(x.shape[-1]) * p.sum_unit) * singular[..., :1] + p.sum_floor
        moved = (singular + shift).prod(axis=-1) * (shift / (singular + shift)).sum(axis=-1)
        return moved + ARITHMETIC * p.unit * singular.prod(axis=-1)

    reason = "The specification does not define the determinant of a matrix that is not finite."
    result = Result(xp.linalg.det(x), bound, latitude=lambda: Latitude(~finite.all(axis=(-2, -1)), reason))
    return within_float64(xp, result, x)
