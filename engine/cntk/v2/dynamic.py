"""The dynamic axes and the type of every CNTK tensor, which a file stores only for its variables.

The lengths of a batch of sequences become a tensor like any other, `<uid>.lengths`. A function that makes a new
sequence axis gives them as a second output, and one that must know where sequences end takes them as a last input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.cntk.v2.dictionary import DATA_TYPES, SUM_OVER_SEQUENCE, reduced_dynamic_axes
from nodewise.engine.ir.graph import DType, Node, lengths_key

DELAYS = ("PastValue", "FutureValue")
# Each of these gives one number for the whole batch.
CRITERIA = (
    *("SumAll", "SquaredError", "CrossEntropyWithSoftmax", "ClassificationError", "Logistic"),
    *("LambdaRank", "NDCG", "EditDistanceError", "ForwardBackward"),
)
# The operand whose dynamic axes the result takes, where that is not simply the one that has the most.
LEADERS = {"ReconcileDynamicAxis": 1, "ToSequenceLike": 1, "PackedIndex": 1, "GatherPacked": 1, "ScatterPacked": 2}
LEADERS |= dict.fromkeys((*DELAYS, "ToSequence", "Crop"), 0)
FIXED_RANKS = {"UnpackSequence": 1, "ConvolutionSequenceShape": 1, "ToBatch": 1, "UnpackBatch": 0, "ToSequence": 2}
FIXED_RANKS |= dict.fromkeys(CRITERIA, 0)
READ_LENGTHS = (*CRITERIA, "Where", "UnpackSequence", "ConvolutionSequenceShape", "OptimizedRNNStack")


@dataclass(frozen=True)
class Kind:
    dtype: DType
    rank: int = 0  # The count of dynamic axes.
    lengths: str | None = None


def with_dynamic_axes(nodes: Sequence[Node], kinds: dict[str, Kind]) -> list[Node]:
    """`kinds` holds the variables, and gains every function's outputs."""
    # What is known travels one step further round each loop with every pass.
    for _ in range(len(nodes) + 1):
        before = dict(kinds)
        for node in nodes:
            if kind := _result_kind(node, kinds):
                kinds.update(dict.fromkeys(node.outputs, kind))
        if kinds == before:
            break
    if unknown := [node for node in nodes if node.outputs[0] not in kinds]:
        raise ValueError(f"the dynamic axes of {unknown[0].name} follow from no input")
    return [_completed(node, kinds) for node in nodes]


def _leader(node: Node, kinds: dict[str, Kind]) -> Kind | None:
    if node.op in LEADERS:
        return kinds.get(node.inputs[LEADERS[node.op]])
    if not node.inputs:
        return Kind(np.dtype("float32"))
    return max((kinds[name] for name in node.inputs if name in kinds), key=lambda kind: kind.rank, default=None)


def _result_kind(node: Node, kinds: dict[str, Kind]) -> Kind | None:
    leader = _leader(node, kinds)
    if leader is None:
        return None
    rank = _result_rank(node, leader.rank)
    dtype = DATA_TYPES.get(node.attributes.get("newDataType", 0), leader.dtype)
    if node.op == "ReconcileDynamicAxis":
        dtype = kinds.get(node.inputs[0], leader).dtype
    if rank < 2:
        return Kind(dtype, rank)
    return Kind(dtype, rank, lengths_key(node.outputs[0]) if node.op in ("Where", "ToSequence") else leader.lengths)


def _result_rank(node: Node, rank: int) -> int:
    attributes = node.attributes
    if node.op == "Where":
        return len(attributes["newDynamicAxes"]) if "newDynamicAxes" in attributes else 2
    if node.op == "ReduceElements":
        gone = reduced_dynamic_axes([attributes["axis"]] if "axis" in attributes else attributes["axisVec"], rank)
        return min(gone, default=rank)
    if attributes.get("inferInputRankToMap") == SUM_OVER_SEQUENCE:
        return min(rank, 1)
    return FIXED_RANKS.get(node.op, rank)


def _completed(node: Node, kinds: dict[str, Kind]) -> Node:
    operands, leader, result = [kinds[name] for name in node.inputs], _leader(node, kinds), kinds[node.outputs[0]]
    assert leader is not None
    if node.op in DELAYS:
        measured = operands
    elif node.op == "ScatterPacked":
        measured = operands[1:2]
    else:
        sums_steps = node.op in ("ReduceElements", "Times") and result.rank < leader.rank
        measured = [leader] if sums_steps or node.op in READ_LENGTHS else []
    lengths = [kind.lengths for kind in measured if kind.lengths]
    own = [result.lengths] if result.lengths == lengths_key(node.outputs[0]) else []
    return replace(
        node,
        inputs=(*node.inputs, *lengths),
        outputs=(*node.outputs, *own),
        dynamic_ranks=(*(kind.rank for kind in operands), *[1] * len(lengths)),
        result_type=result.dtype,
    )
