"""Convolution and pooling over given windows, which always run along an array's last axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from nodewise.engine.arrays.blocks import block_size, boxes
from nodewise.engine.ir.graph import DType
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import dot_bound, summed
from nodewise.engine.ops.geometry import Window
from nodewise.engine.ops.kernels import norm, squares_summed
from nodewise.engine.ops.registry import Result

Element = tuple[int, ...]  # One cell of a kernel.


def elements(windows: Sequence[Window]) -> Iterator[Element]:
    return itertools.product(*(range(window.kernel) for window in windows))


def _met_by(windows: Sequence[Window], element: Element) -> tuple[slice, ...]:
    return tuple(window.tap(index) for window, index in zip(windows, element, strict=True))


def resize_ends(xp: ArrayModule, x: Array, ends: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """Pad the last axes by (before, after); a negative amount crops."""
    sizes = x.shape[x.ndim - len(ends) :]
    x = x[..., *(slice(max(-lo, 0), max(n + min(hi, 0), 0)) for n, (lo, hi) in zip(sizes, ends, strict=True))]
    if all(lo <= 0 and hi <= 0 for lo, hi in ends):
        return x
    grown = [n + lo + hi for n, (lo, hi) in zip(sizes, ends, strict=True)]
    y = xp.full((*x.shape[: x.ndim - len(ends)], *grown), fill, dtype=x.dtype)
    kept = x.shape[x.ndim - len(ends) :]
    y[..., *(slice(max(lo, 0), max(lo, 0) + n) for n, (lo, _) in zip(kept, ends, strict=True))] = x
    return y


def _fold(xp: ArrayModule, x: Array, windows: Sequence[Window], join: Callable[..., Array], fill: float) -> Array:
    """Reduce each window with `join`, one axis at a time."""
    x = resize_ends(xp, x, [(w.before, w.after) for w in windows], fill)
    for later, window in enumerate(reversed(windows)):
        rest = (slice(None),) * later
        y = x[..., window.tap(0), *rest]
        for index in range(1, window.kernel):
            y = join(y, x[..., window.tap(index), *rest])
        x = y
    return x


def max_pool(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Array:
    return _fold(xp, x, windows, xp.maximum, -math.inf if x.dtype.kind == "f" else xp.iinfo(x.dtype).min)


def window_sums(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Array:
    return _fold(xp, x, windows, xp.add, 0)


def maxima(xp: ArrayModule, x: Array, y: Array, cells: Array, windows: Sequence[Window]) -> Iterator[Array]:
    """For each kernel element: the number, from `cells`, of the cell that it meets if that holds `y`, and else -1."""
    ends = [(window.before, window.after) for window in windows]
    x, cells = resize_ends(xp, x, ends), resize_ends(xp, cells, ends, -1)
    for element in elements(windows):
        met = _met_by(windows, element)
        yield xp.where(x[..., *met] == y, cells[..., *met], -1)


def cells_inside(xp: ArrayModule, windows: Sequence[Window]) -> Array:
    """How many cells of the data each position covers."""
    return window_sums(xp, xp.ones([w.size for w in windows]), windows)


def average_pool(xp: ArrayModule, x: Array, windows: Sequence[Window], divisor: Array) -> Result:
    y = window_sums(xp, x, windows) / divisor
    return summed(y, lambda: window_sums(xp, abs(x), windows) / divisor, math.prod(w.kernel for w in windows))


def _filtered(xp: ArrayModule, x: Array, filters: Array, windows: Sequence[Window]) -> Array:
    """`filters` is [groups, maps / groups, depth]. The patches are a view, which is copied one block at a time."""
    groups, share, depth = filters.shape
    spatial = tuple(range(2, x.ndim))
    cells = resize_ends(xp, x, [(window.before, window.after) for window in windows])
    views = xp.lib.stride_tricks.sliding_window_view(cells, tuple(window.span for window in windows), spatial)
    views = views[
        ..., *(slice(None, None, w.stride) for w in windows), *(slice(None, None, w.dilation) for w in windows)
    ]
    patches = views.transpose(0, 1, *(axis + len(windows) for axis in spatial), *spatial)

    def product(block: Array) -> Array:
        counts = block.shape[x.ndim :]
        columns = block.reshape(len(block), groups, depth, math.prod(counts))
        return xp.matmul(filters, columns).reshape(len(block), groups * share, *counts)

    positions, most = (len(x), *patches.shape[x.ndim :]), block_size(xp, groups * depth, large=True)
    if math.prod(positions) <= most:
        return product(patches)
    y = xp.empty((len(x), groups * share, *positions[1:]), xp.promote_types(x.dtype, filters.dtype))
    for samples, *box in boxes(positions, most):
        y[samples, :, *box] = product(patches[samples, ..., *box])
    return y


def convolve(xp: ArrayModule, x: Array, w: Array, bias: Array | None, windows: Sequence[Window], groups: int) -> Result:
    """`x` is [batch, channels, ...] and `w` is [maps, channels / groups, ...]."""
    batch, channels, maps, rank = x.shape[0], x.shape[1], w.shape[0], len(windows)
    if channels != w.shape[1] * groups or maps % groups:
        raise ValueError(f"the input has {channels} channels, but the weights expect {w.shape[1] * groups}")
    counts = [window.count for window in windows]
    depth = math.prod(w.shape[1:])
    filters = w.reshape(groups, maps // groups, depth)
    y = _filtered(xp, x, filters, windows)
    offset = 0.0 if bias is None else bias.reshape(maps, *[1] * rank)
    if bias is not None:
        y += offset

    def norms() -> Array:
        energy = squares_summed(xp, x.reshape(batch, groups, channels // groups, *x.shape[2:]), 2)
        patch_norms = xp.sqrt(window_sums(xp, energy, windows)).reshape(batch, groups, 1, math.prod(counts))
        return (norm(xp, filters, -1) * patch_norms).reshape(y.shape) + abs(offset)

    return Result(y, dot_bound(y, norms, depth, offset))


def overlap_add(
    xp: ArrayModule, leading: Sequence[int], shares: Iterable[Array], windows: Sequence[Window], dtype: DType
) -> Array:
    """Add each kernel element's share, which has a value for every position, to the cells that the element meets."""
    y = xp.zeros((*leading, *(window.reach for window in windows)), dtype)
    for element, share in zip(elements(windows), shares, strict=True):
        y[..., *_met_by(windows, element)] += share
    return resize_ends(xp, y, [(-window.before, -window.after) for window in windows])


