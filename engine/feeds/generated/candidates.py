"""The inputs that a model's declaration leaves open: a size for each free axis, and values for each input."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import title_of
from nodewise.engine.feeds.generated.uses import uses_of
from nodewise.engine.feeds.generated.values import Draw, Fill, fills_for, text_of
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.formats.limits import require_tensor
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Port, Sample, Shape, lengths_key

FIRST_SIZE = 32  # A stack of five halvings survives it.


@dataclass(frozen=True)
class Axis:
    """One free size. Axes that are declared with one name are one."""

    name: str | None
    places: tuple[tuple[Port, int], ...]

    @property
    def is_batch(self) -> bool:
        if self.name and re.search("batch|seq|len|time|frame", self.name, re.IGNORECASE):
            return "batch" in self.name.lower()
        return any(position == 0 and len(port.shape or ()) > 1 for port, position in self.places)

    @property
    def inputs(self) -> set[str]:
        return {port.name for port, _ in self.places}

    @property
    def form(self) -> object:
        """The same for axes at one place of inputs that are declared alike, such as the layers of a cache."""
        port, position = self.places[0]
        return position, tuple(size if isinstance(size, int) else None for size in port.shape or ())


@dataclass(frozen=True)
class Candidate:
    sizes: tuple[int, ...]  # In the order of the axes.
    fills: tuple[int, ...]  # For each input, which of its fills.

    def resized(self, changes: Mapping[int, int]) -> "Candidate":
        return replace(self, sizes=tuple(changes.get(axis, size) for axis, size in enumerate(self.sizes)))

    def refilled(self, changes: Mapping[int, int]) -> "Candidate":
        return replace(self, fills=tuple(changes.get(port, fill) for port, fill in enumerate(self.fills)))


@dataclass(frozen=True)
class Candidates:
    model: Model
    seed: int
    shapes: Mapping[str, tuple[int | str, ...]]  # Of some inputs, where more is known than the model declares.

    @cached_property
    def ports(self) -> list[Port]:
        declared = required_inputs(self.model.graph)
        named = {
            name: size
            for port in declared
            for name, size in zip(port.shape or (), self.shapes.get(port.name, ()), strict=False)
            if isinstance(name, str) and name != "?" and isinstance(size, int)
        }
        ports = []
        for port in declared:
            if (shape := self.shapes.get(port.name, port.shape)) is None:
                what = f"{title_of(self.model.graph, port.name)} of {self.model.name}"
                raise InputError("missing_input", f"Cannot generate {what}; give its shape.")
            ports.append(replace(port, shape=tuple(named.get(s, s) if isinstance(s, str) else s for s in shape)))
        return ports

    @cached_property
    def axes(self) -> list[Axis]:
        places: dict[object, list[tuple[Port, int]]] = {}
        for port in self.ports:
            for position, size in enumerate(port.shape or ()):
                if isinstance(size, str):
                    places.setdefault((port.name, position) if size == "?" else size, []).append((port, position))
        return [Axis(key if isinstance(key, str) else None, tuple(own)) for key, own in places.items()]

    @cached_property
    def fills(self) -> list[list[Fill]]:
        graph = self.model.graph
        uses = uses_of(graph)
        words = [text_of(word) for node in graph.nodes for word in node.attributes.get("pool_strings", ())]
        return [fills_for(port, uses.get(port.name, ()), words) for port in self.ports]

    @cached_property
    def first(self) -> Candidate:
        has_batch = any(axis.is_batch for axis in self.axes)
        sizes = (
            1 if axis.is_batch or (has_batch and all(len(port.shape or ()) == 1 for port, _ in axis.places)) else 0
            for axis in self.axes
        )
        return Candidate(tuple(size or FIRST_SIZE for size in sizes), (0,) * len(self.ports))

    def like(self, sample: Sample) -> Candidate | None:
        """With the sizes of this sample, unless it gives two sizes to one axis."""
        sizes = [{sample[port.name].shape[position] for port, position in axis.places} for axis in self.axes]
        return replace(self.first, sizes=tuple(map(min, sizes))) if all(len(own) == 1 for own in sizes) else None

    def shapes_of(self, candidate: Candidate) -> dict[str, Shape]:
        sizes = {
            (port.name, position): size
            for axis, size in zip(self.axes, candidate.sizes, strict=True)
            for port, position in axis.places
        }
        return {
            port.name: tuple(s if isinstance(s, int) else sizes[port.name, at] for at, s in enumerate(port.shape or ()))
            for port in self.ports
        }

    def elements(self, candidate: Candidate) -> int:
        """Of its largest input."""
        return max(map(math.prod, self.shapes_of(candidate).values()), default=0)

    def sample(self, candidate: Candidate) -> Sample:
        graph, shapes, sample = self.model.graph, self.shapes_of(candidate), {}
        random = np.random.default_rng(self.seed)
        free = [size for axis, size in zip(self.axes, candidate.sizes, strict=True) if not axis.is_batch]
        lengths = list(dict.fromkeys([*free, *(shape[at] for at in (1, 0) for shape in _matrices(shapes.values()))]))
        for port, fills, choice in zip(self.ports, self.fills, candidate.fills, strict=True):
            shape, what = shapes[port.name], f"{title_of(graph, port.name)} of {self.model.name}"
            require_tensor(f"Generated, the input {what}", shape, port.dtype.itemsize)
            values = fills[choice].make(Draw(random, shape, lengths))
            sample[port.name] = np.reshape(values, shape).astype(port.dtype)
        for name in graph.lengths.keys() & sample.keys():
            sample[lengths_key(name)] = np.full(shapes[name][:1], shapes[name][1], np.int64)
        return sample

    def title(self, axis: int) -> str:
        (port, position), name = self.axes[axis].places[0], self.axes[axis].name
        return f"Axis {position}{f' ({name})' if name else ''} of {title_of(self.model.graph, port.name)}"


def _matrices(shapes: Iterable[Shape]) -> list[Shape]:
    return [shape for shape in shapes if len(shape) > 1]
