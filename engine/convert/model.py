"""Converting a whole CNTK graph."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine import __version__
from engine.convert import elementwise, layers, shaping
from engine.convert.builder import RULES, Region, Value
from engine.convert.names import Names
from engine.errors import InputError, Unsupported
from engine.formats.model import Model
from engine.graph import Graph, Node, Port, lengths_key
from engine.report import Name

RULE_MODULES = (elementwise, layers, shaping)
# Set here because onnx's own defaults are newer than onnxruntime accepts.
OPSET, IR_VERSION = 18, 8


@dataclass(frozen=True)
class Conversion:
    proto: onnx.ModelProto
    names: list[Name]
    regions: dict[Node, list[str]]  # The names of the ONNX nodes that stand for each CNTK function.

    @property
    def targets(self) -> dict[str, str]:
        return {name.source: name.target for name in self.names if name.target is not None}


def convert(model: Model) -> Conversion:
    if model.format == "onnx":
        raise InputError("not_cntk", f"{model.name} is already an ONNX model; only CNTK models are converted.")
    graph, names = model.graph, Names(model.graph)
    values = {uid: Value(names.of[uid], 0, array.shape, array.dtype) for uid, array in graph.constants.items()}
    ports = [port for port in graph.inputs if port.name in graph.dynamic_ranks]
    values |= {port.name: _input_value(model, port, names) for port in ports}
    if lacking := next((node for node in graph.nodes if node.op not in RULES), None):
        raise Unsupported(f"{_cannot(model, lacking)} The converter has no {lacking.op} operator.")
    regions = []
    for node in graph.nodes:
        try:
            regions.append(_convert_node(graph, node, names, values))
        except Unsupported as error:
            raise Unsupported(f"{_cannot(model, node)} {error}") from error
        except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError("invalid_model", f"{_cannot(model, node)} It is malformed: {error}.") from error
    proto = _assemble(model, names, values, regions)
    written = {value.name for value in (*proto.graph.input, *proto.graph.initializer)}
    written.update(name for node in proto.graph.node for name in node.output)
    return Conversion(
        proto,
        [Name(uid, graph.labels.get(uid), name if name in written else None) for uid, name in names.of.items()],
        {region.source: [node.name for node in region.nodes] for region in regions},
    )


def _cannot(model: Model, node: Node) -> str:
    return f'Cannot convert node "{node.name}" ({node.op}) in {model.name}.'


def _input_value(model: Model, port: Port, names: Names) -> Value:
    lead = model.graph.dynamic_ranks[port.name]
    sizes = (port.shape or ())[lead:]
    static = tuple(size for size in sizes if isinstance(size, int))
    if static != sizes:
        name = names.of[port.name]
        raise Unsupported(f'Cannot convert {model.name}: its input "{name}" has a free size on a static axis.')
    return Value(names.of[port.name], lead, static, port.dtype)


def _convert_node(graph: Graph, node: Node, names: Names, values: dict[str, Value]) -> Region:
    region = Region(node, names)
    operands = [values[uid] for uid in node.inputs]
    if node.op not in ("Cast", "Block", "BatchNormalization") and node.result_type is not None:
        operands = [region.cast(operand, node.result_type) for operand in operands]
    results = RULES[node.op](region, *operands, **node.attributes)
    for uid, value in zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=True):
        if uid in graph.outputs and uid in graph.lengths:
            value = _zero_gaps(region, value, names.of[graph.lengths[uid]])
        values[uid] = region.finish(value, names.of[uid])
    return region


def _zero_gaps(region: Region, x: Value, lengths: str) -> Value:
    """Inside the model, steps beyond a sequence's end hold whatever falls out. An output has zeros there."""
    count = region.emit("Gather", region.emit("Shape", x), region.constant(1))
    steps = region.emit("Range", region.constant(0), count, region.constant(1))
    inside = region.emit("Less", steps, region.emit("Unsqueeze", lengths, region.constant([1])))
    mask = region.line_up(Value(inside, 2, (), np.dtype(bool)), 2, len(x.shape))
    return x.become(region.emit("Where", mask, x, region.constant(0, x.dtype)))


def _assemble(model: Model, names: Names, values: dict[str, Value], regions: list[Region]) -> onnx.ModelProto:
    graph = model.graph
    time_axes = {key: f"time_{n}" if n else "time" for n, key in enumerate(dict.fromkeys(graph.lengths.values()))}

    def declare(uid: str) -> onnx.ValueInfoProto:
        if uid not in values:
            return helper.make_tensor_value_info(names.of[uid], onnx.TensorProto.INT64, ["batch"])
        value = values[uid]
        dynamic = ["batch", time_axes[graph.lengths[uid]]] if uid in graph.lengths else ["batch"] * value.lead
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(value.name, element, [*dynamic, *value.shape])

    nodes = [node for region in regions for node in region.nodes]
    outputs = list(graph.outputs)
    for uid in graph.outputs:
        if uid in graph.lengths:
            outputs.append(lengths_key(uid))
            if uid in graph.producers:
                name = names.of[lengths_key(uid)]
                nodes.append(helper.make_node("Identity", [names.of[graph.lengths[uid]]], [name], name=name))
    used = {name for node in nodes for name in node.input} | {names.of[uid] for uid in outputs}
    initializers = [numpy_helper.from_array(array, names.of[uid]) for uid, array in graph.constants.items()]
    initializers += [tensor for region in regions for tensor in region.initializers]
    body = helper.make_graph(
        nodes,
        "converted from CNTK",
        [declare(port.name) for port in graph.inputs],
        [declare(uid) for uid in outputs],
        [tensor for tensor in initializers if tensor.name in used],
    )
    return helper.make_model(
        body,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="nodewise",
        producer_version=__version__,
    )
