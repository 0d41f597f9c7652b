"""One sample through onnxruntime and the engine, side by side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from engine.device import Device, Tensor
from engine.graph import Graph, Node
from engine.report import ErrorProfile
from engine.samples import Sample
from engine.values import holds_numbers
from engine.verify.compare import Departure, departure
from engine.verify.conversion import check_conversion
from engine.verify.drift import ideal_run, running_ahead
from engine.verify.local import Judgement, check_node
from engine.verify.profile import MAX_PROFILES, profile_of
from engine.verify.subject import Subject
from engine.verify.trace import Trace, Tracer


@dataclass(frozen=True)
class Observation:
    graph: Graph
    sample: Sample
    trace: Trace
    judgements: dict[Node, Judgement] = field(default_factory=dict)
    conversions: dict[Node, Judgement] = field(default_factory=dict)  # By CNTK function.
    departures: dict[str, Departure] = field(default_factory=dict)  # By tensor.
    ideal_outputs: dict[str, Tensor] = field(default_factory=dict)
    profiles: dict[Node, ErrorProfile | None] = field(default_factory=dict)  # Of the first wrong nodes.

    def first_upstream(self, tensor: str, *statuses: str) -> Node | None:
        return next((node for node in self.graph.upstream([tensor]) if self.judgements[node].status in statuses), None)


def observe(
    subject: Subject, tracer: Tracer, sample: Sample, device: Device, advance: Callable[[], None]
) -> Observation:
    """Raises Crash if onnxruntime does not get through the model. `advance` is called after each node."""
    graph, feeds = subject.graph, subject.feeds(sample)
    with ThreadPoolExecutor(1, "onnxruntime") as pool:
        pending = pool.submit(tracer.trace, feeds)
        steps = running_ahead(ideal_run(device, graph, feeds, pending.result), pending)
        seen = Observation(graph, sample, pending.result())
    for node, made in steps:
        seen.judgements[node] = check_node(node, seen.trace)
        for name, ideal in made.items():
            got = seen.trace.tensor(name)
            if name in graph.outputs and holds_numbers(ideal.data):
                seen.ideal_outputs[name] = ideal
            if got is not None and (distance := departure(device.xp, got.data, ideal.data)):
                seen.departures[name] = distance
        advance()
    wrong = [node for node, judgement in seen.judgements.items() if judgement.status == "wrong"]
    seen.profiles.update((node, profile_of(node, seen.trace, seen.judgements[node])) for node in wrong[:MAX_PROFILES])
    if subject.conversion:
        seen.conversions.update(check_conversion(subject.model.graph, graph, subject.conversion, sample, seen.trace))
    return seen
