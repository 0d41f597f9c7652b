"""One sample through the original's regions, and what the report says of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.original.codes import with_real_values
from nodewise.engine.checks.original.loss import loss_note, ranked_losses
from nodewise.engine.checks.original.mixed import keeping_advice
from nodewise.engine.errors import Unsupported
from nodewise.engine.feeds.edges import pair_by_name, unpaired
from nodewise.engine.feeds.feeding import Feeding
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import HostArray, Node, Sample
from nodewise.engine.ir.values import Tensor, holds_numbers
from nodewise.engine.models.subject import Subject
from nodewise.engine.pairs.derived import Derived, is_quantised
from nodewise.engine.pairs.faults import Fault, faults_of, match_pair
from nodewise.engine.pairs.layouts import long_axes
from nodewise.engine.pairs.matching import Match, Matching, Pair
from nodewise.engine.pairs.replay import EXACT, Loss
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FaultCase, Requirement
from nodewise.engine.report.schema import Name
from nodewise.engine.report.wording import listed, title


def _allowance(derived: Derived, theirs: list[Node], ours: list[Node], want: Tensor) -> Loss:
    narrow = derived.narrowing(theirs, want)
    coarse = EXACT if any(map(is_quantised, ours)) else derived.quantisation(theirs)
    return Loss(narrow.unit, narrow.floor, coarse.step, coarse.weight_step)


def _right(matching: Matching, fault: Fault) -> dict[str, HostArray]:
    """What the original's region gives, in the derived tensor's type and, if it has as many values, its layout."""
    pair, want = matching.pair, matching.replay.value(fault.tensor)
    theirs, view = pair.derived.trace.arrays[fault.target], matching.matches[fault.tensor].view
    if want is None or not holds_numbers(want.data):
        return {}
    values = pair.device.download(Tensor(want.data, theirs.dtype))
    if view.order:
        values = values.reshape(long_axes(values.shape)).transpose(np.argsort(view.order))
    return {fault.target: values.reshape(theirs.shape) if view.shape else values}


@dataclass
class Against:
    """The derived model held to its original, over the samples so far."""

    feeding: Feeding
    subject: Subject
    _outputs: dict[str, str] | None = None
    _latest: Matching | None = None

    def check(self, sample: Sample, seen: Observation) -> Iterator[Evidence]:
        """`sample` is the original's, and `seen` is the derived model's run on the same data."""
        original, graph = self.feeding.original.graph, self.subject.graph
        trace = seen.trace.rounded or seen.trace
        as_floats = not any(map(is_quantised, original.nodes))
        derived = Derived(graph, with_real_values(graph, trace) if as_floats else trace, seen.sample)
        if self._outputs is None:
            self._outputs = self._pair_outputs(sample, derived)
        inputs = {
            name: Match(target, "name" if name == target else "structure")
            for name, target in self.feeding.inputs.items()
        }
        inputs = {name: Match(m.target, m.how, dtype=sample[name].dtype) for name, m in inputs.items()}
        quantised = sum(map(is_quantised, graph.nodes)) > sum(map(is_quantised, original.nodes))
        matching = match_pair(
            Pair(seen.trace.device, original, sample, derived, inputs, self._outputs, _allowance, quantised)
        )
        self._latest = matching
        wrong = {node for node, judgement in seen.judgements.items() if judgement.status == "wrong"}
        # A region with a wrong kernel differs because of that kernel, which has its own finding.
        faults = [fault for fault in faults_of(matching) if wrong.isdisjoint(fault.derived)]
        for fault in faults:
            yield self._diagnosis(fault, FaultCase(seen.sample, right=_right(matching, fault)))
        for name in original.outputs:
            yield Claim(Requirement("original", name))
            if name not in self._outputs:
                lacking = f"{self._called(name)} of {self.feeding.original.name}"
                yield Diagnosis("conversion", "error", (), f"{self.subject.model.name} has no output for {lacking}")
        for name in matching.unproven():
            about = Requirement("original", name, self.subject.maker(matching.matches[name].target))
            yield Claim(about, f"The engine cannot reproduce its original, {self._called(name)}.")
        yield from loss_note(ranked_losses(matching))
        yield from self._names(matching)

    def _pair_outputs(self, sample: Sample, derived: Derived) -> dict[str, str]:
        """By name where the names tell. The rest go to the output that holds the most similar values."""
        original, theirs = self.feeding.original, self.subject.graph.outputs
        pairs = pair_by_name(original.graph, original.graph.outputs, theirs, self.subject.proto)
        left, spare = [name for name in original.graph.outputs if name not in pairs], unpaired(theirs, pairs)
        if left and len(spare) > 1:
            try:
                results = run_model(original, sample, derived.trace.device)
            except Unsupported:
                results = {}
            distances = [(_unlikeness(results.get(a), derived.trace.on_host(b)), a, b) for a in left for b in spare]
            for _, name, target in sorted(distances, key=lambda item: item[0]):
                if name not in pairs and target not in pairs.values():
                    pairs[name] = target
        else:
            pairs |= zip(left, spare, strict=False)
        return {name: pairs[name] for name in original.graph.outputs if name in pairs}

    def _called(self, name: str) -> str:
        label = self.feeding.original.graph.labels.get(name)
        return f'"{label}" ({name})' if label else f'"{name}"'

    def _diagnosis(self, fault: Fault, case: FaultCase) -> Diagnosis:
        ours = [title(node) for node in fault.original if node.op != "Block"]
        headline = (
            f"{listed([title(node) for node in fault.derived]) or fault.target} computes something other than "
            f"{listed(ours) or self._called(fault.tensor)} in {self.feeding.original.name}"
        )
        causes = f"It differs thus: {'; '.join(fault.causes[:4])}. " if fault.causes else ""
        explanation = f'{causes}In "{fault.target}", {fault.detail}. Correct that part, or export it again.'
        nodes = tuple(node.name for node in fault.derived)
        return Diagnosis("conversion", "error", nodes, headline, explanation, case=case)

    def ideal_outputs(self, sample: Sample) -> dict[str, Tensor]:
        """The original's outputs from the engine's own run, under the derived model's names and in its layout."""
        assert self._latest is not None
        assert self._outputs is not None
        derived, device = self._latest.pair.derived, self.feeding.device
        results, ideal = run_model(self.feeding.original, sample, device), {}
        for name, target in self._outputs.items():
            match, array, shape = self._latest.matches.get(name), results[name], derived.shape(target)
            if match and shape is not None and math.prod(shape) == array.size:
                ideal[target] = device.upload((array.swapaxes(0, 1) if match.view.order else array).reshape(shape))
        return ideal

    def advice(self, feeds: Sample, meets: Callable[[Mapping[str, Tensor]], bool]) -> list[Diagnosis]:
        """For the sample that was checked last."""
        assert self._latest is not None
        return keeping_advice(self._latest, feeds, meets)

    def _names(self, matching: Matching) -> list[Name]:
        graph = self.feeding.original.graph
        sources = [*(port.name for port in graph.inputs if port.name not in graph.constants), *graph.producers]
        matches = [matching.matches.get(name) for name in sources]
        return [
            Name(name, graph.labels.get(name), match.target if match else None, match.how if match else "structure")
            for name, match in zip(sources, matches, strict=True)
        ]


def _unlikeness(ours: object, theirs: object) -> float:
    """0 for the same values in any layout."""
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or ours.size != theirs.size:
        return math.inf
    if not (holds_numbers(ours) and holds_numbers(theirs)):
        return math.inf
    a, b = (np.nan_to_num(array.astype(float)).ravel() for array in (ours, theirs))
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(np.sort(a) - np.sort(b)) + np.linalg.norm(a - b) / 1000)
