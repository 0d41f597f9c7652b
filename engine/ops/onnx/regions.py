"""Pooling over regions of interest. The specification leaves the details to the papers, and to its test data."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.arrays.blocks import block_size
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import interpolation
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.interpolation import COORDINATE, SINGLE_UNIT, Taps
from nodewise.engine.ops.readings import either
from nodewise.engine.ops.registry import Latitude, Result, op
from nodewise.engine.ops.sampling import Images, Sampling


def _boxes(rois: Array, owners: Array, x: Array) -> tuple[HostArray, HostArray]:
    """On the host: each region's image, and its [start, end] by [row, column]."""
    image, boxes = np.array(owners.tolist(), np.int64), np.array(rois.tolist()).reshape(len(rois), 2, 2)[..., ::-1]
    if x.ndim != 4 or len(image) != len(boxes) or ((image < 0) | (image >= len(x))).any():
        raise ValueError("each region must name one of the images, which have rank 4")
    if not np.isfinite(boxes).all():
        raise Unsupported("A region has a corner at NaN or infinity.")
    return image, boxes


@dataclass(frozen=True)
class Alignment:
    """RoiAlign, for one way of pooling. `start`, `length` and `grid`, the samples in a bin, are [regions, 2]."""

    images: Images
    image: HostArray
    start: HostArray
    length: HostArray
    bins: tuple[int, int]
    grid: HostArray
    pooling: str
    join: str = "add"

    def value(self) -> Array:
        return self._pooled(lambda sampling: sampling.value)

    def bound(self, p: Precision) -> Array:
        kernel, unit = interpolation.triangle(self.images.xp), interpolation.weight_unit(p)

        def error(sampling: Sampling) -> Array:
            summands = sampling.value.shape[2] * sampling.value.shape[4] if self.pooling == "mean" else 0
            return sampling.error(kernel, unit) + (summands * p.sum_unit + ARITHMETIC * p.unit) * abs(sampling.value)

        return self._pooled(error)

    def near_non_finite(self) -> Array:
        return self._pooled(lambda sampling: sampling.near_non_finite().astype(np.float64)) > 0

    def _pooled(self, read: Callable[[Sampling], Array]) -> Array:
        xp, channels = self.images.xp, self.images.table.shape[1]
        y = xp.zeros((len(self.image), *self.bins, channels))
        for grid in np.unique(self.grid[(self.grid > 0).all(axis=1)], axis=0).tolist():
            alike = np.flatnonzero((self.grid == grid).all(axis=1))
            most = block_size(xp, channels * math.prod(self.bins) * math.prod(grid), large=True)
            for some in np.split(alike, range(most, len(alike), most)):
                y[xp.asarray(some)] = getattr(read(self._sampling(some, grid)), self.pooling)(axis=(2, 4))
        return xp.moveaxis(y, -1, 1)

    def _sampling(self, regions: HostArray, grid: Sequence[int]) -> Sampling:
        """Its axes are: region, row of bins, row in the bin, column of bins, column in the bin."""
        xp, points, slack = self.images.xp, [], []
        for axis, shape in enumerate([(-1, self.bins[0], grid[0], 1, 1), (-1, 1, 1, self.bins[1], grid[1])]):
            count = self.bins[axis] * grid[axis]
            start, length = self.start[regions, axis, None], self.length[regions, axis, None]
            along = (np.arange(count) + 0.5) / count * length
            # The length is itself a difference of two rounded corners.
            at, loose = start + along, COORDINATE * SINGLE_UNIT * (abs(start) + 2 * abs(along) + 1)
            # A point on the brink of the image counts as inside. Its slack then shows the cost of falling off.
            kept = np.clip(at, -1, self.images.sizes[axis])
            points.append(xp.asarray(np.where(abs(at - kept) <= loose, kept, at).reshape(shape)))
            slack.append(xp.asarray(loose.reshape(shape)))
        image = xp.asarray(self.image[regions].reshape(-1, 1, 1, 1, 1))
        return Sampling(self.images, image, points, slack, self._taps, self.join)

    def _taps(self, points: Array, size: int) -> Taps:
        """A point up to one cell outside reads the edge, and any other outside reads zero."""
        xp, near = self.images.xp, (points >= -1) & (points <= size)
        taps = interpolation.taps_around(xp, xp.clip(points, 0, size - 1), interpolation.triangle(xp))
        return [(xp.minimum(cells, size - 1), weights * near) for cells, weights in taps]


