"""CNTK's convolution and pooling attributes, read into the shared geometry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nodewise.engine.cntk.ops.sizes import Free, agree
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ops import geometry
from nodewise.engine.ops.geometry import Window

Item = TypeVar("Item")

MAX_POOLING = 0


@dataclass(frozen=True)
class OpenWindow(Window):
    """A window over an axis of free size, with the most padding that any size needs."""

    upper: int = 0
    # Automatic padding moves the first position on by (size - 1) % stride // 2 cells.
    drifts: bool = False

    @property
    def after(self) -> int:
        return self.upper


@dataclass(frozen=True)
class Layout:
    """A sample as a window sees it, [channels, *sizes], and the static shape of the result."""

    sample: Shape
    windows: list[Window]
    result: Shape
    kernel: Shape = ()
    groups: int = 1


def _per_axis(values: Sequence[Item], rank: int) -> list[Item]:
    """A short list repeats its last stored entry, which is its first in NumPy order."""
    return [*[values[0]] * (rank - len(values)), *values[max(len(values) - rank, 0) :]]


@dataclass(frozen=True)
class Sliding:
    """The attributes that convolution and pooling share."""

    strides: Shape
    automatic: Sequence[bool]
    lower: Shape
    upper: Shape
    dilation: Shape = (1,)
    ceil: bool = False

    def _axes(self, kernel: Shape) -> list[tuple[int, int, int, bool, int, int]]:
        rank = len(kernel)
        strides, dilation, lower, upper = (
            _per_axis(values, rank) for values in (self.strides, self.dilation, self.lower, self.upper)
        )
        return list(zip(kernel, strides, dilation, _per_axis(self.automatic, rank), lower, upper, strict=True))

    def windows(self, sizes: Shape, kernel: Shape) -> list[Window]:
        return [self._window(size, *axis) for size, axis in zip(sizes, self._axes(kernel), strict=True)]

    def _window(
        self, size: int, taps: int, stride: int, dilation: int, automatic: bool, lower: int, upper: int
    ) -> Window:
        if isinstance(size, Free):
            spare = geometry.span_of(taps, dilation) - 1
            before, after = (spare // 2, spare - spare // 2) if automatic else (lower, upper + self.ceil * (stride - 1))
            count = size if (stride, before + after) == (1, spare) else Free()
            return OpenWindow(size, taps, stride, dilation, before, count, after, automatic and stride > 2)
        if automatic:
            return geometry.centred(size, taps, stride, dilation)
        return geometry.padded(size, taps, stride, dilation, lower, upper, self.ceil)

    def smallest_input(self, counts: Shape, kernel: Shape) -> Shape:
        """The sizes that a transposed convolution gives when it has no output shape."""
        return tuple(
            (count - 1) * stride + (1 if automatic else geometry.span_of(taps, dilation) - lower - upper)
            for count, (taps, stride, dilation, automatic, lower, upper) in zip(counts, self._axes(kernel), strict=True)
        )


def pooling_layout(
    shape: Shape,
    *,
    poolingWindowShape: Shape,
    strides: Shape,
    autoPadding: Sequence[bool],
    lowerPad: Shape = (0,),
    upperPad: Shape = (0,),
    ceilOutDim: bool = False,
) -> Layout:
    # An unknown window covers every axis but the channels.
    window = poolingWindowShape if min(poolingWindowShape, default=0) > 0 else shape[1:]
    sliding = Sliding(strides, autoPadding, lowerPad, upperPad, ceil=ceilOutDim)
    windows = sliding.windows(shape[len(shape) - len(window) :], window)
    while (
        len(windows) > 1
        and windows[0].kernel == 1
        and (windows[0].stride, windows[0].before, windows[0].after) == (1, 0, 0)
    ):
        windows.pop(0)
    channels, sizes = shape[: len(shape) - len(windows)], shape[len(shape) - len(windows) :]
    return Layout((math.prod(channels), *sizes), windows, (*channels, *(w.count for w in windows)))


def _split_weights(shape: Shape, weights: Shape) -> tuple[int, Shape]:
    """The number of maps, whose axis may be missing, and the extent of one kernel along every axis of the input."""
    if len(weights) < len(shape):
        raise ValueError(f"the weights {list(weights)} have fewer axes than the input {list(shape)}")
    return math.prod(weights[: len(weights) - len(shape)]), weights[len(weights) - len(shape) :]


def _forward(shape: Shape, weights: Shape, sliding: Sliding, groups: int, sharing: Sequence[bool]) -> Layout:
    maps, kernel = _split_weights(shape, weights)
    windows = sliding.windows((shape[0] // groups, *shape[1:]), kernel)
    if any(w.count > 1 and not shared for w, shared in zip(windows, _per_axis(sharing, len(shape)), strict=True)):
        raise Unsupported("The engine has no CNTK convolution whose kernels differ from place to place.")
    first, counts = windows[0], [window.count for window in windows]
    if len(shape) > 1 and (first.count, first.before, first.after, first.dilation) == (1, 0, 0, 1):
        return Layout(shape, windows[1:], (maps, *counts[1:]), (maps, *kernel), groups)
    if groups > 1:
        raise Unsupported("The engine has no grouped CNTK convolution that slides along its channels.")
    # To CNTK the channels are an axis like any other. This kernel slides along it, and the maps are stacked there.
    return Layout((1, *shape), windows, (maps * counts[0], *counts[1:]), (maps, 1, *kernel))


def _transposed(shape: Shape, weights: Shape, sliding: Sliding, output: Shape) -> Layout:
    channels, kernel = _split_weights(shape, weights)
    if not agree(channels, shape[0]):
        raise Unsupported("The engine has no transposed CNTK convolution that slides along its channels.")
    sizes = output[1:] if len(output) == len(shape) else sliding.smallest_input(shape[1:], kernel[1:])
    windows = sliding.windows(sizes, kernel[1:])
    if not all(agree(window.count, size) for window, size in zip(windows, shape[1:], strict=True)):
        raise ValueError(f"convolving the output shape {list(sizes)} does not lead back to {list(shape[1:])}")
    return Layout(shape, windows, (kernel[0], *sizes), (channels, *kernel))


def convolution_layout(
    shape: Shape,
    weights: Shape,
    *,
    strides: Shape,
    autoPadding: Sequence[bool],
    sharing: Sequence[bool] = (True,),
    lowerPad: Shape = (0,),
    upperPad: Shape = (0,),
    dilation: Shape = (1,),
    groups: int = 1,
    transpose: bool = False,
    outputShape: Shape = (),
    kernelShape: Shape = (),
    sequential: bool = False,
) -> Layout:
    if sequential:
        raise Unsupported("The engine has no CNTK convolution along the sequence axis.")
    sliding = Sliding(strides, autoPadding, lowerPad, upperPad, dilation)
    if not transpose:
        return _forward(shape, weights, sliding, groups, sharing)
    if groups > 1 or not all(sharing):
        raise Unsupported("The engine has no transposed CNTK convolution with groups or unshared kernels.")
    return _transposed(shape, weights, sliding, outputShape)


def sequence_growth(shape: Shape, weights: Shape, **attributes: Any) -> tuple[int, int]:
    """A convolution along the sequence turns n steps into (n + extra) // stride. Time follows the channels."""
    sample = (*shape[:1], Free(), *shape[1:])
    attributes["sequential"] = False
    layout = convolution_layout(sample, weights, **attributes)
    window = layout.windows[-max(len(shape), 1)]
    return window.before + window.after - window.span + window.stride, window.stride
