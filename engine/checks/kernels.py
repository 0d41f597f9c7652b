"""The local check: each node is recomputed from onnxruntime's own inputs to it, so no error can travel."""

import contextlib
import threading

from nodewise.engine.checks.bodies import check_by_replay
from nodewise.engine.checks.fast_path import FastJudgement, fast_check
from nodewise.engine.checks.regions.blame import UNSEEN
from nodewise.engine.compare.judgement import Judgement, judge_as_run
from nodewise.engine.compare.reducer import Reducer
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate, has_body
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.runtimes.protocol import Crash
from nodewise.engine.runtimes.trace import Trace, Tracer


def check_node(node: Node, trace: Trace, tracer: Tracer | None = None) -> Judgement:
    """With a tracer, the nodes inside a body are checked too."""
    trace = trace.rounded or trace
    if trace.arithmetic.compiles and not all(name in trace.arrays for name in (*node.reads, *node.writes)):
        return UNSEEN
    try:
        if tracer and has_body(node) and all(name in trace.arrays for name in node.reads):
            # A body that onnxruntime does not run by itself leaves the node to be judged as a whole.
            with contextlib.suppress(Crash):
                return check_by_replay(node, trace, tracer, check_node)
        results = evaluate(trace.device, node, [trace.tensor(name) for name in node.inputs])
    except Unsupported as error:
        return Judgement("unchecked", str(error))
    except Misfit as misfit:
        return Judgement("unchecked", f"onnxruntime ran it, but the engine cannot: {misfit}")
    return judge_as_run(trace, node, [trace.tensor(name) for name in node.outputs], results)


class LocalCheck:
    """All the nodes of one trace. Several threads may share the work."""

    def __init__(self, trace: Trace, tracer: Tracer, reducer: Reducer) -> None:
        self.trace, self._tracer, self._reducer = trace, tracer, reducer
        self._takers: dict[Node, int] = {}
        self._fast: dict[Node, FastJudgement] = {}

    def begin(self, *nodes: Node) -> None:
        """Do the quick check of those that no other thread has taken."""
        thread = threading.get_ident()
        for node in nodes:
            if node not in self._takers and self._takers.setdefault(node, thread) == thread:
                self._fast[node] = fast_check(node, self.trace, self._reducer)

    def judgement(self, node: Node) -> Judgement:
        return self._fast[node]() or check_node(node, self.trace, self._tracer)
