"""Later steps, checked together. Each node is still recomputed from its own inputs in every step.

A step's time goes to reading the weights and to Python, so where a node's tensors have one shape in all steps they are
stacked, and it is computed once. A stack that does not agree shows nothing, and each step is then checked by itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.checks.fast_path import fast_check
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, Node, Sample
from nodewise.engine.ir.values import Array, is_numbers
from nodewise.engine.ops.cutting import RULES
from nodewise.engine.ops.traits import Trait, traits_of
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.runtimes.trace import Trace, Tracer

SMALL = 64  # Elements. Tensors of sizes and positions repeat from layer to layer, and from step to step.
BY_ROWS = {"ReduceMean", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Cast"}


def _stacked(node: Node, traces: Sequence[Trace], varying: set[str]) -> Trace | None:
    if len(traces) < 2 or not ((node.domain, node.op) in RULES or node.op in BY_ROWS):
        return None
    first, arrays = traces[0], dict[str, Array]()
    xp, rank = first.device.xp, getattr(first.arrays.get(node.outputs[0]), "ndim", 0)
    for name in (*node.reads, *node.writes):
        each: list[Array] = [trace.arrays.get(name) for trace in (traces if name in varying else [first])]
        if not all(is_numbers(array) and array.shape == each[0].shape for array in each):
            return None
        if name in varying and (rank < 2 or each[0].ndim not in (0, rank)):
            return None
        whole = (xp.asarray(array).reshape(array.shape or (1,) * rank) for array in each)
        arrays[name] = xp.concatenate(list(whole)) if name in varying else each[0]
    return replace(first, arrays=arrays)


def _key(node: Node, trace: Trace, kind: int) -> object:
    """All that the node's judgement depends on, if that is little."""
    arrays: list[Array] = [trace.arrays.get(name) for name in (*node.reads, *node.writes)]
    shape_only = node.op in ("Shape", "Size") and Trait.READS_SHAPE in traits_of(node)
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in arrays):
        return None
    held = arrays[shape_only:]
    if any(array.size > SMALL for array in held):
        return None
    return kind, *((a.shape, a.dtype) for a in arrays), *(array.tobytes() for array in held)


def _judged(node: Node, trace: Trace, tracer: Tracer | None) -> Judgement:
    return fast_check(node, trace, reducer_for(trace.device.xp))() or check_node(node, trace, tracer)


def judgements_of(
    graph: Graph, sample: Sample, traces: Sequence[Trace], tracer: Tracer
) -> Iterator[tuple[int, Node, Judgement]]:
    """Each with the place of its trace. A stack's judgement comes once. The prefill has checked the weights."""
    varying, exact = Wiring(graph, sample).varying, [trace.rounded or trace for trace in traces]
    kinds, known = dict[object, int](), set[object]()
    for node in (node for node in graph.nodes if not varying.isdisjoint(node.writes)):
        if (stack := _stacked(node, exact, varying)) and (found := _judged(node, stack, None)).status in (
            "ok",
            "ambiguous",
        ):
            yield 0, node, replace(found, error=found.error and replace(found.error, at=[]))
            continue
        given = tuple(map(bool, (*node.inputs, *node.outputs)))
        kind = kinds.setdefault((node.domain, node.op, node.opset, given, _attributes(node)), len(kinds))
        for place, trace in enumerate(exact):
            if (key := _key(node, trace, kind)) is None or key not in known:
                yield place, node, (found := _judged(node, trace, tracer))
                known.update([key] * (found.status == "ok" and key is not None))


def _attributes(node: Node) -> object:
    """A node with a tensor or a body among them is a kind of its own."""
    is_plain = all(isinstance(value, int | float | str | bytes | list | tuple) for value in node.attributes.values())
    return repr(sorted(node.attributes.items())) if is_plain else node


def deployed_db(trace: Trace, delivered: Mapping[str, Array], outputs: Sequence[str]) -> float:
    """How well the worst output as deployed agrees with the trace. One that is not finite agrees with nothing."""
    levels = [np.inf]
    for name in outputs:
        if (written := trace.tensor(name)) and is_numbers(delivered.get(name)):
            got = delivered[name]
            is_finite = got.dtype.kind in "biu" or not np.isnan(got).any()
            levels.append(snr_db(trace.device, trace.device.upload(got).data, written.data) if is_finite else -np.inf)
    return float(min(levels))
