"""The few nodes of a faulty region that can be its cause.

A region is as large as the matching left it. Most of its nodes do just what the original's do, or only pass values on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import Trait, is_product, only_copies, operator_of, passes_on, traits_of
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.twins import changed_attributes, same_operation

FEW = 3
QUANTISERS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


def _kind(node: Node) -> str:
    """The same for an operator and its quantised or fused forms."""
    op = node.op.removeprefix("QLinear")
    return ("Conv" if "Conv" in op else "product") if is_product(node) and operator_of(node) else op


def _computes(node: Node) -> bool:
    return not only_copies(node) and operator_of(node) not in QUANTISERS


def _is_rounded(ours: HostArray, theirs: HostArray) -> bool:
    with np.errstate(all="ignore"):
        return ours.size == theirs.size and np.allclose(theirs.ravel(), ours.ravel(), 2**-9, 2**-23, equal_nan=True)


@dataclass(frozen=True)
class FaultyRegion:
    matching: Matching
    ours: Sequence[Node]  # The nodes that work on data, producers first.
    theirs: Sequence[Node]

    def culprits(self) -> tuple[list[Node], list[str]]:
        """Derived nodes, and what has been found of them, as clauses."""
        for clues in (self._other_layouts, self._other_grids, self._other_edges):
            if found := dict(clues()):
                return list(found)[:FEW], list(found.values())[:FEW]
        nodes = list(self.theirs)
        if len(self._computing[1]) > 1:
            nodes = self._unexplained or self._after_the_gap or nodes
        keeps: tuple[Callable[[Node], bool], ...] = (
            lambda node: not passes_on(node) or self._is_another_move(node),
            lambda node: operator_of(node) != "DynamicQuantizeLinear",
            _computes,
        )
        for number, keep in enumerate(keeps):
            if len(nodes) > FEW or number == 0:
                nodes = list(filter(keep, nodes)) or nodes
        return nodes, []

    @cached_property
    def _computing(self) -> tuple[list[Node], list[Node]]:
        """The factors that follow an integer product are part of it."""
        scaling: set[str] = set()
        for node in self.theirs:
            if operator_of(node) == "DynamicQuantizeLinear":
                scaling.add(node.outputs[1])
            elif node.op == "Mul" and not scaling.isdisjoint(node.reads):
                scaling.update(node.writes if self._reads(node) <= scaling else ())
        theirs = [node for node in self.theirs if node.op != "Mul" or scaling.isdisjoint(node.reads)]
        return list(filter(_computes, self.ours)), list(filter(_computes, theirs))

    def _reads(self, node: Node) -> set[str]:
        wiring = self.matching.pair.derived.wiring
        return {name for name in node.reads if name in wiring.varying and name not in wiring.sizes}

    @cached_property
    def _aligned(self) -> list[tuple[Node, Node]]:
        """From the end, where the two regions are known to meet."""
        ours, theirs = (nodes[::-1] for nodes in self._computing)
        blocks = SequenceMatcher(None, list(map(_kind, ours)), list(map(_kind, theirs)), False).get_matching_blocks()
        return [(ours[i + n], theirs[j + n]) for i, j, count in blocks for n in range(count)][::-1]

    def _differs(self, ours: Node, theirs: Node) -> bool:
        matching, derived = self.matching, self.matching.pair.derived
        if not same_operation(ours, theirs):
            return True
        varying = matching.pair.wiring.varying
        weights = (
            (matching.weight(a), derived.weight(b))
            for a, b in zip(ours.inputs, theirs.inputs, strict=True)
            if a and a not in varying
        )
        return any(a is None or b is None or (is_float(a.dtype) and not _is_rounded(a, b)) for a, b in weights)

    @cached_property
    def _unexplained(self) -> list[Node]:
        """Those that have no counterpart, or that plainly differ from theirs."""
        partners = {b: a for a, b in self._aligned}
        return [
            b
            for b in self._computing[1]
            if b not in partners or (b.op == partners[b].op and self._differs(partners[b], b))
        ]

    @cached_property
    def _after_the_gap(self) -> list[Node]:
        """Where the original has a node that the derived model lacks, the node that should have read it."""
        partners, gap = dict(self._aligned), False
        for node in self._computing[0]:
            if gap and node in partners:
                return [partners[node]]
            gap = gap or node not in partners
        return []

    def _is_another_move(self, node: Node) -> bool:
        twins = [other for other in self.ours if other.op == node.op]
        return (
            Trait.MOVES in traits_of(node)
            and all(changed_attributes(other, node) for other in twins)
            and (bool(twins) or not self._computing[1])
        )

    def _other_layouts(self) -> Iterator[tuple[Node, str]]:
        """A wrong Transpose has the right values, so it was matched, and the difference shows at its reader."""
        matching, pair = self.matching, self.matching.pair
        for name in dict.fromkeys(read for node in self.ours for read in node.reads if matching.is_cut(read)):
            ours, theirs = (
                pair.original.producers.get(name),
                pair.derived.graph.producers.get(matching.matches[name].target),
            )
            if ours and theirs and ours.op == theirs.op == "Transpose" and matching.matches[name].view.order:
                for was, now in changed_attributes(ours, theirs).values():
                    yield theirs, f"{theirs.name} has perm = {now} where the original has {was}"

    def _other_grids(self) -> Iterator[tuple[Node, str]]:
        derived = self.matching.pair.derived
        for node in self.theirs:
            pack = derived.graph.producers.get(node.inputs[0]) if operator_of(node) == "DequantizeLinear" else None
            if pack and operator_of(pack) == "QuantizeLinear" and not derived.same_grid(pack, node):
                yield node, f"{node.name} has another scale or zero point than {pack.name}, whose codes it reads"

    def _other_edges(self) -> Iterator[tuple[Node, str]]:
        matching, derived = self.matching, self.matching.pair.derived
        sources = {name for node in self.ours for name in node.reads if matching.is_cut(name)}
        made = {name for node in self.theirs for name in node.writes}
        originals = {
            copy: name
            for name, match in matching.matches.items()
            for target in (match.target, *match.copies)
            for copy in derived.with_sources(target)
        }
        expected = {
            copy
            for name in sources
            for target in (matching.matches[name].target, *matching.matches[name].copies)
            for copy in derived.with_sources(target)
        }
        for node in self.theirs:
            for read in sorted(self._reads(node) - made):
                if read in originals and expected.isdisjoint(derived.with_sources(read)):
                    clause = f'{node.name} reads "{read}", and the original reads no such tensor there'
                    yield from ((each, clause) for each in self._to_the_first_that_computes(node))

    def _to_the_first_that_computes(self, node: Node) -> list[Node]:
        """The wrong edge may end at a quantiser or a copy, or have been led through them since."""
        chain = [node]
        while not _computes(chain[-1]) and (later := [n for n in self.theirs if chain[-1].outputs[0] in n.reads]):
            chain.append(later[0])
        return list(dict.fromkeys([chain[0], chain[-1]]))
