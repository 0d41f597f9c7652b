"""Pairing a random node with the derived model's, which must draw from the same distribution."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.compare.comparison import AGREEMENT, Comparison, compare, unlike
from nodewise.engine.compare.judgement import judge
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import Result, tensor_of
from nodewise.engine.ops.traits import bodies_of, draws
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.layouts import AS_IT_IS, View
from nodewise.engine.pairs.pair import Match, Pair


def partner_of_draw(
    pair: Pair, node: Node, results: Sequence[Result], free: Iterable[Node], is_same_input: Callable[[str, str], bool]
) -> tuple[Node, dict[str, Match]] | None:
    """The likeliest among the `free` nodes, and a match for each output. `results` are the engine's for `node`."""
    derived, name = pair.derived, node.outputs[0]
    candidates = [
        (other, _difference(derived, node, results, other))
        for other in free
        if draws(other)
        and not bodies_of(other)
        and math.prod(derived.shape(other.outputs[0]) or ()) == results[0].value.size
    ]

    def likelihood(candidate: tuple[Node, Comparison]) -> tuple[bool, ...]:
        other, comparison = candidate
        same_input = bool(node.inputs and other.inputs) and is_same_input(node.inputs[0], other.inputs[0])
        return other.outputs[0] == name, same_input and not comparison.failed, not comparison.failed, same_input

    if not candidates:
        return None
    other, comparison = max(candidates, key=likelihood)
    if comparison.failed and other.op != node.op and other.outputs[0] != pair.outputs.get(name, name):
        return None  # It may be the first step of the same distribution, written another way.
    matches = {}
    for ours, theirs, result in zip(node.outputs, other.outputs, map(tensor_of, results), strict=False):
        if ours and theirs:
            view = AS_IT_IS if derived.shape(theirs) == result.data.shape else View(result.data.shape)
            target, drawn = pair.outputs.get(ours, theirs), derived.seen(theirs, view)
            assert drawn is not None
            failure = comparison if comparison.failed else _unless_copied(derived, drawn, target)
            dtype = result.dtype if is_float(result.dtype) else None
            matches[ours] = Match(target, "name" if ours == target else "structure", view, dtype, failure=failure)
    return other, matches


def _unless_copied(derived: Derived, drawn: Tensor, target: str) -> Comparison | None:
    """A draw that is an output of the original may reach the derived model's through a cast."""
    got = derived.tensor(target)
    assert got is not None
    bound = precision_of(got.dtype).unit * abs(drawn.data.astype(np.float64)) if is_float(got.dtype) else None
    laid = got.data.reshape(drawn.data.shape) if got.data.size == drawn.data.size else got.data
    comparison = compare(derived.trace.device.xp, laid, drawn.data, bound)
    return comparison if comparison.failed else None


def _difference(derived: Derived, ours: Node, results: Sequence[Result], theirs: Node) -> Comparison:
    """The first outputs of the two have equally many elements."""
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
