"""The faulty regions of a finished matching, and what differs in each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.compare.profile import MAX_PROFILES
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import is_quantised, operator_of
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.culprits import FEW, FaultyRegion
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.differences import difference_at
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.missing import is_missing, readers_instead
from nodewise.engine.pairs.pins import closing
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.pairs.thresholds import HUGE, LIKENESS_DB
from nodewise.engine.pairs.twins import differences
from nodewise.engine.report.schema import Difference
from nodewise.engine.report.wording import listed


@dataclass(frozen=True)
class Fault:
    tensor: str  # Of the original.
    target: str
    original: list[Node]
    derived: list[Node]
    detail: str
    causes: list[str]
    culprits: list[Node]  # Those of the derived nodes, or of the nodes before them, that can be the cause.
    difference: Difference


def working(nodes: Sequence[Node], wiring: Wiring) -> list[Node]:
    return list(filter(wiring.carries_values, nodes)) or list(nodes[-1:])


def _casts_floats(derived: Derived, node: Node) -> bool:
    types = (getattr(derived.trace.arrays.get(name), "dtype", None) for name in (*node.reads, *node.writes))
    return operator_of(node) == "Cast" and all(dtype is not None and is_float(dtype) for dtype in types)


def _first_reshaped(matching: Matching, name: str) -> str:
    """Inner tensors may differ in shape alone. If an output does, the fault lies where that began."""
    shape_of = matching.pair.derived.shape
    while True:
        reads = (n for node in matching.replay.region(name) for n in node.reads if matching.is_cut(n))
        ours = shape_of(matching.matches[name].target)
        reshaped = (n for n in reads if matching.matches[n].view.shape and shape_of(matching.matches[n].target) == ours)
        earlier = next((n for n in reshaped if n in matching.pair.original.producers), None)
        if earlier is None:
            return name
        name = earlier


def _other_positions(matching: Matching, ours: Sequence[Node]) -> Node | None:
    """What is made of sizes alone is never pinned. Its first node that differs from its namesake is the cause."""
    pair, found = matching.pair, None

    def differs(name: str) -> bool:
        if name not in pair.wiring.sizes or name in matching.matches or name not in pair.derived.graph.producers:
            return False
        want, got = matching.replay.value(name), pair.derived.tensor(name)
        if not (want and got and numeric(want) and numeric(got)):
            return False
        xp, (a, b) = pair.device.xp, (tensor.data.astype(np.float64) for tensor in (got, want))
        is_masked = a.shape == b.shape and xp.maximum(a, b) <= -HUGE  # Its size would drown the rest.
        return snr_db(pair.device, xp.where(is_masked, 0, a), xp.where(is_masked, 0, b)) < LIKENESS_DB

    reads = [name for node in ours for name in node.reads]
    while name := next(filter(differs, reads), None):
        found, reads = pair.derived.graph.producers[name], list(pair.original.producers[name].reads)
    return found


def _missing(matching: Matching, name: str, detail: str) -> Fault:
    derived, target = matching.pair.derived, matching.matches[name].target
    ours = working(matching.replay.region(name), matching.pair.wiring)
    readers = [] if name in matching.pair.outputs else readers_instead(matching, name, closing(matching, name))
    # A fused node before the gap may have been meant to do that work too.
    maker, reads = derived.wiring.origin(target), (read for node in ours for read in node.reads)
    ops = {node.op for node in map(matching.pair.wiring.origin, filter(matching.is_cut, reads)) if node}
    before = [maker] if maker and (not readers or maker.op not in ops) else []
    culprits = [*before, *readers][:FEW] or derived.graph.upstream([target])[-1:]
    goes_to = listed([node.name for node in readers[:FEW]]) or "the output"
    cause = (
        f'the original\'s {listed([node.op for node in ours])} is missing, and "{target}" goes to {goes_to} without it'
    )
    return Fault(name, target, ours, culprits, detail, [cause], culprits, difference_at(matching, name, ours, [], True))


def faults_of(matching: Matching) -> list[Fault]:
    pair, faults = matching.pair, list[Fault]()
    derived = pair.derived
    for name in (name for name in (*pair.original.producers, *pair.outputs) if name in matching.matches):
        match = matching.matches[name]
        if not match.failure or any(fault.tensor == name for fault in faults):
            continue
        if pair.is_export and name in pair.original.producers and is_missing(matching, name):
            faults.append(_missing(matching, name, match.failure.detail))
        else:
            origin = _first_reshaped(matching, name) if match.failure.error.at == [] else name
            ours = working(matching.replay.region(origin), pair.wiring)
            theirs = derived.region(matching.matches[origin].target, matching.boundary)
            theirs = working(theirs, derived.wiring)
            if pair.is_export and not any(operator_of(node) == "Cast" for node in ours):
                theirs = [node for node in theirs if not _casts_floats(derived, node)] or theirs
            causes = differences(
                ours,
                theirs,
                lambda n: None if n in pair.wiring.varying else matching.weight(n),
                derived.weight,
                lambda n: any(map(is_quantised, derived.graph.upstream([n]))),
            )
            culprits, clues = FaultyRegion(matching, ours, theirs).culprits() if pair.is_export else (theirs, [])
            if pair.is_export and not (causes or clues) and (earlier := _other_positions(matching, ours)):
                culprits, clues = [earlier], [f"{earlier.name}, which works on sizes or positions, gives other values"]
            culprits = culprits or derived.graph.upstream([match.target])[-1:]
            causes = list(dict.fromkeys([*clues, *causes]))
            shown = difference_at(matching, name, ours, theirs, mapped=len(faults) < MAX_PROFILES)
            faults.append(Fault(name, match.target, ours, theirs, match.failure.detail, causes, culprits, shown))
    # A wrong edge shows in every region that it leads to, and most plainly in one of them.
    narrowest = sorted((fault.culprits for fault in faults if fault.culprits and pair.is_export), key=len)
    return [
        replace(fault, culprits=next((own for own in narrowest if set(own) <= set(fault.culprits)), fault.culprits))
        for fault in faults
    ]
