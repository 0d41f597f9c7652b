"""Operators that tf2onnx writes for TensorFlow's ranges, transposed convolutions and crops."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nodewise.engine.arrays.blocks import block_size
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion, interpolation
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.interpolation import COORDINATE, SINGLE_UNIT, Taps
from nodewise.engine.ops.registry import Call, Latitude, Result, op
from nodewise.engine.ops.sampling import Images, Sampling

DOMAIN = "com.microsoft"


@op("Range", domain=DOMAIN)
def range_of(xp: ArrayModule, start: Array, limit: Array, delta: Array | None = None, *, call: Call) -> Result:
    return fusion.standard(xp, call, "Range", start, limit, xp.ones_like(start) if delta is None else delta)


@op("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose_with_dynamic_pads(
    xp: ArrayModule,
    x: Array,
    w: Array,
    pads: Array | None = None,
    b: Array | None = None,
    *,
    call: Call,
    **geometry: Any,
) -> Result:
    given = {} if pads is None else {"pads": pads.tolist()}
    return fusion.standard(xp, call, "ConvTranspose", x, w, b, **(geometry | given))


@dataclass(frozen=True)
class Axis:
    """Where each crop is read along one axis of its image. The arrays broadcast to [crops, rows, columns]."""

    points: Array
    slack: Array
    size: int

    def within(self, side: int) -> Array:
        """Which points lie in the image, once it has grown (1) or shrunk (-1) by their slack."""
        return (self.points >= -side * self.slack) & (self.points <= self.size - 1 + side * self.slack)


def _axis(xp: ArrayModule, corners: Array, size: int, count: int, shape: tuple[int, int, int]) -> Axis:
    """The first and last points lie on the box's corners, and a single one in its middle."""
    start, end = corners[:, :1] * (size - 1), corners[:, 1:] * (size - 1)
    along = (end - start) * (xp.arange(count) / (count - 1) if count > 1 else 0.5)
    # The step between points is itself rounded, before the usual operations of a coordinate.
    slack = (COORDINATE + ARITHMETIC) * SINGLE_UNIT * (abs(start) + abs(along))
    return Axis((start + along).reshape(shape), slack.reshape(shape), size)


@op("CropAndResize", domain=DOMAIN)
def crop_and_resize(
    xp: ArrayModule,
    x: Array,
    rois: Array,
    batch_indices: Array,
    crop_size: Array,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Result:
    mode, (height, width), count = mode.lower(), crop_size.tolist(), len(batch_indices)
    if mode not in ("bilinear", "nearest"):
        raise Unsupported(f"The engine's CropAndResize has no mode {mode}.")
    if x.ndim != 4 or rois.shape != (count, 4) or ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise ValueError("each box must have four coordinates and name one of the images, which have rank 4")
    if min(height, width) < 1:
        raise ValueError(f"crop_size is {height} by {width}, and must be positive")
    if not xp.isfinite(rois).all():
        raise Unsupported("A box has a corner at NaN or infinity.")
    images, kernel = Images(xp, x), interpolation.triangle(xp)
    owners, shape = batch_indices.astype(xp.int64).reshape(count, 1, 1), (count, x.shape[1], height, width)
    rows = _axis(xp, rois[:, 0::2], x.shape[2], height, (count, height, 1))
    columns = _axis(xp, rois[:, 1::2], x.shape[3], width, (count, 1, width))

    def taps(points: Array, size: int) -> Taps:
        points = xp.clip(points, 0, size - 1)
        if mode == "nearest":
            return [(xp.floor(points + 0.5).astype(xp.int64), xp.ones(points.shape, xp.int8))]
        return [(xp.minimum(cells, size - 1), w) for cells, w in interpolation.taps_around(xp, points, kernel)]

    def cropped(read: Callable[[Sampling], Array]) -> Array:
        y, most = xp.empty(shape), block_size(xp, math.prod(shape[1:]), large=True)
        for some in (slice(start, start + most) for start in range(0, count, most)):
            points, slack = [rows.points[some], columns.points[some]], [rows.slack[some], columns.slack[some]]
            y[some] = xp.moveaxis(read(Sampling(images, owners[some], points, slack, taps)), -1, 1)
        return y

    def within(side: int) -> Array:
        return xp.broadcast_to((rows.within(side) & columns.within(side))[:, None], shape)

    sampled = cropped(lambda sampling: sampling.value)
    y = xp.where(within(0), sampled, extrapolation_value)

    def bound(p: Precision) -> Array:
        error = cropped(lambda sampling: sampling.error(kernel, interpolation.weight_unit(p)))
        return xp.where(within(1), error, 0.0) + (ARITHMETIC * p.unit) * abs(y)

    def latitudes() -> list[Latitude]:
        reason = "A point lies on the image's edge, or midway between two cells, to within rounding."
        brink = Latitude(within(1) & ~within(-1), reason, xp.where(within(0), extrapolation_value, sampled), quiet=True)
        if mode == "nearest":
            others = (cropped(operator.methodcaller("read", side)) for side in interpolation.corners([True, True]))
            return [brink, *(replace(brink, where=within(1) & (other != sampled), other=other) for other in others)]
        if images.finite:
            return [brink]
        return [brink, interpolation.nan_spreads(xp, y, within(1) & (cropped(Sampling.near_non_finite) > 0))]

    return Result(y, bound if mode == "bilinear" else None, latitude=latitudes)
