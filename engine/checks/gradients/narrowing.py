"""From all tensors together down to those that are wrong, or that kinks leave open."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nodewise.engine.checks.gradients.directions import Part
from nodewise.engine.checks.gradients.objective import Objective
from nodewise.engine.checks.gradients.probe import OWN, RANDOM, Probe

# Where kinks blur a probe, narrowing down is required until it has agreed sharply in size, and this well in direction.
BLURRED = 0.25
# It goes on from there for this much work, in elements computed, and for so many probes at most.
SPARE_WORK, SPARE_PROBES = 10**7, 100
# A gradient below this share of the objective may be all rounding, as that of a bias before a normalisation is.
NEGLIGIBLE = 1e-5
WORST_FIRST = ("wrong", "ambiguous", "negligible", "ok")


@dataclass(frozen=True)
class Held:
    """What became of one part. The tolerances are shares of its recorded gradient."""

    part: Part
    status: Literal["ok", "wrong", "ambiguous", "negligible"]
    in_size: float = 0.0
    in_direction: float = 0.0
    detail: str = ""


def worst_of(parts: Sequence[Held]) -> Held:
    return min(parts, key=lambda held: (WORST_FIRST.index(held.status), -held.in_direction))


def examine(objective: Objective, whole: Sequence[Part]) -> Iterator[Held]:
    parts, broken = [], []
    for part in whole:
        finite = np.isfinite(part.gradient)
        parts.append(part if finite.all() else part.only(finite))
        broken += [] if finite.all() else [part.only(~finite)]
    size = max(objective.size, statistics.median(part.sensitivity for part in parts))
    for part in broken:
        # What the recording says is not asked: only whether the model has a finite derivative there.
        blank = Part(part.name, part.number, part.values, np.zeros_like(part.gradient), part.scale)
        if Probe(objective, [blank], size).is_smooth():
            yield Held(blank, "wrong", detail=f"{blank.size:,} of its elements are not finite, and the model's are")
        else:
            yield Held(blank, "ambiguous", math.inf, math.inf, "it is not finite")
    yield from _Narrowing(objective, size).run([part for part in parts if part.size])


class _Narrowing:
    def __init__(self, objective: Objective, size: float) -> None:
        self._objective, self._size = objective, size
        self._spare = min(SPARE_WORK // objective.work, SPARE_PROBES)
        self._pending: deque[Sequence[Part]] = deque()

    def run(self, parts: Sequence[Part]) -> Iterator[Held]:
        self._pending.extend([parts] if parts else [])
        while self._pending:
            parts = self._pending.popleft()
            probe = Probe(self._objective, parts, self._size)
            if len(parts) > 1 and any(probe.signals) and (apart := self._standing_out(parts, probe)):
                rest = [part for part in parts if part not in apart]
                self._pending += [*([part] for part in apart), *[rest] * bool(rest)]
            elif probe.agrees():
                yield from self._settle(parts, probe)
            elif len(parts) > 1:
                self._halve(parts)
            else:
                yield Held(parts[0], "wrong", detail=_difference(probe))

    def _standing_out(self, parts: Sequence[Part], probe: Probe) -> list[Part]:
        """Those that are too far off in size to hide in a group's tolerance. Each halving takes one run."""
        limit, found, pending = probe.sharp * max(probe.signals), list[Part](), [(parts, probe.excess())]
        while pending:
            some, excess = pending.pop()
            if abs(excess) <= limit:
                continue
            if len(some) == 1:
                found += some
                continue
            earlier, later = some[: len(some) // 2], some[len(some) // 2 :]
            of_later = Probe(self._objective, later, self._size).excess()  # Less of the model follows these.
            pending += (earlier, excess - of_later), (later, of_later)
        return found

    def _halve(self, parts: Sequence[Part]) -> None:
        self._pending += parts[: len(parts) // 2], parts[len(parts) // 2 :]

    def _settle(self, parts: Sequence[Part], probe: Probe) -> Iterator[Held]:
        """Agreement clears only the parts that could have broken it."""
        judged = [self._judged(*each, probe) for each in zip(parts, probe.steps, probe.signals, strict=True)]
        yield from (held for held in judged if held.status == "ok")
        doubts = {held: signal for held, signal in zip(judged, probe.signals, strict=True) if held.status != "ok"}
        again = [held.part for held, signal in doubts.items() if self._spare > 0 or not _will_do(probe, signal)]
        self._spare -= bool(again)
        if len(again) < len(parts):
            self._pending.extend([again] if again else [])
        elif all(held.status == "negligible" for held in doubts):
            again = []
        elif len(parts) > 1:
            self._halve(parts)
        else:
            pieces = parts[0].ties_apart()
            pieces = pieces or (parts[0].halves() if self._spare > 0 and parts[0].size > 1 else [])
            self._pending += ([piece] for piece in pieces)
            again = again if pieces else []
        yield from (held for held in doubts if held.part not in again)

    def _judged(self, part: Part, step: float, signal: float, probe: Probe) -> Held:
        own, random = probe.tolerance(OWN), probe.tolerance(*RANDOM)
        small = part.sensitivity + random / step <= max(NEGLIGIBLE, 16 * self._objective.unit) * self._size
        if not signal:
            return Held(part, "ok") if small else Held(part, "ambiguous", math.inf, math.inf)
        sharp = max(own, random) <= probe.sharp * signal
        return Held(part, "ok" if sharp else "negligible" if small else "ambiguous", own / signal, random / signal)


def _will_do(probe: Probe, signal: float) -> bool:
    """For a part of this signal. In a group, none of the strongest has stood out."""
    if not signal or max(map(probe.error, RANDOM)) > BLURRED * signal:
        return False
    is_sifted = len(probe.signals) > 1 and math.isclose(signal, max(probe.signals))
    return is_sifted or probe.error(OWN) <= probe.sharp * signal


def _difference(probe: Probe) -> str:
    """How the recording of a single part differs, as words that follow its name."""
    (signal,) = probe.signals
    if not signal:
        return "it is zero where the model's is not"
    predicted, found = probe.predicted[OWN], probe.found[OWN]
    if abs(found - predicted) > probe.tolerance(OWN):
        if abs(found) <= probe.tolerance(OWN):
            return "along it, the model's gradient is zero"
        within = percent(probe.tolerance(OWN) / abs(found))
        return f"along itself, it is {predicted / found:.5g} times the model's, where rounding explains {within}"
    error = max(abs(probe.found[d] - probe.predicted[d]) for d in RANDOM if d in probe.found) / signal
    within = percent(probe.tolerance(*RANDOM) / signal)
    return f"in a random direction, it is off by {percent(error)} of its size, where rounding explains {within}"


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
