"""Operators that make a tensor: constants, ranges and random draws."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.arrays.device import storable, storage_type
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import STRING, Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, scaled
from nodewise.engine.ops.registry import Call, Latitude, Result, op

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
    value_string: str | None = None,
    value_strings: Sequence[bytes] | None = None,
) -> Result:
    texts = value_string if value_strings is None else [text.decode(errors="replace") for text in value_strings]
    value = value if texts is None else np.array(texts, STRING)
    forms = {None: (value, sparse_value), "float32": (value_float, value_floats), "int64": (value_int, value_ints)}
    (array,) = (np.asarray(given, dtype) for dtype, pair in forms.items() for given in pair if given is not None)
    return Result(storable(array), dtype=array.dtype)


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


@op("Bernoulli", since=15)
def bernoulli(xp: ArrayModule, p: Array, *, dtype: int | None = None, seed: float | None = None, call: Call) -> Result:
    target = tensor_dtype_to_np_dtype(dtype) if dtype else call.types[0]
    assert target is not None
    ones, held = xp.asarray(_generator(seed).random(p.shape)) < p, storage_type(target)
    either = Latitude((p != 0) & (p != 1), "Both are possible draws.", (~ones).astype(held))
    return Result(ones.astype(held), dtype=target, latitude=lambda: either, support=(0, 1))


@op("Multinomial", since=7, host=True)
def multinomial(
    xp: ArrayModule, x: HostArray, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Result:
    """`x` has each class's log-probability, up to a constant."""
    batch, classes = x.shape
    shares = np.exp(x - x.max(axis=1, keepdims=True)).cumsum(axis=1)
    draws = _generator(seed).random((batch, sample_size)) * shares[:, -1:]
    chosen = np.array([np.searchsorted(*row, side="right") for row in zip(shares, draws, strict=True)], np.int64)
    y = np.minimum(chosen, classes - 1).reshape(draws.shape).astype(tensor_dtype_to_np_dtype(dtype))

    def accept(outputs: Sequence[Array]) -> Array:
        inside = np.clip(outputs[0], 0, classes - 1)
        # A row whose largest value is not finite gives no probabilities.
        possible = (np.take_along_axis(x, inside, axis=1) > -math.inf) | np.isnan(shares[:, -1:])
        return np.where(possible, inside, y)

    any_class = Latitude(np.asarray(True), "Any class with a probability above zero may be drawn.", accept=accept)
    return Result(y, latitude=lambda: any_class, support=(0, classes - 1))
