"""Operators that read an image where another tensor tells them to."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import interpolation, sliding
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT, dot_bound, scaled
from nodewise.engine.ops.interpolation import COORDINATE, SINGLE_UNIT, Filter, Taps
from nodewise.engine.ops.onnx.windows import Ints, read_windows
from nodewise.engine.ops.readings import either
from nodewise.engine.ops.registry import Latitude, Result, op
from nodewise.engine.ops.sampling import Images, Rule, Sampling, zero_outside


@op("AffineGrid", since=20)
def affine_grid(xp: ArrayModule, theta: Array, size: Array, *, align_corners: int = 0) -> Result:
    sizes = size.tolist()[2:]
    if not align_corners:
        return _mapped(xp, theta, [(2 * xp.arange(n) + 1) / n - 1 for n in sizes])
    first, *others = (
        _mapped(xp, theta, [2 * xp.arange(n) / (n - 1) - 1 if n != 1 else xp.full(1, lone) for n in sizes])
        for lone in ([-1.0, 0.0, 1.0] if 1 in sizes else [-1.0])
    )
    reason = "An axis has one cell, which is both of its corners, and the specification does not say where that lies."
    return either(xp, [first, *others], reason) if others else first


def _mapped(xp: ArrayModule, theta: Array, axes: Sequence[Array]) -> Result:
    sizes = [len(axis) for axis in axes]
    places = xp.stack([*reversed(xp.meshgrid(*axes, indexing="ij")), xp.ones(sizes)], axis=-1)
    shape = len(theta), *sizes, len(sizes)
    y = xp.matmul(places.reshape(math.prod(sizes), len(sizes) + 1), theta.swapaxes(1, 2)).reshape(shape)
    # A place is a difference of numbers near 1, so its error is absolute.
    weights = abs(theta).sum(axis=2).reshape(len(theta), *[1] * len(sizes), len(sizes))
    return scaled(y, lambda: xp.broadcast_to(weights, shape), 2 * QUOTIENT)


def _padding_rule(xp: ArrayModule, kernel: Filter | None, padding: str, align_corners: bool) -> Rule:
    def reflected(cells: Array, size: int) -> Array:
        # The mirrors stand on the outer cells' centres, or on their outer edges.
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        cells = cells % period
        return xp.where(cells < size, cells, period - cells - (0 if align_corners else 1))

    def rule(points: Array, size: int) -> Taps:
        if kernel is None:
            taps = [(xp.rint(points).astype(xp.int64), xp.ones(points.shape, xp.int8))]
        else:
            taps = interpolation.taps_around(xp, points, kernel)
        if padding == "zeros":
            return zero_outside(xp, taps, size)
        return [
            (xp.clip(cells, 0, size - 1) if padding == "border" else reflected(cells, size), w) for cells, w in taps
        ]

    return rule


def _grid_axis(xp: ArrayModule, grid: Array, size: int, align_corners: bool, mirrors: bool) -> tuple[Array, Array]:
    """The points in cells, and their slack."""

    def in_cells(g: Array) -> Array:
        return (g + 1) / 2 * (size - 1) if align_corners else ((g + 1) * size - 1) / 2

    points = in_cells(grid.astype(xp.float64))
    # A kernel that mirrors a point before it rounds it breaks a tie the other way.
    exact = (in_cells(grid.astype(xp.float32)) == points) & ((abs(grid) <= 1) | (not mirrors))
    return points, xp.where(exact, 0.0, COORDINATE * SINGLE_UNIT * (abs(points) + size / 2))


@op("GridSample", since=16, widen=False)
def grid_sample(
    xp: ArrayModule, x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Result:
    kernels = {"nearest": None, "linear": interpolation.triangle(xp), "cubic": interpolation.cubic(xp, -0.75)}
    if mode.removeprefix("bi") not in kernels or padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"The engine's GridSample has no mode {mode} with padding {padding_mode}.")
    kernel, rank = kernels[mode.removeprefix("bi")], x.ndim - 2
    if x.dtype.kind not in ("f" if kernel else "fiu"):
        raise Unsupported(f"The engine's GridSample has no mode {mode} for tensors of {x.dtype}.")
    if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(f"the grid must hold {rank} coordinates for each point of each image")
    points, slack = zip(
        *(
            _grid_axis(xp, grid[..., rank - 1 - axis], size, bool(align_corners), padding_mode == "reflection")
            for axis, size in enumerate(x.shape[2:])
        ),
        strict=True,
    )
    images = Images(xp, x.astype(xp.float64, copy=False) if x.dtype.kind == "f" else x)
    rule = _padding_rule(xp, kernel, padding_mode, bool(align_corners))
    sampling = Sampling(images, xp.arange(len(x)).reshape(len(x), *[1] * rank), points, slack, rule)

    def placed(values: Array) -> Array:
        return xp.moveaxis(values if kernel else values.astype(x.dtype), -1, 1)

    y = placed(sampling.value)

    def latitudes() -> list[Latitude]:
        lost = xp.broadcast_to(~xp.isfinite(grid).all(axis=-1)[:, None], y.shape)
        found = [Latitude(lost, "The grid holds NaN or infinity, and the specification does not say what is there.")]
        if kernel is None:
            found.append(_ties(xp, sampling, placed))
        elif not images.finite:
            found.append(interpolation.nan_spreads(xp, y, placed(sampling.near_non_finite())))
        return found

    def bound(p: Precision) -> Array:
        assert kernel is not None
        return placed(sampling.error(kernel, interpolation.weight_unit(p))) + (ARITHMETIC * p.unit) * abs(y)

    return Result(y, bound if kernel else None, latitude=latitudes)


def _ties(xp: ArrayModule, sampling: Sampling, placed: Callable[[Array], Array]) -> Latitude:
    tied = [xp.rint(p - s) != xp.rint(p + s) for p, s in zip(sampling.points, sampling.slack, strict=True)]
    corners = list(interpolation.corners([bool(axis.any()) for axis in tied]))
    return Latitude(
        xp.broadcast_to(functools.reduce(xp.logical_or, tied)[:, None], placed(sampling.value).shape),
        "A point lies halfway between two cells, to within rounding.",
        quiet=True,
        accept=lambda got: interpolation.closest(xp, got[0], (placed(sampling.read(shifts)) for shifts in corners)),
    )


@op("DeformConv", since=19)
def deform_conv(
    xp: ArrayModule,
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    windows = read_windows(x.shape, w.shape[2:], "NOTSET", strides, dilations, pads)
    (batch, channels), maps, counts = x.shape[:2], len(w), [window.count for window in windows]
    if channels != w.shape[1] * group or channels % offset_group:
        raise ValueError(f"{channels} channels do not suit the weights, group and offset_group")
    taps, stacks, kernel = math.prod(w.shape[2:]), batch * offset_group, interpolation.triangle(xp)
    images = Images(xp, x.reshape(stacks, channels // offset_group, *x.shape[2:]))
    offsets = offset.reshape(stacks, taps, len(windows), *counts)
    gains = None if mask is None else mask.reshape(stacks, taps, *counts, 1)
    filters = w.reshape(group, maps // group, channels // group, taps)
    starts = xp.meshgrid(*(xp.arange(one.count) * one.stride - one.before for one in windows), indexing="ij")
    image, rule = xp.arange(stacks).reshape(stacks, *[1] * len(counts)), _padding_rule(xp, kernel, "zeros", False)

    def samplings() -> Iterator[Sampling]:
        for tap, element in enumerate(sliding.elements(windows)):
            points = [starts[a] + element[a] * one.dilation + offsets[:, tap, a] for a, one in enumerate(windows)]
            yield Sampling(images, image, points, [ARITHMETIC * SINGLE_UNIT * abs(p) for p in points], rule)

    def convolved(read: Callable[[Sampling], Array], sign: Callable[[Array], Array] = abs) -> Array:
        y = xp.zeros((batch, group, maps // group, math.prod(counts)))
        for tap, sampling in enumerate(samplings()):
            values = read(sampling) if gains is None else read(sampling) * sign(gains[:, tap])
            columns = xp.moveaxis(values, -1, 1).reshape(batch, group, channels // group, math.prod(counts))
            y += xp.matmul(sign(filters[..., tap]), columns)
        return y.reshape(batch, maps, *counts)

    bias = 0.0 if b is None else b.reshape(maps, *[1] * len(counts))
    y = convolved(lambda sampling: sampling.value, lambda signed: signed) + bias
    sums = dot_bound(y, lambda: convolved(lambda sampling: abs(sampling.value)) + abs(bias), channels // group * taps)

    def bound(p: Precision) -> Array:
        # The samples are stored in the model's type before they are summed.
        unit = interpolation.weight_unit(p)
        return sums(p) + convolved(lambda one: one.error(kernel, unit) + (ARITHMETIC * p.unit) * abs(one.value))

    return Result(y, bound)
