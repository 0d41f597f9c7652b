"""Outputs that are declared to follow a free axis of the inputs, and keep one size instead.

A traced `x[:len(x)]` or a Reshape to [1, -1] runs with any batch, so nothing stops, and the answer is wrong.
"""

from collections.abc import Iterator

from nodewise.engine.feeds.generated.candidates import Candidate
from nodewise.engine.feeds.generated.dry_run import DryRun
from nodewise.engine.feeds.generated.search import Search
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.traits import operator_of
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.wording import title

TAKES_SIZES = {"Reshape", "Resize", "Slice"}


def node_with_size(
    graph: Graph, runs: tuple[DryRun, DryRun], old: int, new: int, kept: int, tensors: list[str]
) -> Node | None:
    """The last node before these tensors that is given an axis at both sizes, and by an operand makes it `kept`."""
    for node in reversed(graph.upstream(tensors)):
        if operator_of(node) in TAKES_SIZES and all(node in run.calls for run in runs):
            was, now = (run.calls[node] for run in runs)
            made = runs[1].shapes.get(node.outputs[0], now.sizes)
            changed = [
                (a, b) for a, b, c in zip(was.shapes[0], now.shapes[0], made, strict=False) if a != b and c == kept
            ]
            # What a Resize is given has often been strided down before.
            if kept in now.sizes and ((old, new) in changed or (changed and node.op == "Resize" and old > 1)):
                return node
    return None


def outputs_that_stay(search: Search, before: Candidate, after: Candidate) -> Iterator[Diagnosis]:
    """With no node to show for it, the output's axis is merely misnamed."""
    candidates, runs = search.candidates, (search.run(before), search.run(after))
    named = {axis.name: number for number, axis in enumerate(candidates.axes) if axis.name}
    for output in candidates.model.proto.graph.output if candidates.model.proto else ():
        declared, shapes = output.type.tensor_type.shape.dim, (run.shapes.get(output.name, ()) for run in runs)
        for position, (dim, size, later) in enumerate(zip(declared, *shapes, strict=False)):
            if (axis := named.get(dim.dim_param)) is None or size != later:
                continue
            old, new = before.sizes[axis], after.sizes[axis]
            if old != new and (node := node_with_size(candidates.model.graph, runs, old, new, size, [output.name])):
                headline = f"{candidates.title(axis)} is declared free, but works only at {size}"
                explanation = (
                    f'Axis {position} of "{output.name}" is declared to follow it, and is {size} for both {old} and '
                    f"{new}. {title(node)} has that size built in. Compute it from the input's shape, or declare it."
                )
                yield Diagnosis("model", "error", (node.name,), headline, explanation)
