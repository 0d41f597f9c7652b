"""Operators built on a sliding window that are neither a plain convolution nor a plain pooling."""

import math
from dataclasses import replace

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import geometry, sliding
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, summed
from nodewise.engine.ops.onnx.scattering import scatter_elements
from nodewise.engine.ops.onnx.windows import Ints, read_windows
from nodewise.engine.ops.registry import Latitude, Result, op


@op("MaxUnpool", since=9, widen=False)
def max_unpool(
    xp: ArrayModule,
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    rank = len(kernel_shape)
    if output_shape is None:
        pads = pads or [0] * 2 * rank
        axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, pads[:rank], pads[rank:], strict=True)
        shape = [*x.shape[:2], *((n - 1) * stride + taps - before - after for n, taps, stride, before, after in axes)]
    else:
        shape = output_shape.tolist()
    if indices.shape != x.shape or (indices < 0).any():
        raise ValueError("each value needs one index, which is not negative")
    flat = scatter_elements(xp, xp.zeros(math.prod(shape), x.dtype), indices.ravel(), x.ravel())

    def unflattened(latitude: Latitude) -> Latitude:
        accept = latitude.accept
        assert accept is not None
        return replace(latitude, where=latitude.where.reshape(shape), accept=lambda got: accept(got).reshape(shape))

    def latitudes() -> list[Latitude]:
        # Windows that overlap name one cell several times, as a rule with one value.
        return [] if (flat.value[indices] == x).all() else [unflattened(one) for one in flat.latitudes()]

    return Result(flat.value.reshape(shape), latitude=latitudes)


@op("Col2Im", since=18)
def col2im(
    xp: ArrayModule,
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    block = block_shape.tolist()
    taps = math.prod(block)
    leading = len(x), x.shape[1] // taps
    windows = read_windows([*leading, *image_shape.tolist()], block, "NOTSET", strides, dilations, pads)

    def folded(values: Array) -> Array:
        shares = values.reshape(*leading, taps, *(window.count for window in windows))
        return sliding.overlap_add(xp, leading, (shares[:, :, tap] for tap in range(taps)), windows, x.dtype)

    return summed(folded(x), lambda: folded(abs(x)), taps)


@op("LRN")
def lrn(
    xp: ArrayModule, x: Array, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0
) -> Result:
    window = geometry.padded(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2)
    energy = alpha / size * xp.moveaxis(sliding.window_sums(xp, xp.moveaxis(x * x, 1, -1), [window]), -1, 1)
    base = bias + energy
    y = x / base**beta

    def bound(p: Precision) -> Array:
        # Kernels slide one running sum along the channels, so it keeps two roundings from every earlier window.
        ahead = xp.minimum(xp.arange(x.shape[1]) + size // 2, x.shape[1] - 1)
        terms = abs(bias) + abs(energy)
        error = p.sum_unit * ((size + QUOTIENT) * terms + ARITHMETIC * xp.cumsum(terms, axis=1)) + size * p.sum_floor
        power = p.unit * (LIBRARY + ARITHMETIC * abs(beta * xp.log(abs(base))))
        # Once that error nears the sum itself, the power is no longer linear in it.
        share = xp.minimum(error / abs(base), 1.0)
        relative = xp.where(share < 1, power + xp.expm1(-abs(beta) * xp.log1p(-share)), math.inf)
        # The power can underflow before it is multiplied by x, and a square that overflows stays in the running sum.
        rounding = xp.where(y == 0, 0.0, abs(y) * relative) + abs(x) * p.sum_floor
        return xp.where(xp.cumsum(x * x, axis=1)[:, ahead] < p.sum_largest / max(abs(alpha), 1), rounding, math.inf)

    return Result(y, bound)
