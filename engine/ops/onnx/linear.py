"""Matrix products."""

from engine.device import Array, ArrayModule
from engine.errors import Unsupported
from engine.ops import kernels
from engine.ops.bounds import dot_bound
from engine.ops.registry import Result, op


def _require_fit(a: Array, b: Array) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"rows of {a.shape[-1]} cannot multiply columns of {b.shape[-2]}")


@op("MatMul")
def matmul(xp: ArrayModule, a: Array, b: Array) -> Result:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    _require_fit(left, right)
    added = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    return kernels.rearranged(kernels.matmul(xp, left, right), lambda y: xp.squeeze(y, axis=added))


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
    if a.dtype.kind != "f":
        raise Unsupported("The engine has no Gemm of integers.")
    a = xp.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a  # From opset 29, A may have any rank above zero.
    b = b.T if transB else b
    _require_fit(a, b)
    offset = 0.0 if c is None or beta == 0 else beta * c  # With beta = 0, even a NaN in C must not reach Y.
    y = alpha * xp.matmul(a, b) + offset

    def norms() -> Array:
        return abs(alpha) * kernels.norm(xp, a, -1) * kernels.norm(xp, b, 0)[0] + abs(offset)

    return Result(y, dot_bound(y, norms, a.shape[-1]))


@op("MatMulInteger", since=10)
def matmul_integer(
    xp: ArrayModule, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    # Products of 8-bit numbers add up exactly in float64, which has a fast matrix product where integers do not.
    a, b = a.astype(xp.float64), b.astype(xp.float64)
    if a_zero is not None:
        a = a - (a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero)
    if b_zero is not None:
        b = b - b_zero
    return matmul(xp, a, b).value.astype(xp.int64).astype(xp.int32)
