"""Operators that make a tensor, or choose its type: constants, ranges, casts and random draws."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from engine.device import Array, ArrayModule, storable
from engine.errors import Unsupported
from engine.graph import DType, HostArray
from engine.ops.bounds import ARITHMETIC, scaled
from engine.ops.registry import Call, Latitude, Result, op
from engine.precision import is_float

# A normal draw lies farther out than this once in 10^23.
NORMAL_REACH = 10


@op("Constant")
def constant(
    xp: ArrayModule,
    *,
    value: HostArray | None = None,
    sparse_value: HostArray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Result:
    forms = {None: (value, sparse_value), "float32": (value_float, value_floats), "int64": (value_int, value_ints)}
    (array,) = (np.asarray(given, dtype) for dtype, pair in forms.items() for given in pair if given is not None)
    return Result(xp.asarray(storable(array)), dtype=array.dtype)


@op("ConstantOfShape", since=9)
def constant_of_shape(xp: ArrayModule, shape: Array, *, value: HostArray | None = None) -> Result:
    fill = np.zeros(1, np.float32) if value is None else value
    held = storable(fill)
    return Result(xp.full(shape.tolist(), held.item(), dtype=held.dtype), dtype=fill.dtype)


@op("Range", since=11)
def range_of(xp: ArrayModule, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Result:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if start.dtype.kind == "f" else -((first - last) // step)
    steps = xp.arange(max(count, 0), dtype=start.dtype)
    y = first + steps * step
    # A kernel may add `delta` again and again, rounding each time.
    return scaled(y, lambda: (steps + 1) * xp.maximum(abs(y), abs(first)), ARITHMETIC)


def _cast(xp: ArrayModule, x: Array, target: DType, call: Call) -> Result:
    if target.type in (np.float16, np.float32, np.float64):
        wide = x.astype(xp.float64)
        # Only the nearest number will do. The 1% is for a kernel that goes through float32 and rounds twice.
        return Result(wide if call.ideal else x.astype(target), lambda p: 1.01 * p.unit * abs(wide), target)
    if is_float(target) or target.kind not in "biu":
        raise Unsupported(f"The engine has no cast to {'string' if target.kind == 'O' else target.name}.")
    if target.kind == "b" or x.dtype.kind != "f":
        return Result(x.astype(target))
    whole, limits = xp.trunc(x), np.iinfo(target)
    held = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    reason = f"A value does not fit {target.name}, and the specification leaves such a cast undefined."
    return Result(xp.where(held, whole, 0.0).astype(target), latitude=lambda: Latitude(~held, reason))


@op("Cast", since=6)
def cast(xp: ArrayModule, x: Array, *, to: int, saturate: int = 1, round_mode: str = "up", call: Call) -> Result:
    # `saturate` and `round_mode` concern only the 8-bit float targets.
    return _cast(xp, x, tensor_dtype_to_np_dtype(to), call)


@op("CastLike", since=15)
def cast_like(
    xp: ArrayModule, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up", call: Call
) -> Result:
    assert call.types[1] is not None
    return _cast(xp, x, call.types[1], call)


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


@op("RandomUniform")
def random_uniform(
    xp: ArrayModule,
    *,
    shape: Sequence[int],
    dtype: int | None = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Result:
    draw = xp.asarray(_generator(seed).uniform(low, high, shape))
    return Result(draw, dtype=tensor_dtype_to_np_dtype(dtype) if dtype else None, support=(low, high))


@op("RandomNormal")
def random_normal(
    xp: ArrayModule,
    *,
    shape: Sequence[int],
    dtype: int | None = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Result:
    draw = xp.asarray(_generator(seed).normal(mean, abs(scale), shape))
    support = (mean - NORMAL_REACH * abs(scale), mean + NORMAL_REACH * abs(scale))
    return Result(draw, dtype=tensor_dtype_to_np_dtype(dtype) if dtype else None, support=support)


@op("RandomUniformLike", widen=False)
def random_uniform_like(
    xp: ArrayModule, x: Array, *, dtype: int | None = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Result:
    return random_uniform(xp, shape=x.shape, dtype=dtype, low=low, high=high, seed=seed)


@op("RandomNormalLike", widen=False)
def random_normal_like(
    xp: ArrayModule, x: Array, *, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Result:
    return random_normal(xp, shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed)