def convolve_transposed(
    xp: ArrayModule, x: Array, w: Array, bias: Array | None, windows: Sequence[Window], groups: int
) -> Result:
    """`x` is [batch, channels, ...] and `w` is [channels, maps / groups, ...]."""
    batch, channels, maps = x.shape[0], x.shape[1], w.shape[1] * groups
    if channels != w.shape[0] or channels % groups:
        raise ValueError(f"the input has {channels} channels, but the weights expect {w.shape[0]}")

    def shares(x: Array, w: Array) -> Iterator[Array]:
        taps, positions = math.prod(w.shape[2:]), math.prod(x.shape[2:])
        columns = x.reshape(batch, groups, channels // groups, positions)
        filters = w.reshape(groups, channels // groups, maps // groups, taps).transpose(0, 2, 3, 1)
        most = block_size(xp, batch * maps * positions, large=True)
        for some in (filters[:, :, start : start + most] for start in range(0, taps, most)):
            count = some.shape[2]
            block = xp.matmul(some.reshape(groups, maps // groups * count, channels // groups), columns)
            yield from (block.reshape(batch, maps, count, *x.shape[2:])[:, :, index] for index in range(count))

    def scatter(x: Array, w: Array) -> Array:
        return overlap_add(xp, (batch, maps), shares(x, w), windows, xp.float64)

    offset = 0.0 if bias is None else bias.reshape(maps, *[1] * len(windows))
    y = scatter(x, w) + offset
    depth = channels // groups * math.prod(w.shape[2:])
    return Result(y, dot_bound(y, lambda: scatter(abs(x), abs(w)) + abs(offset), depth, offset))
