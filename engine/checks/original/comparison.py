"""One sample through the original's regions, and what the report says of it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.checks.float_range import first_not_finite, out_of_range
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.original.codes import grids_of
from nodewise.engine.checks.original.loss import loss_note
from nodewise.engine.checks.original.outputs import EndToEnd
from nodewise.engine.errors import Unsupported
from nodewise.engine.feeds.edges import pair_by_name, unpaired
from nodewise.engine.feeds.feeding import Feeding
from nodewise.engine.formats.onnx_branches import Branches
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import Graph, HostArray, Sample
from nodewise.engine.ir.values import Tensor, holds_numbers, is_numbers
from nodewise.engine.models.subject import Subject
from nodewise.engine.ops.traits import is_quantised
from nodewise.engine.pairs.agreement import closest_layout
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.doubts import REASONS, partly_open, unproven
from nodewise.engine.pairs.faults import Fault, faults_of, working
from nodewise.engine.pairs.inlining import inlined, inlined_with_trace
from nodewise.engine.pairs.layouts import long_axes
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.pair import Match, Pair
from nodewise.engine.pairs.pins import match_pair
from nodewise.engine.pairs.twins import CLAMPED, same_operation
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FaultCase, Requirement
from nodewise.engine.report.schema import Limit, Name
from nodewise.engine.report.wording import listed, title
from nodewise.engine.runtimes.protocol import Crash, Runtime
from nodewise.engine.runtimes.trace import Trace, Tracer

MOST_LOOKED_AT = 32  # Of a faulty region's nodes, for an overflow.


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
    runtime: Runtime
    branches: Branches  # Of the derived model.
    samples: Sequence[Sample]  # All that it will be held on.
    _outputs: dict[str, str] | None = None
    _has_ranked: bool = False  # The losses are ranked on the first sample that shows any.

    @cached_property
    def _original_branches(self) -> Branches:
        return Branches(self.feeding.original.proto, self.feeding.original.graph)

    @cached_property
    def _stays_merged(self) -> bool:
        """Two Ifs with the same branches are matched as they are, which needs no run of either branch."""
        ours, theirs = self._original_branches.choice, self.branches.choice
        return bool(ours and theirs and self._has_idle_branch and same_operation(ours, theirs))

    @cached_property
    def _has_idle_branch(self) -> bool:
        return len({self.branches.flag(sample) for sample in self.samples} - {None}) == 1

    def _derived(self, seen: Observation, tracer: Tracer) -> tuple[Graph, Trace, Tracer, frozenset[str]]:
        """Its graph as it is matched, with that graph's trace, tracer and wrong nodes."""
        if not self._stays_merged and self.runtime.is_live and (branch := self.branches.taken(seen.sample)):
            with contextlib.suppress(Crash):
                own = Tracer(branch.proto, branch.graph, seen.trace.device, self.runtime, once=True)
                return branch.graph, own.trace(seen.sample), own, branch.inside(seen.wrong)
        return self.subject.graph, seen.trace, tracer, seen.wrong

    def requirements(self) -> list[Requirement]:
        return [Requirement("original", name) for name in self.feeding.original.graph.outputs]

    def compare(self, sample: Sample, seen: Observation, delivered: Observation, tracer: Tracer) -> EndToEnd:
        """`sample` is the original's. `seen` is the derived model's run on the same data, as written."""
        (graph, trace, tracer, wrong), model = self._derived(seen, tracer), self.feeding.original
        stays_merged = self.branches.choice and graph is self.subject.graph
        if not stays_merged and (branch := self._original_branches.taken(sample)):
            model = replace(model, proto=branch.proto, graph=branch.graph)
        graph, trace = inlined_with_trace(graph, trace.rounded or trace, tracer)
        original = inlined(model.graph, {node.op for node in graph.nodes})
        as_floats = not any(map(is_quantised, original.nodes))
        derived = Derived(graph, trace, seen.sample, grids=grids_of(graph, trace) if as_floats else None)
        if self._outputs is None:
            self._outputs = self._pair_outputs(sample, derived)
        inputs = {
            name: Match(target, "name" if name == target else "structure", dtype=getattr(sample[name], "dtype", None))
            for name, target in self.feeding.inputs_in(sample).items()
        }
        pair = Pair(trace.device, original, sample, derived, inputs, self._outputs, is_export=True, wrong=wrong)
        matching = match_pair(pair)
        return EndToEnd(self.subject, model, matching, delivered, self.runtime)

    def evidence(self, compared: EndToEnd) -> Iterator[Evidence]:
        matching, seen, original = compared.matching, compared.seen, self.feeding.original
        faults, doubts = faults_of(matching), unproven(matching)
        for fault in faults:
            case = FaultCase(seen.sample, right=_right(matching, fault))
            yield replace(self._diagnosis(fault, matching, case), difference=fault.difference)
        for about in self.requirements():
            yield Claim(about)
            if about.name not in matching.pair.outputs:
                lacking = f"{self._called(about.name)} of {original.name}"
                yield Diagnosis("conversion", "error", (), f"{self.subject.model.name} has no output for {lacking}")
        for place in doubts:
            why = f"It could not be held to {self._called(place.tensor)} in {original.name}: {REASONS[place.doubt]}."
            yield Claim(Requirement("original", place.tensor, place.derived), why)
        if (choice := self.branches.choice) and self._has_idle_branch and not self._stays_merged:
            why = f"Only one of its branches ran, so the other was not held to {original.name}. Decode a step too."
            yield Claim(Requirement("original", choice.name, (choice.name,)), why)
        makers = (matching.pair.derived.graph.producers.get(matching.matches[n].target) for n in partly_open(matching))
        if nodes := [node.name for node in makers if node]:
            yield Limit(
                "open", nodes, f"Some elements depend on an open answer. Only the others were held to {original.name}."
            )
        wrong = (name for node in seen.graph.nodes if node.name in seen.wrong for name in node.writes)
        places = (
            *(fault.target for fault in faults),
            *(matching.matches[place.tensor].target for place in doubts),
            *wrong,
        )
        yield from compared.evidence(set(places))
        if compared.losses and not self._has_ranked:
            self._has_ranked = True
            yield from loss_note(compared.losses_by_effect, matching)
            yield from (loss.as_reported() for loss in compared.losses_by_effect)
        else:
            yield from (loss.as_reported() for loss in compared.losses)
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
            distances = [
                (-_likeness(derived.trace.device, results.get(a), derived.tensor(b)), a, b) for a in left for b in spare
            ]
            for _, name, target in sorted(distances, key=lambda item: item[0]):
                if name not in pairs and target not in pairs.values():
                    pairs[name] = target
        else:
            pairs |= zip(left, spare, strict=False)
        return {name: pairs[name] for name in original.graph.outputs if name in pairs}

    def _called(self, name: str) -> str:
        label = self.feeding.original.graph.labels.get(name)
        return f'"{label}" ({name})' if label else f'"{name}"'

    def _diagnosis(self, fault: Fault, matching: Matching, case: FaultCase) -> Diagnosis:
        region, derived = tuple(node.name for node in fault.derived), matching.pair.derived
        # A Cast can overflow too, and an infinity can come from before the region.
        suspects = working(derived.region(fault.target, matching.boundary), derived.wiring)[:MOST_LOOKED_AT]
        origin = first_not_finite(derived.graph, derived.trace, fault.target, derived.wiring.varying)
        ranges = (out_of_range(node, derived.trace) for node in (*suspects, origin) if node)
        if over := next((found for found in ranges if found and found.kind == "overflow"), None):
            explanation = f'In "{fault.target}", {fault.detail}. {over.advice}'
            return Diagnosis(
                "conversion", "error", (over.node.name,), over.words, explanation, (), "overflow", case, shown_at=region
            )
        ours = [title(node) for node in fault.original if node.op != "Block"]
        headline = (
            f"{listed([title(node) for node in fault.culprits]) or fault.target} computes something other than "
            f"{listed(ours) or self._called(fault.tensor)} in {self.feeding.original.name}"
        )
        causes = f"It differs thus: {'; '.join(fault.causes[:4])}. " if fault.causes else ""
        is_clamped = any(CLAMPED in cause for cause in fault.causes)
        advice = "Restore it, or keep that node in float32." if is_clamped else "Correct that part, or export it again."
        explanation = f'{causes}In "{fault.target}", {fault.detail}. {advice}'
        nodes = tuple(dict.fromkeys(node.name for node in fault.culprits))
        cause = CLAMPED if is_clamped else " ".join(nodes) or None
        return Diagnosis("conversion", "error", nodes, headline, explanation, (), cause, case, shown_at=region)

    def _names(self, matching: Matching) -> list[Name]:
        graph = self.feeding.original.graph
        sources = [*(port.name for port in graph.inputs if port.name not in graph.constants), *graph.producers]
        shown = {*self.subject.graph.producers, *(port.name for port in self.subject.graph.inputs)}
        matches = [m if (m := matching.matches.get(name)) and m.target in shown else None for name in sources]
        return [
            Name(name, graph.labels.get(name), match.target if match else None, match.how if match else "structure")
            for name, match in zip(sources, matches, strict=True)
        ]


def _likeness(device: Device, ours: HostValue, theirs: Tensor | None) -> float:
    if not is_numbers(ours) or theirs is None or not holds_numbers(theirs.data):
        return -math.inf
    best = closest_layout(device, device.upload(ours).data, theirs.data)
    return best[0] if best else -math.inf
