"""Which of the axes that a model declares free really are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.feeds.generated.candidates import Candidate, Candidates
from nodewise.engine.feeds.generated.output_axes import node_with_size
from nodewise.engine.feeds.generated.search import MOST_WORK, Search
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Node, Sample
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import is_product, only_copies
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import title

SHORT = 3


def _other_sizes(size: int, was_sought: bool) -> list[int]:
    """First a batch of two, or an odd length. A size of 1 would show nothing, since it broadcasts.

    A size that had to be sought must change by much: a few more pixels or frames may fall into the same patches.
    """
    near = [size + 5 - size % 2, 2 * size, size + 32, size + 8, size // 2, size - 1]
    far = [size * 5 // 4 | 1, 2 * size, size // 2, size * 3 // 2, size * 3 // 4]
    return [other for other in dict.fromkeys([2, 3] if size == 1 else far if was_sought else near) if 1 < other != size]


@dataclass(frozen=True)
class Refusal:
    """The model ran with an axis at one size, and not at another."""

    axis: int
    before: Candidate
    after: Candidate


@dataclass
class Variation:
    """Changes each axis of a candidate that runs, and keeps each change that still runs."""

    search: Search
    candidate: Candidate
    free: set[int] = field(default_factory=set)
    refusals: dict[int, Refusal] = field(default_factory=dict)  # The first for each axis.
    fixed: list[Refusal] = field(default_factory=list)  # Of the axes that took no other size.

    def vary(self, axes: Iterable[int]) -> None:
        axes, most_work = list(axes), self.search.work + MOST_WORK
        sizes, declared = self.candidate.sizes, self.search.candidates.axes
        first = self.search.candidates.first.sizes
        others = {axis: _other_sizes(sizes[axis], sizes[axis] != first[axis]) for axis in axes}
        odd = {axis: others[axis][0] for axis in axes}
        # Axes of one input get sizes of their own, so that a height which is taken for a width shows.
        apart = {axis: size + 2 * declared[axis].places[0][1] * (sizes[axis] > 1) for axis, size in odd.items()}
        if any(self._takes(changes) for changes in (apart, odd)):
            return
        for axis in axes:
            forms = {(declared[refusal.axis].form, sizes[refusal.axis]) for refusal in self.fixed}
            if axis in self.free or (declared[axis].form, sizes[axis]) in forms or self.search.work > most_work:
                continue
            if not any(self._tries(axis, size) for size in others[axis]) and axis in self.refusals:
                self.fixed.append(self.refusals[axis])
        self.fixed = [refusal for refusal in self.fixed if refusal.axis not in self.free]

    def _tries(self, axis: int, size: int) -> bool:
        sizes, declared = self.candidate.sizes, self.search.candidates.axes
        groups = self.search.groups(self.candidate, axis, range(len(sizes)))
        changes = [dict.fromkeys(group, size) for group in groups]
        # An axis of another input may be a sum or a multiple of this one, as a mask covers the past and the new tokens.
        others = [other for other, each in enumerate(declared) if each.inputs != declared[axis].inputs]
        for other in {(declared[other].form, sizes[other]): other for other in others if sizes[other] > 1}.values():
            alike = self.search.groups(self.candidate, other, others)[0]
            for follows in (size, sizes[other] + size - sizes[axis], sizes[other] * size / sizes[axis]):
                if follows == int(follows) and follows > 1:
                    changes += [dict.fromkeys(alike, int(follows)) | own for own in changes[:2]]
        before = self.candidate
        if any(map(self._takes, changes)):
            return True
        if tried := list(filter(self.search.is_small, map(before.resized, changes))):
            farthest = max(tried, key=lambda candidate: self.search.run(candidate).steps)
            self.refusals.setdefault(axis, Refusal(axis, before, farthest))
        return False

    def _takes(self, changes: dict[int, int]) -> bool:
        changed = self.candidate.resized(changes)
        if not self.search.is_small(changed) or self.search.run(changed).misfit:
            return False
        self.candidate = changed
        self.free.update(changes)
        return True

    def _culprit(self, refusal: Refusal) -> tuple[Node, str]:
        """The node of the main graph that needs the one size, and what happens with another."""
        before, after = map(self.search.run, (refusal.before, refusal.after))
        assert after.misfit is not None
        old, new, stopped = refusal.before.sizes[refusal.axis], refusal.after.sizes[refusal.axis], after.misfit.node
        earlier = node_with_size(
            self.search.candidates.model.graph, (before, after), old, new, old, list(stopped.reads)
        )
        return earlier or stopped, f"With {new}, {title(stopped)} cannot run: {after.misfit}"

    def _meets_weights(self, refusal: Refusal) -> bool:
        """Whether the axis is stopped by learned weights, and not by a constant that a trace left behind."""
        graph, node = self.search.candidates.model.graph, self._culprit(refusal)[0]
        for name in node.reads:
            while name in graph.producers and only_copies(graph.producers[name]):
                name = graph.producers[name].inputs[0]
            weight = graph.stored(name)
            is_float_table = weight is not None and is_float(weight.dtype) and len(np.unique(weight.ravel()[:4096])) > 2
            if weight is not None and (is_float_table or (weight.dtype.itemsize == 1 and weight.dtype.kind in "iu")):
                return True
        return False

    @cached_property
    def _without_promise(self) -> set[str]:
        """The inputs whose very channels are declared free. Some exporters do that to every axis, and mean nothing."""
        inputs, declared = set(), self.search.candidates.axes
        for refusal in self.fixed:
            last, size = self.search.run(refusal.after).last, refusal.after.sizes[refusal.axis]
            is_channel = last and is_product(last.node) and size in (*last.shapes[0][1:2], *last.shapes[0][-1:])
            if is_channel and not declared[refusal.axis].is_batch and self._meets_weights(refusal):
                inputs |= declared[refusal.axis].inputs
        return inputs

    def diagnoses(self) -> Iterator[Diagnosis]:
        candidates = self.search.candidates
        for refusal in self.fixed:
            (node, what), axis = self._culprit(refusal), candidates.axes[refusal.axis]
            size = refusal.before.sizes[refusal.axis]
            headline = f"{candidates.title(refusal.axis)} is declared free, but works only at {size}"
            if axis.inputs <= self._without_promise and not axis.is_batch and self._meets_weights(refusal):
                advice = f"The weights of {title(node)} need that size, so declare it."
                yield Diagnosis("model", "note", (node.name,), headline, advice)
            else:
                advice = f"{title(node)} has that size built in. Compute it from the input's shape, or declare it."
                yield Diagnosis("model", "error", (node.name,), headline, f"{what} {advice}")

    def limits(self) -> Iterator[Limit]:
        """The sizes that the model was seen to refuse. A short one is tried too, to show a minimum."""
        short, declared = Variation(self.search, self.candidate), self.search.candidates.axes
        for axis in {declared[axis].form: axis for axis in sorted(self.free) if not declared[axis].is_batch}.values():
            if axis not in self.refusals and short.candidate.sizes[axis] > SHORT:
                short._tries(axis, SHORT)
        for axis, refusal in (self.refusals | short.refusals).items():
            misfit, sizes = (
                self.search.run(refusal.after).misfit,
                (refusal.before.sizes[axis], refusal.after.sizes[axis]),
            )
            what = f"{self.search.candidates.title(axis)} takes {sizes[0]}, but not {sizes[1]}."
            yield Limit("shapes", [misfit.node.name] if misfit else [], what)


def axes_at_fault(model: Model, sample: Sample, device: Device) -> list[Diagnosis]:
    """For a sample that the model cannot run: the axes that are declared free, and work at one other size only."""
    unranked = {port.name: sample[port.name].shape for port in required_inputs(model.graph) if port.shape is None}
    search = Search(Candidates(model, 0, unranked), device)
    if (given := search.candidates.like(sample)) is None or search.run(working := search.repaired(given)).misfit:
        return []
    variation = Variation(search, working)
    variation.vary(axis for axis, size in enumerate(working.sizes) if size != given.sizes[axis])
    return [found for found in variation.diagnoses() if found.severity == "error"]
