"""The local check: each node is recomputed from onnxruntime's own inputs to it, so no error can travel."""

import contextlib
import threading

from nodewise.engine.checks.bodies import check_by_replay
from nodewise.engine.checks.fast_path import Screened, screen
from nodewise.engine.compare.judgement import Judgement, judge
from nodewise.engine.compare.reducer import Gauge
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate, has_body
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.runtimes.onnxruntime.session import Crash
from nodewise.engine.runtimes.trace import Trace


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


class LocalCheck:
    """All the nodes of one trace. Several threads may share the work."""

    def __init__(self, trace: Trace, gauge: Gauge) -> None:
        self.trace, self._gauge = trace, gauge
        self._takers: dict[Node, int] = {}
        self._screened: dict[Node, Screened] = {}
        self._judgements: dict[Node, Judgement] = {}
        self._lock = threading.Lock()

    def begin(self, *nodes: Node) -> None:
        """Do the quick check of those that no other thread has taken."""
        thread = threading.get_ident()
        for node in nodes:
            if node not in self._takers and self._takers.setdefault(node, thread) == thread:
                self._screened[node] = screen(node, self.trace, self._gauge)

    def judgement(self, node: Node) -> Judgement:
        with self._lock:  # A body's sessions are for one thread at a time.
            if node not in self._judgements:
                screened = self._screened.get(node) or screen(node, self.trace, self._gauge)
                self._judgements[node] = screened() or check_node(node, self.trace)
            return self._judgements[node]

    def is_wrong(self, node: Node) -> bool:
        return self.judgement(node).status == "wrong"
