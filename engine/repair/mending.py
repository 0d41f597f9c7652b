"""One finding after another: try its candidates, and keep the first that the checks accept."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import onnx

from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.repair.bench import Bench, Candidate, State, errors_of
from nodewise.engine.repair.candidates import OF_THE_RUNTIME, offers_for
from nodewise.engine.repair.editing import rewritten, with_nested
from nodewise.engine.repair.facts import Inapplicable, require
from nodewise.engine.repair.probe import worst_db
from nodewise.engine.repair.rewrites.definitions import inlined_call
from nodewise.engine.repair.saving import save
from nodewise.engine.report.schema import Finding, Limit, Report
from nodewise.engine.report.wording import listed
from nodewise.engine.request import Source

ORDER = (*OF_THE_RUNTIME, "conversion", "precision", "expected")  # Each kind can cause those after it.
MOST_EDITS, DEPTH = 64, 2
SAME_RUN_DB = 200  # Two float64 runs of the same operations differ at most in the order of their sums.


def _wanting(report: Report) -> list[Finding]:
    """The errors, and the overflows that only the CPU provider's wider arithmetic hides."""
    hidden = [f for f in report.findings if f.latent and not f.waived]
    found = [f for f in (*errors_of(report), *hidden) if f.kind in ORDER and f.since != "known"]
    return sorted(found, key=lambda finding: ORDER.index(finding.kind))


def _doubts(report: Report) -> list[str]:
    of_nodes = [f"{row.name}: {row.reason}" for row in report.nodes if row.status == "unchecked"]
    return of_nodes + [limit.message for limit in report.coverage if limit.kind == "unchecked"]


def _changed(before: onnx.ModelProto, after: onnx.ModelProto) -> set[str]:
    """The nodes that are new, or that hold new ones."""
    old = {node.name for node in nested_nodes(before.graph.node)}
    return {node.name for node in after.graph.node if any(inner.name not in old for inner in nested_nodes([node]))}


def _has_crashed(report: Report) -> bool:
    return any(finding.kind == "crash" for finding in report.findings)


def _symptom(finding: Finding) -> tuple[str, str]:
    return finding.kind, finding.message.rpartition("It says:")[2]


