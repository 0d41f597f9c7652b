"""Nodes that the derived model left alone, and what differs where it did not."""

import difflib
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.arrays.blocks import blocks_of
from nodewise.engine.arrays.mapped import count_read
from nodewise.engine.compare.comparison import compare
from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import DType, Graph, HostArray, Node, describe
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import bodies_of, operator_of
from nodewise.engine.pairs.region import Region

CLAMPED = "was clamped to"
LISTED = 8  # A longer list, such as a tree ensemble's, is told by the first entry that differs.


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
    if isinstance(a, Body) or isinstance(b, Body):
        return True  # Bodies are compared with their node, since they read its captures.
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
    """Given the same inputs. The count of outputs matters too: it tells a Split where to cut."""
    bodies = bodies_of(original), bodies_of(derived)
    kinds = [
        (len(n.inputs), len(n.outputs), len(n.captures), len(own))
        + (() if isinstance(n, FunctionNode) and own else (n.domain, n.op, _schema(n.domain, n.op, n.opset)[0]))
        for n, own in zip((original, derived), bodies, strict=True)
    ]
    if kinds[0] != kinds[1] or changed_attributes(original, derived):
        return False
    captured = dict(zip(original.captures, derived.captures, strict=True))
    return all(_same_body(a.graph, b.graph, captured) for a, b in zip(*bodies, strict=True))


def _same_body(ours: Graph, theirs: Graph, captured: Mapping[str, str]) -> bool:
    """Node for node, whatever their names."""
    if (len(ours.nodes), len(ours.inputs), len(ours.outputs)) != (
        len(theirs.nodes),
        len(theirs.inputs),
        len(theirs.outputs),
    ):
        return False
    partners = {"": "", **captured, **{a.name: b.name for a, b in zip(ours.inputs, theirs.inputs, strict=True)}}

    def same(a: str, b: str) -> bool:
        if a in ours.constants or b in theirs.constants:
            return a in ours.constants and b in theirs.constants and same_values(ours.constants[a], theirs.constants[b])
        return partners.get(a) == b

    for a, b in zip(ours.nodes, theirs.nodes, strict=True):
        if not same_operation(a, b) or not all(map(same, a.inputs, b.inputs)):
            return False
        partners |= {name: other for name, other in zip(a.outputs, b.outputs, strict=True) if name}
    return all(map(same, ours.outputs, theirs.outputs))


def same_structure(ours: Region, theirs: Region, unit: float, is_same_input: Callable[[str, str], bool]) -> bool:
    """Whether two regions are the same nodes with the same weights, but for casts between floats of roundoff `unit`."""

    def is_rounding(node: Node) -> bool:
        to = node.attributes.get("to") if operator_of(node) == "Cast" else None
        return operator_of(node) == "Identity" or (to is not None and is_float(tensor_dtype_to_np_dtype(to)))

    def sources(region: Region, name: str) -> list[str]:
        maker = next((node for node in region.nodes if name in node.writes and is_rounding(node)), None)
        return [name, *(sources(region, maker.inputs[0]) if maker else ())]

    def same(a: str, b: str) -> bool:
        if not a or not b:
            return a == b
        if a in ours.varying:
            return any(
                partners.get(x) == y or is_same_input(x, y) for x in sources(ours, a) for y in sources(theirs, b)
            )
        x, y = ours.value_of(a), None if b in theirs.varying else theirs.value_of(b)
        if x is None or y is None or x.shape != y.shape:
            return False
        bound = 2 * unit * abs(x.astype(np.float64)) if x.dtype.kind == "f" else None
        return not compare(ours.device.xp, y, x, bound, 2.0**-23 * (unit > 0)).failed

    working = [
        [node for node in region.nodes if not is_rounding(node) and any(n in region.varying for n in node.writes)]
        for region in (ours, theirs)
    ]
    partners: dict[str, str] = {}
    if len(working[0]) != len(working[1]):
        return False
    for a, b in zip(*working, strict=True):
        if not same_operation(a, b) or not all(map(same, a.inputs, b.inputs)):
            return False
        partners |= dict(zip(a.outputs, b.outputs, strict=True))
    return same(ours.name, theirs.name)


def _clamp(ours: HostArray, theirs: HostArray) -> tuple[float, float] | None:
    """The value that was moved most, and what it became, if all that changed lay beyond a converter's limits."""
    if ours.shape != theirs.shape or not is_float(ours.dtype) or theirs.dtype != np.float16:
        return None
    was, now = (values.astype(np.float64).ravel() for values in (ours, theirs))
    with np.errstate(all="ignore"):
        changed = ~np.isclose(now, was, 2**-10, 0, equal_nan=True)
        moved = abs(np.log(now / was))
    clamped = (np.isin(abs(now), (1e4, 65504)) & (abs(was) > abs(now))) | ((abs(was) < abs(now)) & (abs(now) < 2e-7))
    if not (changed & clamped).any() or (changed & ~clamped & (abs(was) > 2**-14)).any():
        return None
    worst = np.where(changed & clamped, moved, 0).argmax()
    return was[worst], now[worst]


