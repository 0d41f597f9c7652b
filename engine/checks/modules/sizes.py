"""Sizes that tracing has baked in: the module takes a sample, and the graph cannot, or gives another shape."""

from collections.abc import Sequence

from nodewise.engine.arrays.device import Device
from nodewise.engine.feeds.generated.dry_run import DryRun, dry_run
from nodewise.engine.formats.module_recording import Run
from nodewise.engine.ir.graph import Graph, Node, Sample

TAKES_SIZES = {"Reshape", "Resize", "Slice", "Expand", "Tile", "ConstantOfShape", "Range", "Split"}


def baked_node(
    device: Device, graph: Graph, run: Run, given: Sample, resized: Sample, among: Sequence[Node]
) -> Node | None:
    """The first node of these whose operand stays at the old size, while its result should not."""
    was, now = dry_run(device, graph, given), dry_run(device, graph, resized)
    old = {size for size, _ in run.resized.values()}
    for node in among:
        if node.op in TAKES_SIZES and node in was.calls and node in now.calls and _keeps(node, was, now, old):
            return node
    return None


def _keeps(node: Node, was: DryRun, now: DryRun, old: set[int]) -> bool:
    first, second = was.calls[node], now.calls[node]
    kept = {a for a, b in zip(first.sizes, second.sizes, strict=False) if a == b} & old
    changed = {a for a, b in zip(first.shapes[0], second.shapes[0], strict=False) if a != b}
    made = [run.shapes.get(node.outputs[0]) for run in (was, now)]
    stays = made[1] is None or any(a == b and a in kept for a, b in zip(made[0] or (), made[1], strict=False))
    follows = any(a != b and a in changed for a, b in zip(first.sizes, second.sizes, strict=False))
    return bool(kept & changed) and stays and not (follows and len(changed) == 1)
