"""The user's model with its inner tensors as outputs."""

from pathlib import Path

from nodewise.engine.errors import InputError, writing
from nodewise.engine.formats.onnx_saving import exposing, inferred_types, with_weights_in
from nodewise.engine.formats.onnx_weights import gather_weights, mapped_files
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Request


def expose(request: Request, every: int, path: Path, weights: Path) -> int:
    """Gives the count of the new outputs. The file for `weights` is written only if they do not fit into the model.

    Weights stay hidden, however they are computed. So do sequences, which few runtimes can hand over.
    """
    if (model := load_model(request.model)).proto is None:
        raise InputError("wrong_options", f"{model.name} is a CNTK model. Convert it first, with nodewise convert.")
    if {path.resolve(), weights.resolve()} & mapped_files(model.proto):
        raise InputError("unwritable", f"{model.name} keeps its own weights in {weights}. Choose another name.")
    graph, types = model.graph, inferred_types(model.proto)
    wiring = Wiring(graph, (port.name for port in graph.inputs if port.name not in graph.constants))
    varying = [node for node in graph.nodes if not wiring.varying.isdisjoint(node.writes)]
    nodes = list(filter(wiring.carries_values, varying))[every - 1 :: every] if every > 1 else varying
    names = [name for node in nodes for name in node.writes if name not in types or types[name].dtype is not None]
    proto = exposing(model.proto, names)
    for value in (added := proto.graph.output[len(model.proto.graph.output) :]):
        if value.name in types:  # Some runtimes refuse an output that has no type.
            value.type.CopyFrom(types[value.name].declared)
    with model.unchanged(), writing(path):
        path.write_bytes((proto if gather_weights(proto) else with_weights_in(proto, weights)).SerializeToString())
    return len(added)
