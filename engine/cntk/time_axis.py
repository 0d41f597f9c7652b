"""Which functions look along a sequence, and a model in which none does, without that axis."""

from dataclasses import replace

from nodewise.engine.cntk.v2.dictionary import SUM_OVER_SEQUENCE, reduced_dynamic_axes
from nodewise.engine.cntk.v2.dynamic import DELAYS
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Graph, Node, lengths_key
from nodewise.engine.report.wording import title

ALONG_TIME = (
    *(*DELAYS, "Recurrence", "OptimizedRNNStack", "Where", "PackedIndex", "GatherPacked", "ScatterPacked"),
    *("ToSequence", "ToSequenceLike", "UnpackSequence", "ConvolutionSequenceShape", "UnpackBatch"),
    *("LambdaRank", "NDCG", "EditDistanceError", "ForwardBackward", "LatticeSequenceWithSoftmax"),
)
ACROSS_SAMPLES = ("CosDistanceWithNegativeSamples", "Assign")


def looks_along_time(graph: Graph, node: Node) -> bool:
    """A sum over the whole batch does not: to it, a step is one more sample."""
    if not any(name in graph.lengths for name in (*node.inputs, *node.outputs)):
        return False
    if node.op == "ReduceElements":
        named = [node.attributes["axis"]] if "axis" in node.attributes else node.attributes["axisVec"]
        return reduced_dynamic_axes(named, 2) == {1}
    if node.op == "ReconcileDynamicAxis" and node.outputs[0] not in graph.lengths:
        return node.inputs[0] in graph.lengths
    return node.op in ALONG_TIME or node.attributes.get("inferInputRankToMap") == SUM_OVER_SEQUENCE


def works_step_by_step(graph: Graph, node: Node) -> bool:
    """Whether each step of its results comes from that step of sequences on one axis, and from constants."""
    axes = {graph.lengths.get(name) for name, rank in zip(node.inputs, node.dynamic_ranks, strict=True) if rank}
    axes |= {graph.lengths.get(name) for name in node.outputs}
    return len(axes) == 1 and None not in axes and node.op not in (*ALONG_TIME, *ACROSS_SAMPLES)


def needs_no_time_axis(graph: Graph) -> bool:
    has_one = any(port.name in graph.lengths for port in graph.inputs)
    return has_one and not any(looks_along_time(graph, node) for node in graph.upstream(graph.outputs))


def without_time_axis(model: Model) -> Model:
    """What was a batch of sequences of one step is a batch of samples."""
    graph = model.graph
    if model.proto is not None:
        raise InputError("wrong_options", f"{model.name} is an ONNX model, and --no-time-axis is for CNTK models.")
    nodes = graph.upstream(graph.outputs)
    if node := next((node for node in nodes if looks_along_time(graph, node)), None):
        raise InputError("wrong_options", f"{model.name} needs its time axis: {title(node)} looks along it.")
    lengths = {*graph.lengths.values(), *map(lengths_key, graph.lengths)}

    def timeless(node: Node) -> Node:
        kept = [(name, rank) for name, rank in zip(node.inputs, node.dynamic_ranks, strict=True) if name not in lengths]
        return replace(node, inputs=tuple(name for name, _ in kept), dynamic_ranks=tuple(min(r, 1) for _, r in kept))

    ports = (
        replace(port, shape=(port.shape[0], *port.shape[2:])) if port.shape and port.name in graph.lengths else port
        for port in graph.inputs
        if port.name not in lengths
    )
    plain = replace(
        graph,
        nodes=tuple(map(timeless, nodes)),
        inputs=tuple(ports),
        dynamic_ranks={name: min(rank, 1) for name, rank in graph.dynamic_ranks.items()},
        lengths={},
    )
    return replace(model, graph=plain, timeless=frozenset(graph.lengths))
