"""Conversion rules for convolution, pooling and unpooling."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from nodewise.engine.cntk.convert.builder import FLOAT64, Operand, Region, Value, rule
from nodewise.engine.cntk.ops import windows
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.ops.windows import OpenWindow
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ops.geometry import Window

GATHERED = "so the windows' cells are gathered first, which takes one copy of the input for each cell of the window"


def _placement(placed: Sequence[Window]) -> dict[str, Any]:
    """The ONNX attributes of these windows. Pads are always explicit, and never negative."""
    return {
        "kernel_shape": [w.kernel for w in placed],
        "strides": [w.stride for w in placed],
        "pads": [*(max(w.before, 0) for w in placed), *(max(w.after, 0) for w in placed)],
    }


def _skip_leading(region: Region, x: Value, placed: Sequence[Window]) -> Value:
    """Cut off the leading cells that CNTK's windows never read. Unread trailing cells need no cutting."""
    skipped = {axis - len(placed): -w.before for axis, w in enumerate(placed) if w.before < 0}
    if not skipped:
        return x
    return x.become(region.emit("Slice", x, list(skipped.values()), [x.shape[axis] for axis in skipped], list(skipped)))


def _drifts(window: Window) -> bool:
    return isinstance(window, OpenWindow) and window.drifts


def _drift(region: Region, size: str, window: Window) -> str:
    return region.emit("Div", region.emit("Mod", region.emit("Sub", size, 1), window.stride), 2)


def _cells(region: Region, size: str, w: Window) -> str:
    """[positions, kernel]: the cell that each element of the kernel meets. It may lie outside the data."""
    emit, taps = region.emit, [tap * w.dilation - w.before for tap in range(w.kernel)]
    last_start: Operand = (w.count - 1) * w.stride + 1
    if isinstance(w.size, Free):
        last_start = emit("Add", size, w.before + w.after - w.span + 1)
    cells = emit("Add", emit("Unsqueeze", emit("Range", 0, last_start, w.stride), [1]), taps)
    return emit("Add", cells, _drift(region, size, w)) if _drifts(w) else cells


def _cells_transposed(region: Region, count: str, w: Window) -> str:
    """[results, kernel]: the position that reaches each result with each element of the kernel, or -1."""
    emit, taps = region.emit, [w.before - tap * w.dilation for tap in range(w.kernel)]
    size: Operand = w.size
    if isinstance(w.size, Free):
        size = emit("Add", emit("Mul", count, w.stride), w.span - w.stride - w.before - w.after)
    starts = emit("Add", emit("Unsqueeze", region.count_to(size), [1]), taps)
    return emit("Where", emit("Equal", emit("Mod", starts, w.stride), 0), emit("Div", starts, w.stride), -1)


def _patches(region: Region, x: Value, placed: Sequence[Window], fill: float, transposed: bool = False) -> str:
    """Each of the last axes of `x` becomes two, [positions, kernel], with `fill` outside the data."""
    emit, first = region.emit, x.lead + len(x.shape) - len(placed)
    y = region.pad(x, [(0, 1)] * len(placed), region.constant(fill, x.dtype)).name
    for axis, window in reversed(list(enumerate(placed, first))):
        size = region.size(x, axis)
        cells = (_cells_transposed if transposed else _cells)(region, size, window)
        real = emit("And", emit("GreaterOrEqual", cells, 0), emit("Less", cells, size))
        y = emit("Gather", y, emit("Where", real, cells, size), axis=axis)
    return y


