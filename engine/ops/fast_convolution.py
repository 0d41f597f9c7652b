"""What a convolution loses if cuDNN takes it through Winograd's transform or Fourier's.

onnxruntime lets cuDNN choose, and turning TF32 off rules out only the tensor cores. Both transforms need strides and
dilations of 1, and compute in the type of sums. An output then errs in proportion to its neighbours, not to itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import sliding
from nodewise.engine.ops.bounds import wider_on_cuda
from nodewise.engine.ops.geometry import Window
from nodewise.engine.ops.interpolation import SINGLE_UNIT, finite_part
from nodewise.engine.ops.registry import Result

# By kernel: the side of the largest tile of outputs, and the gain. Along each of two axes, output i is the sum over
# the points a of A[i, a] * (G @ w)[a] * (B @ x)[a]. Those terms cancel, but their roundings do not: they are larger
# than a direct sum's by the root of the sum of A[i, a]² * mean(G[a]²) * sum(B[a]²), once for each axis.
# That gives 31.4 for F(4, 3) at 0, ±1, ±2 and infinity. cuDNN does not publish the points of its F(9, 5). Sets of small
# whole numbers and their reciprocals give 30,000 to 53,000.
WINOGRAD = {(3, 3): (4, 32.0), (5, 5): (9, 53_000.0)}
# Three transforms along two axes round their constants and their sums. That makes a walk of about 3 roundings of the
# gain, and the worst of a million outputs lies 5 times as far out. Weight in a kernel's corner meets twice the gain.
TRANSFORMS = 32
# Each of three Fourier transforms has about 2¹⁶ points or fewer, and a term meets one butterfly for each bit.
BUTTERFLIES = 3 * 16


@dataclass(frozen=True)
class _Convolution:
    xp: ArrayModule
    x: Array  # [batch, channels, ...]
    energies: Array  # The sum of each kernel's squares: [groups, maps / groups, channels / groups].
    y: Array  # Without the bias.
    windows: Sequence[Window]

    @cached_property
    def _patches(self) -> Array:
        """The sum of each patch's squares: [batch, groups, channels / groups, positions]."""
        groups, _, channels = self.energies.shape
        sums = sliding.window_sums(self.xp, self.x * self.x, self.windows)
        return sums.reshape(len(self.x), groups, channels, -1)

    def fourier(self) -> Array:
        """Every frequency holds some of each cell, so the roundings spread evenly over a tile or the whole plane.

        By Parseval they follow the root mean square of the cells there, which the largest patch bounds. Each frequency
        is a dot product over the channels, and the butterflies lengthen its walk.
        """
        xp, channels = self.xp, self.energies.shape[2]
        norms = xp.sqrt(self.energies.sum(axis=2) * self._patches.sum(axis=2).max(axis=2)[..., None])
        return (4 + 2 * math.sqrt(channels + BUTTERFLIES)) * norms.reshape(*self.y.shape[:2], *[1] * len(self.windows))

    def winograd(self, tile: int, gain: float) -> Array:
        """The sum over the channels rounds like a random walk, at the gain times the size of the outputs in the tile.

        That size is what terms of mixed sign would give, or what the outputs really are if the terms lean one way.
        Any tile that holds an output lies within `around` it.
        """
        xp, taps = self.xp, math.prod(window.kernel for window in self.windows)
        around = [Window(size, 2 * tile - 1, 1, 1, tile - 1, size) for size in self.y.shape[2:]]
        mixed = sliding.max_pool(xp, xp.matmul(self.energies, self._patches).reshape(self.y.shape) / taps, around)
        leaning = sliding.window_sums(xp, self.y * self.y, around) / sliding.cells_inside(xp, around)
        return (gain * (TRANSFORMS + 2 * math.sqrt(self.energies.shape[2]))) * xp.sqrt(xp.maximum(mixed, leaning))


def allowed(
    xp: ArrayModule,
    result: Result,
    x: Array,
    w: Array,
    bias: Array | None,
    windows: Sequence[Window],
    groups: int,
    transposed: bool = False,
) -> Result:
    """A convolution's result, with room for either transform on CUDA. Neither pays for a kernel of one cell."""

    def error(p: Precision) -> Array:
        kernel = tuple(window.kernel for window in windows)
        plain = all(window.stride == window.dilation == 1 for window in windows)
        if not (plain and math.prod(kernel) > 1 and x.size and w.size):
            return 0.0
        energies, at = (w * w).sum(axis=tuple(range(2, w.ndim))).reshape(groups, -1, w.shape[1]), windows
        if transposed:  # It is the convolution with the mirrored kernel.
            energies = xp.swapaxes(energies, 1, 2)
            at = [replace(v, size=v.count, before=v.kernel - 1 - v.before, count=v.size) for v in windows]
        y = result.value if bias is None else result.value - bias.reshape(-1, *[1] * len(windows))
        # A transform also spreads NaN and infinity to outputs that do not read them. That is not rounding.
        convolution = _Convolution(xp, finite_part(xp, x), energies, finite_part(xp, y), at)
        units = convolution.fourier()
        if kernel in WINOGRAD and p.unit >= SINGLE_UNIT:  # cuDNN has none for float64.
            units = xp.maximum(units, convolution.winograd(*WINOGRAD[kernel]))
        return p.sum_unit * units

    return wider_on_cuda(result, error)
