"""The few nodes of a faulty region that can be its cause.

A region is as large as the matching left it. Most of its nodes do just what the original's do, or only pass values on.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import (
    RESULT_SCALE,
    Trait,
    is_product,
    is_quantised,
    only_copies,
    operator_of,
    traits_of,
)
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.thresholds import PLAINLY_SAME_DB
from nodewise.engine.pairs.twins import changed_attributes, same_operation

FEW = 3
STATIC_QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
CODES_SCALE = RESULT_SCALE | {"QuantizeLinear": 1}  # The place of the scale of the codes that an operator gives.
Clues = Iterator[tuple[Node, str]]


def _kind(node: Node) -> str:
    """The same for an operator and its quantised or fused forms."""
    op = node.op.removeprefix("QLinear")
    return ("Conv" if "Conv" in op else "product") if is_product(node) and operator_of(node) else op


def _computes(node: Node) -> bool:
    return not only_copies(node) and operator_of(node) != "DynamicQuantizeLinear"


def _is_rounded(ours: HostArray, theirs: HostArray) -> bool:
    """To float16, at most."""
    with np.errstate(all="ignore"):
        return ours.size == theirs.size and np.allclose(theirs.ravel(), ours.ravel(), 2**-9, 2**-23, equal_nan=True)


@dataclass(frozen=True)
class FaultyRegion:
    matching: Matching
    ours: Sequence[Node]  # The nodes that work on data, producers first.
    region: Sequence[Node]  # The derived model's.

    def culprits(self) -> tuple[list[Node], list[str]]:
        """Derived nodes, and what has been found of them, as clauses."""
        for clues in (self._other_layouts, self._other_grids, self._other_edges):
            if found := dict(clues()):
                return list(found)[:FEW], list(dict.fromkeys(found.values()))[:FEW]
        partners = {b: a for a, b in self._aligned}
        differing = [b for b, a in partners.items() if self._differs(a, b)]
        unexplained = [node for node in self._computing if node not in partners or node in differing]
        if not unexplained and (nodes := self._after_the_gap() or self._extra_readers()):
            return list(dict.fromkeys([*nodes, *self._quantisers_before(), *self._before]))[:FEW], []
        # What the graphs do not show may lie in a quantised or fused node, in a layout, or in a quantiser.
        unverified = [b for b, a in partners.items() if not self._is_comparable(a, b)]
        scales = [node for node in self._theirs if _computes(node) and node not in self._computing]
        packs = [node for node in reversed(self._theirs) if operator_of(node) in STATIC_QUANTISERS]
        likely = unexplained or unverified or self._computing
        possible = [*unverified, *filter(self._is_another_move, self._theirs), *(() if differing else scales + packs)]
        # Had the first of them been right, it would have been matched, unless they stand for one fused node together.
        count = max(FEW, len(likely)) if len(list(filter(_computes, self.ours))) == 1 else FEW
        chosen = list(dict.fromkeys([*differing, *likely, *possible]))[:count]
        chosen = [node for node in self._theirs if node in chosen] or list(self._theirs)
        return [*self._before[: 0 if differing else max(FEW - len(chosen), 0)], *chosen], []

    @cached_property
    def _before(self) -> list[Node]:
        """The products just before the region that were matched loosely: a fused one may have lost its bias."""
        matching, found = self.matching, []
        originals = matching.pair.original.producers
        for name in dict.fromkeys(read for node in self.ours for read in node.reads if matching.is_cut(read)):
            maker = matching.pair.derived.wiring.origin(matching.matches[name].target)
            if maker and is_product(maker) and name in originals and originals[name].op != maker.op:
                found += [maker] * (matching.fit_db(name) < PLAINLY_SAME_DB)
        return found

    def _quantisers_before(self) -> Iterator[Node]:
        """One whose range starts at 0 stands for a Relu, which a wrong zero point loses."""
        matching = self.matching
        for node in self.ours:
            if node.op in ("Relu", "Clip") and matching.is_cut(node.inputs[0]):
                codes = matching.matches[node.inputs[0]].copies[1:]
                yield from (matching.pair.derived.graph.producers[name] for name in codes)

    def _copies(self, name: str) -> list[str]:
        """A derived tensor, and those that it was cast or dequantised from."""
        maker = self.matching.pair.derived.graph.producers.get(name)
        is_copy = maker and operator_of(maker) in ("Cast", "Identity", *STATIC_QUANTISERS)
        return [name, *(self._copies(maker.inputs[0]) if maker and is_copy else ())]

    @cached_property
    def _sources(self) -> list[str]:
        """The derived tensors that the region should start from, once for each time that the original reads them."""
        matching = self.matching
        return [matching.matches[name].target for node in self.ours for name in node.reads if matching.is_cut(name)]

    @cached_property
    def _theirs(self) -> list[Node]:
        """Without the nodes that make those tensors, which a match with a copy on a side branch leaves in."""
        starts = {copy for source in self._sources for copy in self._copies(source)}
        needed, kept = set(self.region[-1].writes if self.region else ()), list[Node]()
        for node in reversed(self.region):
            if not needed.isdisjoint(node.writes):
                needed.update(copy for name in node.reads for copy in self._copies(name) if copy not in starts)
                kept.append(node)
        return kept[::-1]

    def _reads(self, node: Node) -> list[str]:
        wiring = self.matching.pair.derived.wiring
        return [name for name in node.reads if name in wiring.varying and name not in wiring.sizes]

    @cached_property
    def _computing(self) -> list[Node]:
        """The factors that follow an integer product are part of it."""
        scales: set[str] = set()
        for node in self._theirs:
            if operator_of(node) == "DynamicQuantizeLinear":
                scales.add(node.outputs[1])
            elif node.op == "Mul" and scales.issuperset(self._reads(node)):
                scales.update(node.writes)
        return [node for node in filter(_computes, self._theirs) if node.op != "Mul" or scales.isdisjoint(node.reads)]

    @cached_property
    def _aligned(self) -> list[tuple[Node, Node]]:
        """From the end, where the two regions are known to meet."""
        ours, theirs = list(filter(_computes, self.ours))[::-1], self._computing[::-1]
        blocks = SequenceMatcher(None, list(map(_kind, ours)), list(map(_kind, theirs)), False).get_matching_blocks()
        return [(ours[i + n], theirs[j + n]) for i, j, count in blocks for n in range(count)][::-1]

    def _is_comparable(self, ours: Node, theirs: Node) -> bool:
        """Whether the two are one operator with weights in floats."""
        derived = self.matching.pair.derived
        weights = [name for name in theirs.reads if name not in derived.wiring.varying]
        stored = (derived.weight(name) for name in weights)
        packed = any(map(is_quantised, derived.graph.upstream(weights))) or is_quantised(theirs)
        return ours.op == theirs.op and not packed and all(w is None or w.dtype.itemsize > 1 for w in stored)

    def _differs(self, ours: Node, theirs: Node) -> bool:
        matching = self.matching
        if not self._is_comparable(ours, theirs):
            return False
        if not same_operation(ours, theirs):
            return True
        stored = (
            (a, b)
            for a, b in zip(ours.inputs, theirs.inputs, strict=True)
            if a and a not in matching.pair.wiring.varying
        )
        weights = ((matching.weight(a), matching.pair.derived.weight(b)) for a, b in stored)
        return any(a is None or b is None or (is_float(a.dtype) and not _is_rounded(a, b)) for a, b in weights)

    def _after_the_gap(self) -> list[Node]:
        """Where the original has a node that the derived model lacks, the node that should have read it."""
        partners, gap = dict(self._aligned), False
        for node in filter(_computes, self.ours):
            if gap and node in partners:
                first = reader = partners[node]
                while earlier := [n for n in self._theirs if n.outputs[0] in first.inputs[:1] and not _computes(n)]:
                    first = earlier[0]
                return list(dict.fromkeys([first, reader]))
            gap = gap or node not in partners
        return []

    @cached_property
    def _entries(self) -> list[tuple[Node, str]]:
        """Each edge by which data comes into the derived region."""
        made = {name for node in self._theirs for name in node.writes}
        edges = ((node, name) for node in self._theirs for name in self._reads(node))
        return [(node, name) for node, name in edges if made.isdisjoint(self._copies(name))]

    def _extra_readers(self) -> list[Node]:
        """The readers of a tensor that is read more often than in the original."""
        reads = [(node, self._copies(name)[-1]) for node, name in self._entries]
        extra = Counter(name for _, name in reads) - Counter(self._copies(source)[-1] for source in self._sources)
        return list(dict.fromkeys(node for node, name in reads if name in extra))

    def _is_another_move(self, node: Node) -> bool:
        twins = [other for other in self.ours if other.op == node.op]
        is_changed = all(changed_attributes(other, node) for other in twins) and (bool(twins) or not self._computing)
        return Trait.MOVES in traits_of(node) and is_changed

    def _other_layouts(self) -> Clues:
        """A wrong Transpose has the right values, so it was matched, and the difference shows at its reader."""
        matching, pair = self.matching, self.matching.pair
        for name in dict.fromkeys(read for node in self.ours for read in node.reads if matching.is_cut(read)):
            match = matching.matches[name]
            ours, theirs = pair.original.producers.get(name), pair.derived.graph.producers.get(match.target)
            if ours and theirs and ours.op == theirs.op == "Transpose" and match.view.order:
                for was, now in changed_attributes(ours, theirs).values():
                    yield theirs, f"{theirs.name} has perm = {now} where the original has {was}"

    def _other_grids(self) -> Clues:
        derived = self.matching.pair.derived
        for node in self._theirs:
            pack = derived.graph.producers.get(node.inputs[0]) if operator_of(node) == "DequantizeLinear" else None
            if pack and operator_of(pack) == "QuantizeLinear" and not derived.same_grid(pack, node):
                clause = f"{node.name} has another scale or zero point than {pack.name}, whose codes it reads"
                yield from ((pack, clause), (node, clause))
        for node in (node for node in self._theirs if operator_of(node) != "QuantizeLinear" and is_quantised(node)):
            for place, codes in enumerate(node.inputs):
                maker = derived.graph.producers.get(codes) if codes in derived.wiring.varying else None
                if maker is None or (at := CODES_SCALE.get(operator_of(maker))) is None:
                    continue
                if len({self._grid(maker, at), self._grid(node, place + 1)} - {None}) > 1:
                    clause = f"{node.name} has another scale or zero point than {maker.name}, whose codes it reads"
                    yield from ((maker, clause), (node, clause))

    def _grid(self, node: Node, place: int) -> tuple[float, ...] | None:
        """The single scale and zero point that stand at this place among its inputs, if they do."""
        given = [self.matching.pair.derived.weight(name) for name in node.inputs[place : place + 2]]
        values = tuple(float(value.item()) for value in given if value is not None and value.size == 1)
        return values if len(values) == 2 else None

    def _other_edges(self) -> Clues:
        matched = {copy for match in self.matching.matches.values() for copy in self._copies(match.target)}
        expected = {copy for source in self._sources for copy in self._copies(source)}
        for node, read in self._entries:
            if not matched.isdisjoint(copies := self._copies(read)) and expected.isdisjoint(copies):
                clause = f'{node.name} reads "{read}", and the original reads no such tensor there'
                yield from ((suspect, clause) for suspect in self._up_to_the_work(node))

    def _up_to_the_work(self, node: Node) -> list[Node]:
        """A wrong edge may end at a quantiser, a copy or a factor moved out of the weights, or be led through them."""
        partners, way = {theirs for _, theirs in self._aligned}, [node]
        while not _computes(node) or (node.op in ("Mul", "Div") and node not in partners):
            later = (n for n in self._theirs if any(node.outputs[0] in self._copies(read) for read in n.reads))
            if (reader := next(later, None)) is None:
                break
            way.append(node := reader)
        moves = [step for step in way if Trait.MOVES in traits_of(step) and any(n.op == step.op for n in self.ours)]
        return [way[0], *moves[:1], way[-1]]
