"""The node whose backward pass can have made just these gradients wrong."""

from collections.abc import Collection

from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.traits import Trait, passes_on, traits_of


def suspects(graph: Graph, outputs: Collection[str], wrong: Collection[str], right: Collection[str]) -> list[Node]:
    """A backward pass spoils what it hands to some of a node's inputs, and with that all that lies behind them.

    So those inputs have every wrong gradient behind them, and no right one.
    """
    bits = {name: 1 << place for place, name in enumerate([*wrong, *right])}
    behind, everything, found = dict(bits), (1 << len(wrong)) - 1, []
    for node in graph.upstream(outputs):
        reads = () if Trait.READS_SHAPE in traits_of(node) else node.reads
        union = spoilt = 0
        for name in reads:
            union |= behind.get(name, 0)
            spoilt |= behind.get(name, 0) if behind.get(name, 0) <= everything else 0
        # A CNTK loop reads its own results.
        inner = sum(bits.get(name, 0) for name in node.writes) if "loop" in node.attributes else 0
        behind |= {name: union | inner | bits.get(name, 0) for name in node.writes}
        if spoilt | (inner & everything) == everything:
            found.append(node)
    return [node for node in found if not passes_on(node) and node.op != "Block"] or found
