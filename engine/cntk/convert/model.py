"""Converting a whole CNTK graph."""

import importlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import helper, numpy_helper

from nodewise.engine import __version__
from nodewise.engine.cntk.convert.builder import INT64, RULES, Context, Region, Value
from nodewise.engine.cntk.convert.layouts import FOLDING, PLAIN, Layout
from nodewise.engine.cntk.convert.names import Names
from nodewise.engine.cntk.convert.tidying import names_read, tidy
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.time_axis import works_step_by_step
from nodewise.engine.cntk.v2.loops import functions_of
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Graph, Node, Port, lengths_key
from nodewise.engine.report.schema import Name
from nodewise.engine.request import OPSET, OPSETS

for _family in ("criteria", "draws", "elementwise", "indexing", "layers", "loops", "sequences", "shaping", "windows"):
    importlib.import_module(f"nodewise.engine.cntk.convert.{_family}")


@dataclass(frozen=True)
class Conversion:
    proto: onnx.ModelProto
    names: list[Name]
    regions: dict[Node, list[str]]  # The names of the ONNX nodes that stand for each CNTK function.
    # The results of earlier functions that a region computes for itself, as an LSTM does its input's projection.
    absorbed: dict[Node, set[str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    layouts: dict[str, Layout] = field(default_factory=dict)  # Of the sequences that are not [batch, time, ...].

    @property
    def targets(self) -> dict[str, str]:
        return {name.source: name.target for name in self.names if name.target is not None}


def convert(model: Model, opset: int = OPSET) -> Conversion:
    if model.format == "onnx":
        raise InputError("not_cntk", f"{model.name} is already an ONNX model; only CNTK models are converted.")
    if opset not in OPSETS:
        raise InputError("wrong_options", f"The opset must be from {OPSETS[0]} to {OPSETS[-1]}, and not {opset}.")
    graph, names = model.graph, Names(model.graph)
    live = graph.upstream(graph.outputs)
    context = Context(graph, names, opset, {*graph.outputs, *(uid for node in live for uid in node.inputs)})
    context.values.update({uid: Value(names.of[uid], 0, a.shape, a.dtype) for uid, a in graph.constants.items()})
    context.values.update({port.name: _input_value(graph, port, names) for port in graph.inputs})
    sequences = [port.name for port in graph.inputs if port.name in graph.lengths]
    context.owners.update({names.of[lengths_key(uid)]: names.of[uid] for uid in sequences})
    if lacking := next((f for node in live for f in functions_of(node) if f.op not in RULES), None):
        raise Unsupported(f"{_cannot(model, lacking)} The converter has no {lacking.op} operator.")
    regions = []
    for node in live:
        try:
            regions.append(_convert_node(context, node))
        except Unsupported as error:
            raise Unsupported(f"{_cannot(model, node)} {error}") from error
        except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError("invalid_model", f"{_cannot(model, node)} It is malformed: {error}.") from error
    proto, regions = _assemble(context, regions)
    written = {value.name for value in (*proto.graph.input, *proto.graph.initializer)}
    written.update(name for node in proto.graph.node for name in node.output)
    return Conversion(
        proto,
        [Name(uid, graph.labels.get(uid), name if name in written else None) for uid, name in names.of.items()],
        {region.source: [node.name for node in region.nodes] for region in regions},
        {region.source: region.absorbed for region in regions if region.absorbed},
        _remarks(regions),
        {uid: layout for uid, layout in context.layouts.items() if names.of[uid] in written},
    )


def _cannot(model: Model, node: Node) -> str:
    return f'Cannot convert node "{node.name}" ({node.op}) in {model.name}.'


def _remarks(regions: Sequence[Region]) -> list[str]:
    places = defaultdict(list)
    for region in regions:
        for cost in dict.fromkeys(region.costs):
            places[cost].append(region.source.name)
    return [
        f'At "{first}"{f" and {len(others)} more" if others else ""}, {cost}.'
        for cost, (first, *others) in places.items()
    ]


def _input_value(graph: Graph, port: Port, names: Names) -> Value:
    lead = graph.dynamic_ranks.get(port.name, 1)  # The others are lengths.
    static = tuple(size if isinstance(size, int) else Free() for size in (port.shape or ())[lead:])
    return Value(names.of[port.name], lead, static, port.dtype)


def _layout_for(context: Context, node: Node) -> Layout:
    """The layout in which a function is given its sequences."""
    if not works_step_by_step(context.graph, node):
        return PLAIN
    given = {uid: context.layouts.get(uid, PLAIN) for uid in node.inputs if uid in context.graph.lengths}
    uid = max(given, key=lambda uid: (given[uid].like is not None, given[uid].time_first))
    if node.op in FOLDING and not given[uid].like:
        return replace(given[uid], like=context.values[uid].name)
    return given[uid]


def _convert_node(context: Context, node: Node) -> Region:
    graph, values, region = context.graph, context.values, Region(node, context)
    region.layout = given = _layout_for(context, node)
    results = region.convert([region.sequence(uid, given) for uid in node.inputs])
    made = {uid: value for uid, value in zip(node.outputs, results, strict=False) if value is not None}
    for uid in made.keys() & graph.lengths.keys() if region.layout != PLAIN else ():
        made[uid], context.layouts[uid] = replace(made[uid], lead=2), region.layout
    for uid in made:
        if uid in graph.outputs and uid in graph.lengths:
            plain = region.rearranged(made[uid], context.layouts.pop(uid, PLAIN), PLAIN)
            made[uid] = region.filled(plain, made.get(graph.lengths[uid]) or values[graph.lengths[uid]])
    for uid, value in made.items():
        values[uid] = region.finish(value, context.names.of[uid])
    return region


def _assemble(context: Context, regions: list[Region]) -> tuple[onnx.ModelProto, list[Region]]:
    graph, names, values = context.graph, context.names, context.values
    time_axes = {key: f"time_{n}" if n else "time" for n, key in enumerate(dict.fromkeys(graph.lengths.values()))}
    rebatched = any(node.op == "ToBatch" for node in graph.nodes)

    def declare(uid: str) -> onnx.ValueInfoProto:
        value = values.get(uid) or Value(names.of[uid], 1, (), INT64)
        batch = None if rebatched and uid not in ports else "batch"
        return value.declared([batch, time_axes.get(graph.lengths.get(uid, ""))][: value.lead])

    ports = [port.name for port in graph.inputs]
    sequences = {lengths_key(uid): graph.lengths[uid] for uid in graph.outputs if uid in graph.lengths}
    copies = [
        helper.make_node("Identity", [names.of[holder]], [names.of[key]], name=names.of[key])
        for key, holder in sequences.items()
        if key not in values
    ]
    outputs = [*graph.outputs, *sequences]
    used = {*(names.of[uid] for uid in outputs), *names_read(copies)}
    stored = {names.of[uid]: array for uid, array in graph.constants.items()}
    tidy(regions, stored, used)
    used.update(name for region in regions for name in names_read(region.nodes))
    weights = [numpy_helper.from_array(array, name) for name, array in stored.items() if name in used]
    body = helper.make_graph(
        [*(node for region in regions for node in region.nodes), *copies],
        "converted from CNTK",
        list(map(declare, ports)),
        list(map(declare, outputs)),
        [*weights, *(tensor for region in regions for tensor in region.initializers if tensor.name in used)],
    )
    opsets = [helper.make_opsetid("", context.opset)]
    versions = {"ir_version": helper.find_min_ir_version_for(opsets), "producer_version": __version__}
    return helper.make_model(body, opset_imports=opsets, producer_name="nodewise", **versions), [
        r for r in regions if r.nodes
    ]
