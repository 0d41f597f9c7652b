"""The local check: each node is recomputed from onnxruntime's own inputs to it, so no error can travel."""

import contextlib

from engine.errors import Unsupported
from engine.evaluate import Misfit, evaluate, has_body
from engine.graph import Node
from engine.verify.judgement import Judgement, judge
from engine.verify.replay import check_by_replay
from engine.verify.session import Crash
from engine.verify.trace import Trace

__all__ = ["Judgement", "check_node", "judge"]


def check_node(node: Node, trace: Trace) -> Judgement:
    trace = trace.rounded or trace
    try:
        if trace.tracer is not None and has_body(node) and all(name in trace.arrays for name in node.reads):
            # A body that onnxruntime does not run by itself leaves the node to be judged as a whole.
            with contextlib.suppress(Crash):
                return check_by_replay(node, trace, check_node)
        results = evaluate(trace.device, node, [trace.tensor(name) for name in node.inputs])
    except Unsupported as error:
        return Judgement("unchecked", str(error))
    except Misfit as misfit:
        return Judgement("unchecked", f"onnxruntime ran it, but the engine cannot: {misfit}")
    return judge(trace.device, node, [trace.tensor(name) for name in node.outputs], results)
