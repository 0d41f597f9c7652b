"""Nodes that the derived model left alone, and what differs where it did not."""

import difflib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.arrays.mapped import count_read
from nodewise.engine.ir.graph import HostArray, Node, describe


@cache
def _schema(domain: str, op: str, opset: int) -> tuple[int, dict[str, Any]]:
    """The version of the operator at this opset, and its default attributes."""
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return opset, {}
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    values = {name: onnx.helper.get_attribute_value(default) for name, default in defaults.items()}
    return schema.since_version, {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}


def _attributes(node: Node) -> dict[str, Any]:
    """onnxruntime writes defaults out. A seed changes the draw, but not what the node means."""
    return {**_schema(node.domain, node.op, node.opset)[1], **node.attributes, "seed": None}


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return same_values(np.asarray(a), np.asarray(b))
    return bool(a == b)


def same_values(a: HostArray, b: HostArray) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    count_read(a)
    count_read(b)
    parts = ((np.atleast_1d(a)[box], np.atleast_1d(b)[box]) for box in blocks_of(np, a.shape))
    return all((x == y).all() or ((x == y) | ((x != x) & (y != y))).all() for x, y in parts)


def changed_attributes(original: Node, derived: Node) -> dict[str, tuple[Any, Any]]:
    ours, theirs = _attributes(original), _attributes(derived)
    pairs = {key: (ours.get(key), theirs.get(key)) for key in sorted({*ours, *theirs})}
    return {key: pair for key, pair in pairs.items() if not _equal(*pair)}


def same_operation(original: Node, derived: Node) -> bool:
    shape = [(n.domain, n.op, len(n.inputs), _schema(n.domain, n.op, n.opset)[0]) for n in (original, derived)]
    # A subgraph reads outer tensors by name, so its node is compared by value.
    return shape[0] == shape[1] and not original.captures and not changed_attributes(original, derived)


def _weight_change(name: str, ours: HostArray, theirs: HostArray) -> str:
    if ours.size == theirs.size == 1:
        return f'"{name}" is {theirs.item():.7g} where the original has {ours.item():.7g}'
    if ours.ndim > 1 and any(same_values(swapped, theirs) for swapped in (ours.swapaxes(-1, -2), ours.swapaxes(0, 1))):
        return f'the weight "{name}" is transposed'
    if ours.shape != theirs.shape:
        return f'the weight "{name}" is {describe(theirs.dtype, theirs.shape)}, not {list(ours.shape)}'
    if ours.size <= 8:
        return f'"{name}" is {theirs.tolist()} where the original has {ours.tolist()}'
    return f'the weight "{name}" differs in {np.count_nonzero(ours != theirs)} of {ours.size} values'


def _tally(ops: Mapping[str, int]) -> str:
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in ops.items())


def differences(
    original: Sequence[Node],
    derived: Sequence[Node],
    our_weight: Callable[[str], HostArray | None],
    their_weight: Callable[[str], HostArray | None],
) -> list[str]:
    """What can be told of how two regions differ, as clauses."""
    ops = [[node.op for node in nodes] for nodes in (original, derived)]
    blocks = difflib.SequenceMatcher(None, ops[0], ops[1], autojunk=False).get_matching_blocks()
    aligned = [(original[i + n], derived[j + n]) for i, j, count in blocks for n in range(count)]
    aligned = [(a, b) for a, b in aligned if a.domain == b.domain]
    clauses = []
    for a, b in aligned:
        for key, (was, now) in changed_attributes(a, b).items():
            shown = [f"{v:.7g}" if isinstance(v, float) else "none" if v is None else str(v)[:80] for v in (now, was)]
            clauses.append(f"{b.name} has {key} = {shown[0]} where the original has {shown[1]}")
    if ops[0] != ops[1]:  # Weights then differ by design, since nodes were folded into them.
        ours, theirs = map(Counter, ops)
        if not clauses and theirs < ours:
            return [f"the original's {_tally(ours - theirs)} is missing, or folded into weights that are wrong"]
        return clauses or ([f"the original has no {_tally(theirs - ours)} here"] if ours < theirs else [])
    for ours_name, name in (names for a, b in aligned for names in zip(a.inputs, b.inputs, strict=False)):
        before, after = our_weight(ours_name), their_weight(name)
        if before is not None and after is not None and not same_values(before.astype(after.dtype), after):
            clauses.append(_weight_change(name, before, after))
    return clauses
