"""Where digits are lost although every node is right."""

import math
from collections.abc import Iterator

import numpy as np

from nodewise.engine.checks.float_range import out_of_range
from nodewise.engine.checks.observe import Observation
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ops.traits import Trait, traits_of
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.report.evidence import Claim, Diagnosis, Requirement
from nodewise.engine.report.schema import SNR_LIMIT_DB
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.protocol import UNITS

SUDDEN = 0.4  # The share of a type's digits that one node must lose to be named. A slow decline is nobody's doing.
NEARBY = 16  # The nodes before a NaN among which its cause is sought.


def precision_findings(seen: Observation, is_generated: bool) -> list[Diagnosis | Claim]:
    """For the outputs that nothing else explains: an error if one is no longer finite, a note if one node spoils it."""
    findings: list[Diagnosis] = []
    for output in seen.graph.outputs:
        if output not in seen.graph.producers or not (
            _lost(seen, output) or _snr_db(seen, output) < _full_db(seen, output) / 2
        ):
            continue
        if not any(_departs_by_itself(seen, node) for node in seen.graph.upstream([output])):
            findings += [_not_finite(seen, output)] if _lost(seen, output) else _amplifier(seen, output)
    findings += _hidden_overflows(seen)
    return [_no_verdict(found) if is_generated and found.severity == "error" else found for found in findings]


def _no_verdict(found: Diagnosis) -> Claim:
    """Generated values may lie far from any that the model is meant for."""
    why = f"{found.headline}, but the inputs were generated. Give a file of real inputs. {found.explanation}"
    return Claim(Requirement("kernel", found.nodes[0], found.nodes), why)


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
    unit = precision_of(dtype if dtype is not None and is_float(dtype) else np.dtype("float32")).unit
    arithmetic = seen.trace.arithmetic
    return -20 * math.log10(max(unit, arithmetic.narrow_unit, UNITS[arithmetic.narrowed.get(name, "float32")]))


def _snr_db(seen: Observation, name: str) -> float:
    found = seen.departures[name].drift.snr_db if name in seen.departures else SNR_LIMIT_DB
    return max(min(found, _full_db(seen, name)), 0.0)


def _not_finite(seen: Observation, output: str) -> Diagnosis:
    origin = seen.graph.producers[output]
    while earlier := next((name for name in origin.reads if _lost(seen, name)), None):
        origin = seen.graph.producers[earlier]
    headline = f'The output "{output}" has {_lost(seen, output)} NaN or infinite values where the float64 run has none'
    # A division by zero only shows that its divisor has vanished.
    nearest = reversed(seen.graph.upstream(origin.writes)[-NEARBY:])
    if fault := next(filter(None, (out_of_range(node, seen.trace) for node in nearest)), None):
        shown = f" That becomes NaN or infinite at {title(origin)}." * (fault.node is not origin)
        explanation = f"{fault.words}.{shown} {fault.advice}"
        return Diagnosis("precision", "error", (fault.node.name,), headline, explanation, shown_at=(origin.name,))
    explanation = (
        f"They arise at {title(origin)}, from digits that were lost before it. "
        "Compute that part in a wider type, or rescale it."
    )
    return Diagnosis("precision", "error", (origin.name,), headline, explanation)


def _hidden_overflows(seen: Observation) -> Iterator[Diagnosis]:
    """The CPU provider computes chains of float16 nodes in float32. The run with barriers shows what others give."""
    if (rounded := seen.trace.rounded) is None:
        return
    for output, ideal in seen.ideal_outputs.items():
        got, full = rounded.tensor(output), -20 * math.log10(precision_of(np.dtype(np.float16)).unit)
        if got is None or _lost(seen, output) or (true := snr_db(rounded.device, got.data, ideal.data)) >= full / 2:
            continue
        if true > _snr_db(seen, output) - SUDDEN * full / 2:
            continue
        lost = (node for node in seen.graph.upstream([output]) if any(_lost(seen, name) for name in node.writes))
        faults = list(filter(None, (out_of_range(node, seen.trace) for node in lost)))
        for fault in [fault for fault in faults if not fault.is_mask] or faults:
            result = "is not finite" if true <= -SNR_LIMIT_DB else f"agrees with the float64 run to only {true:.0f} dB"
            explanation = (
                "onnxruntime's CPU provider hides that by computing in float32. In true float16, as on a GPU, "
                f'"{output}" {result}. {fault.advice}'
            )
            yield Diagnosis(
                "precision", "note", (fault.node.name,), fault.words, explanation, cause=fault.kind, latent=True
            )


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
    if any(name not in seen.trace.arrays for name in node.reads):  # The loss may lie in any hidden node before it.
        return []
    if fault := out_of_range(node, seen.trace):
        cause = f"{fault.words}. {fault.advice}"
    elif Trait.DECIDES in traits_of(node):
        cause = "Some of its values lie on a threshold, so the last bit decides them."
    elif Trait.CANCELS in traits_of(node):
        cause = "Its terms cancel. Centre the data first, or compute that part in a wider type."
    elif node.op in ("Sigmoid", "HardSigmoid", "Softplus", "Elu"):
        cause = "Its results are tiny there, and kernels compute them to a fixed absolute error."
    else:
        cause = "It is very sensitive to its input there. Compute what leads to it in a wider type."
    headline = (
        f'The output "{output}" agrees with the float64 run to only {seen.departures[output].drift.snr_db:.0f} dB'
    )
    explanation = f"Most is lost at {title(node)}, from {before:.0f} to {after:.0f} dB. {cause}"
    return [Diagnosis("precision", "note", (node.name,), headline, explanation)]
