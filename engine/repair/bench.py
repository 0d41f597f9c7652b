"""Where candidates are saved, checked and run."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.decoding.choosing import plan_of
from nodewise.engine.errors import NodewiseError
from nodewise.engine.formats.model import Model
from nodewise.engine.models.outputs import with_outputs
from nodewise.engine.repair.facts import Facts, Inapplicable, size_of
from nodewise.engine.repair.probe import Outputs, Probe, worst_db
from nodewise.engine.repair.saving import save
from nodewise.engine.report.repair import BudgetSearch, Cost
from nodewise.engine.report.schema import Finding, Report
from nodewise.engine.request import Budget, Request, Source
from nodewise.engine.runtimes.protocol import Runtime

NOT_OF_THE_CANDIDATE = ("storage", "out_of_memory", "unreadable")  # Errors that end the repair.
# Two models that differ only in precision agree about as well at any size. A size built into one costs far more.
ALIKE_DB, SIZES_COST_DB = 30, 15


@dataclass(frozen=True)
class Candidate:
    proto: onnx.ModelProto
    description: str
    nodes: list[str]
    is_exact: bool = True  # It is to compute what the input model does.
    search: BudgetSearch | None = None
    only_widens: bool = False  # It is to have the same float64 run.


def errors_of(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "error"]


@dataclass
class Bench:
    request: Request
    model: Model
    before: Report
    path: Path  # Of each candidate in turn. It has the name that the output will have.
    is_external: bool
    device: Device
    runtime: Runtime
    check: Callable[[Request], Report]
    announce: Callable[[int], None]
    fatal: Collection[int]  # The steps in which the runtime has brought earlier processes down.
    _steps: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    _saved: onnx.ModelProto | None = None

    def step(self) -> None:
        """Comes before the runtime is given anything new. A repair takes the same steps each time that it starts."""
        if (number := next(self._steps)) in self.fatal:
            raise Inapplicable
        self.announce(number)

    def saved(self, proto: onnx.ModelProto) -> Source:
        if proto is not self._saved:
            save(proto, self.path, self.is_external)
            self._saved = proto
        return Source.local(self.path)

    def _checked(self, proto: onnx.ModelProto, request: Request) -> Report:
        self.step()
        with _as_inapplicable():
            return self.check(replace(request, model=self.saved(proto)))

    def as_asked(self, proto: onnx.ModelProto) -> Report:
        """The user's own check."""
        return self._checked(proto, self.request)

    def against(self, proto: onnx.ModelProto, anchor: Source, *, generated: bool = False) -> Report:
        """Held to the model of which it is to be another form, on the user's inputs or at other sizes."""
        request = self._generating if generated else self.request
        waived = tuple(name for name in request.options.waive if name != "conversion")
        options = replace(request.options, budget=Budget(), waive=waived)
        return self._checked(proto, Request(anchor, request.inputs, None, options, anchor, request.tokenizer))

    @property
    def has_other_sizes(self) -> bool:
        """Whether the inputs have free axes that the user's check may not vary. An original can fix them too."""
        is_free = any(p.shape is None or not all(isinstance(n, int) for n in p.shape) for p in self.model.graph.inputs)
        return is_free and bool(self.request.inputs or self.request.options.shapes or self.request.against)

    @property
    def has_narrower_original(self) -> bool:
        """Whether the original fixes axes that the model leaves free, so that its nodes may have sizes built in."""
        feeding = self.request.against and self.has_other_sizes and self.probe.plan.feeding
        if not feeding:
            return False
        ours, theirs = (
            sum(isinstance(size, int) for port in graph.inputs if port.name in names for size in port.shape or ())
            for graph, names in (
                (self.model.graph, feeding.inputs.values()),
                (feeding.original.graph, feeding.inputs.keys()),
            )
        )
        return theirs > ours

    @property
    def _generating(self) -> Request:
        options = self.request.options
        decoding = replace(options.decoding, prompt=None)
        options = replace(options, shapes={}, seed=options.seed + 1, decoding=decoding)
        return Request(self.request.model, (), None, options, self.request.against, self.request.tokenizer)

    @property
    def _alone(self) -> Request:
        """Inputs are generated for an original, if there is one. These are for the model itself."""
        return replace(self._generating, against=None, options=replace(self._generating.options, budget=Budget()))

    def at_other_sizes(self) -> "Bench":
        """One whose check is of the model alone, on generated inputs. Its steps count with these."""
        (folder := self.path.with_name(f"{self.path.name}.sizes")).mkdir(exist_ok=True)
        return replace(self, request=self._alone, path=folder / self.path.name, _saved=None)

    def _probe(self, request: Request) -> Probe:
        self.step()
        model = self.runtime.accepted(with_outputs(self.model, request.options.outputs))
        with _as_inapplicable():
            plan = plan_of(model, request, self.device, self.runtime)
        trials = [trial for trial in plan.trials if not trial.is_padded]
        partners = {name.source: name.target for name in self.before.names if name.target in model.graph.outputs}
        return Probe(plan, trials, request.options, self.device, self.runtime, partners)

    @cached_property
    def probe(self) -> Probe:
        return self._probe(self.request)

    @cached_property
    def generated_probe(self) -> Probe | None:
        """On inputs other than the user's, if any can be generated."""
        return self._generated(self._generating)

    @cached_property
    def _probe_of_sizes(self) -> Probe | None:
        return self._generated(self._alone)

    def _generated(self, request: Request) -> Probe | None:
        with contextlib.suppress(Inapplicable):
            return probe if (probe := self._probe(request)).plan.is_generated else None
        return None

    def size_test(self, before: onnx.ModelProto) -> Callable[[onnx.ModelProto], bool] | None:
        """Tells whether an edit of `before` takes other sizes as that does. None if that runs at none."""
        if not (probe := self._probe_of_sizes):
            return None
        self.step()
        if not (there := probe.outputs(before)):
            return None
        here = self.has_narrower_original and self.probe.outputs(before)

        def passes(after: onnx.ModelProto) -> bool:
            self.step()
            if _shapes(got := probe.outputs(after)) != _shapes(there):
                return False
            if not here or (level := worst_db(got, there)) >= ALIKE_DB - SIZES_COST_DB:
                return True
            return level >= worst_db(self.probe.outputs(after), here) - SIZES_COST_DB

        return passes

    def cost(self, proto: onnx.ModelProto) -> Cost:
        with contextlib.suppress(Inapplicable):
            probe = self.probe
            self.step()
            return Cost(size_of(proto), probe.milliseconds(proto))
        return Cost(size_of(proto), None)


def _shapes(outputs: Outputs | None) -> list[list[object]]:
    return [[getattr(y, "shape", None) for y in result.values()] for result in outputs or ()]


@contextlib.contextmanager
def _as_inapplicable() -> Iterator[None]:
    try:
        yield
    except NodewiseError as error:
        if error.code in NOT_OF_THE_CANDIDATE:
            raise
        raise Inapplicable(str(error)) from error


@dataclass(frozen=True)
class State:
    """A model, and the user's check of it."""

    proto: onnx.ModelProto
    report: Report

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.proto, self.report)
