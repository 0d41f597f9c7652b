"""Rules for v1's convolution and pooling, in both image layouts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from nodewise.engine.cntk.v1.builder import FREE, PYTHON_UID, Builder, Value, padded, rule
from nodewise.engine.cntk.v1.fields import AVERAGE_POOLING, CHW, MAX_POOLING, Geometry
from nodewise.engine.cntk.v1.stream import Damage
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import Shape
from nodewise.engine.ops import geometry as placement

Item = TypeVar("Item")

MAX_UNSHARED_KERNEL = 4096
V2_POOLING = {MAX_POOLING: 0, AVERAGE_POOLING: 1}


def _extended(values: Sequence[Item], rank: int, rest: Sequence[Item]) -> tuple[Item, ...]:
    """The last entry repeats over the kernel's `rank` axes, and `rest` fills in the input's other axes."""
    if not values or len(values) > len(rest):
        raise Damage(f"it has {len(values)} settings for {len(rest)} axes")
    spread = (*values, *[values[-1]] * (rank - len(values)))
    return (*spread, *rest[len(spread) :])


def _complete(g: Geometry, beyond: Shape) -> Geometry:
    """Every list at the input's rank. `beyond` is the kernel, and the stride, along axes that it does not name."""
    rank, none = len(g.kernel), (0,) * len(beyond)
    if FREE in beyond:
        raise Unsupported("one of its sizes is the length of a sequence")
    g = replace(
        g,
        kernel=_extended(g.kernel, rank, beyond),
        strides=_extended(g.strides, rank, beyond),
        sharing=_extended(g.sharing, rank, (True,) * len(beyond)),
        automatic=_extended(g.automatic, rank, (False,) * len(beyond)),
        lower=_extended(g.lower, rank, none),
        upper=_extended(g.upper, rank, none),
    )
    if 0 in (*g.kernel, *g.strides):
        raise Damage("it has a window or a stride of 0")
    return g


def _counts(g: Geometry, dims: Shape, dilation: Shape) -> Shape:
    """How many positions the window takes along each axis."""
    axes = zip(dims, g.kernel, g.strides, dilation, g.lower, g.upper, g.automatic, strict=True)
    try:
        return tuple(
            (placement.centred(n, k, s, d) if auto else placement.padded(n, k, s, d, lower, upper, g.ceil)).count
            for n, k, s, d, lower, upper, auto in axes
        )
    except ValueError as error:
        raise Damage(str(error)) from error


def _attributes(g: Geometry) -> dict[str, Any]:
    shapes = {"strides": g.strides[::-1], "lowerPad": g.lower[::-1], "upperPad": g.upper[::-1]}
    return {"autoPadding": list(g.automatic), **shapes}


def _image(x: Value, layout: int) -> Shape:
    """Width, height and channels, which an HWC image declares as [C, W, H]."""
    if len(x.dims) != 3:
        raise Damage(f"it takes {list(x.dims)} for an image")
    return x.dims if layout == CHW else (*x.dims[1:], x.dims[0])


def _as_planes(b: Builder, x: Value, image: Shape) -> Value:
    """Whatever it declares, an HWC image lies as [C, H, W]. This gives [H, W, C]."""
    width, height, channels = image
    return b.permute(b.view(x, (channels, height, width)), (1, 2, 0))


def _as_hwc(b: Builder, planes: Value) -> Value:
    height, width, channels = planes.dims
    return b.view(b.permute(planes, (2, 0, 1)), (channels, width, height))


def _swapped(sizes: Shape) -> Shape:
    return (sizes[1], sizes[0], *sizes[2:])


def _maps(g: Geometry, rank: int) -> int:
    if len(g.maps) not in (1, rank) or math.prod(g.maps[:-1]) != 1:
        raise Unsupported("its maps lie along another axis than the last")
    return g.maps[-1]


