"""Computing some nodes in a wider float type. Their weights stay narrow in the file."""

from collections.abc import Callable, Collection, Iterable

import ml_dtypes
import numpy as np
import onnx

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.ir.graph import DType, Graph, Sample
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import holds_numbers
from nodewise.engine.repair.editing import Draft
from nodewise.engine.repair.facts import Facts, require
from nodewise.engine.repair.rewrites.types import TYPED, WIDER_FLOATS


def fits(values: np.ndarray, dtype: DType) -> bool:
    """Whether the type's range holds these values: none overflows, and not all are subnormal."""
    limits, largest = ml_dtypes.finfo(dtype), float(np.abs(values[np.isfinite(values)]).max(initial=0))
    return not largest or float(limits.smallest_normal) <= largest <= float(limits.max)


def out_of_range(graph: Graph, samples: Iterable[Sample], dtype: DType) -> set[str]:
    """The tensors whose true values do not fit the type."""
    return {
        name
        for sample in samples
        for _, made in ideal_run(CPU, graph, sample, lambda name: None)
        for name, tensor in made.items()
        if holds_numbers(tensor.data) and is_float(tensor.dtype) and not fits(tensor.data, dtype)
    }


def closure(seeds: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found, pending = set[str](), list(seeds)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += neighbours(name)
    return found


def narrowest(facts: Facts, nodes: Iterable[onnx.NodeProto]) -> DType:
    types = (facts.known_dtype(name) for node in nodes for name in (*node.input, *node.output))
    floats = [dtype for dtype in types if dtype is not None and dtype.name in WIDER_FLOATS]
    require(floats)
    return min(floats, key=lambda dtype: dtype.itemsize)


def can_widen(facts: Facts, node: onnx.NodeProto, narrow: DType) -> bool:
    is_plain = not node.op_type.startswith(TYPED) and not any(
        a.HasField("g") or a.name == "dtype" for a in node.attribute
    )
    return is_plain and node.op_type not in ("Shape", "Size") and any(facts.holds(x, narrow) for x in node.input)


def joined_by(facts: Facts, tensors: Callable[[str], bool]) -> Callable[[str], list[str]]:
    """From a node to those with which it shares one of these tensors."""
    nodes = {node.name: node for node in facts.proto.graph.node}

    def neighbours(name: str) -> list[str]:
        shared = [x for x in (*nodes[name].input, *nodes[name].output) if x and tensors(x)]
        makers = [facts.producers[x] for x in shared if x in facts.producers]
        return [node.name for node in (*makers, *(reader for x in shared for reader in facts.readers.get(x, ())))]

    return neighbours


def widened(facts: Facts, names: Collection[str], narrow: DType) -> tuple[onnx.ModelProto, list[str]]:
    """Nothing is rounded between two of these nodes, nor between a Cast and one of them."""
    draft, wide, copies = Draft(facts), np.dtype(WIDER_FLOATS[narrow.name]), dict[str, str]()
    nodes = [node for node in draft.proto.graph.node if node.name in names and can_widen(facts, node, narrow)]
    require(nodes)
    b = draft.builder("widened")
    copies = {x: b.fresh(x) for node in nodes for x in node.output if facts.holds(x, narrow)}
    for name, copy in copies.items():
        draft.supply(b, b.cast(copy, narrow), name)
    originals = {node.name: node for node in facts.proto.graph.node}
    for node in nodes:
        node.output[:] = [copies.get(name, name) for name in originals[node.name].output]
        for place, name in enumerate(node.input):
            if facts.holds(name, narrow) and name not in copies:
                maker = facts.producers.get(name)
                source = maker.input[0] if maker and maker.op_type == "Cast" else name
                copies[name] = source if facts.holds(source, wide) else b.cast(source, wide)
            node.input[place] = copies.get(name, name)
    return draft.finished(), [node.name for node in nodes]