def _weight_change(name: str, ours: HostArray, theirs: HostArray, is_dequantised: bool) -> str:
    if clamp := _clamp(ours, theirs):
        return f'"{name}" {CLAMPED} {clamp[1]:.7g}, where the original has {clamp[0]:.7g}'
    if ours.size == theirs.size == 1:
        return f'"{name}" is {theirs.item():.7g} where the original has {ours.item():.7g}'
    if ours.ndim > 1 and any(same_values(swapped, theirs) for swapped in (ours.swapaxes(-1, -2), ours.swapaxes(0, 1))):
        return f'the weight "{name}" is transposed'
    if ours.shape != theirs.shape:
        return f'the weight "{name}" is {describe(theirs.dtype, theirs.shape)}, not {list(ours.shape)}'
    if ours.size <= 8:
        return f'"{name}" is {theirs.tolist()} where the original has {ours.tolist()}'
    differs = _as_type(ours, theirs.dtype) != theirs
    if is_dequantised:  # By more than a step of seven bits.
        differs = abs(theirs - ours) > abs(ours).max() / 63
    rows = np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))
    where = f", all at index {rows[0]} of its first axis" if len(rows) == 1 else ""
    return f'the weight "{name}" differs in {np.count_nonzero(differs)} of {ours.size} values{where}'


def _is_near(ours: HostArray, theirs: HostArray) -> bool:
    """Within the noise of eight bits."""
    return ours.shape == theirs.shape and bool(np.linalg.norm(theirs - ours) < np.linalg.norm(ours) / 20)


def _as_type(values: HostArray, dtype: DType) -> HostArray:
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _tally(ops: Mapping[str, int]) -> str:
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in ops.items())


def differences(
    original: Sequence[Node],
    derived: Sequence[Node],
    our_weight: Callable[[str], HostArray | None],
    their_weight: Callable[[str], HostArray | None],
    is_dequantised: Callable[[str], bool] = lambda name: False,
) -> list[str]:
    """What can be told of how two regions differ, as clauses."""
    ops = [[node.op for node in nodes] for nodes in (original, derived)]
    blocks = difflib.SequenceMatcher(None, ops[0], ops[1], autojunk=False).get_matching_blocks()
    aligned = [(original[i + n], derived[j + n]) for i, j, count in blocks for n in range(count)]
    aligned = [(a, b) for a, b in aligned if a.domain == b.domain]
    clauses = []
    for a, b in aligned:
        for key, (was, now) in changed_attributes(a, b).items() if a.op != "Constant" else ():
            if isinstance(was, list) and isinstance(now, list) and len(was) == len(now) > LISTED:
                places = [place for place, values in enumerate(zip(was, now, strict=True)) if values[0] != values[1]]
                key, was, now = (
                    f"{key}[{places[0]}]{f' (one of {len(places)})' * (len(places) > 1)}",
                    was[places[0]],
                    now[places[0]],
                )
            shown = [f"{v:.7g}" if isinstance(v, float) else "none" if v is None else str(v)[:80] for v in (now, was)]
            clauses.append(f"{b.name} has {key} = {shown[0]} where the original has {shown[1]}")
        for place, (was, now) in enumerate(itertools.zip_longest(a.inputs, b.inputs) if not bodies_of(a) else ()):
            if bool(was) != bool(now):
                clauses.append(f"{b.name} {'lacks' if was else 'has'} input {place}, unlike the original")
        for ours_body, body in zip(bodies_of(a), bodies_of(b), strict=False):
            graphs = ours_body.graph, body.graph
            inner = differences(graphs[0].nodes, graphs[1].nodes, graphs[0].stored, graphs[1].stored)
            clauses += [f"in a body of {b.name}, {clause}" for clause in inner]
    if ops[0] != ops[1]:  # Weights then differ by design, since nodes were folded into them.
        ours, theirs = map(Counter, ops)
        if not clauses and theirs < ours:
            return [f"the original's {_tally(ours - theirs)} is missing, or folded into weights that are wrong"]
        if not clauses and ours < theirs:
            return [f"the original has no {_tally(theirs - ours)} here"]
        swapped = [(a, b) for a, b in zip(original, derived, strict=False) if a.op != b.op]
        if len(original) == len(derived) and len(swapped) == 1 and swapped[0][0].domain == swapped[0][1].domain:
            return [*clauses, *(f"{b.name} is {b.op} where the original has {a.op}" for a, b in swapped)]
        return clauses
    for reader, ours_name, name in ((b, *names) for a, b in aligned for names in zip(a.inputs, b.inputs, strict=False)):
        before, after = our_weight(ours_name), their_weight(name)
        if before is not None and after is not None and not same_values(_as_type(before, after.dtype), after):
            if is_dequantised(name) and _is_near(before, after):
                continue
            clauses.append(f"at {reader.name}, {_weight_change(name, before, after, is_dequantised(name))}")
    return clauses
