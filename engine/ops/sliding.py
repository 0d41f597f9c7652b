"""Convolution and pooling over given windows, which always run along an array's last axes."""

import itertools
import math
from collections.abc import Callable, Sequence

from engine.device import Array, ArrayModule
from engine.ops.bounds import dot_bound, summed
from engine.ops.geometry import Window
from engine.ops.kernels import norm
from engine.ops.registry import Result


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


def cells_inside(xp: ArrayModule, windows: Sequence[Window]) -> Array:
    """How many cells of the data each position covers."""
    return _fold(xp, xp.ones([w.size for w in windows]), windows, xp.add, 0)


def average_pool(xp: ArrayModule, x: Array, windows: Sequence[Window], divisor: Array) -> Result:
    y = _fold(xp, x, windows, xp.add, 0) / divisor
    return summed(y, lambda: _fold(xp, abs(x), windows, xp.add, 0) / divisor, math.prod(w.kernel for w in windows))


def convolve(xp: ArrayModule, x: Array, w: Array, bias: Array | None, windows: Sequence[Window], groups: int) -> Result:
    """`x` is [batch, channels, ...] and `w` is [maps, channels / groups, ...]."""
    batch, channels, maps, rank = x.shape[0], x.shape[1], w.shape[0], len(windows)
    if channels != w.shape[1] * groups or maps % groups:
        raise ValueError(f"the input has {channels} channels, but the weights expect {w.shape[1] * groups}")
    counts = [window.count for window in windows]
    depth = math.prod(w.shape[1:])
    cells = resize_ends(xp, x, [(window.before, window.after) for window in windows])
    spatial = tuple(range(2, 2 + rank))
    views = xp.lib.stride_tricks.sliding_window_view(cells, tuple(window.span for window in windows), spatial)
    views = views[
        ..., *(slice(None, None, w.stride) for w in windows), *(slice(None, None, w.dilation) for w in windows)
    ]
    patches = views.transpose(0, 1, *(axis + rank for axis in spatial), *spatial)
    filters = w.reshape(groups, maps // groups, depth)
    y = xp.matmul(filters, patches.reshape(batch, groups, depth, math.prod(counts))).reshape(batch, maps, *counts)
    offset = 0.0 if bias is None else bias.reshape(maps, *[1] * rank)
    if bias is not None:
        y += offset

    def norms() -> Array:
        energy = (x * x).reshape(batch, groups, channels // groups, *x.shape[2:]).sum(axis=2)
        patch_norms = xp.sqrt(_fold(xp, energy, windows, xp.add, 0)).reshape(batch, groups, 1, math.prod(counts))
        return (norm(xp, filters, -1) * patch_norms).reshape(y.shape) + abs(offset)

    return Result(y, dot_bound(y, norms, depth))


def convolve_transposed(
    xp: ArrayModule, x: Array, w: Array, bias: Array | None, windows: Sequence[Window], groups: int
) -> Result:
    """`x` is [batch, channels, ...] and `w` is [channels, maps / groups, ...]."""
    batch, channels, maps = x.shape[0], x.shape[1], w.shape[1] * groups
    if channels != w.shape[0] or channels % groups:
        raise ValueError(f"the input has {channels} channels, but the weights expect {w.shape[0]}")

    def scatter(x: Array, w: Array) -> Array:
        columns = x.reshape(batch, groups, channels // groups, math.prod(x.shape[2:]))
        filters = w.reshape(groups, channels // groups, math.prod(w.shape[1:])).transpose(0, 2, 1)
        shares = xp.matmul(filters, columns).reshape(batch, maps, *w.shape[2:], *x.shape[2:])
        y = xp.zeros((batch, maps, *(window.reach for window in windows)))
        for element in itertools.product(*(range(window.kernel) for window in windows)):
            y[..., *(window.tap(i) for window, i in zip(windows, element, strict=True))] += shares[:, :, *element]
        return resize_ends(xp, y, [(-window.before, -window.after) for window in windows])

    offset = 0.0 if bias is None else bias.reshape(maps, *[1] * len(windows))
    y = scatter(x, w) + offset
    depth = channels // groups * math.prod(w.shape[2:])
    return Result(y, dot_bound(y, lambda: scatter(abs(x), abs(w)) + abs(offset), depth))
