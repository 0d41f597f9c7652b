"""The weighted sum of a model's outputs, whose gradients were recorded, and how it changes as tensors move."""

import math
from collections.abc import Sequence

import numpy as np

from nodewise.engine.arrays.device import Device, on_host, storable
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.checks.gradients.conventions import holds_floats
from nodewise.engine.checks.gradients.directions import noise, typical_size
from nodewise.engine.checks.gradients.runs import Offsets, Point, Runs
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.gradients import Gradients
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import HostArray, Sample
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Tensor

FLOAT32_UNIT = precision_of(np.dtype(np.float32)).unit
# The roundings of a long float32 sum come to a few units. A narrower type sums in float32, and rounds once.
SUM_UNITS = 8
# Among millions of elements only a few lie near a kink, and a sample of the usual size can miss the one that a
# runtime crossed. So some pairs of samples go this many times as far.
REACH = (8, 1, 1)
# Smaller constants are exponents, scales and thresholds, which every runtime takes as they are.
LEAST_WEIGHTS = 9
NODE_WORK = 5000  # Calling an operator takes about as long as computing this many elements.


class Objective:
    """A batch that the model takes in `pieces` is one sum over them. The arrays here are those of the whole batch."""

    def __init__(
        self, model: Model, pieces: Sequence[Sample], recorded: Gradients, weights: Gradients, device: Device
    ) -> None:
        graph, self._model, self._device, self._recorded = model.graph, model, device, recorded
        needed = {*recorded.arrays, *(weights.arrays or graph.outputs)}
        needed |= {graph.lengths[name] for name in needed if name in graph.lengths}
        self._runs = [Runs(device, graph, piece, needed) for piece in pieces]
        self.values = {name: self._whole(name, recorded) for name in recorded.arrays}
        self._weights = self._weights_of_pieces(weights if weights.arrays else self._of_a_loss())
        terms = [self._weighted(w, runs.exact.tensors[name].data) for runs, some in self._each for name, w in some]
        self.size = math.sqrt(sum(float((term * term).sum()) for term in terms))
        if not math.isfinite(self.size):
            raise Unsupported("A weighted output is not finite, so it has no derivative.")
        floats = [t for runs in self._runs for t in runs.exact.tensors.values() if holds_floats(t.data)]
        types = {*(t.dtype for t in floats), *(array.dtype for array in recorded.arrays.values())}
        # A float64 difference keeps half of its digits, so a float64 model is held no closer than a float32 one.
        self.unit = max([FLOAT32_UNIT, *(precision_of(t).unit for t in types if is_float(t) and t.itemsize == 2)])
        self._rounding = max(self.unit, SUM_UNITS * FLOAT32_UNIT)
        self.work = sum(t.data.size + NODE_WORK for t in floats)
        self._points: dict[int, list[Point] | None] = {}

    @property
    def _each(self) -> list[tuple[Runs, list[tuple[str, Array]]]]:
        return [(runs, list(weights.items())) for runs, weights in zip(self._runs, self._weights, strict=True)]

    def widening(self, sample: int) -> float:
        """How much more a sample deviates than one of the usual size. The kinks that it crosses add up as noise."""
        return math.sqrt(self._shake(sample) / self._rounding)

    def _shake(self, sample: int) -> float:
        return max(self.unit, SUM_UNITS * FLOAT32_UNIT * REACH[sample // 2 % len(REACH)])

    def change(self, offsets: Offsets, sample: int | None = None) -> float:
        """How much the sum grows. A numbered `sample` is taken as a runtime that rounds might find it.

        NaN if the move leaves the model's domain.
        """
        points = [runs.exact for runs in self._runs] if sample is None else self._nearby(sample)
        rounding, total = 0.0 if sample is None else self._rounding, 0.0
        if points is None:
            return math.nan
        try:
            for number, (runs, point, weights) in enumerate(zip(self._runs, points, self._weights, strict=True)):
                for name, y in runs.moved(point, self._share(offsets, number), weights, rounding, sample or 0).items():
                    with np.errstate(all="ignore"):
                        total += float(self._weighted(weights[name], y.data - point.tensors[name].data).sum())
        except (Misfit, ValueError):  # The move has tipped a size.
            return math.nan
        return total

    def _weighted(self, weights: Array, y: Array) -> Array:
        return weights * self._device.xp.where(weights != 0, y, 0.0)

    def _share(self, arrays: Offsets, number: int) -> dict[str, Array]:
        """One piece's rows of each array."""
        shares = {}
        for name, array in arrays.items():
            shape = self._runs[number].exact.tensors[name].data.shape
            rows = array if array.shape == shape else array[number * shape[0] : (number + 1) * shape[0]]
            shares[name] = self._device.place(rows)
        return shares

    def _whole(self, name: str, given: Gradients) -> HostArray:
        """The values of a tensor, which must suit its gradient."""
        tensors, shape = [runs.exact.tensors[name] for runs in self._runs], given.arrays[name].shape
        where = f'"{given.keys[name]}" in {given.file}'
        if not holds_floats(tensors[0].data):
            raise InputError("wrong_type", f"{where} is the gradient of a tensor that holds no floats, and has none.")
        arrays = [on_host(tensor.data) for tensor in tensors]
        alike = arrays[0].ndim and all(array.shape == arrays[0].shape for array in arrays)
        joined = len(arrays) > 1 and alike and name not in self._model.graph.constants and arrays[0].shape != shape
        values = np.concatenate(arrays) if joined else arrays[0]
        if values.shape != shape or not (alike or values.size == 1):
            problem = f"has the shape {list(shape)}, but that tensor of {self._model.name} has {list(values.shape)}"
            raise InputError("wrong_shape", f"{where} {problem}.")
        return values

    def _of_a_loss(self) -> Gradients:
        name, *others = self._model.graph.outputs
        y = self._runs[0].exact.tensors[name].data
        if others or not holds_floats(y) or y.size != 1:
            problem = f"{self._model.name} gives more than one number, so its gradients depend on the outputs' weights"
            raise InputError("wrong_options", f"{problem}. Give those with --output-gradients.")
        return Gradients("", {name: np.ones(y.shape)}, {name: name})

    def _weights_of_pieces(self, given: Gradients) -> list[dict[str, Array]]:
        for name in given.arrays:
            self._whole(name, given)
        wide = {name: storable(array).astype(np.float64) for name, array in given.arrays.items()}
        pieces = [self._share(wide, number) for number in range(len(self._runs))]
        xp, lengths = self._device.xp, self._model.graph.lengths
        for runs, weights in zip(self._runs, pieces, strict=True):
            for name in weights.keys() & lengths.keys():
                weights[name] = filled(xp, weights[name], runs.exact.tensors[lengths[name]].data)
            if odd := [name for name, array in weights.items() if not xp.isfinite(array).all()]:
                raise InputError("wrong_type", f'"{given.keys[odd[0]]}" in {given.file} is not finite.')
        if not any(array.any() for weights in pieces for array in weights.values()):
            raise InputError("wrong_options", f"{given.file} holds only zeros, so every gradient would be zero.")
        return pieces

    def _nearby(self, sample: int) -> list[Point] | None:
        """A float32 run is the exact run of slightly other inputs and weights. Two samples are mirror images."""
        if sample not in self._points:
            if (len(self._points) + 2) * 8 * self.work > self._device.memory // 2 and self._points:
                self._points.popitem()
            self._points[sample] = self._shaken(sample, inwards=False) or self._shaken(sample, inwards=True)
        return self._points[sample]

    def _shaken(self, sample: int, inwards: bool) -> list[Point] | None:
        """`inwards` leaves zeros alone and only shrinks the rest, for a model that works at the edge of a domain."""
        points = []
        for runs, weights in self._each:
            offsets = {}
            for seed, (name, tensor) in enumerate(runs.exact.tensors.items()):
                if name in self._recorded.arrays or (name in runs.sources and _is_rounded(tensor)):
                    x = on_host(tensor.data)
                    shares = noise(x.shape, (0, sample // 2, seed), self._shake(sample) * (-1) ** sample)
                    offsets[name] = self._device.place(_offset(x, shares, inwards))
            try:
                points.append(point := runs.shaken(offsets))
                sums = [float(self._weighted(w, point.tensors[name].data).sum()) for name, w in weights]
            except (Misfit, ValueError):
                return None
            if not all(map(math.isfinite, sums)):
                return None
        return points


def _offset(x: HostArray, shares: HostArray, inwards: bool) -> HostArray:
    sizes = x if np.isfinite(x).all() else np.where(np.isfinite(x), x, 0)
    if inwards:
        return np.asarray(-sizes * abs(shares))
    return np.asarray((sizes if sizes.all() else np.where(x == 0, typical_size(x), sizes)) * shares)


def _is_rounded(tensor: Tensor) -> bool:
    if not holds_floats(tensor.data) or tensor.data.size < LEAST_WEIGHTS:
        return False
    some = on_host(tensor.data.reshape(-1)[:: tensor.data.size // 64 | 1])
    return bool((some != np.rint(some)).any())
