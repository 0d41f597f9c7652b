"""Editing a copy of the user's own protobuf message, so that all that is not edited stays as it was."""

import copy
import graphlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from nodewise.engine.formats.onnx_functions import graphs_in, nested_nodes
from nodewise.engine.formats.onnx_weights import LARGE_ELEMENTS
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.repair.facts import Facts, Inapplicable, reads, require

Operand = str | int | Sequence[int] | HostArray  # A tensor's name, or a constant. Python's integers become int64.


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def inputs_of(node: onnx.NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


class Builder:
    """Collects new nodes, in the model's opset and under names that the model does not use."""

    def __init__(self, facts: Facts, stem: str, taken: set[str]) -> None:
        self.facts, self.stem, self._taken = facts, stem, taken
        self.nodes: list[onnx.NodeProto] = []

    def inner(self) -> "Builder":
        """For a subgraph."""
        return Builder(self.facts, self.stem, self._taken)

    def fresh(self, word: str) -> str:
        names = (f"{self.stem}/{word}{f'_{number}' if number else ''}" for number in itertools.count())
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def many(self, count: int, op: str, /, *inputs: Operand, domain: str = "", **attributes: Any) -> list[str]:
        """`axes` and `split` become inputs in the opsets that have them as such."""
        if not domain:
            require(defs.has(op, self.facts.opset))
            declared = defs.get_schema(op, self.facts.opset).attributes
            inputs += tuple(attributes.pop(key) for key in ("axes", "split") if key in attributes.keys() - declared)
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        outputs = [self.fresh(op) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, outputs[0], domain=domain or None, **attributes))
        return outputs

    def __call__(self, op: str, /, *inputs: Operand, **attributes: Any) -> str:
        return self.many(1, op, *inputs, **attributes)[0]

    def again(self, node: onnx.NodeProto, inputs: Sequence[Operand] | None = None, **changes: Any) -> list[str]:
        """The node once more, with other inputs or attributes. One that is None is left out."""
        made = self.many(len(node.output), node.op_type, *inputs or node.input, domain=node.domain, **changes)
        self.nodes[-1].attribute.extend(attribute for attribute in node.attribute if attribute.name not in changes)
        self.nodes[-1].output[:] = made = [new if old else "" for new, old in zip(made, node.output, strict=True)]
        return made

    def constant(self, value: Any, dtype: DType | type | None = None) -> str:
        array = np.asarray(value, dtype or getattr(value, "dtype", np.int64))
        return self("Constant", value=numpy_helper.from_array(array))

    def like(self, name: str, value: Any) -> str:
        """A constant of the type that one of the model's tensors has."""
        return self.constant(value, self.facts.dtype(name))

    def cast(self, name: str, dtype: DType | type) -> str:
        return self("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def joined(self, *parts: Operand, axis: int = 0) -> str:
        return self("Concat", *parts, axis=axis)


Rewrite = Callable[[Builder, onnx.NodeProto], list[str]]  # Gives what stands for the node's outputs.


class Draft:
    """A model while it is being edited. New nodes may come in any order, and nodes may be left unread."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.proto, self._taken = facts, copy.deepcopy(facts.proto), set(facts.names)
        self._builders: list[tuple[onnx.GraphProto, Builder]] = []

    def builder(self, stem: str, graph: onnx.GraphProto | None = None) -> Builder:
        self._builders.append((graph or self.proto.graph, Builder(self.facts, stem, self._taken)))
        return self._builders[-1][1]

    def nodes(self, names: Iterable[str]) -> list[tuple[onnx.GraphProto, onnx.NodeProto]]:
        """The named nodes, at any depth, each with its graph."""
        wanted = set(names)
        return [(graph, node) for graph in graphs_in(self.proto.graph) for node in graph.node if node.name in wanted]

    def rewrite(self, graph: onnx.GraphProto, node: onnx.NodeProto, rewrite: Rewrite) -> None:
        b = Builder(self.facts, node.name, self._taken)
        results = rewrite(b, node)
        require(len(results) >= len(node.output) or not any(node.output[len(results) :]))
        self._builders.append((graph, b))
        heirs = [self.supply(b, new, old, graph) for new, old in zip(results, list(node.output), strict=False) if old]
        heir = next((new for new in b.nodes if new.op_type == node.op_type), heirs[0])
        heir.name, node.name = node.name, b.fresh("replaced")
        heir.metadata_props.extend(node.metadata_props)
        if node.doc_string:
            heir.doc_string = node.doc_string

    def supply(self, b: Builder, new: str, old: str, graph: onnx.GraphProto | None = None) -> onnx.NodeProto:
        """From now on the tensor `old` has the values of `new`. Gives the node that then makes it."""
        for node in (graph or self.proto.graph).node:
            if old in node.output:
                node.output[list(node.output).index(old)] = b.fresh("replaced")
        if not any(new in node.output for node in b.nodes) or any(new in reads(node) for node in b.nodes):
            new = b("Identity", new)
        maker = next(node for node in b.nodes if new in node.output)
        maker.output[list(maker.output).index(new)] = old
        return maker

    def finished(self) -> onnx.ModelProto:
        for graph, b in self._builders:
            for node in b.nodes:
                value = node.attribute[0].t if node.op_type == "Constant" else None
                if value and math.prod(value.dims) >= LARGE_ELEMENTS and self.proto.ir_version > 3:
                    value.name = node.output[0]
                    self.proto.graph.initializer.append(value)
                else:
                    graph.node.append(node)
        before = self.facts.proto.graph
        kept = {name for graph in graphs_in(before) for name in _unread(graph)}  # Not ours to remove.
        for graph in reversed(list(graphs_in(self.proto.graph))):
            _tidy(graph, kept)
        return self.proto


def _unread(graph: onnx.GraphProto) -> set[str]:
    read = {name for node in graph.node for name in reads(node)}
    made = {name for node in graph.node if read.isdisjoint(node.output) for name in node.output if name}
    return made | {tensor.name for tensor in graph.initializer} - read


def _tidy(graph: onnx.GraphProto, kept: set[str]) -> None:
    """Put producers first, and drop what the edit has left unread."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    roots = [index for name, index in makers.items() if name in kept or any(name == v.name for v in graph.output)]
    needs = {index: [makers[name] for name in reads(node) if name in makers] for index, node in enumerate(nodes)}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        raise Inapplicable from None
    live, pending = set[int](), roots
    while pending:
        if (index := pending.pop()) not in live:
            live.add(index)
            pending += needs[index]
    order: dict[int, None] = {}
    pending = sorted(live, reverse=True)
    while pending:  # The nodes keep their order as far as they can.
        if missing := [need for need in needs[pending[-1]] if need not in order]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    ordered = [copy.deepcopy(nodes[index]) for index in order]
    del graph.node[:]
    graph.node.extend(ordered)
    used = {name for node in ordered for name in (*reads(node), *node.output)}
    used |= kept | {value.name for value in (*graph.input, *graph.output)}
    for entries in (graph.initializer, graph.value_info):
        for index in reversed([index for index, entry in enumerate(entries) if entry.name not in used]):
            del entries[index]


def rewritten(facts: Facts, names: Iterable[str], rewrite: Rewrite) -> tuple[onnx.ModelProto, list[str]]:
    """The model with those of the nodes rewritten that can be, and their names."""
    draft, done = Draft(facts), []
    for graph, node in draft.nodes(names):
        name = node.name
        try:
            draft.rewrite(graph, node, rewrite)
        except Inapplicable:
            continue
        done.append(name)
    require(done)
    return draft.finished(), done


def with_nested(facts: Facts, names: Iterable[str]) -> list[onnx.NodeProto]:
    """The named nodes, and all in their subgraphs."""
    wanted = set(names)
    return list(nested_nodes(node for node in facts.proto.graph.node if node.name in wanted))
