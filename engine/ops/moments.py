"""The mean and variance that normalisations take, and how far honest ways of taking them may be off."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion, kernels
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT
from nodewise.engine.ops.registry import Result

# A block of CUDA's fused normalisations. A term meets a vector of 8, a warp's 5 shuffles, and up to 32 warps' sums.
BLOCK_THREADS, TREE_DEPTH = 256, 45


@dataclass(frozen=True)
class Moments:
    """The statistics of `x` along `axes`. Each keeps those axes, with size 1."""

    xp: ArrayModule
    x: Result
    axes: kernels.Axes
    epsilon: float
    centred: bool = True  # Otherwise the mean counts as 0, as in RMS normalisation.
    one_pass: bool = False  # The operator's definition lets a kernel take E[x²] - E[x]², which cancels.
    stash: Precision | None = None  # The type that the model names for this stage. By default, that of sums.
    after_root: bool = False  # Epsilon is added to the standard deviation, and not to the variance.
    one_pass_on_cuda: bool = False  # The definition does not, but the CUDA provider's kernel takes it.

    @cached_property
    def mean(self) -> Array:
        return self._average(self.x.value) if self.centred else 0.0

    @cached_property
    def deviations(self) -> Array:
        return self.x.value - self.mean if self.centred else self.x.value

    @cached_property
    def variance(self) -> Array:
        return self._average(self.deviations * self.deviations)

    def mean_result(self) -> Result:
        return _stored(self.mean, self._mean_error)

    def variance_result(self) -> Result:
        return _stored(self.variance, self._variance_error)

    def gain_result(self) -> Result:
        """One over the standard deviation."""
        return _stored(self._gain(self.variance), self._gain_error)

    def normalised(self, scale: Array = 1.0, bias: Array | None = None) -> Result:
        gain = self._gain(self.variance)
        scaled = self.deviations * gain * scale
        y = scaled if bias is None else scaled + bias

        def bound(p: Precision) -> Array:
            # Kernels may fold the mean into the bias, so x and the mean count apart.
            folding = (2 * ARITHMETIC * self._working(p).unit) * (abs(self.x.value) + abs(self.mean))
            shift = fusion.error(self.x, p) + self._mean_error(p) + folding
            first = shift * gain + (abs(self.deviations) + shift) * self._gain_error(p)
            second = (ARITHMETIC * p.unit) * (2 * abs(scaled) + abs(y))
            slack = (first + p.floor) * abs(scale) + second
            return self.xp.where(self.xp.isnan(slack), math.inf, slack)  # A scale of 0 does not mend a lost gain.

        return Result(y, bound)

    def in_half_steps(self, scale: Array, p: Precision) -> Array:
        """What `normalised` loses if the statistics are rounded to the result's type, and each step computes in it.

        The rounded mean shifts every deviation. The subtraction, the product, the root and the quotient round once
        each, and five roundings under the root count half. The variance and the product may also underflow.
        """
        gain = self._gain(self.variance)
        relative = 7 * p.unit + p.floor * gain * gain
        return (p.unit * abs(self.mean) + relative * abs(self.deviations)) * gain * abs(scale) + p.floor * gain

    @property
    def _count(self) -> int:
        return kernels.extent(self.x.value, self.axes)

    def _average(self, values: Array) -> Array:
        return values.sum(axis=self.axes, keepdims=True) / self._count

    def _gain(self, variance: Array) -> Array:
        root = self.xp.sqrt
        return 1 / (root(variance) + self.epsilon if self.after_root else root(variance + self.epsilon))

    def _working(self, p: Precision) -> Precision:
        return self.stash or replace(p, unit=p.sum_unit, largest=p.sum_largest, floor=p.sum_floor)

    def _sum_unit(self, p: Precision) -> float:
        """What an average may lose, as a part of its largest partial sum."""
        working = self._working(p)
        return self._count * working.sum_unit + QUOTIENT * working.unit

    def _mean_error(self, p: Precision) -> Array:
        if not self.centred:
            return 0.0
        # No partial sum exceeds the larger of the positive terms' sum and the negative terms' sum.
        own = self._sum_unit(p) * (self._average(abs(self.x.value)) + abs(self.mean)) / 2
        return own if self.x.bound is None else own + self._average(self.x.bound(p))

    def _variance_error(self, p: Precision) -> Array:
        xp, working, shift = self.xp, self._working(p), self._mean_error(p)
        squares = self.variance + self.mean * self.mean
        if self.one_pass:
            slack = self._sum_unit(p) * squares + 2 * abs(self.mean) * shift
        else:  # Welford's updates lose the deviation times the root mean square. Two passes lose less.
            slack = self._sum_unit(p) * xp.sqrt(self.variance) * xp.sqrt(squares)
        if self.one_pass_on_cuda and p.cuda:
            # Each thread adds its own terms, and a tree joins the threads. E[x²] errs like a random walk over those
            # additions, and the square of E[x] twice as much.
            additions = self._count / BLOCK_THREADS + TREE_DEPTH
            slack = slack + 3 * (4 + 2 * math.sqrt(additions)) * working.sum_unit * squares
        if self.x.bound is not None:
            given = self.x.bound(p)
            slack = slack + self._average((2 * abs(self.deviations) + given) * given)
        summed = squares if self.one_pass else self.variance
        overflows = summed * self._count >= working.sum_largest
        return xp.where(overflows, math.inf, slack + shift * shift + working.floor)

    def _gain_error(self, p: Precision) -> Array:
        xp, slack, gain = self.xp, self._variance_error(p), self._gain(self.variance)
        low = self.variance - slack
        # A sum of squares is never negative. A difference can be, and then its root is NaN.
        highest = self._gain(low if self.one_pass or (self.one_pass_on_cuda and p.cuda) else xp.maximum(low, 0.0))
        spread = xp.maximum(highest - gain, gain - self._gain(self.variance + slack))
        spread = xp.where(xp.isnan(spread) | xp.isinf(slack), math.inf, spread)
        return spread + (2 * QUOTIENT * self._working(p).unit) * gain


def _stored(value: Array, slack: Callable[[Precision], Array]) -> Result:
    return Result(value, lambda p: slack(p) + (ARITHMETIC * p.unit) * abs(value))
