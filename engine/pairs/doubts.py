"""The places where two graphs agree, and that proves nothing."""

from dataclasses import dataclass

from nodewise.engine.pairs.culprits import FEW, FaultyRegion
from nodewise.engine.pairs.faults import working
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.pair import Doubt

REASONS: dict[Doubt, str] = {
    "unsupported": "the engine cannot compute that part",
    "wrong": "it depends on a node that onnxruntime computes wrongly",
    "open": "every value depends on a random draw or on an answer that the specification leaves open",
    "not_finite": "every value is NaN. Give inputs for which it is finite",
    "tolerance": "rounding alone could move it by more than its own size",
    "weights": "the weights differ, and these inputs do not reach them",
    "threshold": "a limit or a threshold differs, and these inputs do not reach it",
    "attribute": "an attribute differs, and these inputs do not show its effect. Give more varied inputs",
    "input": "it does not read a flag or a mask that the original reads. Give inputs in which that has other values",
    "branch": "a branch or a loop that these inputs do not run differs. Give inputs that run it",
}


@dataclass(frozen=True)
class Unproven:
    tensor: str  # Of the original.
    doubt: Doubt
    original: tuple[str, ...]  # The nodes that make it, on either side.
    derived: tuple[str, ...]


def unproven(matching: Matching) -> list[Unproven]:
    pair, found = matching.pair, []
    for name, match in matching.matches.items():
        if match.doubt and not match.failure:
            ours = working(matching.replay.region(name), pair.wiring)
            theirs = working(pair.derived.region(match.target, matching.boundary), pair.derived.wiring)
            suspects = FaultyRegion(matching, ours, theirs).culprits()[0] if pair.is_export else []
            places = ours[-1:], suspects if 0 < len(suspects) <= FEW else theirs[-1:]
            found.append(Unproven(name, match.doubt, *(tuple(node.name for node in nodes) for nodes in places)))
    return found


def partly_open(matching: Matching) -> list[str]:
    """The original's tensors of which some elements were left open, and the others held."""
    return [name for name, match in matching.matches.items() if match.open_elements and not match.doubt]
