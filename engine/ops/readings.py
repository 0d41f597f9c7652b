"""Results that a kernel may give in place of one another."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Bound, Latitude, Result


def nearest_whole(xp: ArrayModule, got: Array, answers: Iterable[Array]) -> Array:
    def distance(answer: Array) -> float:
        apart = abs(got - answer) if answer.dtype.kind == "f" else got != answer
        return float(xp.where(xp.isfinite(apart), apart, 0.0).sum())

    return min(answers, key=distance)


def _widest(xp: ArrayModule, results: Sequence[Result]) -> Bound | None:
    bounds = [result.bound for result in results if result.bound]
    return (lambda p: functools.reduce(xp.maximum, (bound(p) for bound in bounds))) if bounds else None


def or_else(xp: ArrayModule, result: Result, other: Result, reason: str) -> Result:
    """The result, with the other allowed in its place element by element."""
    return replace(
        result,
        bound=_widest(xp, [result, other]),
        latitude=lambda: [*result.latitudes(), Latitude(other.value != result.value, reason, other.value)],
    )


def either(xp: ArrayModule, results: Sequence[Result], reason: str) -> Result:
    """The first result, for a specification that can be read as asking for any one of them as a whole."""

    def settled(result: Result, outputs: Sequence[Array]) -> Array:
        """The result's value, after any choices of its own."""
        choices = [latitude.accept for latitude in result.latitudes() if latitude.accept]
        return choices[-1](outputs) if choices else result.value

    def accept(outputs: Sequence[Array]) -> Array:
        return nearest_whole(xp, outputs[0], (settled(result, outputs) for result in results))

    def latitudes() -> list[Latitude]:
        differs = functools.reduce(xp.logical_or, (other.value != results[0].value for other in results[1:]))
        rest = [latitude for latitude in results[0].latitudes() if not latitude.accept]
        return [Latitude(differs, reason, accept=accept), *rest]

    return Result(results[0].value, _widest(xp, results), latitude=latitudes)
