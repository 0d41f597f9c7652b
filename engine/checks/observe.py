"""One sample through onnxruntime and the engine, side by side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np

from nodewise.engine.arrays.blocks import prefer_short_loops
from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.drift import ideal_run, running_ahead
from nodewise.engine.checks.kernels import LocalCheck
from nodewise.engine.checks.regions.blame import ByRegion, settled
from nodewise.engine.compare.comparison import Departure, departure
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.compare.profile import MAX_PROFILES, profile_of
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.ir.graph import Graph, Node, Sample
from nodewise.engine.ir.values import Tensor, holds_numbers
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.schema import ErrorProfile
from nodewise.engine.runtimes.segments import weight_bytes
from nodewise.engine.runtimes.trace import Trace, Tracer

Found = TypeVar("Found")
# Runs the deployed model. What it gives compares that run, and is told how to get the trace as written.
Beside: TypeAlias = Callable[[], Callable[[Callable[[], Trace]], Found]]
# The optimiser holds up to two copies of the weights for a moment. A trace that waits for it reuses that memory, and
# fresh memory is slow. But the wait grows with the nodes, so it pays only from this many bytes of weights for each.
WORTH_WAITING_BYTES = 256 << 10


@dataclass(frozen=True)
class Observation:
    graph: Graph
    sample: Sample
    trace: Trace
    judgements: dict[Node, Judgement] = field(default_factory=dict)
    departures: dict[str, Departure] = field(default_factory=dict)  # By tensor.
    ideal_outputs: dict[str, Tensor] = field(default_factory=dict)
    profiles: dict[Node, ErrorProfile | None] = field(default_factory=dict)  # Of the first wrong nodes.

    @cached_property
    def wrong(self) -> frozenset[str]:
        return frozenset(node.name for node, judgement in self.judgements.items() if judgement.status == "wrong")

    def first_upstream(self, tensor: str, *statuses: str) -> Node | None:
        return next((node for node in self.graph.upstream([tensor]) if self.judgements[node].status in statuses), None)


def observe(
    subject: Subject, tracer: Tracer, sample: Sample, device: Device, advance: Callable[[], None], beside: Beside[Found]
) -> tuple[Observation, Found]:
    """Raises Crash if onnxruntime does not get through the model. `advance` is called after each node.

    While onnxruntime takes the trace, this thread begins the float64 run, and a second the work `beside`. These two
    share the local checks.
    """
    graph, feeds, reducer = subject.graph, subject.feeds(sample), reducer_for(device.xp)
    weights, departures, ideal_outputs = tracer.weights, {}, {}
    prefer_short_loops()
    segments = tracer.plan(feeds)
    with ThreadPoolExecutor(2, "onnxruntime", prefer_short_loops) as others:
        begun = others.submit(beside) if len(segments) == 1 else None  # Two threads must not both fill scarce memory.

        def traced() -> LocalCheck:
            if begun and device.xp is np and weight_bytes(graph) >= WORTH_WAITING_BYTES * len(graph.nodes):
                wait([begun])
            return LocalCheck(tracer.trace(feeds, segments), tracer, reducer)

        pending = others.submit(traced)

        def compared() -> list[Found]:
            found = [begun.result()(lambda: pending.result().trace)] if begun else []
            pending.result().begin(*graph.nodes)
            return found

        early = others.submit(compared)
        if any(node.op == "Loop" for node in graph.nodes):  # onnxruntime is far quicker to find that one never ends.
            pending.result()
        steps = running_ahead(
            ideal_run(device, graph, {**weights, **feeds}, lambda name: pending.result().trace.tensor(name)), pending
        )
        trace = (local := pending.result()).trace
        for node, made in steps:
            for name, ideal in made.items():
                if name in graph.outputs and holds_numbers(ideal.data):
                    ideal_outputs[name] = ideal
                if got := trace.tensor(name):
                    departures[name] = departure(reducer, got.data, ideal.data)
            local.begin(node)
            advance()
    judgements = settled(graph, trace, {node: local.judgement(node) for node in graph.nodes})
    wrong = [node for node, judgement in judgements.items() if judgement.status == "wrong"]
    # A region has no bound to plot.
    wrong = [n for n in wrong if not isinstance(judgements[n], ByRegion) and trace.arrays.keys() >= set(n.reads)]
    seen = Observation(
        graph,
        sample,
        trace,
        judgements,
        {name: found for name, read in departures.items() if (found := read())},
        ideal_outputs,
        {node: profile_of(node, trace, judgements[node]) for node in wrong[:MAX_PROFILES]},
    )
    return seen, (early.result() or [beside()(lambda: trace)])[0]
