"""Convolution and pooling: ONNX's attributes, read into the shared geometry."""

import math
from collections.abc import Sequence
from dataclasses import replace

from engine.device import Array, ArrayModule
from engine.ops import geometry, kernels, sliding
from engine.ops.bounds import unless_nan
from engine.ops.geometry import Window
from engine.ops.registry import Latitude, Result, op

Ints = Sequence[int]


def _per_axis(rank: int, strides: Ints, dilations: Ints, pads: Ints) -> list[tuple[int, int, int, int]]:
    """Stride, dilation, padding before and padding after, for each spatial axis."""
    pads = pads or [0] * 2 * rank
    return list(zip(strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:], strict=True))


def _windows(
    x: Array, kernel: Ints, auto_pad: str, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int = 0
) -> list[Window]:
    if x.ndim != len(kernel) + 2:
        raise ValueError(f"a kernel with {len(kernel)} spatial axes needs an input of rank {len(kernel) + 2}")
    windows = []
    settings = _per_axis(len(kernel), strides, dilations, pads)
    for size, taps, (stride, dilation, before, after) in zip(x.shape[2:], kernel, settings, strict=True):
        if auto_pad.startswith("SAME"):
            window = geometry.same(size, taps, stride, dilation, upper=auto_pad == "SAME_UPPER")
        elif auto_pad == "VALID":
            window = geometry.padded(size, taps, stride, dilation, 0, 0)
        else:
            window = geometry.padded(size, taps, stride, dilation, before, after, ceil=bool(ceil_mode))
            if ceil_mode and (window.count - 1) * stride >= before + size:  # It would start in the end padding.
                window = replace(window, count=window.count - 1)
        windows.append(window)
    return windows


@op("Conv")
def conv(
    xp: ArrayModule,
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    return sliding.convolve(xp, x, w, b, _windows(x, w.shape[2:], auto_pad, strides, dilations, pads), group)


@op("ConvTranspose")
def conv_transpose(
    xp: ArrayModule,
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    rank = w.ndim - 2
    windows = []
    for axis, (stride, dilation, before, after) in enumerate(_per_axis(rank, strides, dilations, pads)):
        count, taps = x.shape[2 + axis], w.shape[2 + axis]
        full = (count - 1) * stride + geometry.span_of(taps, dilation) + (output_padding[axis] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else count * stride  # Some exporters list N and C too.
            padding = max(full - size, 0)
            before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        else:
            size = full - before - after
        windows.append(Window(size, taps, stride, dilation, before, count))
    return sliding.convolve_transposed(xp, x, w, b, windows, group)


@op("MaxPool", widen=False)
def max_pool(
    xp: ArrayModule,
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Result:
    windows = _windows(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    y = sliding.max_pool(xp, x, windows)
    reason = "A window holds NaN or only padding, and the specification does not define its maximum."
    return Result(y, latitude=lambda: Latitude((y != y) | (sliding.cells_inside(xp, windows) == 0), reason))


@op("AveragePool")
def average_pool(
    xp: ArrayModule,
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    windows = _windows(x, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    if not count_include_pad:
        cells = sliding.cells_inside(xp, windows)
        reason = "A window holds only padding, and the specification does not define its average."
        return replace(sliding.average_pool(xp, x, windows, cells), latitude=lambda: Latitude(cells == 0, reason))
    afters = (pads[len(windows) :] or [0] * len(windows)) if auto_pad == "NOTSET" else [w.after for w in windows]
    padded = [replace(w, size=w.before + w.size + max(n, 0), before=0) for w, n in zip(windows, afters, strict=True)]
    cells, whole = sliding.cells_inside(xp, padded), math.prod(kernel_shape)
    result = sliding.average_pool(xp, x, windows, cells)
    # ONNX's own conformance cases go both ways.
    reason = "ceil_mode makes a window overhang the padding, and the specification does not say whether that counts."
    return replace(result, latitude=lambda: Latitude(cells < whole, reason, result.value * cells / whole))


@op("GlobalAveragePool")
def global_average_pool(xp: ArrayModule, x: Array) -> Result:
    axes = tuple(range(2, x.ndim))
    return kernels.total(xp, x, axes, keepdims=True, divisor=kernels.extent(x, axes))


@op("GlobalMaxPool", widen=False)
def global_max_pool(xp: ArrayModule, x: Array) -> Result:
    return unless_nan(xp, x.max(axis=tuple(range(2, x.ndim)), keepdims=True), "the maximum")
