"""A merged decoder is one If, whose flag selects the model for the prefill or that for the steps.

Two graphs are matched by short regions, so there the branch that runs takes the place of the If.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx
from onnx import helper

from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_functions import graphs_in, nested_nodes
from nodewise.engine.ir.graph import Graph, HostArray, Node

FLAGS = ("use_cache_branch", "use_past")


@dataclass(frozen=True, eq=False)
class Branch:
    """The whole model, with one branch in the place of its If."""

    proto: onnx.ModelProto
    graph: Graph
    outer: Mapping[str, str]  # For each node's name, that of the merged model's node which is it or holds it.

    def inside(self, names: frozenset[str]) -> frozenset[str]:
        return frozenset(name for name, outer in self.outer.items() if outer in names)


@dataclass
class Branches:
    proto: onnx.ModelProto | None
    graph: Graph
    _opened: dict[bool, Branch] = field(default_factory=dict)

    @cached_property
    def choice(self) -> Node | None:
        flags = {port.name for port in self.graph.inputs if port.name in FLAGS} - self.graph.constants.keys()
        found = [node for node in self.graph.nodes if (node.domain, node.op) == ("", "If") and node.inputs[0] in flags]
        return found[0] if len(found) == 1 else None

    def flag(self, feeds: Mapping[str, HostArray]) -> bool | None:
        """None if the model is not merged."""
        return bool(feeds[self.choice.inputs[0]].any()) if self.choice else None

    def taken(self, feeds: Mapping[str, HostArray]) -> Branch | None:
        if (flag := self.flag(feeds)) is None or self.choice is None or self.proto is None:
            return None
        if flag not in self._opened:
            proto = _with_branch(self.proto, self.graph, self.choice, "then_branch" if flag else "else_branch")
            graph, producers = read_graph(proto, f"A branch of {self.choice.name}"), self.graph.producers
            outer = {node.name: producers.get(next(iter(node.writes), ""), self.choice).name for node in graph.nodes}
            self._opened[flag] = Branch(proto, graph, outer)
        return self._opened[flag]

    def outer(self, name: str) -> str:
        """The name under which the report lists a node of an opened branch."""
        return next((branch.outer[name] for branch in self._opened.values() if name in branch.outer), name)


def _with_branch(merged: onnx.ModelProto, graph: Graph, choice: Node, key: str) -> onnx.ModelProto:
    """The branch's tensors keep their names, unless they are its results or the model uses one further on."""
    branch: onnx.GraphProto = copy.deepcopy(choice.attributes[key].proto)
    inner: Graph = choice.attributes[key].graph
    taken = {*graph.producers, *graph.constants, *(port.name for port in graph.inputs)}
    names = {name: f"{choice.name}/{name}" for name in (*inner.producers, *inner.constants) if name in taken}
    ends = [(name, outer) for name, outer in zip(inner.outputs, choice.outputs, strict=False) if outer]
    names |= {name: outer for name, outer in ends if name in inner.producers}
    for scope in graphs_in(branch):
        sparse = (tensor.values for tensor in scope.sparse_initializer)
        for value in (*scope.input, *scope.output, *scope.initializer, *sparse, *scope.value_info):
            value.name = names.get(value.name, value.name)
    for side in (side for node in nested_nodes(branch.node) for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    copies = [helper.make_node("Identity", [names.get(a, a)], [b], b) for a, b in ends if names.get(a, a) != b]

    proto = copy.deepcopy(merged)
    del proto.graph.node[:]
    for node in merged.graph.node:
        proto.graph.node.extend([*branch.node, *copies] if tuple(node.output) == choice.outputs else [node])
    proto.graph.initializer.extend(branch.initializer)
    proto.graph.sparse_initializer.extend(branch.sparse_initializer)
    return proto
