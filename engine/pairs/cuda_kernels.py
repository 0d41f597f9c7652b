"""Whether the CUDA provider's wider bounds account for what a derived region gave."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from nodewise.engine.compare.judgement import LOSSY_KERNEL, judge, judge_as_run
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.traits import bodies_of
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.report.evidence import MILDEST_FIRST
from nodewise.engine.report.schema import Status

# The search for a fault tries many regions over the same nodes.
_known: WeakKeyDictionary[Derived, dict[Node, Status | None]] = WeakKeyDictionary()


def cuda_kernels(derived: Derived, nodes: Sequence[Node]) -> Status | None:
    """The gravest local judgement of the nodes that miss the CPU's bounds. None if none does, or CUDA ran none."""
    if not any(derived.trace.ran_on(node, "CUDA") for node in nodes):
        return None
    known = _known.setdefault(derived, {})
    for node in nodes:
        if node not in known:
            known[node] = _status(derived, node)
        if known[node] == "wrong":
            return "wrong"
    return max((status for node in nodes if (status := known[node])), key=MILDEST_FIRST.index, default=None)


def _status(derived: Derived, node: Node) -> Status | None:
    if bodies_of(node):  # The tolerance of a body is measured with the CPU's bounds.
        return "unchecked"
    device = derived.trace.device
    inputs, outputs = ([derived.stored(name) for name in names] for names in (node.inputs, node.outputs))
    try:
        results = evaluate(device, node, inputs)
    except (Unsupported, Misfit):
        return "unchecked"
    if judge(device, node, outputs, results).status not in ("wrong", "unchecked"):
        return None
    found = judge_as_run(derived.trace, node, outputs, results)
    return "ambiguous" if found.reason == LOSSY_KERNEL else found.status  # Its other elements can still be held.
