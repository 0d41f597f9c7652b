"""From what the regions show to a judgement of each node, and to the few nodes that a fault can lie in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nodewise.engine.checks.regions.holding import Held, Regions
from nodewise.engine.compare.judgement import Judgement, judge
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.traits import draws
from nodewise.engine.pairs.doubts import REASONS
from nodewise.engine.pairs.pair import Doubt
from nodewise.engine.runtimes.trace import Trace

FEW_SUSPECTS = 16
# A region clears its nodes of another's fault if it agrees ten times as well, and so would have shown that fault.
CLEARING_DB = 20.0


@dataclass(frozen=True)
class ByRegion(Judgement):
    """Of a node that was not judged from its own inputs. A wrong one stands for all the `suspects`."""

    suspects: tuple[Node, ...] = ()
    tensor: str = ""
    detail: str = ""
    doubt: Doubt | None = None
    is_noisy: bool = False
    is_miscopied: bool = False  # The runtime handed over a wrong copy of its result, and went on from the right one.


UNSEEN = ByRegion("unchecked", "The trace holds neither its result nor any tensor that is computed from it.")


class _Judging(Regions):
    def settled(self, local: Mapping[Node, Judgement]) -> dict[Node, Judgement]:
        """`local` judges each node from its own inputs. Where that is not the last word, a region's is."""
        found, regions, by_own_rules = dict(local), list[Held](), dict[Node, Judgement]()
        wrong: set[Node] = set()
        for node, judgement in local.items():
            is_whole = all(name in self.trace.arrays for name in (*node.reads, *node.writes))
            if is_whole and judgement.status != "wrong":
                continue
            if is_whole and not self.loss([node]).unit and self.between_shown.is_open(node):
                wrong.add(node)  # The local check knows which answers are allowed, where a region excuses any.
                continue
            if not is_whole and (own := self._with_open_answers(node)):
                by_own_rules[node] = own
                regions += [Held(name, self.between_shown.region(name)) for name in node.writes[:1]]
                continue
            held = [self.held(name) for name in node.writes if self.is_shown(name)]
            held = [self.as_fused(one, wrong) if one.comparison.failed else one for one in held]
            if any(one.comparison.failed for one in held) or (is_whole and any(one.doubt for one in held)):
                wrong.add(node)
            if not is_whole:
                regions += held
            elif node not in wrong:
                found[node] = Judgement("ok", error=held[0].comparison.error if held[0].comparison.error.at else None)
            elif failed := next((one for one in held if one.comparison.failed), None):
                # The reason is to give the bound that really applied.
                found[node] = _wrong(failed, [node]) if self.loss([node]).unit else judgement
            elif self.trace.arithmetic.narrow_unit and all(one.doubt in (None, "tolerance") for one in held):
                found[node] = ByRegion("unchecked", _unproven(held[0]), doubt="tolerance")
        hidden = [node for node in local if not all(name in self.trace.arrays for name in (*node.reads, *node.writes))]
        rows = dict.fromkeys(hidden, UNSEEN) | dict(self._rows(regions)) | by_own_rules
        return {node: rows.get(node, judgement) for node, judgement in found.items()}

    def without(self, nodes: Sequence[Node]) -> "_Judging":
        """As if their results were hidden."""
        hidden = {name for node in nodes for name in node.writes}
        arrays = {name: value for name, value in self.trace.arrays.items() if name not in hidden}
        return _Judging(self.graph, replace(self.trace, arrays=arrays))

    def is_miscopied(self, node: Node) -> bool:
        """Whether what follows a wrong result is right without it, and plainly was not computed from its values."""
        after = self.wiring.after(node.writes, self.is_shown)
        following = [name for reader in after for name in reader.writes if self.is_shown(name)]
        if not following or not set(node.writes).isdisjoint(self.graph.outputs):
            return False
        hiding, values = self.without([node]), [name for name in following if name not in self.wiring.sizes]
        if not all(hiding.held(name).passed for name in following):
            return False
        # Readers that are right either way may only be too coarse to show a real fault.
        return not values or any(self.held(name).comparison.failed for name in values)

    def _with_open_answers(self, node: Node) -> Judgement | None:
        """A node that draws, or that has several right answers, by its own rules. Its inputs may be computed.

        That is fair to a draw in any case, and otherwise if no rounding is hidden: only weights and sizes are.
        """
        if not all(map(self.is_shown, node.writes)) or not node.writes:
            return None
        makers = filter(None, (self.graph.producers.get(n) for n in node.reads if n not in self.trace.arrays))
        is_fair = draws(node) or not (self.loss([node]) or any(map(self.wiring.carries_values, makers)))
        if not (is_fair and self.between_shown.value(node.writes[0]) and self.between_shown.is_open(node)):
            return None
        outputs = list(map(self.trace.tensor, node.outputs))
        return judge(self.trace.device, node, outputs, self.between_shown.results(node))

    def _rows(self, regions: Sequence[Held]) -> Iterator[tuple[Node, Judgement]]:
        """A node may lie in several regions. A later judgement of it stands in place of an earlier."""
        passed = [held for held in regions if held.passed]
        for held in regions:
            if held.doubt:
                row = ByRegion("unchecked", _unproven(held), tensor=held.name, doubt=held.doubt, is_noisy=held.is_noisy)
                yield from ((node, row) for node in held.nodes)
        cleared = {node for held in passed for node in self._acting(held)}
        yield from ((node, ByRegion("ok")) for node in cleared)
        failed = [held for held in regions if held.comparison.failed]
        for held in failed:
            row = ByRegion("unchecked", f'The trace shows it only through "{held.name}", which is wrong.')
            yield from ((node, row) for node in held.nodes if node not in cleared)
        for held, suspects in self._causes(failed, passed):
            row = ByRegion("unchecked", f'It may be why "{held.name}" is wrong. The trace does not show its result.')
            yield from ((node, row) for node in suspects)
            yield suspects[-1], _wrong(held, suspects)

    def _acting(self, held: Held) -> list[Node]:
        """The region without the nodes of which only a shape is read, unless nothing else is read of them at all."""
        wiring = self.wiring
        by_value = () if held.name in wiring.sizes else set(self._by_value(held.name))
        return [n for n in held.nodes if n in by_value or not wiring.carries_values(n) or n not in self._valued]

    def _by_value(self, name: str) -> list[Node]:
        return self.wiring.before(name, lambda read: self.is_shown(read) or read in self.wiring.sizes)

    @cached_property
    def _valued(self) -> set[Node]:
        """The nodes whose values reach an output."""
        sizes = self.wiring.sizes
        return {node for name in self.graph.outputs for node in self.wiring.before(name, sizes.__contains__)}

    def _suspects(self, held: Held) -> list[Node]:
        """Shapes are computed exactly, so if the values alone are wrong, the cause is among those that make values."""
        is_shape = held.name in self.wiring.sizes or held.comparison.error.at == [] != self._shape(held.name)
        nodes = list(held.nodes) if is_shape else self._by_value(held.name)
        return [node for node in nodes if node.op != "Constant"] or nodes

    def _shape(self, name: str) -> list[int]:
        return list(getattr(self.trace.arrays[name], "shape", ()))

    def _causes(self, failed: Sequence[Held], passed: Sequence[Held]) -> list[tuple[Held, list[Node]]]:
        """One fault in a hidden node shows in every region that holds the node, so those are taken together."""
        causes: list[tuple[Held, list[Node]]] = []

        def uncleared(held: Held, nodes: Sequence[Node]) -> list[Node]:
            better = (other for other in passed if other.snr_db >= held.snr_db + CLEARING_DB)
            cleared = {node for other in better for node in self._acting(other)}
            return [node for node in nodes if node not in cleared]

        for held in failed:
            own = self._suspects(held)
            for place, (first, suspects) in enumerate(causes):
                if uncleared(held, shared := [node for node in suspects if node in own]):
                    causes[place] = first, shared
                    break
            else:
                causes.append((held, own))
        # Another region may read only a part of a tensor, so it clears nodes only where there are too many to name.
        return [
            (held, nodes if len(nodes) <= FEW_SUSPECTS else uncleared(held, nodes) or nodes) for held, nodes in causes
        ]


