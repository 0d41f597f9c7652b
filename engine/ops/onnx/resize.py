"""Resize and Upsample: each version's inputs and attributes, read into points along each axis."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.precision import precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import interpolation
from nodewise.engine.ops.interpolation import SINGLE_UNIT, Filter
from nodewise.engine.ops.readings import nearest_whole
from nodewise.engine.ops.registry import Latitude, Result, op
from nodewise.engine.ops.resampling import ROUNDINGS, Line, Resampling

CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class Extent:
    """What becomes of one axis. `start` and `end` are the cropped region, as parts of the axis."""

    axis: int
    size: int
    count: int
    scale: float
    start: float = 0.0
    end: float = 1.0


def _line(extent: Extent, transformation: str) -> Line:
    line, last, scale = Line(extent.axis, extent.size, extent.count), extent.size - 1, extent.scale
    match transformation:
        case "pytorch_half_pixel" | "align_corners" if extent.count == 1:
            return line
        case "half_pixel" | "pytorch_half_pixel":
            return replace(line, lead=0.5, under=scale, offset=-0.5)
        case "half_pixel_symmetric":
            offset = (extent.size - extent.count / scale) / 2 - 0.5
            return replace(line, lead=0.5, under=scale, offset=offset, spread=extent.size / 2)
        case "tf_half_pixel_for_nn" if scale == 1:  # The formula alone would shift the batch and the channels too.
            return line
        case "tf_half_pixel_for_nn":
            return replace(line, lead=0.5, under=scale)
        case "asymmetric":
            return replace(line, under=scale)
        case "align_corners":
            return replace(line, over=last, under=extent.count - 1)
        case "tf_crop_and_resize" if extent.count == 1:
            return replace(line, offset=(extent.start + extent.end) / 2 * last)
        case "tf_crop_and_resize":
            over, offset = (extent.end - extent.start) * last, extent.start * last
            return replace(line, over=over, under=extent.count - 1, offset=offset, spread=abs(offset))
    raise Unsupported(f"The engine's Resize has no coordinate transformation {transformation}.")


def _by_scales(x: Array, axes: Sequence[int], scales: Sequence[float]) -> list[Extent]:
    if len(scales) != len(axes) or min(scales, default=1) <= 0:
        raise ValueError(f"there must be {len(axes)} positive scales")
    # The product is a float32, as in ONNX's shape inference: 10 cells by 0.7 make 7, though that 0.7 is 0.69999999.
    counts = [int(np.float32(x.shape[axis]) * np.float32(scale)) for axis, scale in zip(axes, scales, strict=True)]
    return [Extent(axis, x.shape[axis], n, scale) for axis, n, scale in zip(axes, counts, scales, strict=True)]


def _by_sizes(x: Array, axes: Sequence[int], sizes: Sequence[int], policy: str) -> list[Extent]:
    if len(sizes) != len(axes) or any(n < 0 or (n and not x.shape[a]) for a, n in zip(axes, sizes, strict=True)):
        raise ValueError(f"there must be {len(axes)} sizes, none negative, and an empty axis must stay empty")
    ratios = [Fraction(n, x.shape[a]) if x.shape[a] else Fraction(1) for a, n in zip(axes, sizes, strict=True)]
    if policy != "stretch":
        if policy not in ("not_larger", "not_smaller"):
            raise Unsupported(f"The engine's Resize has no aspect ratio policy {policy}.")
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = [math.floor(ratios[0] * x.shape[axis] + Fraction(1, 2)) for axis in axes]
    return [Extent(a, x.shape[a], n, float(ratio)) for a, n, ratio in zip(axes, sizes, ratios, strict=True)]


def _filter(xp: ArrayModule, mode: str, cubic_coeff_a: float = -0.75) -> Filter | None:
    if mode not in ("nearest", "linear", "bilinear", "cubic"):
        raise Unsupported(f"The engine has no interpolation mode {mode}.")
    if mode == "nearest":
        return None
    return interpolation.cubic(xp, cubic_coeff_a) if mode == "cubic" else interpolation.triangle(xp)


def _resized(
    xp: ArrayModule,
    x: Array,
    extents: Sequence[Extent],
    kernel: Filter | None,
    transformation: str = "asymmetric",
    *,
    rounding: str | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
    fill: float | None = None,
) -> Result:
    counts = {extent.axis: extent.count for extent in extents}
    shape = [counts.get(axis, size) for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return Result(xp.zeros(shape, x.dtype))
    if kernel and x.dtype.kind != "f" and (x.dtype.kind not in "iu" or abs(x.astype(xp.float64)).max() >= 2**53):
        raise Unsupported("The engine interpolates only floats, and integers below 2**53.")
    data = x.astype(xp.float64, copy=False) if kernel else x

    def line_of(extent: Extent) -> Line:
        # Before opset 11 the rounding is unstated. The standard's test data round up when shrinking, else down.
        how = rounding or ("ceil" if extent.scale < 1 else "floor")
        stretch = max(1.0, 1 / extent.scale) if antialias and kernel else 1.0
        return replace(_line(extent, transformation), rounding=how, stretch=stretch)

    def by_lengths(extent: Extent) -> Extent:
        ratio = extent.count / extent.size
        return extent if math.isclose(ratio, extent.scale, rel_tol=2 * SINGLE_UNIT) else replace(extent, scale=ratio)

    # The scale is the given one in the standard's test data, and the ratio of the two lengths in its text.
    given, stated = [line_of(extent) for extent in extents], [line_of(by_lengths(extent)) for extent in extents]
    mixed = [other if one.count == one.size else one for one, other in zip(given, stated, strict=True)]
    readings = [
        Resampling(xp, data, [line for line in lines if not line.copies], kernel, exclude_outside, fill)
        for lines in dict.fromkeys(map(tuple, (given, mixed, stated)))
    ]
    if kernel and x.dtype.kind != "f":
        return _integers(xp, readings, x.dtype)
    bound = (lambda p: functools.reduce(xp.maximum, (one.bound(p) for one in readings))) if kernel else None
    return Result(readings[0].value, bound, latitude=lambda: _latitudes(xp, readings, stays=mixed != given))


def _nearest_reading(xp: ArrayModule, readings: Sequence[Resampling], got: Array) -> Array:
    return nearest_whole(xp, got, (reading.nearest_to(got) for reading in readings))


def _latitudes(xp: ArrayModule, readings: Sequence[Resampling], stays: bool) -> list[Latitude]:
    """The two readings are worth a note only where one of them makes an axis a plain copy."""
    first, found = readings[0], []
    if len(readings) > 1 or any(first.ties()):
        reason = "The scale may be read as given, or as the ratio of the lengths, which is 1 on an axis here."
        quiet = not stays or bool((first.value == readings[1].value).all())
        where = xp.ones(first.value.shape, bool)
        found.append(Latitude(where, reason, quiet=quiet, accept=lambda got: _nearest_reading(xp, readings, got[0])))
    if first.kernel and not first.finite:
        found.append(interpolation.nan_spreads(xp, first.value, first.near_non_finite()))
    return found


def _between_axes(xp: ArrayModule, reading: Resampling, dtype: DType) -> Array:
    """A kernel may store integers after each axis. That rounds them, and cuts off what a cubic overshoots."""
    assert reading.kernel is not None
    # A cubic's weights sum to less than 1.5 in magnitude.
    limits, cost = np.iinfo(dtype), max(len(reading.lines) - 1, 0) * (1.5 if reading.kernel.radius > 1 else 1)
    for line in reading.lines if len(reading.lines) > 1 else ():
        first = replace(reading, lines=[line], fill=None).value
        lost, rest = first - xp.clip(first, limits.min, limits.max), [other for other in reading.lines if other != line]
        cost = cost + abs(replace(reading, x=lost, lines=rest, fill=None).value)
    return cost


def _integers(xp: ArrayModule, readings: Sequence[Resampling], dtype: DType) -> Result:
    def held_to(got: Array) -> tuple[Array, Array]:
        bound = functools.reduce(xp.maximum, (one.bound(precision_of(np.dtype(np.float32))) for one in readings))
        return _nearest_reading(xp, readings, got.astype(xp.float64)), bound + _between_axes(xp, readings[0], dtype)

    return interpolation.as_integers(xp, readings[0].value, dtype, held_to)


@op("Upsample")
def upsample_1(xp: ArrayModule, x: Array, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Result:
    return upsample_7(xp, x, scales=[1.0, 1.0, height_scale, width_scale], mode=mode)


@op("Upsample", since=7, widen=False)
def upsample_7(xp: ArrayModule, x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Result:
    return _resized(xp, x, _by_scales(x, range(x.ndim), scales), _filter(xp, mode))


@op("Upsample", since=9, widen=False)
@op("Resize", since=10, widen=False)
def resize_10(xp: ArrayModule, x: Array, scales: Array, *, mode: str = "nearest") -> Result:
    return upsample_7(xp, x, scales=scales.tolist(), mode=mode)


@op("Resize", since=11, widen=False)
def resize(
    xp: ArrayModule,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Result:
    if nearest_mode not in ROUNDINGS:
        raise Unsupported(f"The engine's Resize has no nearest_mode {nearest_mode}.")
    axes = [range(x.ndim)[axis] for axis in axes] or range(x.ndim)
    if sizes is not None and sizes.size:
        extents = _by_sizes(x, axes, sizes.tolist(), keep_aspect_ratio_policy)
    else:
        extents = _by_scales(x, axes, [] if scales is None else scales.tolist())
    crops = coordinate_transformation_mode == CROP
    if crops and roi is not None and roi.size:
        # The text also multiplies a scaled length by the region's share. ONNX's shape inference does not, nor do we.
        regions = zip(extents, *roi.reshape(2, len(axes)).tolist(), strict=True)
        extents = [replace(extent, start=start, end=end) for extent, start, end in regions]
    return _resized(
        xp,
        x,
        extents,
        _filter(xp, mode, cubic_coeff_a),
        coordinate_transformation_mode,
        rounding=nearest_mode,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        fill=extrapolation_value if crops else None,
    )
