"""What was found inside a merged decoder's branch, as the report tells it: its rows are the main graph's nodes."""

from collections.abc import Sequence
from dataclasses import replace

from nodewise.engine.formats.onnx_branches import Branches
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FromOriginal
from nodewise.engine.report.schema import Limit, RegionLoss


def in_the_main_graph(item: Evidence, branches: Branches) -> Evidence:
    """Messages keep the inner names, and a waiver may use them."""

    def outer(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(branches.outer, names)))

    if branches.choice is None:
        return item
    match item:
        case Diagnosis():
            # A reproduction is cut from the main graph, so it cannot show an inner tensor.
            case = item.case if item.case and item.case.right.keys() <= branches.graph.producers.keys() else None
            return replace(item, nodes=outer(item.nodes), shown_at=(*item.shown_at, *item.nodes), case=case)
        case Claim() if item.obstacle:
            return replace(item, about=replace(item.about, nodes=outer(item.about.nodes)))
        case Limit() | RegionLoss():
            return replace(item, nodes=list(outer(item.nodes)))
        case FromOriginal():
            return replace(item, node=branches.outer(item.node))
    return item