def _unproven(held: Held) -> str:
    noisy = f"that agrees to only {held.snr_db:.1f} dB, which rounding does not explain. Expose more tensors"
    why = noisy if held.is_noisy else REASONS[held.doubt or "tolerance"]
    return f'The trace shows it only through "{held.name}", and {why}.'


def _wrong(held: Held, suspects: Sequence[Node]) -> ByRegion:
    detail = held.comparison.detail
    more = f" The cause is this node or one of the {len(suspects) - 1} before it." * (len(suspects) > 1)
    reason = f'In "{held.name}", {detail}.{more}'
    return ByRegion("wrong", reason, held.comparison.error, suspects=tuple(suspects), tensor=held.name, detail=detail)


def settled(graph: Graph, trace: Trace, local: dict[Node, Judgement]) -> dict[Node, Judgement]:
    """The local judgements stand as they are, unless the runtime compiles."""
    if not trace.arithmetic.compiles:
        return local
    found = (judging := _Judging(graph, trace)).settled(local)
    wrong = [node for node in found if found[node].status == "wrong" and all(map(judging.is_shown, node.writes))]
    # A file's tensors are what the user asks about, whether or not anything was computed from them.
    if trace.arithmetic.is_dumped or not (miscopied := list(filter(judging.is_miscopied, wrong))):
        return found
    found = judging.without(miscopied).settled(local)
    return found | {node: ByRegion("ok", is_miscopied=True) for node in miscopied if found[node].status == "ok"}