def _convolve_by_product(region: Region, x: Value, kernel: Value, layout: windows.Layout, transposed: bool) -> Value:
    region.costs.append(f"onnxruntime has no float64 convolution, {GATHERED}")
    placed, groups = layout.windows, layout.groups
    x = region.reshape(x, (groups, x.shape[0] // groups, *x.shape[1:]))
    kernel = region.reshape(kernel, (groups, kernel.shape[0] // groups, *kernel.shape[1:]))
    places, taps = string.ascii_lowercase[13:][: len(placed)], string.ascii_lowercase[19:][: len(placed)]
    pairs = "".join(place + tap for place, tap in zip(places, taps, strict=True))
    equation = f"bgc{pairs},g{'cm' if transposed else 'mc'}{taps}->bgm{places}"
    name = region.emit("Einsum", _patches(region, x, placed, 0, transposed), kernel, equation=equation)
    maps, sizes = kernel.shape[1 + transposed], [w.size if transposed else w.count for w in placed]
    return region.reshape(x.become(name, (groups, maps, *sizes)), (groups * maps, *sizes))


def _padded_as_it_runs(region: Region, x: Value, placed: Sequence[Window]) -> str:
    """Where the padding depends on a free size, no attribute can hold it."""
    pads = region.constant([0, 0, *(w.before for w in placed), 0, 0, *(w.after for w in placed)])
    for axis, window in enumerate(placed, 2):
        if _drifts(window):
            place = [int(index == axis) for index in range(2 * len(placed) + 4)]
            pads = region.emit("Sub", pads, region.emit("Mul", _drift(region, region.size(x, axis), window), place))
    return region.emit("Pad", x, pads)


@rule("Convolution")
def convolution(region: Region, w: Value, x: Value, **attributes: Any) -> Value:
    if w.lead:
        raise Unsupported("The converter has no convolution whose kernel differs from sample to sample.")
    layout = windows.convolution_layout(x.shape, w.shape, **attributes)
    placed, transposed = layout.windows, bool(attributes.get("transpose"))
    samples, kernel = region.as_batch(x, layout.sample), region.reshape(w, layout.kernel)
    settings = _placement(placed) | {"dilations": [window.dilation for window in placed]}
    if x.dtype == FLOAT64:
        y = _convolve_by_product(region, samples, kernel, layout, transposed)
    elif transposed:
        name = region.emit("ConvTranspose", samples, kernel, **settings)
        reached = [w.size + min(w.before, 0) + min(w.after, 0) for w in placed]
        y = samples.become(name, (layout.kernel[1], *reached))
        y = region.pad(y, [(max(-w.before, 0), max(-w.after, 0)) for w in placed])
    else:
        if any(map(_drifts, placed)):
            operand, settings["pads"] = _padded_as_it_runs(region, samples, placed), [0] * 2 * len(placed)
        else:
            operand = _skip_leading(region, samples, placed).name
        name = region.emit("Conv", operand, kernel, group=layout.groups, **settings)
        y = samples.become(name, (layout.kernel[0], *(window.count for window in placed)))
    return region.from_batch(y, x, layout.result)


def _suits_onnxruntime(placed: Sequence[Window]) -> bool:
    return len(placed) <= 3 and not any(max(w.before, w.after) >= w.kernel or _drifts(w) for w in placed)


def _pool_by_reduction(region: Region, x: Value, placed: Sequence[Window], maximum: bool, whole: bool) -> str:
    region.costs.append(f"onnxruntime has no pooling of this type and geometry, {GATHERED}")
    taps = range(-1, -2 * len(placed), -2)
    if maximum:
        return region.reduce("ReduceMax", _patches(region, x, placed, -math.inf), taps)
    divisor = region.constant(math.prod(window.kernel for window in placed), x.dtype)
    if not whole:
        sizes = x.shape[1:]
        ones = region.emit("Expand", region.constant(1, x.dtype), region.shape_of(Value("", 0, (), x.dtype), sizes, x))
        divisor = region.reduce("ReduceSum", _patches(region, Value(ones, 0, sizes, x.dtype), placed, 0), taps)
    return region.emit("Div", region.reduce("ReduceSum", _patches(region, x, placed, 0), taps), divisor)


@rule("Pooling")
def pooling(region: Region, x: Value, *, poolingType: int, includePad: bool = False, **attributes: Any) -> Value:
    maximum = poolingType == windows.MAX_POOLING
    if min(attributes["poolingWindowShape"], default=0) <= 0 and any(isinstance(size, Free) for size in x.shape):
        name = region.reduce("ReduceMax" if maximum else "ReduceMean", x, range(1 - len(x.shape), 0), keep=True)
        return x.become(name, (x.shape[0], *[1] * (len(x.shape) - 1)))
    layout = windows.pooling_layout(x.shape, **attributes)
    placed, samples = layout.windows, region.as_batch(x, layout.sample)
    if not _suits_onnxruntime(placed) or (x.dtype == FLOAT64 and not maximum):
        name = _pool_by_reduction(region, samples, placed, maximum, includePad)
    elif maximum:
        name = region.emit("MaxPool", _skip_leading(region, samples, placed), **_placement(placed))
    else:
        operand = _skip_leading(region, samples, placed)
        name = region.emit("AveragePool", operand, count_include_pad=int(includePad), **_placement(placed))
    return region.from_batch(samples.become(name, (layout.sample[0], *(w.count for w in placed))), x, layout.result)


@rule("Unpooling")
def unpooling(
    region: Region, pooled: Value, x: Value, *, unpoolingWindowShape: Shape, poolingType: int = 0, **attributes: Any
) -> Value:
    emit, layout = region.emit, windows.pooling_layout(x.shape, poolingWindowShape=unpoolingWindowShape, **attributes)
    placed = layout.windows
    if len(placed) > 3 or any(map(_drifts, placed)):
        raise Unsupported("The converter has no unpooling over windows for which MaxPool gives no indices.")
    ends = [(window.before, window.after) for window in placed]
    padded = region.pad(region.as_batch(x, layout.sample), ends, region.constant(-math.inf, x.dtype))
    _, winners = region.emit_all("MaxPool", 2, padded, **_placement(placed) | {"pads": [0] * 2 * len(placed)})
    cells, values = emit("Reshape", winners, [-1]), emit("Reshape", pooled, [-1])
    size = emit("Unsqueeze", emit("Size", padded), [0])
    if all(window.stride >= window.kernel for window in placed):
        y = emit("ScatterElements", emit("Expand", region.constant(0, x.dtype), size), cells, values)
    else:  # Where windows share a cell the last one wins, an order that MaxUnpool does not promise.
        region.require_opset(18)
        numbers = emit("Add", region.count_to(emit("Size", pooled)), 1)
        last = emit("ScatterElements", emit("Expand", 0, size), cells, numbers, reduction="max")
        y = emit("Gather", emit("Concat", region.constant(np.zeros(1), x.dtype), values, axis=0), last)
    spread = padded.become(emit("Reshape", y, emit("Shape", padded)))
    return x.become(
        emit("Reshape", region.pad(spread, [(-before, -after) for before, after in ends]), emit("Shape", x))
    )
