"""Whether two models write the same text: the figures over their logits, and the budgets on those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.checks.budget import breach
from nodewise.engine.feeds.prompts import Words
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.report.evidence import Diagnosis, Evidence
from nodewise.engine.report.schema import UNBOUNDED, Generation, Prediction
from nodewise.engine.request import Budget


@dataclass(frozen=True)
class Written:
    """For one prompt. The logits have a row for the prefill and for each step, and both models got `want`'s tokens."""

    prompt: Sequence[int]
    got: HostArray
    want: HostArray
    continuation: Sequence[int]  # What the model writes when it is left to itself.


def _log_probabilities(logits: HostArray) -> HostArray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def divergences(got: HostArray, want: HostArray) -> HostArray:
    """KL(want || got) of each row, in nats."""
    with np.errstate(all="ignore"):
        ours, theirs = _log_probabilities(got), _log_probabilities(want)
        terms = np.where(theirs == -np.inf, 0.0, np.exp(theirs) * (theirs - ours))
    return np.asarray(np.nan_to_num(terms.sum(axis=-1), nan=UNBOUNDED).clip(0, UNBOUNDED))


def generation_of(all_written: Sequence[Written], reference: str, words: Words | None) -> Generation:
    """The figures are over all prompts. The tokens are those of the first at which the two differ."""
    agreeing = [each.got.argmax(axis=-1) == each.want.argmax(axis=-1) for each in all_written]
    kls = [divergences(each.got, each.want) for each in all_written]
    number = next((number for number, same in enumerate(agreeing) if not same.all()), 0)
    shown = all_written[number]

    def text(tokens: Sequence[int]) -> str | None:
        return words.decode(tokens) if words else None

    ours, theirs = (logits.argmax(axis=-1).tolist() for logits in (shown.got, shown.want))
    return Generation(
        reference,
        len(ours) - 1,
        float(np.concatenate(agreeing).mean()),
        float((np.concatenate(kls) / sum(map(len, kls))).sum()),
        float(np.concatenate(kls).max()),
        None if agreeing[number].all() else int(agreeing[number].argmin()),
        text(shown.prompt),
        text(shown.continuation),
        text(theirs),
        [
            Prediction(a, b, text([a]), text([b]), kl)
            for a, b, kl in zip(ours, theirs, kls[number].tolist(), strict=True)
        ],
    )


def held_to_budget(
    written: Written, budget: Budget, reference: str, logits: str, maker: tuple[str, ...]
) -> Iterator[Evidence]:
    headline, kls = f'"{logits}" exceeds the budget', divergences(written.got, written.want)
    for step, (got, want) in enumerate(zip(written.got, written.want, strict=True)):
        words = breach(np, budget, got[None], want[None])
        if budget.max_kl is not None and kls[step] > budget.max_kl:
            words = f"the KL divergence is {kls[step]:.3g}, where {budget.max_kl:g} is allowed"
        if words:
            explanation = f"Against {reference}, {words}."
            yield Diagnosis(
                "expected", "error", maker, headline, explanation, cause="budget", shown_at=maker, step=step
            )
            return
