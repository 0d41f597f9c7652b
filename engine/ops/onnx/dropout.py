"""Dropout: a copy at inference, and a random choice of elements in training."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC, QUOTIENT
from nodewise.engine.ops.registry import Call, Latitude, Result, op


@op("Dropout", widen=False)
def dropout_1(xp: ArrayModule, x: Array, *, ratio: float = 0.5, is_test: int = 0, call: Call) -> tuple[Array, Result]:
    """Before opset 12 a model is only run for inference, whatever `is_test` says."""
    everywhere = xp.ones(x.shape, dtype=bool)
    mask = everywhere if call.node.opset >= 10 else everywhere.astype(x.dtype)
    reason = "Before opset 12, the mask of an inference run is not defined."
    return x, Result(mask, latitude=lambda: Latitude(everywhere, reason))


@op("Dropout", since=12, widen=False)
def dropout(
    xp: ArrayModule, x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    share = 0.5 if ratio is None else ratio.item()
    everywhere = xp.ones(x.shape, dtype=bool)
    if training is None or not training.item() or not share:
        return x, everywhere
    if not 0 < share < 1:
        raise ValueError(f"a ratio of {share} is not at least 0 and below 1")
    drawn = xp.asarray(np.random.RandomState(None if seed is None else seed % 2**32).random_sample(x.shape) >= share)
    boosted = x.astype(xp.float64) / (1 - share)

    def kept(outputs: Sequence[Array | None]) -> Array:
        values, mask = (*outputs, None)[:2]
        return values != 0 if mask is None else mask

    def result(make: Callable[[Array], Array]) -> Result:
        latitude = Latitude(everywhere, "The mask is drawn at random.", accept=lambda outputs: make(kept(outputs)))
        return Result(make(drawn), latitude=lambda: latitude, support=(-np.inf, np.inf))

    y = replace(result(lambda mask: boosted * mask), bound=lambda p: (ARITHMETIC + QUOTIENT) * p.unit * abs(boosted))
    return y, result(lambda mask: mask)
