"""A decoder in float64 and with no dynamic quantisation, so that two ways to the same logits must agree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import Device, on_host
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.index_arithmetic import in_own_types
from nodewise.engine.interpret.walk import Inputs, walk
from nodewise.engine.ir.graph import Graph, HostArray, Node, Sample
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Tensor, holds_numbers
from nodewise.engine.ops.registry import Result, tensor_of
from nodewise.engine.ops.traits import operator_of

FLOAT32 = np.dtype(np.float32)
KEPT_ELEMENTS = 1 << 22


class ExactRun:
    """It walks into the branch that an If takes, so that the nodes there can be named."""

    def __init__(self, device: Device, graph: Graph, sample: Sample, *, keep_all: bool = False) -> None:
        self._device = device
        self.tensors: dict[str, HostArray] = dict(sample)
        self.makers: dict[str, Node] = {}
        self.outer: dict[Node, Node] = {}  # For a node in a branch, the one in the main graph.
        self.aliases: dict[str, str] = {}  # An If's output, with the branch's.
        ports = {port.name: port.dtype for port in graph.inputs}
        feeds = {name: replace(device.upload(array), dtype=ports[name]) for name, array in sample.items()}
        self._wanted: Callable[[str], bool] = lambda name: keep_all or name in graph.outputs
        self._outputs = graph.outputs
        for _ in self._walk(graph, feeds, None):
            pass

    def _walk(self, graph: Graph, feeds: Mapping[str, Tensor], outer: Node | None) -> Iterator[tuple[str, Tensor]]:
        def step(node: Node, inputs: Inputs) -> Sequence[Tensor | None]:
            self.outer[node] = outer or node
            return self._branch(node, inputs, outer or node) if operator_of(node) == "If" else self._step(node, inputs)

        for node, made in walk(self._device, graph, feeds, in_own_types(self._device, graph, step)):
            for name, tensor in made.items():
                self.makers.setdefault(name, node)
                is_small = holds_numbers(tensor.data) and tensor.data.size <= KEPT_ELEMENTS
                if name in self._outputs or (self._wanted(name) and is_small):
                    self.tensors[name] = on_host(tensor.data)
                yield name, tensor

    def _branch(self, node: Node, inputs: Inputs, outer: Node) -> list[Tensor | None]:
        given = {name: tensor for name, tensor in zip(node.inputs, inputs, strict=True) if tensor}
        if inputs[0] is None:
            raise Unsupported(f"The engine has no value for the condition of {node.name}.")
        body = node.attributes["then_branch" if inputs[0].data.item() else "else_branch"].graph
        made = {name: tensor for name, tensor in self._walk(body, given, outer) if name in body.outputs}
        self.aliases |= {name: inner for name, inner in zip(node.outputs, body.outputs, strict=False) if name != inner}
        stored = {name: self._device.upload(body.constants[name]) for name in body.outputs if name in body.constants}
        return [{**given, **stored, **made}.get(name) for name in body.outputs]

    def _step(self, node: Node, inputs: Inputs) -> list[Tensor]:
        """A dynamic quantiser passes its floats on as if they were codes."""
        op, xp, first = operator_of(node), self._device.xp, inputs[0] if inputs else None
        if op == "DynamicQuantizeLinear" and first:
            return [first, Tensor(xp.ones(()), FLOAT32), Tensor(xp.zeros(()), FLOAT32)]
        is_unrounded = op == "DynamicQuantizeMatMul" or (op in ("MatMulInteger", "ConvInteger") and _is_float(first))
        if op == "DequantizeLinear" and first and first.dtype == FLOAT32:
            return [first]

        def keep(results: Sequence[Result]) -> list[Tensor]:
            if is_unrounded and results[0].unrounded:
                return [Tensor(results[0].unrounded("nowhere"), FLOAT32)]
            return list(map(tensor_of, results))

        if cut := Blockwise.of(self._device, node, inputs):
            return cut.tensors(keep)
        return keep(evaluate(self._device, node, inputs, tensor_of))


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and is_float(tensor.dtype)
