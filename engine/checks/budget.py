"""The user's own budget for the model's outputs."""

import numpy as np

from nodewise.engine.compare.comparison import compare, departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.request import Budget


def breach(xp: ArrayModule, budget: Budget, got: Array, want: Array) -> str | None:
    """How `got` exceeds the budget, as a clause, if it does."""
    if got.shape != want.shape:
        return compare(xp, got, want).detail
    if budget.rtol is not None or budget.atol is not None:
        with np.errstate(all="ignore"):
            bound = (budget.atol or 0.0) + (budget.rtol or 0.0) * abs(want.astype(np.float64))
        if (comparison := compare(xp, got, want, bound)).failed:
            return comparison.detail
    distance = None if budget.min_snr is None else departure(reducer_for(xp), got, want)()
    if budget.min_snr is not None and distance and distance.drift.snr_db < budget.min_snr:
        return f"the signal is {distance.drift.snr_db:.1f} dB above the noise, where {budget.min_snr:g} dB is asked"
    if budget.top_k is not None and got.size:
        return _other_classes(xp, budget.top_k, *(x.astype(np.float64).reshape(-1, *x.shape[-1:]) for x in (got, want)))
    return None


def _other_classes(xp: ArrayModule, count: int, got: Array, want: Array) -> str | None:
    """The classes lie along the last axis. Among right scores that tie, any may be chosen."""
    if got.ndim < 2:
        return None
    count = min(count, got.shape[1])
    chosen = xp.argsort(-got, axis=1)[:, :count]
    least = xp.sort(want, axis=1)[:, -count]
    off = ~(xp.take_along_axis(want, chosen, axis=1) >= least[:, None]).all(axis=1) | xp.isnan(got).any(axis=1)
    if not off.any():
        return None
    row = off.argmax().item()
    right = xp.argsort(-want[row])[:count].tolist()
    rows = f"{off.sum().item()} of {len(got)} rows have other best classes"
    return f"{rows}; row {row} has {chosen[row].tolist()} where {right} is right"
