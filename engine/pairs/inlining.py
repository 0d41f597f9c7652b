"""A function is its body. Calls are opened before two graphs are matched, so that regions stay short."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace

from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ir.values import Array
from nodewise.engine.ops.registry import NEWEST_OPSET
from nodewise.engine.ops.traits import bodies_of, draws
from nodewise.engine.runtimes.protocol import Crash
from nodewise.engine.runtimes.trace import Trace, Tracer

Rename = Callable[[str], str]


def _is_call(node: Node) -> bool:
    return isinstance(node, FunctionNode) and bool(bodies_of(node))


def _renamed(node: Node, rename: Rename) -> Node:
    attributes = {k: _recaptured(v, rename) if isinstance(v, Body) else v for k, v in node.attributes.items()}
    inputs, outputs, captures = (tuple(map(rename, names)) for names in (node.inputs, node.outputs, node.captures))
    return replace(node, inputs=inputs, outputs=outputs, captures=captures, attributes=attributes)


def _recaptured(body: Body, rename: Rename) -> Body:
    """Its own tensors are renamed too, or an outer one's new name could hide among them."""
    graph = body.graph
    renamed = replace(
        graph,
        nodes=tuple(_renamed(node, rename) for node in graph.nodes),
        inputs=tuple(replace(port, name=rename(port.name)) for port in graph.inputs),
        outputs=tuple(map(rename, graph.outputs)),
        constants={rename(name): array for name, array in graph.constants.items()},
    )
    return replace(body, graph=renamed, captures=tuple(map(rename, body.captures)))


def _outer_names(call: FunctionNode) -> Rename:
    body = call.body.graph
    outputs = {inner: outer for inner, outer in zip(body.outputs, call.outputs, strict=False) if outer}
    names = {"": "", **{inner: outer for inner, outer in outputs.items() if inner in body.producers}}
    names |= {
        port.name: name for port, name in zip(body.inputs, (*call.inputs, *[""] * len(body.inputs)), strict=False)
    }
    return lambda name: names.get(name, f"{call.writes[0]}/{name}")


def _opened(graph: Graph, bodies: Mapping[Node, Graph]) -> Graph:
    """The nodes of a body take the name of its call."""
    constants = dict(graph.constants)

    def nodes(node: Node) -> Iterator[Node]:
        if not isinstance(node, FunctionNode) or node not in bodies:
            yield node
            return
        body, rename = bodies[node], _outer_names(node)
        constants.update({rename(name): array for name, array in body.constants.items()})
        yield from (replace(_renamed(inner, rename), name=node.name) for inner in body.nodes)
        for inner, outer in zip(body.outputs, node.outputs, strict=False):
            if outer and rename(inner) != outer:
                yield Node(node.name, "Identity", (rename(inner),), (outer,), opset=NEWEST_OPSET)

    opened = tuple(inner for node in graph.nodes for inner in nodes(node))
    return replace(graph, nodes=opened, constants=constants) if bodies else graph


def inlined(graph: Graph, kept: Container[str] = ()) -> Graph:
    """Calls of the functions that are `kept` stay."""
    calls = (node for node in graph.nodes if isinstance(node, FunctionNode) and _is_call(node) and node.writes)
    return _opened(graph, {call: inlined(call.body.graph, kept) for call in calls if call.op not in kept})


def inlined_with_trace(graph: Graph, trace: Trace, tracer: Tracer) -> tuple[Graph, Trace]:
    """The runtime runs each body by itself to show its tensors. One that draws would draw anew, so its call stays."""
    bodies, arrays = dict[Node, Graph](), dict[str, Array]()
    for call in graph.nodes:
        if not (isinstance(call, FunctionNode) and _is_call(call) and call.writes) or draws(call):
            continue
        sources = {port.name: name for port, name in zip(call.body.graph.inputs, call.inputs, strict=False) if name}
        if not all(name in trace.arrays for name in sources.values()):
            continue
        try:
            values = {name: trace.on_host(source) for name, source in sources.items()}
            bodies[call], inner = inlined_with_trace(
                call.body.graph, *tracer.trace_body(call, call.body, values, sources)
            )
        except Crash:
            continue
        rename = _outer_names(call)
        arrays |= {rename(name): array for name, array in inner.arrays.items()}
    return _opened(graph, bodies), replace(trace, arrays={**arrays, **trace.arrays})
