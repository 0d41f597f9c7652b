"""Whether a quantised region differs from the original's by no more than its own scales explain.

Activations and weights are taken apart. The engine runs the derived region without rounding its activations, so their
loss, however large, leaves no room for a fault. What is left is the weights' noise. Its size is measured by moving
each code by one step, which holds for any scales, bit widths and blocks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from nodewise.engine.interpret.evaluate import Intercept
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.values import Array, ArrayModule, Tensor
from nodewise.engine.ops.registry import Result, Saturation, tensor_of
from nodewise.engine.ops.traits import draws, is_quantised
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.layouts import long_axes
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.weights import Key, Relation, Weight, moving_codes, substituting

# Runs with moved codes. A small tensor's noise takes more of them to measure, and they cost it little.
RUNS, SMALL_RUNS, SMALL = 4, 12, 4096


def _unrounded(saturation: Saturation, result: Result) -> Tensor:
    tensor = tensor_of(result)
    return tensor if result.unrounded is None else Tensor(result.unrounded(saturation), tensor.dtype)


@dataclass
class QuantisedRegion:
    ours: Region
    theirs: Region
    laid_out: Callable[[Array | None], Array | None]  # A result of `theirs`, as real numbers in the original's layout.
    relations: Sequence[Relation]
    unrelated: Sequence[Weight]

    def unexplained(self, got: Array, right: Array) -> Array:
        """`right`, plus what quantisation does not explain of its difference from `got`."""
        xp = self.ours.device.xp
        if any(map(draws, self.theirs.nodes)) or self._unsaturated is None:  # Another draw would pass for noise.
            return got
        with np.errstate(all="ignore"):
            right = right.astype(xp.float64)
            answers = [got.astype(xp.float64), self._unsaturated]
            references = list(self._references(right))
            noises = self._noises()
            powers = list(itertools.islice(noises, 1))
            clipping = finite(xp, references[0][0] - right) ** 2  # A bias may have been corrected for that too.
            for thorough in (False, True):
                if thorough:
                    # A quantiser whose range ends at 0 or 6 may do the work of a Relu or a Clip.
                    saturated = self._ideal("at zero"), self._ideal("at both ends")
                    answers += [y for y in saturated if y is not None]
                    powers += itertools.islice(noises, (SMALL_RUNS if got.size < SMALL else RUNS) - 1)
                power = clipping + (sum(powers) / len(powers) if powers else 0.0)
                residues = ((_beyond(xp, answers, values), margin) for values, margin in references)
                residue = next(
                    (r for r, margin in residues if not _is_noise(xp, r, power, right, margin, thorough)), None
                )
                if residue is None:
                    return self._unsaturated if self._has_another_scale(references) else right
            return xp.where(xp.isfinite(right) & xp.isfinite(residue), right + residue, got)

    def _has_another_scale(self, references: Sequence[tuple[Array, float]]) -> bool:
        """Coarse weights make much noise, and that could hide a wrong scale. But noise does not follow the product.

        If the weights fit with no outlier, their fitted gain is known to a step or two of the largest. So a scale is
        wrong if it moves that weight by twice as much.
        """
        xp, related = self.ours.device.xp, [r for r in self.relations if r.theirs.quantised]
        if len(references) < 2 or len(related) != 1 or (only := related[0]).outliers or only.clipped.any():
            return False
        reference, stored = references[1][0], only.theirs
        least = 2 * thresholds.OUTLIER_STEPS * (stored.step.max() / abs(stored.values).max()).item()
        residue = finite(xp, self._unsaturated - reference)
        power = (residue * residue).sum().item()
        if reference.size < thresholds.MANY_VALUES or not power > (least / 4) ** 2 * (finite(xp, reference) ** 2).sum():
            return False
        larger = self.ours.with_intercept(substituting({only.ours.key: only.restored * (1 + least)})).run()
        if larger is None or larger.shape != reference.shape:
            return False
        change = finite(xp, larger - reference)
        along, own = (residue * change).sum().item(), (change * change).sum().item()
        return bool(abs(along) > own and along * along > thresholds.FOLLOWING_SHARE * own * power)

    def noiseless_db(self, right: Array) -> float:
        *_, (reference, _) = self._references(right)
        answers = (answer for answer in (self._unsaturated, self._ideal("at zero")) if answer is not None)
        return max((snr_db(self.ours.device, answer, reference) for answer in answers), default=-math.inf)

    def quantised_nans(self, got: Array, right: Array) -> Array | None:
        """The elements that are numbers only because a quantiser on their way cannot hold NaN."""
        hidden = (right != right) & (got == got)
        return (
            hidden & (self._unsaturated != self._unsaturated)
            if hidden.any() and self._unsaturated is not None
            else None
        )

    @cached_property
    def _unsaturated(self) -> Array | None:
        return self._ideal("nowhere")

    def _ideal(self, saturation: Saturation, intercept: Intercept | None = None) -> Array | None:
        found = self.laid_out(self.theirs.with_intercept(intercept).run(partial(_unrounded, saturation)))
        return None if found is None else found.astype(np.float64)

    def _references(self, right: Array) -> Iterator[tuple[Array, float]]:
        """What the original gives with some of the derived weights, and the noise that may remain beside that."""
        xp, related = self.ours.device.xp, [r for r in self.relations if r.theirs.quantised]

        def with_weights(weights: dict[Key, Array]) -> Array:
            found = self.ours.with_intercept(substituting(weights)).run() if weights else None
            return found if found is not None and found.shape == right.shape else right

        clipped = {r.ours.key: xp.where(r.clipped, r.restored, r.ours.values) for r in related if r.clipped.any()}
        yield with_weights(clipped), thresholds.NOISE_MARGIN
        exchangeable = not any(is_quantised(r.ours.node) for r in related)
        if related and exchangeable and not any(weight.quantised for weight in self.unrelated):
            yield with_weights({r.ours.key: r.restored for r in related}), thresholds.RESIDUE_MARGIN

    def _noises(self) -> Iterator[Array]:
        """Samples of the power that rounding the weights adds to each element."""
        xp = self.ours.device.xp
        for seed in itertools.count():
            moved = self._ideal("nowhere", moving_codes(self.theirs, np.random.default_rng(seed)))
            if moved is None or not (change := finite(xp, moved - self._unsaturated)).any():
                if moved is None or seed >= SMALL_RUNS or moved.size >= SMALL:
                    return
                change = xp.zeros(moved.shape)
            yield change * change * (2 * thresholds.ROUNDING_POWER)  # Half of the codes have moved.


def _beyond(xp: ArrayModule, answers: Sequence[Array], right: Array) -> Array:
    """How far the range of the answers is from `right`. It is infinite if the first is not finite where that is."""
    low, high = (functools.reduce(end, answers) for end in (xp.fmin, xp.fmax))
    gap = xp.minimum(xp.maximum(right, low), high) - right
    # An unrounded code is a float64 beside its zero point, which swallows what is this much smaller than the rest.
    swallowed = 2.0**-40 * xp.where(abs(right) < thresholds.HUGE, abs(right), 0.0).max() if right.size else 0.0
    gap = xp.where((answers[0] == 0) & (abs(gap) <= swallowed), 0.0, gap)
    alike = (answers[0] == right) | ((answers[0] != answers[0]) & (right != right))
    return xp.where(alike, 0.0, xp.where(xp.isfinite(answers[0]) & xp.isfinite(gap), gap, math.inf))


def _is_noise(xp: ArrayModule, residue: Array, power: Array, right: Array, margin: float, thorough: bool) -> bool:
    """In all, and in each channel. A first look has one sample of the noise, and so allows for no bad luck."""
    error, signal = residue * residue, finite(xp, right) ** 2
    sizes = long_axes(error.shape) or (1,)
    # Rows that are much alike have the same noise, so only the channels can be counted on to be independent.
    channels = min(sizes[-1], error.shape[1] if error.ndim > 2 else sizes[-1]) if error.ndim < 4 else error.shape[1]
    allowed = margin**2 + thorough * thresholds.CHANNEL_POWER / max(channels, 1)
    if not error.sum() <= allowed * power.sum():
        return False
    share = finite(xp, power.sum() / signal.sum())
    for axis in range(error.ndim):
        over = tuple(other for other in range(error.ndim) if other != axis)
        own, typical = power.mean(axis=over), xp.maximum(power.mean(), share * signal.mean(axis=over))
        if not (error.mean(axis=over) <= max(margin**2 * 4, 16) * (own + typical)).all():
            return False
    return True
