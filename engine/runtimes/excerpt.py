"""The nodes around a fault as a model of their own, fed with the tensors that they really read."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from nodewise.engine.arrays.device import on_host
from nodewise.engine.formats.onnx_subgraphs import with_nodes
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ir.values import Array

NEIGHBOURS = 3  # An optimiser may need the nodes around a pattern to rewrite it.


@dataclass(frozen=True)
class Excerpt:
    proto: onnx.ModelProto
    inputs: dict[str, HostArray]
    outputs: list[str]


def ever_larger(graph: Graph, feeds: Iterable[str], names: Collection[str]) -> Iterator[list[Node]]:
    """The named nodes, and then with more and more neighbours. Those that make their weights come along."""
    wiring = Wiring(graph, feeds)
    chosen = {node for node in graph.nodes if node.name in names}
    for _ in range(NEIGHBOURS + 1 if chosen else 0):
        weights = [name for node in chosen for name in node.reads if name not in wiring.varying]
        whole = chosen.union(graph.upstream(weights))
        yield [node for node in graph.nodes if node in whole]
        before = {graph.producers[name] for node in chosen for name in node.reads if name in graph.producers}
        chosen |= before | {reader for node in chosen for name in node.writes for reader in wiring.readers[name]}


def excerpt(
    proto: onnx.ModelProto,
    graph: Graph,
    nodes: Sequence[Node],
    values: Mapping[str, Array],
    shown: Collection[str] = (),
) -> Excerpt | None:
    """Its outputs are what nothing in it reads, and what is to be `shown`. None unless its inputs are plain arrays."""
    made, read = (
        {name for node in nodes for name in node.writes},
        dict.fromkeys(n for node in nodes for n in node.reads),
    )
    needed = [name for name in read if name not in made and name not in graph.constants]
    outputs = [n for node in nodes for n in node.writes if n not in read or n in graph.outputs or n in shown]
    if not all(hasattr(values.get(name), "dtype") and values[name].dtype.isbuiltin == 1 for name in needed):
        return None
    inputs, part = {name: on_host(values[name]) for name in needed}, with_nodes(proto, nodes, outputs)
    weights = [value for value in part.graph.input if value.name not in inputs]
    del part.graph.input[:]
    part.graph.input.extend([*(declared(name, array, array.shape) for name, array in inputs.items()), *weights])
    return Excerpt(part, inputs, outputs)


def declared(name: str, array: HostArray, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
