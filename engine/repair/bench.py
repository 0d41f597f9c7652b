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
from nodewise.engine.repair.probe import Probe
from nodewise.engine.repair.saving import save
from nodewise.engine.report.repair import BudgetSearch, Cost
from nodewise.engine.report.schema import Finding, Report
from nodewise.engine.request import Budget, Request, Source
from nodewise.engine.runtimes.protocol import Runtime

NOT_OF_THE_CANDIDATE = ("storage", "out_of_memory", "unreadable")  # Errors that end the repair.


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
        """Whether the inputs have free axes that the user's check does not vary."""
        is_free = any(p.shape is None or not all(isinstance(n, int) for n in p.shape) for p in self.model.graph.inputs)
        return is_free and bool(self.request.inputs or self.request.options.shapes)

    @property
    def _generating(self) -> Request:
        options = self.request.options
        decoding = replace(options.decoding, prompt=None)
        options = replace(options, shapes={}, seed=options.seed + 1, decoding=decoding)
        return Request(self.request.model, (), None, options, self.request.against, self.request.tokenizer)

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
        with contextlib.suppress(Inapplicable):
            return probe if (probe := self._probe(self._generating)).plan.is_generated else None
        return None

    def cost(self, proto: onnx.ModelProto) -> Cost:
        with contextlib.suppress(Inapplicable):
            probe = self.probe
            self.step()
            return Cost(size_of(proto), probe.milliseconds(proto))
        return Cost(size_of(proto), None)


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
