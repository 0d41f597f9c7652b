"""Quick runs of a candidate in the runtime. They steer a search, and prove nothing."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from nodewise.engine.arrays.device import CPU, Device
from nodewise.engine.checks.budget import breach, budgets_of
from nodewise.engine.checks.decoding.generation import divergences
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.plan import Plan, Trial
from nodewise.engine.feeds.decoder import Decoder
from nodewise.engine.feeds.state import state_pairs
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.ir.graph import Graph, HostArray, Sample
from nodewise.engine.ir.values import is_numbers
from nodewise.engine.models.outputs import with_outputs
from nodewise.engine.models.subject import Subject
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.report.repair import Accuracy
from nodewise.engine.report.schema import SNR_LIMIT_DB
from nodewise.engine.request import Options
from nodewise.engine.runtimes.protocol import Crash, Runtime, Session

Outputs = list[dict[str, HostArray]]  # For each trial.
TIMED_SECONDS, MOST_TIMED_RUNS = 0.3, 50
BROKEN = Accuracy(-SNR_LIMIT_DB, False)


def worst_db(got: Outputs | None, want: Outputs) -> float:
    levels = (
        snr_db(CPU, ours[name], right) if name in ours else -math.inf
        for ours, theirs in zip(got or [{}] * len(want), want, strict=True)
        for name, right in theirs.items()
        if is_numbers(right)
    )
    return max(min(levels, default=SNR_LIMIT_DB), -SNR_LIMIT_DB)


@dataclass(frozen=True)
class Probe:
    plan: Plan
    trials: Sequence[Trial]
    options: Options
    device: Device
    runtime: Runtime
    partners: Mapping[str, str]  # The model's name for each output of the original.

    def model(self, proto: onnx.ModelProto) -> Model:
        name = self.plan.model.name
        return with_outputs(Model(name, "onnx", "", read_graph(proto, name), proto), self.options.outputs)

    def _open(self, proto: onnx.ModelProto) -> Session:
        accepted = self.runtime.accepted(self.model(proto)).proto
        return self.runtime.open_as_deployed(accepted or proto, self.options.deployment)

    def _through(self, session: Session, model: Model, samples: Sequence[Sample]) -> Outputs:
        """A later step goes on from the state that this very session gave."""
        states, results = state_pairs(model, self.options.decoding.states), Outputs()
        for trial, sample in zip(self.trials, samples, strict=True):
            carried = {name: results[-1][output] for name, output in states.items()} if trial.step and results else {}
            results.append(session.run(sample | carried))
        return results

    def outputs(self, proto: onnx.ModelProto) -> Outputs | None:
        try:
            return self._through(self._open(proto), self.plan.model, [trial.sample for trial in self.trials])
        except Crash:
            return None

    def milliseconds(self, proto: onnx.ModelProto) -> float | None:
        """The best of several runs of the first trial."""
        try:
            session, times = self._open(proto), list[float]()
            while len(times) < 3 or (sum(times) < TIMED_SECONDS and len(times) < MOST_TIMED_RUNS):
                start = time.perf_counter()
                session.run(self.trials[0].sample)
                times.append(time.perf_counter() - start)
        except Crash:
            return None
        return min(times) * 1000

    def _for_original(self, trial: Trial) -> Sample:
        if trial.is_paired or not (feeding := self.plan.feeding):
            return trial.original
        return feeding.for_original(trial.sample)

    @cached_property
    def right(self) -> Outputs:
        """The original's outputs if the runtime can give them, and else those of the model's own float64 run."""
        if self.plan.feeding and (original := self.runtime.accepted(self.plan.feeding.original)).proto:
            session = self.runtime.open_as_written(original.proto)
            results = self._through(session, original, list(map(self._for_original, self.trials)))
            return [{self.partners[n]: y for n, y in result.items() if n in self.partners} for result in results]
        return self.ideal(self.plan.model.graph)

    def ideal(self, graph: Graph) -> Outputs:
        """The outputs of the engine's float64 run, as far as it can compute them."""
        runs = (ideal_run(CPU, graph, trial.sample, lambda name: None) for trial in self.trials)
        return [{n: y.data for _, made in run for n, y in made.items() if n in graph.outputs} for run in runs]

    @cached_property
    def _logits(self) -> str | None:
        model, is_decoding = self.plan.model, self.trials[0].step is not None
        decoder = Decoder.of(model, state_pairs(model, self.options.decoding.states)) if is_decoding else None
        return decoder.logits if decoder else None

    def _breaches(self, got: Outputs) -> Iterator[str | None]:
        budgets = budgets_of(Subject.of(self.plan.model), self.options.budget)
        for trial, ours, theirs in zip(self.trials, got, self.right, strict=True):
            for name, want in theirs.items():
                if self._logits is None or trial.is_paired:
                    budget = replace(budgets[name], top_k=None) if self._logits else budgets[name]
                    yield breach(np, budget, ours[name], want)
                if name == self._logits:
                    yield breach(np, budgets[name], _last_row(ours[name]), _last_row(want))

    def accuracy(self, proto: onnx.ModelProto) -> Accuracy:
        if (got := self.outputs(proto)) is None:
            return BROKEN
        kl, most = None, self.options.budget.max_kl
        if name := self._logits:
            rows = ([_last_row(result[name]) for result in results] for results in (got, self.right))
            kl = float(divergences(*map(np.concatenate, rows)).max())
        judged = [name] if name else self.options.budget.judged or self.right[0]
        level = worst_db(got, [{name: result[name] for name in judged if name in result} for result in self.right])
        is_within = most is None or kl is None or kl <= most
        return Accuracy(level, is_within and level > -SNR_LIMIT_DB and not any(self._breaches(got)), kl)


def _last_row(logits: HostArray) -> HostArray:
    return logits.reshape(-1, logits.shape[-1])[-1:].astype(np.float64)
