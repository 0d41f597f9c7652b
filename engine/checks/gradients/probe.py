"""Moving several tensors at once, and comparing the objective's change with what their gradients predict."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nodewise.engine.checks.gradients.directions import Part, dot
from nodewise.engine.checks.gradients.objective import Objective
from nodewise.engine.ir.graph import HostArray

OWN, RANDOM = 0, (1, 2)  # The directions.
SHARP = 0.005  # A gradient is right if an error of this share would have shown. In a narrow type, of 16 units.
# Each tensor is moved so far that it changes the objective by this share. Float64 resolves that to six digits, and
# it crosses fewer kinks than rounding to float32 does.
CHANGE = 2.0**-30
LONGEST_STEP = 2.0**-20  # Curvature costs about this share.
FLOAT64_NOISE = 2.0**-50
# Of the predicted change: a parameter's gradient is summed over the batch and all positions, in an unknown order.
SUMMATION = 2.0**-14
# The tolerance is this many times the largest deviation among the samples.
MARGIN = 4
AMONG_TIES = 16  # Exactly on a few kinks, the deviations follow nothing like a normal law.
# Sampling ends early at an error of so many deviations after so many samples. For normal deviations, an honest error
# gets that far less than once in a thousand times.
HOPELESS = {2: 256, 4: 32, 12: MARGIN}


class Probe:
    """The tolerance is measured only as far as an error calls for, since more samples can only widen it."""

    def __init__(self, objective: Objective, parts: Sequence[Part], size: float) -> None:
        """`size` is that of the objective."""
        self._objective, self._parts = objective, parts
        self.steps = [min(LONGEST_STEP, CHANGE * size / (part.sensitivity or math.ulp(0))) for part in parts]
        self.signals = [step * part.sensitivity for step, part in zip(self.steps, parts, strict=True)]
        self._floor = max(SUMMATION, 2 * objective.unit) * math.hypot(*self.signals) + FLOAT64_NOISE * size
        self.sharp = max(SHARP, 16 * objective.unit)
        self.predicted: dict[int, float] = {}
        self.found: dict[int, float] = {}
        self._deviations: dict[int, list[float]] = {direction: [] for direction in (OWN, *RANDOM)}
        self._ties: dict[int, float] = {}  # Further deviations, by direction.
        self._is_tied = False
        self._offsets: dict[int, dict[str, HostArray]] = {}

    def agrees(self) -> bool:
        try:
            return all(map(self._agrees, (OWN, *RANDOM) if any(self.signals) else RANDOM))
        finally:
            self._offsets.clear()

    def is_smooth(self) -> bool:
        """Whether the model's own derivative is finite, and the same on both sides. The step hides any curvature."""
        for direction in RANDOM:
            moves = {part.name: part.offset(direction, CHANGE) for part in self._parts}
            forwards, backwards = self._objective.change(moves), -self._objective.change(_reversed(moves))
            if (
                not abs(forwards - backwards)
                <= self._floor + math.sqrt(self._objective.unit) * abs(forwards)
                < math.inf
            ):
                return False
        return True

    def tolerance(self, *directions: int) -> float:
        return self._floor + (AMONG_TIES if self._is_tied else MARGIN) * self._spread(*directions)

    def _spread(self, *directions: int) -> float:
        return max(deviation for d in directions for deviation in (*self._deviations[d], self._ties.get(d, 0.0)))

    def _agrees(self, direction: int) -> bool:
        error, alike, is_group = self.error(direction), (OWN,) if direction == OWN else RANDOM, len(self._parts) > 1
        # A group that disagrees is split, which costs less than sampling on.
        for count in range(1, 1 + (min(HOPELESS) if is_group else max(HOPELESS))):
            if error <= self.tolerance(*alike):
                return True
            self._sample(direction, count)
            if count in HOPELESS and not is_group and self._is_hopeless(error, count, alike):
                self._allow_for_ties(direction, count)
                if self._is_hopeless(error, count, alike):
                    return False
        return error <= self.tolerance(*alike)

    def _is_hopeless(self, error: float, count: int, directions: Sequence[int]) -> bool:
        return not self._is_tied and error > self._floor + HOPELESS[count] * self._spread(*directions)

    def _allow_for_ties(self, direction: int, count: int) -> None:
        """Samples can all miss one side of a tie among many, and a step backwards from the exact point cannot.

        A framework also breaks all ties one way. Along its own gradient that adds up, where the samples' choices
        cancel. If a share r of the gradient is open, as random directions show, that sum is at most r squared.
        """
        if direction not in self._ties:
            backwards = -self._objective.change(_reversed(self._moves(direction)))
            self._ties[direction] = _distance(backwards, self.found[direction])
            self._is_tied |= self._ties[direction] > self._floor
        if direction == OWN:
            self.error(RANDOM[0])
            self._sample(RANDOM[0], count)
            self._ties[OWN] = max(self._ties[OWN], self._spread(RANDOM[0]) ** 2 / self.signals[0])

    def _moves(self, direction: int) -> dict[str, HostArray]:
        if direction not in self._offsets:
            pairs = zip(self._parts, self.steps, strict=True)
            self._offsets[direction] = {part.name: part.offset(direction, step) for part, step in pairs}
        return self._offsets[direction]

    def excess(self) -> float:
        """What the recording predicts along itself, beyond what is found. It is the sum of the parts' own."""
        self.error(OWN)
        return self.predicted[OWN] - self.found[OWN]

    def error(self, direction: int) -> float:
        if direction not in self.found:
            moves = self._moves(direction)
            self.predicted[direction] = sum(dot(part.gradient, moves[part.name]) for part in self._parts)
            self.found[direction] = self._objective.change(moves)
        return _distance(self.found[direction], self.predicted[direction])

    def _sample(self, direction: int, count: int) -> None:
        """Every other sample steps backwards, so that curvature and jumps show in the deviations too."""
        deviations, moves = self._deviations[direction], self._moves(direction)
        for sample in range(len(deviations), count):
            sign = -1 if sample % 2 else 1
            offsets = moves if sign > 0 else _reversed(moves)
            deviation = _distance(sign * self._objective.change(offsets, sample), self.found[direction])
            deviations.append(deviation / self._objective.widening(sample))


def _reversed(moves: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return {name: np.asarray(-move) for name, move in moves.items()}


def _distance(a: float, b: float) -> float:
    return abs(a - b) if math.isfinite(a - b) else math.inf
