"""The directions in which tensors are moved, and what a recorded gradient predicts for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.interpret.perturb import PERIOD, sample_stride
from nodewise.engine.ir.graph import HostArray, Shape

# An element moves by a share of its tensor's typical size, but not so far that a tiny one leaves the linear range,
# nor so little that a huge one stays where it is.
SCALE_RANGE = 1 / 16, 1024


def noise(shape: Shape, seed: Sequence[int], size: float) -> HostArray:
    """Normal draws, times `size`. They repeat, since drawing each would take as long as running the model."""
    draws = np.random.default_rng(seed).standard_normal(min(math.prod(shape), PERIOD), np.float32)
    return np.resize(draws * np.float32(size), shape)


def typical_size(x: HostArray) -> float:
    some = abs(x.reshape(-1)[:: sample_stride(x.size)])
    some = some[np.isfinite(some) & (some > 0)]
    return float(np.median(some)) if some.size else 1.0


def dot(a: HostArray, b: HostArray) -> float:
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1), dtype=np.float64))


@dataclass(frozen=True, eq=False)
class Part:
    """Some elements of one tensor: those whose `scale` is not zero."""

    name: str
    number: int  # Of the tensor, for its draws.
    values: HostArray
    gradient: HostArray
    scale: HostArray  # What a step of 1 moves each element by.

    @classmethod
    def of(cls, name: str, number: int, values: HostArray, gradient: HostArray) -> "Part":
        size, typical = abs(values).astype(np.result_type(values, np.float32), copy=False), typical_size(values)
        with np.errstate(over="ignore"):
            scale = np.asarray(np.clip(typical, size * SCALE_RANGE[0], size * SCALE_RANGE[1]))
        scale[~np.isfinite(scale) | (scale == 0)] = typical
        return cls(name, number, values, gradient.astype(np.result_type(gradient, np.float32), copy=False), scale)

    def only(self, where: HostArray) -> "Part":
        return replace(self, gradient=np.where(where, self.gradient, 0), scale=self.scale * where)

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.scale))

    @cached_property
    def sensitivity(self) -> float:
        """By the recording, how much the objective changes with a random step of 1."""
        terms = np.multiply(self.gradient, self.scale, dtype=np.float64)
        return math.sqrt(dot(terms, terms))

    def offset(self, direction: int, step: float) -> HostArray:
        """Direction 0 is the gradient's own, which shows an error in size however many kinks are near."""
        if direction:
            return np.asarray(self.scale * noise(self.scale.shape, (direction, self.number), step))
        # With equal weights, a gradient that is too large would hide one that is too small.
        weight = np.random.default_rng(self.number).uniform(1, 2)
        terms = np.multiply(self.gradient, self.scale, dtype=np.float64)
        terms *= step * weight / self.sensitivity if self.sensitivity else 0
        return np.asarray(np.multiply(terms, self.scale, dtype=self.scale.dtype))

    def ties_apart(self) -> list["Part"]:
        """Most kinks are at zeros, or among equal elements, of which all but one get no gradient."""
        for where in (lambda: self.values == 0, self._repeated, lambda: self.gradient == 0):
            if 0 < np.count_nonzero(self.scale * (marked := where())) < self.size:
                return [self.only(marked), self.only(~marked)]
        return []

    def _repeated(self) -> HostArray:
        _, places, counts = np.unique(self.values, return_inverse=True, return_counts=True)
        return np.asarray(counts[places].reshape(self.values.shape) > 1)

    def halves(self) -> list["Part"]:
        """By value, since a kink lies at one."""
        places, lower = np.flatnonzero(self.scale), np.zeros(self.scale.shape, bool)
        lower.flat[places[np.argsort(self.values.flat[places], kind="stable")[: self.size // 2]]] = True
        return [self.only(lower), self.only(~lower)]
