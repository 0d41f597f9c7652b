"""Looking inside control flow and functions, whose inner tensors onnxruntime does not hand over.

Each body runs in onnxruntime as a model of its own, iteration by iteration, and its nodes are checked like any
others. The node's real outputs are then held to that replay, which checks how onnxruntime routes the tensors.
"""

from collections.abc import Callable
from dataclasses import replace

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.regions.blame import settled
from nodewise.engine.compare.judgement import Judgement, gravest, judge
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.nested import inside, route
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.values import Container, Tensor, layout
from nodewise.engine.ops.registry import Flow, Result
from nodewise.engine.runtimes.protocol import Crash
from nodewise.engine.runtimes.trace import Trace, Tracer

Check = Callable[[Node, Trace, Tracer], Judgement]


class _Found(Exception):
    """A wrong node inside. Later iterations cannot make the judgement graver."""


class _Replay:
    def __init__(self, node: Node, trace: Trace, tracer: Tracer, check: Check) -> None:
        self._node, self._trace, self._tracer, self._check = node, trace, tracer, check
        self._seen: set[Body] = set()
        self.inner = Judgement("ok")
        self.ran: set[Body] = set()

    def run(self, body: Body, arguments: Inputs, place: str) -> list[Tensor]:
        outer = self._trace
        self.ran.add(body)
        # The outer names of the tensors that are the same each time the body runs.
        sources = {name: name for name in body.captures}
        if isinstance(self._node, FunctionNode):
            sources = {p.name: name for p, name in zip(body.graph.inputs, self._node.inputs, strict=True) if name}
        values = {name: CPU.download(tensor) for name, tensor in body.bind(arguments).items()}
        values |= {name: outer.on_host(source) for name, source in sources.items()}
        trace, tracer = self._tracer.trace_body(self._node, body, values, sources)
        nodes = body.varying if body in self._seen else body.graph.nodes
        local = {node: self._check(node, trace, tracer) for node in nodes}
        for node, judgement in settled(tracer.graph, trace, local).items():
            self.ran |= judgement.bodies
            if judgement.gravity > self.inner.gravity:
                reason = judgement.reason and f"{inside(place, node)} {judgement.reason}"
                self.inner = Judgement(judgement.status, reason, judgement.error)
            if judgement.status == "wrong":
                raise _Found
        self._seen.add(body)
        if absent := [name for name in body.graph.outputs if name not in trace.arrays]:
            raise (Crash if trace.arithmetic.compiles else Unsupported)(
                f'onnxruntime cannot hand over "{absent[0]}" from {place}.'
            )
        return [CPU.upload(trace.on_host(name)) for name in body.graph.outputs]


def check_by_replay(node: Node, trace: Trace, tracer: Tracer, check: Check) -> Judgement:
    """Raises Crash if onnxruntime does not run a body by itself."""
    replay = _Replay(node, trace, tracer, check)
    return replace(_judged(node, trace, replay), bodies=frozenset(replay.ran))


def _judged(node: Node, trace: Trace, replay: _Replay) -> Judgement:
    device = trace.device
    try:
        replayed = route(
            Flow(CPU, replay.run), node, [CPU.upload(trace.on_host(n)) if n else None for n in node.inputs]
        )
    except _Found:
        return replay.inner
    if replay.inner.status == "random":  # The replay has drawn other values.
        return replay.inner
    outputs = [trace.tensor(name) for name in node.outputs]
    results = [_expected(trace, tensor, got) for tensor, got in zip(replayed, outputs, strict=False)]
    routing = judge(device, node, outputs, results)
    if routing.status == "wrong":
        if replay.inner.status == "unchecked":
            return replay.inner
        # onnxruntime may round a body otherwise when it stands alone: float16 nodes, above all.
        measured = evaluate(device, node, [trace.tensor(name) for name in node.inputs])
        allowed = [_within(result, own) for result, own in zip(results, measured, strict=True)]
        routing = judge(device, node, outputs, allowed)
    if routing.status == "wrong":
        return replace(routing, reason=f"Each node of its body is right, but its outputs are not. {routing.reason}")
    return gravest([replay.inner, routing])


def _expected(trace: Trace, replayed: Tensor, got: Tensor | None) -> Result:
    # A loop that never ran has no values to stack, and the specification does not give the shape of none.
    if got is not None and all(not isinstance(t.data, Container) and not t.data.size for t in (replayed, got)):
        return Result(got.data, dtype=got.dtype)
    return Result(trace.device.place(replayed.data), dtype=replayed.dtype)


def _within(replayed: Result, measured: Result) -> Result:
    """The replay's value with the bound that was measured in the engine's own run, if that took the same course."""
    return replace(measured, value=replayed.value) if layout(replayed.value) == layout(measured.value) else replayed