@dataclass
class Mending:
    bench: Bench
    state: State
    anchor: Source  # What an exact edit is held to: the input model, or the result of the last edit that is not exact.
    steps: list[Candidate] = field(default_factory=list)
    proof: Report | None = None  # Of the last exact edit, against the anchor.
    other_sizes: str | None = None  # What became of the check at other sizes.
    other_shapes: str | None = None  # The same for the edits that add precision.
    faults_elsewhere: list[Finding] = field(default_factory=list)  # The runtime's, seen at other sizes alone.

    def run(self) -> None:
        self._mend_all(_wanting)
        if self.faults_elsewhere:
            with contextlib.suppress(Inapplicable):
                self._mend_other_sizes()

    def _mend_all(self, wanting: Callable[[Report], list[Finding]]) -> None:
        hopeless: set[tuple[str, ...]] = set()
        while len(self.steps) < MOST_EDITS:
            finding = next((f for f in wanting(self.state.report) if (f.kind, *f.nodes) not in hopeless), None)
            if finding is None:
                return
            if not any(map(self._mend, self._parts(finding))):
                hopeless.add((finding.kind, *finding.nodes))

    def _new_faults(self, generated: Report) -> list[Finding]:
        """Of the runtime, beyond those in the user's check. A generated divisor of zero is the inputs' fault."""
        known = {(f.kind, name) for f in self.state.report.findings for name in f.nodes or [""]}
        return [
            f
            for f in errors_of(generated)
            if f.kind in OF_THE_RUNTIME
            and not known.issuperset((f.kind, name) for name in f.nodes or [""])
            and not (f.kind == "crash" and "by zero" in _symptom(f)[1])
        ]

    def _mend_other_sizes(self) -> None:
        """They are mended on the generated inputs, and those edits then face the user's check."""
        if not all(step.is_exact for step in self.steps):
            self._move_anchor()
        bench, start = self.bench.at_other_sizes(), self.state
        other = Mending(bench, State(start.proto, bench.as_asked(start.proto)), self.anchor)
        self.faults_elsewhere = self._new_faults(other.state.report)
        other._mend_all(self._new_faults)
        require(other.steps)
        state = State(other.state.proto, self.bench.as_asked(other.state.proto))
        require(len(errors_of(state.report)) <= len(errors_of(start.report)))
        self._accept(other.steps, state, _changed(start.proto, state.proto))

    def _parts(self, finding: Finding) -> Iterator[Finding]:
        """All its places at once, and failing that one at a time."""
        yield finding
        places = [place.nodes for place in finding.places] or [
            [name] for name in finding.nodes if finding.kind == "kernel"
        ]
        yield from (replace(finding, nodes=nodes) for nodes in places if len(places) > 1)

    def _mend(self, finding: Finding) -> bool:
        start, before = self.state, list[Candidate]()
        if finding.kind in OF_THE_RUNTIME:
            with contextlib.suppress(Inapplicable):  # A finding names the call, and the fault lies inside.
                proto, calls = rewritten(start.facts, finding.nodes, inlined_call)
                report, inside = self.bench.as_asked(proto), {*finding.nodes, *_changed(start.proto, proto)}
                finding = next((f for f in errors_of(report) if inside & set(f.nodes)), finding)
                start, before = State(proto, report), [Candidate(proto, f"Inlined the call {listed(calls)}", calls)]
        return self._try(start, finding, before, depth=DEPTH if finding.kind in ("crash", "kernel") else 0)

    def _try(self, start: State, finding: Finding, before: list[Candidate], depth: int) -> bool:
        """What replaces a node can meet a bad pass or lack a kernel. That is mended too, `depth` times."""
        for offer in offers_for(self.bench, start, finding):
            with contextlib.suppress(Inapplicable):
                candidate = offer()
                place = {*finding.nodes, *candidate.nodes, *_changed(self.state.proto, candidate.proto)}
                state = State(candidate.proto, self.bench.as_asked(candidate.proto))
                left = self._left(finding, place, state.report)
                if not left:
                    self._accept([*before, candidate], state, place)
                    return True
                old_ops, new_ops = (
                    {n.op_type for n in with_nested(s.facts, f.nodes)} for s, f in ((start, finding), (state, left[0]))
                )
                is_another = candidate.is_exact and (
                    bool(left[0].optimizers) > bool(finding.optimizers) or old_ops.isdisjoint(new_ops)
                )
                if depth and is_another and self._try(state, left[0], [*before, candidate], depth - 1):
                    return True
        return False

    def _left(self, finding: Finding, place: set[str], report: Report) -> list[Finding]:
        """What is still wrong at the place, or newly wrong anywhere. A later kind of finding gets its own turn."""
        old = self.state.report
        known = {(other.kind, name) for other in _wanting(old) for name in other.nodes or [""]}
        reveals = finding.kind in OF_THE_RUNTIME  # Behind a crash or a wrong shape, nothing was checked.
        last = ORDER.index("optimizer" if reveals else "precision" if finding.kind == "conversion" else finding.kind)
        require(reveals or len(_doubts(report)) <= len(_doubts(old)))
        require(
            not any(other.kind == "model" for other in errors_of(report))
            or any(f.kind == "model" for f in errors_of(old))
        )

        def is_left(other: Finding) -> bool:
            if not reveals and other.kind in OF_THE_RUNTIME:
                return not any((other.kind, name) in known for name in other.nodes or [""])
            if finding.kind == "expected" or not other.nodes:
                return other.kind == finding.kind or not any(
                    (other.kind, name) in known for name in other.nodes or [""]
                )
            return ORDER.index(other.kind) <= last and not place.isdisjoint(other.nodes)

        return list(filter(is_left, _wanting(report)))

    def _objections(self, report: Report, place: set[str]) -> list[Finding]:
        """A check against the anchor must find no difference, and no fault at the place."""
        faults = [f for f in errors_of(report) if f.kind in (*OF_THE_RUNTIME, "model") and place & set(f.nodes)]
        return faults + [f for f in report.findings if f.kind == "conversion" and (f.waived or f.severity == "error")]

    def _accept(self, candidates: list[Candidate], state: State, place: set[str]) -> None:
        bench, proof, generated = self.bench, None, None
        if all(candidate.is_exact for candidate in candidates):
            require(not self._objections(proof := bench.against(state.proto, self.anchor), place))
            require(_has_crashed(proof) or len(_doubts(proof)) <= len(_doubts(state.report)))
            if bench.has_other_sizes:
                self.other_sizes, generated = self._at_other_sizes(state, place)
        else:
            require(not self.unproven)
            if all(candidate.only_widens for candidate in candidates):
                before, after = (bench.probe.ideal(bench.probe.model(each.proto).graph) for each in (self.state, state))
                require(worst_db(after, before) >= SAME_RUN_DB)
            self._require_same_shapes(state.proto)
        self.steps += candidates
        self.state, self.proof = state, proof or self.proof
        if generated:
            self.faults_elsewhere = self._new_faults(generated)
        if proof is None and any(finding.kind in OF_THE_RUNTIME for finding in errors_of(state.report)):
            self._move_anchor()

    def _move_anchor(self) -> None:
        self.anchor = Source.local(self.bench.path.with_name(f"before-{self.bench.path.name}"))
        save(self.state.proto, self.anchor.path, self.bench.is_external)

    def _at_other_sizes(self, state: State, place: set[str]) -> tuple[str, Report | None]:
        try:
            report = self.bench.against(state.proto, self.anchor, generated=True)
        except Inapplicable as error:
            require(error.args)  # Without a cause, it brought the process down.
            return f"Other sizes of the free axes were not tried. {error}", None
        if objections := self._objections(report, place):
            # Wrong values at the place are what the edit is to cure. What stopped the model before is not its doing.
            require(all(finding.kind in ("crash", "model") for finding in objections))
            unedited = self.bench.against(self.state.proto, self.anchor, generated=True)
            require(set(map(_symptom, objections)) <= set(map(_symptom, errors_of(unedited))))
            cause = f"Generated inputs stop the unedited model too: {report.summary}"
            return f"Other sizes of the free axes could not be tried. {cause}", report
        if report.verdict != "pass":
            return f"At other sizes of the free axes the edits show no fault, but: {report.summary}", report
        return "It does so at other sizes of the free axes too, on generated inputs.", report

    def _require_same_shapes(self, proto: onnx.ModelProto) -> None:
        """A region's partner may be laid out like it only at the sizes that were checked."""
        if not self.bench.has_other_sizes:
            return
        if passes := self.bench.size_test(self.state.proto):
            require(passes(proto))
            kept = "At other sizes of the free axes, on generated inputs, it runs and its outputs keep their shapes."
            self.other_shapes = self.other_shapes or kept
        else:
            self.other_shapes = (
                "The edits that add precision were not tried at other sizes of the free axes: "
                "no inputs could be generated on which the unedited model runs."
            )

    @property
    def unproven(self) -> list[Limit]:
        """An exact edit counts only once a check against the anchor has got through."""
        if self.proof is None or not _has_crashed(self.proof):
            return []
        return [Limit("unchecked", [], f"The edits could not be held to {self.anchor.name}: {self.proof.summary}")]
