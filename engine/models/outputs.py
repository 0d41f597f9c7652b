"""A model cut down to the outputs that the user picks, such as the network inside a training graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from nodewise.engine.cntk.time_axis import without_time_axis
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.linking import suggestion
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.ir.graph import Graph, Node, lengths_key


def as_chosen(model: Model, outputs: Sequence[str], no_time_axis: bool = False) -> Model:
    """The outputs come first, since only the functions before them need to do without a time axis."""
    model = with_outputs(model, outputs)
    return without_time_axis(model) if no_time_axis else model


def with_outputs(model: Model, keys: Sequence[str]) -> Model:
    """Inputs that these outputs do not need are no longer asked for. With no keys, the model stays whole."""
    if not keys:
        return model
    outputs = tuple(dict.fromkeys(_resolve(model, key) for key in keys))
    if model.proto is None:
        return replace(model, graph=_cut_cntk(model.graph, outputs))
    proto = _cut_onnx(model.proto, model.graph, outputs)
    return replace(model, graph=read_graph(proto, model.name), proto=proto)


def _resolve(model: Model, key: str) -> str:
    graph = model.graph
    names = list(graph.dynamic_ranks or dict.fromkeys([*graph.outputs, *graph.producers]))
    if key in names:
        return key
    bearers = [name for name in names if graph.labels.get(name) == key]
    # A block often shares its label with the function inside it, and then they are the same tensor.
    inner = {node.inputs[0] for node in map(graph.producers.get, bearers) if node and node.op == "Block"}
    found = [name for name in bearers if name in graph.outputs] or [name for name in bearers if name not in inner]
    if len(found) == 1:
        return found[0]
    if found:
        problem = f'{len(found)} tensors called "{key}". Choose by uid: {", ".join(found[:10])}.'
    else:
        outputs = ", ".join(graph.labels.get(name, name) for name in graph.outputs[:10])
        hint = suggestion(key, [*names, *graph.labels.values()]) or f" Its outputs are: {outputs}."
        problem = f'no tensor "{key}".{hint}'
    raise InputError("unknown_tensor", f"{model.name} has {problem}")


def _names_in(nodes: Sequence[Node], outputs: Sequence[str]) -> set[str]:
    return {*outputs, *(name for node in nodes for name in (*node.reads, *node.writes))}


def _cut_cntk(graph: Graph, outputs: tuple[str, ...]) -> Graph:
    nodes = graph.upstream(outputs)
    kept = _names_in(nodes, outputs)
    sequences = [port.name for port in graph.inputs if port.name in kept and port.name in graph.lengths]
    # The lengths of a shared axis may have been those of an input that is gone, such as the labels.
    holders: Mapping[str, str] = {graph.lengths[name]: lengths_key(name) for name in reversed(sequences)}
    ports = {*kept.intersection(graph.dynamic_ranks), *map(lengths_key, sequences)}
    return replace(
        graph,
        nodes=tuple(replace(node, inputs=tuple(holders.get(name, name) for name in node.inputs)) for node in nodes),
        inputs=tuple(port for port in graph.inputs if port.name in ports),
        outputs=outputs,
        constants={name: array for name, array in graph.constants.items() if name in kept},
        dynamic_ranks={name: rank for name, rank in graph.dynamic_ranks.items() if name in kept},
        lengths={name: holders.get(holder, holder) for name, holder in graph.lengths.items() if name in kept},
    )


def _cut_onnx(whole: onnx.ModelProto, graph: Graph, outputs: tuple[str, ...]) -> onnx.ModelProto:
    kept = _names_in(graph.upstream(outputs), outputs)
    declared = {value.name: value for value in (*whole.graph.value_info, *whole.graph.output)}
    proto = onnx.ModelProto()
    proto.CopyFrom(whole)
    for part in ("node", "input", "output", "initializer", "value_info"):
        proto.graph.ClearField(part)
    proto.graph.node.extend(node for node in whole.graph.node if kept.intersection(node.output))
    for part in ("input", "initializer", "value_info"):
        getattr(proto.graph, part).extend(item for item in getattr(whole.graph, part) if item.name in kept)
    proto.graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    return proto
