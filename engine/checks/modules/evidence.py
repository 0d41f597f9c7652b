"""What the recording of a PyTorch module shows of its export."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.budget import Reference
from nodewise.engine.checks.modules.blame import STALE, Blame, Blaming, called, place
from nodewise.engine.checks.modules.judging import Departure, Judging
from nodewise.engine.checks.modules.outputs import Outputs
from nodewise.engine.checks.modules.scopes import resolved
from nodewise.engine.checks.modules.sizes import baked_node
from nodewise.engine.checks.modules.ties import Ties
from nodewise.engine.checks.modules.weights import stale_rows
from nodewise.engine.checks.observe import Observation
from nodewise.engine.compare.comparison import departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.feeds.generated.axes import axes_at_fault
from nodewise.engine.feeds.generated.dry_run import dry_run
from nodewise.engine.feeds.module import RecordedModule
from nodewise.engine.formats.module_recording import Run
from nodewise.engine.formats.onnx_origins import Origin
from nodewise.engine.ir.graph import Node, Sample
from nodewise.engine.ir.precision import precision_of
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FromOriginal, Requirement
from nodewise.engine.report.schema import CodeSource, Difference, Limit, Name, Step
from nodewise.engine.report.wording import counted, listed, title
from nodewise.engine.request import Budget

MOST_APART = 4  # More modules with one mistake are told in one finding.
USE_THE_SHAPE = "Use the tensor's own size, as in x.shape[0], and not int() or len() of it or a number."


class ModuleCheck:
    def __init__(
        self, subject: Subject, module: RecordedModule, origins: Mapping[Node, Origin], budget: Budget
    ) -> None:
        self._subject, self._module, self._budget, self._name = subject, module, budget, module.recording.name
        self.origins = resolved(origins, module.recording.modules)
        self._blamed: set[str] = set()  # Modules. One that is wrong on every sample is told once.
        self._departed: set[str] = set()  # Tensors.
        self._stopped = False  # The graph cannot run one of the given samples.

    def requirements(self) -> Iterator[Requirement]:
        return (Requirement("original", name, self._subject.maker(name)) for name in self._subject.graph.outputs)

    def evidence(
        self, run: Run, seen: Observation, delivered: Observation, references: dict[str, Reference]
    ) -> Iterator[Evidence]:
        """Adds the module's outputs to `references`."""
        ties = Ties(run, self._module.tensor, seen, self.origins)
        (judging := Judging(run, self._module.tensor, seen, ties)).judge()
        blaming = Blaming(self._module, run, seen, self.origins, ties.wiring, judging)
        yield from self._diagnoses(run, seen, [(found, blaming.blame(found)) for found in judging.departures])
        if run is self._module.recording.runs[0]:
            yield from self._tables(run)
            yield from self._names(run, judging)
            yield from self._distances(seen, judging)
            yield from self._hard_coded(seen.trace.device)
        yield from self._losses(run, [*judging.lossy, *judging.narrowed])
        yield from self._limits(run, ties, judging)
        outputs = Outputs(self._module, seen, delivered, ties, judging, bool(self._budget))
        for about in self.requirements():
            yield from outputs.evidence(about, references)

    def _distances(self, seen: Observation, judging: Judging) -> Iterator[FromOriginal]:
        device = seen.trace.device
        for name, key in judging.cuts.items():
            if (got := seen.trace.tensor(name)) and name in seen.graph.producers:
                found = departure(reducer_for(device.xp), got.data, device.upload(self._module.tensor(key)).data)()
                yield from [FromOriginal(seen.graph.producers[name].name, found.drift)] if found else []

    def _diagnoses(self, run: Run, seen: Observation, blames: Sequence[tuple[Departure, Blame]]) -> Iterator[Diagnosis]:
        causes = Counter(blame.cause for _, blame in blames)
        for found, blame in blames:
            if found.name in self._departed or blame.call.module in self._blamed:
                continue
            self._departed.add(found.name)
            node = self._baked_node(run, seen.sample, seen.trace.device, found.region) if run.resized else None
            if node:
                yield from self._baked(run, node, f'For "{found.name}", {found.comparison.detail}.')
            else:
                self._blamed.add(blame.call.module)
                only = f" with {run.change}" * bool(run.change)
                agrees = f" They agree to {found.snr_db:.1f} dB." * (abs(found.snr_db) < 200)
                figures = f" From the module's own inputs, {found.comparison.detail}.{agrees}"
                is_drawn = any(seen.judgements[node].status == "random" for node in found.region)  # Its figures vary.
                sides = [Step(blame.call.module, blame.call.kind)], [Step(n.name, n.op) for n in blame.nodes]
                yield Diagnosis(
                    "conversion",
                    "error",
                    tuple(node.name for node in blame.nodes),
                    f"The export differs from {called(blame.call)}{only}",
                    (blame.why + figures * (not is_drawn)).lstrip(),
                    cause=blame.cause if blame.cause == "training" or causes[blame.cause] > MOST_APART else None,
                    source=blame.source,
                    difference=None
                    if is_drawn
                    else Difference(found.name, *sides, found.comparison.error.max_abs, [], []),
                )

    def _baked_node(self, run: Run, sample: Sample, device: Device, among: Sequence[Node]) -> Node | None:
        given = self._module.sample(self._subject.model, self._module.recording.runs[0])
        return baked_node(device, self._subject.graph, run, given, sample, among)

    def _baked(self, run: Run, node: Node, what: str) -> Iterator[Diagnosis]:
        origin, is_refused = self.origins.get(node), any(run is other for other in self._module.recording.refused)
        takes = f", but {self._name} refuses that size too" if is_refused else f", and {self._name} takes that size"
        call = next((call for call in run.calls if origin and call.module == origin.module), None)
        yield Diagnosis(
            "model",
            "error",
            (node.name,),
            f"A size is baked into {called(call) if call else title(node)}, which is wrong with {run.change}",
            f"The model declares that axis free{takes}. {what} {USE_THE_SHAPE}",
            source=CodeSource(call.module, *(next(iter(origin.lines), call.line) or ())) if call and origin else None,
        )

    def misfit(self, run: Run, sample: Sample, device: Device) -> list[Evidence]:
        """For a sample that the runtime does not get through. Empty if the engine does, which clears the graph."""
        if (misfit := dry_run(device, self._subject.graph, sample).misfit) is None:
            return []
        cause = f"{title(misfit.node)} cannot run: {misfit}"
        if run.resized:
            node = (
                self._baked_node(run, sample, device, self._subject.graph.upstream(misfit.node.writes)) or misfit.node
            )
            known = Claim(Requirement("original", self._name))
            return [known] if self._stopped else list(self._baked(run, node, cause))
        self._stopped = True
        if faults := axes_at_fault(self._subject.model, sample, device):
            return [replace(fault, explanation=f"{fault.explanation} {USE_THE_SHAPE}") for fault in faults]
        return [
            Diagnosis("model", "error", (misfit.node.name,), f"It cannot run inputs that {self._name} takes", cause)
        ]

    def _hard_coded(self, device: Device) -> Iterator[Evidence]:
        """A batch size that the module's own code has built in, though the export declares it free."""
        for run in self._module.recording.refused:
            yield from self.misfit(run, self._module.sample(self._subject.model, run), device)

    def _tables(self, run: Run) -> Iterator[Diagnosis]:
        unit = precision_of(np.dtype(run.calls[0].narrowest)).unit
        for name, node, count in stale_rows(self._module, self._subject.graph, unit):
            path = self._module.recording.modules.get(name.rpartition(".")[0], "")
            if path not in self._blamed:
                self._blamed.add(path)
                headline = f'The export differs from the weight "{name}" in {counted(count, "row", "rows")}'
                yield Diagnosis("conversion", "error", (node.name,), headline, STALE, source=CodeSource(path))

    def _names(self, run: Run, judging: Judging) -> Iterator[Name]:
        targets, counts = {key: name for name, key in reversed(judging.cuts.items())}, Counter[str]()
        for call in (call for call in run.calls[1:] if call.outputs):
            counts[call.module] += 1
            source = call.module + f" (call {counts[call.module]})" * (counts[call.module] > 1)
            yield Name(source, call.kind, targets.get(call.outputs[0]), "structure" if self.origins else "value")

    def _losses(self, run: Run, lossy: Sequence[Departure]) -> Iterator[Diagnosis]:
        if worst := sorted(lossy, key=lambda found: found.snr_db):
            calls = [run.calls[run.makers.get(found.key, 0)] for found in worst]
            ranking = listed(
                [f"{called(call)} {found.snr_db:.1f} dB" for call, found in zip(calls, worst, strict=True)]
            )
            nodes = tuple(node.name for node in worst[0].region)
            headline = f"Lower precision changes {counted(len(worst), 'module', 'modules')} of {self._name}"
            yield Diagnosis("quantization", "note", nodes, headline, f"From their own inputs, the worst are {ranking}.")

    def _limits(self, run: Run, ties: Ties, judging: Judging) -> Iterator[Limit]:
        for name, node in judging.tied.items():
            yield Limit("open", [node.name], f'"{name}" differs from {self._name} only in the choice among ties.')
        if idle := [node for found in judging.harmless for node in self._subject.maker(found.name)]:
            yield Limit(
                "branch", idle, f"They differ from {self._name}, but nothing depends on that with these inputs."
            )
        if reads := list(dict.fromkeys(place(line) for call in run.calls for line in call.reads)):
            why = "The export holds only for inputs on which the result is used alike."
            yield Limit("branch", [], f"{listed(reads)} turns a tensor into a Python value. {why}")
        if lacking := [
            name or f"item {n}" for n, (name, key) in enumerate(run.outputs) if key not in ties.outputs.values()
        ]:
            yield Limit("outputs", [], f"The export does not give {listed(lacking)} of what {self._name} returns.")
