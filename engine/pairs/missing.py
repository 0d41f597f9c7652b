"""Nodes that the derived model lacks altogether, so that their readers read what they would have read."""

from collections.abc import Iterable, Iterator

from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.traits import only_copies, operator_of
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.pair import Match

MOST_SOURCES = 2  # As many as a sum has.


def _sources(matching: Matching, name: str) -> list[Match]:
    """The partners of the tensors from which this one is computed."""
    reads = (read for node in reversed(matching.replay.region(name)) for read in node.reads)
    sizes = matching.pair.wiring.sizes
    return [matching.matches[read] for read in dict.fromkeys(reads) if matching.is_cut(read) and read not in sizes]


def bypasses(matching: Matching, name: str) -> Iterator[Match]:
    """The partners that this tensor would have if the nodes that make it were left out."""
    for source in _sources(matching, name)[:MOST_SOURCES]:
        yield Match(source.target, "structure", source.view, source.dtype, source.copies, is_missing=True)


def is_missing(matching: Matching, name: str) -> bool:
    """An output needs no pin to show it: its partner is then that of its own source."""
    match = matching.matches[name]
    return match.is_missing or any(source.target == match.target for source in _sources(matching, name))


def readers_instead(matching: Matching, name: str, later: Iterable[str]) -> list[Node]:
    """The derived nodes that should have read this tensor, on the way to the `later` ones. The nearest come first."""
    derived, match = matching.pair.derived, matching.matches[name]
    unchanged, first, computing = {*derived.with_sources(match.target), *match.copies}, list[Node](), list[Node]()
    starts = set(unchanged)
    nodes = {node for end in later for node in derived.region(matching.matches[end].target, matching.boundary)}
    for node in filter(derived.wiring.carries_values, sorted(nodes, key=derived.wiring.places.__getitem__)):
        if operator_of(node) == "Cast" and node.inputs[0] in starts:
            starts.update(node.writes)
        elif not starts.isdisjoint(node.reads):
            first.append(node)
        if not unchanged.isdisjoint(node.reads):
            if only_copies(node):
                unchanged.update(node.writes)
            else:
                computing.append(node)
    return list(dict.fromkeys([*first, *computing]))