def _aligned(xp: ArrayModule, alignment: Alignment, other_grid: HostArray) -> Result:
    """`other_grid` differs from the alignment's where a bin's length is a whole number to within rounding."""
    y = alignment.value()
    grids = [np.where(taken, other_grid, alignment.grid) for taken in ([1, 0], [0, 1], [1, 1])]
    others = [replace(alignment, grid=grid) for grid in grids if (grid != alignment.grid).any()]

    def accept(outputs: Sequence[Array]) -> Array:
        return interpolation.closest(xp, outputs[0], [y, *(other.value() for other in others)])

    def latitudes() -> list[Latitude]:
        reason = "A bin is a whole number of cells long, to within rounding."
        found = [Latitude(xp.ones(y.shape, bool), reason, quiet=True, accept=accept)] if others else []
        return (
            found
            if alignment.images.finite
            else [*found, interpolation.nan_spreads(xp, y, alignment.near_non_finite())]
        )

    return Result(
        y, lambda p: functools.reduce(xp.maximum, (one.bound(p) for one in [alignment, *others])), latitude=latitudes
    )


@op("RoiAlign", since=16)
def roi_align(
    xp: ArrayModule,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Result:
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise Unsupported(f"The engine's RoiAlign has no mode {mode} with {coordinate_transformation_mode}.")
    (image, boxes), bins = _boxes(rois, batch_indices, x), (output_height, output_width)

    def placed(dtype: type) -> tuple[HostArray, HostArray, HostArray]:
        shifted = coordinate_transformation_mode == "half_pixel"
        corners = boxes.astype(dtype) * spatial_scale - (0.5 if shifted else 0.0)
        length = corners[:, 1] - corners[:, 0]
        length = length if shifted else np.maximum(length, 1.0)
        grid = np.full(length.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(length / np.array(bins, dtype))
        return corners[:, 0], length, grid.astype(np.int64)

    (start, length, exact_grid), single_grid = placed(np.float64), placed(np.float32)[2]
    alignment = Alignment(Images(xp, x), image, start, length, bins, single_grid, "mean" if mode == "avg" else "max")
    if mode == "avg":
        return _aligned(xp, alignment, exact_grid)
    reason = "The specification takes the largest interpolated sample, and its test data the largest weighted cell."
    return either(xp, [_aligned(xp, replace(alignment, join=j), exact_grid) for j in ("maximum", "add")], reason)


@op("RoiAlign", since=10)
def roi_align_10(
    xp: ArrayModule,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Result:
    return roi_align(
        xp,
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _bin_maxima(xp: ArrayModule, images: Images, image: HostArray, edges: Sequence[HostArray]) -> Array:
    """`edges` holds, for rows and for columns, the [start, stop] of each region's bins. An empty bin gives zero."""
    (top, bottom), (left, right) = (xp.asarray(np.clip(e, 0, n)) for e, n in zip(edges, images.sizes, strict=True))
    (height, width), first = images.sizes, xp.asarray(image)[:, None, None]
    y = xp.full((*top.shape, left.shape[1], images.table.shape[1]), -math.inf, images.table.dtype)
    if not y.size:
        return xp.moveaxis(y, -1, 1)
    for down, across in itertools.product(range(int((bottom - top).max())), range(int((right - left).max()))):
        rows = xp.maximum(xp.minimum(top + down, bottom - 1), 0)[:, :, None]
        columns = xp.maximum(xp.minimum(left + across, right - 1), 0)[:, None]
        y = xp.maximum(y, xp.take(images.table, (first * height + rows) * width + columns, axis=0))
    empty = (bottom <= top)[:, :, None] | (right <= left)[:, None]
    return xp.moveaxis(xp.where(empty[..., None], 0.0, y), -1, 1)


@op("MaxRoiPool", widen=False)
def max_roi_pool(
    xp: ArrayModule, x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Result:
    (image, boxes), images = _boxes(rois[:, 1:], rois[:, 0], x), Images(xp, x)

    def edges(axis: int, single: bool) -> Array:
        scaled = boxes[..., axis] * spatial_scale
        scaled = scaled.astype(np.float32).astype(np.float64) if single else scaled
        corners = np.trunc(scaled + np.copysign(0.5, scaled))
        length, bins = np.maximum(corners[:, 1:] - corners[:, :1] + 1, 1), pooled_shape[axis]
        steps = np.arange(bins + 1, dtype=np.float32)
        cuts = steps * (length.astype(np.float32) / np.float32(bins)) if single else steps * length / bins
        return (corners[:, :1] + np.stack([np.floor(cuts[:, :-1]), np.ceil(cuts[:, 1:])])).astype(np.int64)

    # Kernels cut the bins in float32, where a cut that should fall on a cell's edge can fall just beside it.
    single, exact = ([edges(axis, narrow) for axis in (0, 1)] for narrow in (True, False))
    y = _bin_maxima(xp, images, image, single)

    def latitudes() -> list[Latitude]:
        other = _bin_maxima(xp, images, image, exact)
        return [
            Latitude(other != y, "A bin ends on the edge of a cell, to within rounding.", other, quiet=True),
            Latitude(y != y, "The specification does not define the maximum of NaN."),
        ]

    return Result(y, latitude=latitudes)
