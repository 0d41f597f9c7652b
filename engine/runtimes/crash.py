"""Naming the node at which onnxruntime gives up."""

import bisect
from collections.abc import Callable, Mapping
from functools import partial

import onnx

from nodewise.engine.formats.onnx_subgraphs import with_nodes
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.runtimes.protocol import Crash, Session

Fails = Callable[[onnx.ModelProto, Mapping[str, HostArray]], bool]


def raises(
    open_session: Callable[[onnx.ModelProto], Session], model: onnx.ModelProto, feeds: Mapping[str, HostArray]
) -> bool:
    try:
        session = open_session(model)
        session.run({value.name: feeds[value.name] for value in session.inputs if value.name in feeds})
    except Crash:
        return True
    return False


def first_failing(proto: onnx.ModelProto, graph: Graph, feeds: Mapping[str, HostArray], fails: Fails) -> Node | None:
    """The last of the shortest run of nodes that onnxruntime cannot get through."""

    def fails_with(count: int) -> bool:
        nodes = graph.nodes[:count]
        read = {name for node in nodes for name in node.reads}
        # Exposing only what nothing reads leaves the optimiser as free as in the whole model.
        outputs = [name for node in nodes for name in node.writes if name not in read or name in graph.outputs]
        return fails(with_nodes(proto, nodes, outputs), feeds)

    count = bisect.bisect_left(range(len(graph.nodes) + 1), True, lo=1, key=fails_with)
    return graph.nodes[count - 1] if count <= len(graph.nodes) else None


def locate_crash(
    proto: onnx.ModelProto,
    graph: Graph,
    feeds: Mapping[str, HostArray],
    crash: Crash,
    open_session: Callable[[onnx.ModelProto], Session],
) -> Node | None:
    """The node that onnxruntime names, or else the first that it cannot get through."""
    if named := next((node for node in graph.nodes if node.name == crash.node), None):
        return named
    # What fails even with a harmless node for a graph, such as an opset that is too new, is no node's doing.
    harmless = with_nodes(proto, (), ["y"])
    harmless.graph.node.append(
        onnx.helper.make_node("Constant", [], ["y"], value=onnx.helper.make_tensor("", 1, [], [0]))
    )
    if raises(open_session, harmless, {}):
        return None
    return first_failing(proto, graph, feeds, partial(raises, open_session))
