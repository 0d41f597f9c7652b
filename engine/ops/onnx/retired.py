"""What only old exports use: broadcasting as it was before opset 7, and the experimental operators of that time."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.arrays.device import storable
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, rounded, scaled
from nodewise.engine.ops.onnx import arithmetic, logic  # noqa: F401  They register the newer forms.
from nodewise.engine.ops.onnx.movement import ints
from nodewise.engine.ops.registry import OPERATORS, Result, op


def _register_one_way_broadcast(name: str) -> None:
    newer = OPERATORS["", name][0]

    @op(name, widen=newer.widen)
    def binary(xp: ArrayModule, a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None) -> object:
        # B's axes line up with A's from `axis` on. Without it they line up at the end, as they do today.
        if broadcast and axis is not None and b.size != 1:
            b = b.reshape(*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim))
        return newer.function(xp, a, b)


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor"):
    _register_one_way_broadcast(_name)


def _line(slope: float, x: Array, offset: Array) -> Result:
    return scaled(slope * x + offset, lambda: abs(slope * x) + abs(offset), 2 * ARITHMETIC)


@op("Affine")
def affine(xp: ArrayModule, x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Result:
    return _line(alpha, x, beta)


@op("ImageScaler")
def image_scaler(xp: ArrayModule, x: Array, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Result:
    return _line(scale, x, xp.asarray(bias or [0.0]).reshape(-1, *[1] * (x.ndim - 2)))


@op("Scale")
def scale_of(xp: ArrayModule, x: Array, *, scale: float = 1.0) -> Result:
    return rounded(scale * x, 2 * ARITHMETIC)  # The kernel rounds the scale too.


@op("ScaledTanh")
def scaled_tanh(xp: ArrayModule, x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Result:
    return rounded(alpha * xp.tanh(beta * x), LIBRARY + 2 * ARITHMETIC)


@op("ParametricSoftplus")
def parametric_softplus(xp: ArrayModule, x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Result:
    return kernels.softplus(xp, beta * x, alpha)


@op("Crop", widen=False)
def crop(xp: ArrayModule, x: Array, *, border: Sequence[int] = (0, 0, 0, 0), scale: Sequence[int] = ()) -> Array:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    y = x[:, :, top : top + height, left : left + width]
    if y.shape[2:] != (height, width):
        raise ValueError(f"a crop of {height} by {width} from row {top} and column {left} does not fit")
    return y


def _filled_shape(like: Array | None, shape: Sequence[int], input_as_shape: int, extra: Sequence[int]) -> list[int]:
    if like is None:
        return list(shape)
    return [*(map(int, ints(like)) if input_as_shape else like.shape), *extra]


@op("ConstantFill", widen=False)
def constant_fill(
    xp: ArrayModule,
    like: Array | None = None,
    *,
    value: float = 0.0,
    dtype: int = TensorProto.FLOAT,
    shape: Sequence[int] = (),
    input_as_shape: int = 0,
    extra_shape: Sequence[int] = (),
) -> Result:
    fill: HostArray = np.asarray(value).astype(tensor_dtype_to_np_dtype(dtype))
    sizes = _filled_shape(like, shape, input_as_shape, extra_shape)
    return Result(xp.broadcast_to(xp.asarray(storable(fill)), sizes), dtype=fill.dtype)


@op("GivenTensorFill", widen=False)
def given_tensor_fill(
    xp: ArrayModule,
    like: Array | None = None,
    *,
    values: Sequence[float],
    shape: Sequence[int] = (),
    input_as_shape: int = 0,
    extra_shape: Sequence[int] = (),
) -> Array:
    return xp.asarray(values, dtype=xp.float32).reshape(_filled_shape(like, shape, input_as_shape, extra_shape))
