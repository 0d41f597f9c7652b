"""Where digits are lost although every node is right."""

import math

import numpy as np

from nodewise.engine.checks.observe import Observation
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ops.traits import Trait, traits_of
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.schema import SNR_LIMIT_DB
from nodewise.engine.report.wording import title

SUDDEN = 0.4  # The share of a type's digits that one node must lose to be named. A slow decline is nobody's doing.


def precision_findings(seen: Observation) -> list[Diagnosis]:
    """For the outputs that nothing else explains: an error if one is no longer finite, a note if one node spoils it."""
    findings = []
    for output in seen.graph.outputs:
        if output not in seen.graph.producers or not (
            _lost(seen, output) or _snr_db(seen, output) < _full_db(seen, output) / 2
        ):
            continue
        if not any(_departs_by_itself(seen, node) for node in seen.graph.upstream([output])):
            findings += [_overflow(seen, output)] if _lost(seen, output) else _amplifier(seen, output)
    return findings


def _departs_by_itself(seen: Observation, node: Node) -> bool:
    """A wrong node does. One that merely passes on a NaN, for which the specification has no rule, does not."""
    if seen.judgements[node].status != "ambiguous":
        return seen.judgements[node].status == "wrong"
    departs = any(_snr_db(seen, name) < _full_db(seen, name) / 2 for name in node.writes)
    return departs and not any(_lost(seen, name) for name in node.reads)


def _lost(seen: Observation, name: str) -> int:
    return seen.departures[name].lost if name in seen.departures else 0


def _full_db(seen: Observation, name: str) -> float:
    """The agreement that one rounding to the tensor's type leaves. Integers count as exact as float32 can be."""
    dtype = getattr(seen.trace.arrays.get(name), "dtype", None)
    return -20 * math.log10(precision_of(dtype if dtype is not None and is_float(dtype) else np.dtype("float32")).unit)


def _snr_db(seen: Observation, name: str) -> float:
    snr_db = seen.departures[name].drift.snr_db if name in seen.departures else SNR_LIMIT_DB
    return max(min(snr_db, _full_db(seen, name)), 0.0)


def _overflow(seen: Observation, output: str) -> Diagnosis:
    origin = seen.graph.producers[output]
    while earlier := next((name for name in origin.reads if _lost(seen, name)), None):
        origin = seen.graph.producers[earlier]
    headline = f'The output "{output}" has {_lost(seen, output)} NaN or infinite values where the float64 run has none'
    explanation = (
        f"They arise at {title(origin)}, which outgrows or loses its type's precision. "
        "Compute that part in a wider type, or rescale it."
    )
    return Diagnosis("precision", "error", (origin.name,), headline, explanation)


def _amplifier(seen: Observation, output: str) -> list[Diagnosis]:
    """Digits that are gone do not come back, though a large addend can hide that. So each tensor keeps its worst."""
    nodes, worst, falls = seen.graph.upstream([output]), dict[str, float](), {}
    for node in nodes:
        before = min([*(_full_db(seen, name) for name in node.writes), *(worst.get(n, math.inf) for n in node.reads)])
        worst.update((name, min(before, _snr_db(seen, name))) for name in node.writes)
        falls[node] = before, min((worst[name] for name in node.writes), default=before)
    node = max(nodes, key=lambda candidate: falls[candidate][0] - falls[candidate][1])
    before, after = falls[node]
    narrowest = min(_full_db(seen, name) for name in worst)
    if _snr_db(seen, output) >= narrowest / 2 or before - after < SUDDEN * narrowest:
        return []
    if Trait.DECIDES in traits_of(node):
        cause = "Some of its values lie on a threshold, so the last bit decides them."
    elif Trait.CANCELS in traits_of(node):
        cause = "Its terms cancel. Centre the data first, or compute that part in a wider type."
    else:
        cause = "It is very sensitive to its input there. Compute what leads to it in a wider type."
    headline = (
        f'The output "{output}" agrees with the float64 run to only {seen.departures[output].drift.snr_db:.0f} dB'
    )
    explanation = f"Most is lost at {title(node)}, from {before:.0f} to {after:.0f} dB. {cause}"
    return [Diagnosis("precision", "note", (node.name,), headline, explanation)]
