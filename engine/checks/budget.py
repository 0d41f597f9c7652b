"""The user's own budget for the model's outputs. A clause that cannot fail on an output does not judge it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from nodewise.engine.checks.original.loss import Lossy, dominant
from nodewise.engine.compare.comparison import compare, departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.linking import key_table, suggestion
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers, stacked
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Diagnosis, Requirement
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import listed, title
from nodewise.engine.request import Budget

Clause = Literal["rtol and atol", "min-snr", "top-k", "max-kl"]
STATE = re.compile(r"^(present|past|new_)|cache|key_values|^state|^[hc]_?n$", re.IGNORECASE)


@dataclass(frozen=True)
class Reference:
    """What an output should be, and whose word that is."""

    values: Array
    source: str


def clauses(budget: Budget) -> list[Clause]:
    given: dict[Clause, bool] = {
        "rtol and atol": budget.rtol is not None or budget.atol is not None,
        "min-snr": budget.min_snr is not None,
        "top-k": budget.top_k is not None,
        "max-kl": budget.max_kl is not None,
    }
    return [clause for clause, is_given in given.items() if is_given]


def budgets_of(subject: Subject, budget: Budget) -> dict[str, Budget]:
    """For each output. The cache or state that a model hands back to itself has no classes."""
    graph, outputs = subject.model.graph, subject.graph.outputs
    table = key_table(graph, graph.outputs)
    for key in budget.judged:
        if key not in table:
            raise InputError(
                "unknown_tensor", f'{subject.model.name} has no output "{key}".{suggestion(key, list(table))}'
            )
        if not budget:
            raise InputError(
                "wrong_options", f'There is no budget to apply to "{key}". Give a tolerance, an SNR or a K.'
            )
    if named := {subject.target(table[key]) for key in budget.judged}:
        return {name: budget if name in named else Budget() for name in outputs}
    states = set(filter(STATE.search, outputs))
    return {name: replace(budget, top_k=None) if name in states != set(outputs) else budget for name in outputs}


def clauses_for(budget: Budget, want: Array) -> list[Clause]:
    """Those that some values of this output would breach."""
    if not holds_numbers(want) or not (want == want).any():
        return []
    has_other_classes = bool(want.ndim) and want.shape[-1] > (budget.top_k or 0)
    idle = {"max-kl", *["top-k"] * (not has_other_classes)}  # Decoding judges the first.
    return [clause for clause in clauses(budget) if clause not in idle]


def breach(xp: ArrayModule, budget: Budget, got: Array, want: Array) -> str | None:
    """How `got` exceeds the budget, in words, if it does."""
    if got.shape != want.shape:
        return compare(xp, got, want).detail
    applying = clauses_for(budget, want)
    if "rtol and atol" in applying:
        sizes = abs(finite(xp, want.astype(np.float64)))
        if (comparison := compare(xp, got, want, (budget.atol or 0.0) + (budget.rtol or 0.0) * sizes)).failed:
            return comparison.detail
    distance = departure(reducer_for(xp), got, want)() if "min-snr" in applying else None
    if budget.min_snr is not None and distance and distance.drift.snr_db < budget.min_snr:
        return f"the signal is {distance.drift.snr_db:.1f} dB above the noise, where {budget.min_snr:g} dB is asked"
    if budget.top_k is not None and "top-k" in applying:
        return _other_classes(xp, budget.top_k, *(x.astype(np.float64).reshape(-1, x.shape[-1]) for x in (got, want)))
    return None


def _other_classes(xp: ArrayModule, count: int, got: Array, want: Array) -> str | None:
    """The classes lie along the last axis. Among right scores that tie, any may be chosen."""
    chosen = xp.argsort(-got, axis=1)[:, :count]
    least = xp.sort(want, axis=1)[:, -count]
    off = ~(xp.take_along_axis(want, chosen, axis=1) >= least[:, None]).all(axis=1) | xp.isnan(got).any(axis=1)
    if not off.any():
        return None
    row = off.argmax().item()
    right = xp.argsort(-want[row])[:count].tolist()
    rows = f"{off.sum().item()} of {len(got)} rows have other best classes"
    return f"{rows}; row {row} has {chosen[row].tolist()} where {right} is right"


@dataclass(frozen=True)
class BudgetCheck:
    subject: Subject
    budget: Budget
    xp: ArrayModule
    references: Mapping[str, Reference | None]  # By output. None where the original's could not be computed.
    losses: Callable[[], list[Lossy]]  # Ranking them is costly, and only a breach needs it.

    @cached_property
    def _budgets(self) -> dict[str, Budget]:
        return budgets_of(self.subject, self.budget)

    def breaches(self, outputs: Mapping[str, Tensor | None]) -> Iterator[Diagnosis]:
        for name, got, right in self._pairs(outputs):
            if words := breach(self.xp, self._budgets[name], got, right.values):
                headline, explanation = f'"{name}" exceeds the budget', f"Against {right.source}, {words}."
                nodes = maker = self.subject.maker(name)
                if loss := dominant(self.losses()):
                    nodes = tuple(node.name for node in loss.nodes)
                    explanation += f" Most is lost at {listed(list(map(title, loss.nodes)))}."
                explanation += " `nodewise fix` finds what to restore from the original." * bool(self.losses())
                yield Diagnosis("expected", "error", nodes, headline, explanation, cause="budget", shown_at=maker)

    def claims(self, outputs: Mapping[str, Tensor | None]) -> Iterator[Claim | Limit]:
        by_output = {name: clauses_for(self._budgets[name], right.values) for name, _, right in self._pairs(outputs)}
        applied = {clause for own in by_output.values() for clause in own}
        if applied and (free := [name for name, own in by_output.items() if not own]):
            yield Limit("outputs", [], f"The budget was not applied to {listed(free)}.")
        for clause in clauses(self.budget):
            why = "no output has more classes along its last axis" if clause == "top-k" else "no output holds a number"
            why = "it is for a decoder that runs through its cache against an original" if clause == "max-kl" else why
            idle = f"The budget's {clause} judged nothing: {why}."
            yield Claim(Requirement("budget", clause), None if applied and clause != "max-kl" else idle)
            if applied and clause not in applied:
                yield Limit("outputs", [], idle)
        for name in (name for name, right in self.references.items() if right is None and self._budgets.get(name)):
            about = Requirement("budget", name, self.subject.maker(name))
            yield Claim(about, "The budget could not be applied: the engine cannot compute the original's output.")

    def _pairs(self, outputs: Mapping[str, Tensor | None]) -> Iterator[tuple[str, Array, Reference]]:
        for name, got in outputs.items():
            right = self.references.get(name)
            if got and right and holds_numbers(values := stacked(self.xp, got.data)):
                yield name, values, right
