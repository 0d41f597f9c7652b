"""Convolution and pooling: ONNX's attributes, read into the shared geometry."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fast_convolution, geometry, kernels, sliding
from nodewise.engine.ops.bounds import LIBRARY, QUOTIENT, unless_nan
from nodewise.engine.ops.geometry import Window
from nodewise.engine.ops.readings import either, or_else
from nodewise.engine.ops.registry import Call, Latitude, Result, op

Ints = Sequence[int]

NO_MAXIMUM = "A window holds NaN or only padding, and the specification does not define its maximum."


def _per_axis(rank: int, strides: Ints, dilations: Ints, pads: Ints) -> list[tuple[int, int, int, int]]:
    """Stride, dilation, padding before and padding after, for each spatial axis."""
    pads = pads or [0] * 2 * rank
    return list(zip(strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:], strict=True))


def read_windows(
    shape: Ints, kernel: Ints, auto_pad: str, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int = 0
) -> list[Window]:
    if len(shape) != len(kernel) + 2:
        raise ValueError(f"a kernel with {len(kernel)} spatial axes needs an input of rank {len(kernel) + 2}")
    windows = []
    settings = _per_axis(len(kernel), strides, dilations, pads)
    for size, taps, (stride, dilation, before, after) in zip(shape[2:], kernel, settings, strict=True):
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
    windows = read_windows(x.shape, w.shape[2:], auto_pad, strides, dilations, pads)
    return fast_convolution.allowed(xp, sliding.convolve(xp, x, w, b, windows, group), x, w, b, windows, group)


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
    call: Call | None = None,
) -> Result:
    rank = w.ndim - 2

    def placed(cut_last: bool, negative: bool = True) -> list[Window]:
        windows = []
        for axis, (stride, dilation, before, after) in enumerate(_per_axis(rank, strides, dilations, pads)):
            count, taps, extra = x.shape[2 + axis], w.shape[2 + axis], output_padding[axis] if output_padding else 0
            full = (count - 1) * stride + geometry.span_of(taps, dilation) + extra
            if output_shape or auto_pad.startswith("SAME"):
                size = output_shape[axis - rank] if output_shape else count * stride  # Some exporters list N and C too.
                padding = full - size if negative else max(full - size, 0)
                before = padding // 2 if cut_last else padding - padding // 2
            else:
                size = full - before - after
            windows.append(Window(size, taps, stride, dilation, before, count))
        return windows

    # Before opset 11 the equations cut an odd cell of padding from the other end, against the text on auto_pad.
    old = call is not None and call.node.opset < 11
    cut_last = auto_pad == "SAME_UPPER" or (old and auto_pad != "SAME_LOWER")
    # An output longer than the windows reach makes the equations' padding negative. Kernels add all of it at the end.
    ways = [placed(cut_last), placed(cut_last, negative=False), *([placed(not cut_last)] if old else [])]
    distinct = [windows for index, windows in enumerate(ways) if windows not in ways[:index]]
    results = [
        fast_convolution.allowed(xp, sliding.convolve_transposed(xp, x, w, b, at, group), x, w, b, at, group, True)
        for at in distinct
    ]
    reason = "The specification does not settle which end of the output an odd or a negative padding belongs to."
    return either(xp, results, reason) if len(results) > 1 else results[0]


def _either_start(
    xp: ArrayModule, pool: Callable[[Sequence[Window]], Result], windows: Sequence[Window], auto_pad: str
) -> Result:
    if not auto_pad.startswith("SAME"):
        return pool(windows)
    skipping = [geometry.skipping(window, auto_pad == "SAME_UPPER") for window in windows]
    reason = "The stride is so wide that the formula for padding gives a negative amount, which may or may not be cut."
    return pool(windows) if skipping == windows else or_else(xp, pool(windows), pool(skipping), reason)


def max_pool(xp: ArrayModule, x: Array, **attributes: Any) -> Result:
    return max_pool_with_places(xp, x, **attributes)[0]


@op("MaxPool", widen=False)
def max_pool_with_places(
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
    call: Call | None = None,
) -> list[Result]:
    windows = read_windows(x.shape, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    pools: list[Callable[[Sequence[Window]], Result]] = [functools.partial(_maxima, xp, x)]
    if call is not None and any(call.node.outputs[1:]):
        pools.append(functools.partial(_places, xp, x, bool(storage_order)))
    return [_either_start(xp, pool, windows, auto_pad) for pool in pools]


def _maxima(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Result:
    y = sliding.max_pool(xp, x, windows)
    return Result(y, latitude=lambda: Latitude((y != y) | (sliding.cells_inside(xp, windows) == 0), NO_MAXIMUM))


def _places(xp: ArrayModule, x: Array, by_column: bool, windows: Sequence[Window]) -> Result:
    """Where in the flattened `x` each maximum lies. The storage order concerns only the spatial axes."""
    cells = xp.arange(x.size, dtype=xp.int64).reshape(*x.shape[:2], *x.shape[2:][:: -1 if by_column else 1])
    cells = cells.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if by_column else cells
    maxima = functools.partial(sliding.maxima, xp, x, sliding.max_pool(xp, x, windows), cells, windows)
    first = functools.reduce(lambda found, other: xp.where(found < 0, other, found), maxima())

    def accept(outputs: Sequence[Array]) -> Array:
        return functools.reduce(lambda kept, c: xp.where((c == outputs[1]) & (c >= 0), c, kept), maxima(), first)

    def latitudes() -> list[Latitude]:
        tied = functools.reduce(xp.logical_or, ((other >= 0) & (other != first) for other in maxima()))
        reason = "Several cells of a window hold its maximum, and the specification does not say which one is named."
        return [Latitude(tied, reason, accept=accept), Latitude(first < 0, NO_MAXIMUM)]

    return Result(first, dtype=np.dtype(np.int64), latitude=latitudes)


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
    windows = read_windows(x.shape, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    if not count_include_pad:
        return _either_start(xp, functools.partial(_average_of_data, xp, x), windows, auto_pad)
    afters = (pads[len(windows) :] or [0] * len(windows)) if auto_pad == "NOTSET" else [w.after for w in windows]
    return _either_start(xp, functools.partial(_average_with_padding, xp, x, afters), windows, auto_pad)


def _average_of_data(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Result:
    cells = sliding.cells_inside(xp, windows)
    reason = "A window holds only padding, and the specification does not define its average."
    return replace(sliding.average_pool(xp, x, windows, cells), latitude=lambda: Latitude(cells == 0, reason))


def _average_with_padding(xp: ArrayModule, x: Array, afters: Ints, windows: Sequence[Window]) -> Result:
    padded = [replace(w, size=w.before + w.size + max(n, 0), before=0) for w, n in zip(windows, afters, strict=True)]
    cells, whole = sliding.cells_inside(xp, padded), math.prod(window.kernel for window in windows)
    result = sliding.average_pool(xp, x, windows, cells)
    # ONNX's own test data count the overhang. PyTorch and onnxruntime do not.
    reason = "ceil_mode makes a window overhang the padding, and the specification does not say whether that counts."
    return replace(result, latitude=lambda: Latitude(cells < whole, reason, result.value * cells / whole))


@op("GlobalAveragePool")
def global_average_pool(xp: ArrayModule, x: Array) -> Result:
    axes = tuple(range(2, x.ndim))
    return kernels.total(xp, x, axes, keepdims=True, divisor=kernels.extent(x, axes))


@op("GlobalMaxPool", widen=False)
def global_max_pool(xp: ArrayModule, x: Array) -> Result:
    return unless_nan(xp, x.max(axis=tuple(range(2, x.ndim)), keepdims=True), "the maximum")


def _root(xp: ArrayModule, total: Array, p: float, count: int) -> Result:
    """The p-norm, from the sum of `count` powers."""
    y = total ** (1 / p)

    def bound(precision: Precision) -> Array:
        # Each power errs in proportion to its logarithm, as does the root through its rounded exponent.
        depth = abs(xp.log(xp.where(y > 0, y, 1.0)))
        relative = (count + LIBRARY) / p * precision.sum_unit + precision.unit * (LIBRARY + QUOTIENT * depth)
        # The powers can underflow or overflow where their root does not.
        underflow = (total + count * precision.sum_floor) ** (1 / p) - y
        return xp.where(total < precision.sum_largest, relative * y + underflow, math.inf)

    return Result(y, bound)


@op("LpPool")
def lp_pool(
    xp: ArrayModule,
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    windows = read_windows(x.shape, kernel_shape, auto_pad, strides, dilations, pads, ceil_mode)
    powers, count = abs(x) ** p, math.prod(kernel_shape)
    return _either_start(xp, lambda at: _root(xp, sliding.window_sums(xp, powers, at), p, count), windows, auto_pad)


@op("GlobalLpPool")
def global_lp_pool(xp: ArrayModule, x: Array, *, p: float = 2) -> Result:
    axes = tuple(range(2, x.ndim))
    return _root(xp, (abs(x) ** p).sum(axis=axes, keepdims=True), p, kernels.extent(x, axes))