@rule("Convolution")
def convolution(b: Builder, w: Value, x: Value, *, geometry: Geometry, planar: bool, dilation: Shape) -> Value:
    g, image = geometry, x.dims
    if planar:  # Only two sizes count, and the kernel spans the channels.
        image, dilation = _image(x, g.layout), (1,)
        g = replace(g, kernel=g.kernel[:2], strides=g.strides[:2])
    g = _complete(g, image)
    if g.layout != CHW:
        return _hwc_convolution(b, w, x, g, image)
    dilation = _extended(dilation, len(image), padded((), len(image)))
    if 0 in dilation:
        raise Damage("it has a dilation of 0")
    return _transposed(b, w, x, g) if g.transpose else _forward(b, w, x, g, dilation)


def _convolve(b: Builder, w: Value, x: Value, g: Geometry, dims: Shape, **more: Any) -> Value:
    """Weights may be declared [maps, rest], yet they always lie kernel after kernel."""
    w = b.view(w, (*g.kernel, _maps(g, len(dims))))
    attributes = {"sharing": [True] * len(dims), "kernelShape": g.kernel[::-1], **_attributes(g), **more}
    return b.apply("Convolution", [w, x], dims, None, **attributes)


def _forward(b: Builder, w: Value, x: Value, g: Geometry, dilation: Shape) -> Value:
    maps, groups = _maps(g, len(x.dims)), _groups(b, x, g)
    counts = _counts(g, (*x.dims[:-1], x.dims[-1] // groups), dilation)
    dims = (*counts[:-1], counts[-1] * maps)
    if any(count > 1 and not shared for count, shared in zip(counts, g.sharing, strict=True)):
        return b.view(_unshared(b, w, x, g, dilation, counts), dims)
    return _convolve(b, w, x, g, dims, dilation=dilation[::-1], groups=groups)


def _groups(b: Builder, x: Value, g: Geometry) -> int:
    """The file has no field for groups, which only Python could ask for. A shallow kernel gives them away."""
    groups, left = divmod(x.dims[-1], g.kernel[-1])
    slides = g.automatic[-1] or g.lower[-1] or g.upper[-1] or not all(g.sharing)
    if left or groups == 1 or slides or g.maps[-1] % groups or not b.node.name.startswith(PYTHON_UID):
        return 1
    b.remark("Convolution {} is taken to have groups, since its kernels span a part of the channels.")
    return groups


def _unshared(b: Builder, w: Value, x: Value, g: Geometry, dilation: Shape, counts: Shape) -> Value:
    """One-hot kernels lay out each window's cells, which are then weighed position by position."""
    taps, maps, rank = math.prod(g.kernel), g.maps[-1], len(counts)
    if taps > MAX_UNSHARED_KERNEL:
        raise Unsupported(f"its unshared kernels have more than {MAX_UNSHARED_KERNEL} cells")
    own = tuple(1 if shared else count for count, shared in zip(counts, g.sharing, strict=True))
    weights = b.permute(b.view(w, (taps, *own, maps)), (*range(1, rank + 1), 0, rank + 1))
    one_hot = b.constant(np.eye(taps, dtype=b.node.dtype).ravel(), (*g.kernel, taps))
    stacked = (*counts[:-1], counts[-1] * taps)
    cells = _convolve(b, one_hot, x, replace(g, maps=(taps,)), stacked, dilation=dilation[::-1])
    return b.total(b.elementwise("ElementTimes", b.view(cells, (*counts, taps, 1)), weights), [rank])


def _transposed(b: Builder, w: Value, x: Value, g: Geometry) -> Value:
    if not all(g.sharing) or _maps(g, len(x.dims)) != x.dims[-1]:
        raise Unsupported("it is transposed, and has unshared kernels or slides along its channels")
    axes = zip(x.dims[:-1], g.kernel, g.strides, g.lower, g.upper, g.automatic, strict=False)
    least = [(n - 1) * stride + (1 if auto else k - lower - upper) for n, k, stride, lower, upper, auto in axes]
    dims = g.output if any(g.output) else (*least, g.kernel[-1])
    if len(dims) != len(x.dims) or FREE in dims:
        raise Damage(f"it cannot turn {list(x.dims)} into {list(dims)}")
    if dims[-1] != g.kernel[-1]:
        raise Unsupported("it is transposed, and slides along its channels")
    return _convolve(b, w, x, g, dims, transpose=True, outputShape=dims[::-1])


def _hwc_convolution(b: Builder, w: Value, x: Value, g: Geometry, image: Shape) -> Value:
    """Here the weights are a true [maps, rest] matrix, and padding puts half the kernel in front at any stride."""
    if len(image) != 3 or g.transpose or g.kernel[2] != image[2] or not all(g.sharing) or any((*g.lower, *g.upper)):
        raise Unsupported("an HWC convolution is read only in its plain two-dimensional form")
    if g.automatic[0] != g.automatic[1]:
        raise Unsupported("an HWC convolution pads both of its axes or neither")
    kernel, pad = _swapped(g.kernel), g.automatic[0]
    weights = b.permute(b.view(w, (_maps(g, 3), *kernel)), (1, 2, 3, 0))
    lower, upper = (*(k // 2 * pad for k in kernel[:2]), 0), (*((k - 1) // 2 * pad for k in kernel[:2]), 0)
    g = replace(g, kernel=kernel, strides=_swapped(g.strides), automatic=(False,) * 3, lower=lower, upper=upper)
    return _as_hwc(b, _forward(b, weights, _as_planes(b, x, image), g, (1, 1, 1)))


@rule("Pooling")
def pooling(b: Builder, x: Value, *, geometry: Geometry) -> Value:
    if geometry.layout != CHW or geometry.pool not in V2_POOLING or FREE in x.dims:
        raise Unsupported("it is no maximum or average over a CHW tensor of known size")
    ones = padded((), len(x.dims))
    g = _complete(geometry, ones)
    attributes = {"poolingWindowShape": g.kernel[::-1], "ceilOutDim": g.ceil, "includePad": g.include_pad}
    dims = _counts(g, x.dims, ones)
    return b.apply("Pooling", [x], dims, None, poolingType=V2_POOLING[g.pool], **attributes, **_attributes(g))


@rule("MaxPooling", "AveragePooling")
def planar_pooling(b: Builder, x: Value, *, geometry: Geometry) -> Value:
    g = replace(geometry, pool=MAX_POOLING if b.node.kind == "MaxPooling" else AVERAGE_POOLING)
    image = _image(x, g.layout)
    if g.layout == CHW:
        return pooling(b, x, geometry=g)
    b.remark(
        "HWC pooling {} is computed as true pooling. CNTK 2.7 differs: it takes the image's sizes for CHW ones, "
        "and so pools the wrong cells."
    )
    g = replace(g, layout=CHW, kernel=_swapped(g.kernel), strides=_swapped(g.strides))
    return _as_hwc(b, pooling(b, _as_planes(b, x, image), geometry=g))


@rule("MaxUnpooling")
def unpooling(b: Builder, pooled: Value, original: Value, *, geometry: Geometry) -> Value:
    g = _complete(geometry, padded((), len(original.dims)))
    attributes = {"poolingType": V2_POOLING[MAX_POOLING], "unpoolingWindowShape": g.kernel[::-1], **_attributes(g)}
    return b.apply("Unpooling", [pooled, original], original.dims, None, **attributes)


@rule("ROIPooling")
def roi_pooling(b: Builder, x: Value, regions: Value, *, output: Shape, pool: int, scale: float) -> Value:
    if pool != MAX_POOLING or len(output) != 2:
        raise Unsupported("CNTK itself pools regions only by their maximum, and in two dimensions")
    if b.network.version < 26:
        b.remark(
            "ROIPooling {} reads regions as CNTK 2.7 does: as corners in pixels, scaled by 1/16. "
            "The CNTK that wrote this file took them as fractions of the image."
        )
    regions = b.view(regions, (4, regions.size // 4))
    attributes = {"poolingType": V2_POOLING[pool], "roiOutputShape": output[::-1], "spatialScale": scale}
    return b.apply("ROIPooling", [x, regions], (*output, _image(x, CHW)[2], regions.dims[1]), None, **attributes)
