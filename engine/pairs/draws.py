"""Whether two random nodes draw from the same distribution."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nodewise.engine.compare.comparison import AGREEMENT, Comparison, unlike
from nodewise.engine.compare.judgement import judge
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import Result
from nodewise.engine.pairs.derived import Derived


def draw_difference(derived: Derived, ours: Node, results: Sequence[Result], theirs: Node) -> Comparison:
    """`results` are the engine's for `ours`. The first outputs of the two have equally many elements."""
    device, support = derived.trace.device, results[0].support
    try:
        other = evaluate(device, theirs, [derived.stored(name) for name in theirs.inputs])[0].support
    except (Unsupported, Misfit):
        other = None
    if support is None or other is None:
        return unlike(f"{theirs.name} does not draw, where the original does")
    if _family(ours) != _family(theirs):
        return unlike(f"it is drawn by {theirs.op}, where the original has {_family(ours)}")
    if not all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-30) for a, b in zip(other, support, strict=True)):
        ranges = [f"{low:.6g} and {high:.6g}" for low, high in (other, support)]
        return unlike(f"its draws lie between {ranges[0]}, where the original's lie between {ranges[1]}")
    outputs = [derived.tensor(name) for name in (*theirs.outputs, "")[: len(results)]]
    laid = [
        got and Tensor(got.data.reshape(r.value.shape), got.dtype) for got, r in zip(outputs, results, strict=False)
    ]
    shown = replace(ours, outputs=tuple(name if got else "" for name, got in zip(ours.outputs, laid, strict=False)))
    # The draw may have been made in a narrower float.
    narrowed = [
        replace(r, dtype=got.dtype) if got and is_float(got.dtype) else r for got, r in zip(laid, results, strict=False)
    ]
    judgement = judge(device, shown, laid, narrowed)
    return (
        unlike(f"it is no possible draw. {judgement.reason}".rstrip(".")) if judgement.status == "wrong" else AGREEMENT
    )


def _family(node: Node) -> str:
    if kind := node.attributes.get("randomDistributionType"):  # CNTK has one operator for all.
        return f"Random{kind.capitalize()}"
    return node.op.removesuffix("Like")
