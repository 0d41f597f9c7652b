"""Evaluating one node, and walking a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from engine.device import Device, Tensor
from engine.errors import Unsupported
from engine.graph import DType, Graph, HostArray, Node, describe
from engine.ops.registry import Call, Result, find_operator
from engine.precision import is_float

Inputs = Sequence[Tensor | None]
Step = Callable[[Node, Inputs], Sequence[Tensor | None]]


class Misfit(Exception):
    """A node's inputs do not suit it: shapes that disagree, or an index out of range."""

    def __init__(self, node: Node, inputs: Inputs, cause: Exception) -> None:
        given = ", ".join(
            f'"{name}" is {describe(tensor.dtype, tensor.data.shape)}'
            for name, tensor in zip(node.inputs, inputs, strict=True)
            if tensor is not None
        )
        super().__init__(f"{str(cause).strip().rstrip('.')}. {given}.")
        self.node = node


def evaluate(device: Device, node: Node, inputs: Inputs, *, ideal: bool = True) -> list[Result]:
    """Compute a node in float64. There is one result, with its `dtype` set, for each of the node's outputs."""
    operator = find_operator(node)
    for name, tensor in zip(node.inputs, inputs, strict=True):
        if name and tensor is None:
            raise Unsupported(f'The engine has no value for its input "{name}", which is no tensor of numbers.')
    arrays = [None if tensor is None else tensor.data for tensor in inputs]
    if operator.widen:
        arrays = [a.astype(np.float64, copy=False) if a is not None and a.dtype.kind == "f" else a for a in arrays]
    types = tuple(None if tensor is None else tensor.dtype for tensor in inputs)
    call = {"call": Call(node, types, ideal)} if "call" in operator.keywords else {}
    try:
        with np.errstate(all="ignore"):
            returned = operator.function(device.xp, *arrays, **node.attributes, **call)
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Misfit(node, inputs, error) from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"The engine's {node.op} does not give output {len(results) + 1}.")
    float_type = node.result_type or next((t for t in types if t is not None and is_float(t)), None)
    return [_complete(device, result, float_type) for result in results[: len(node.outputs)]]


def _complete(device: Device, returned: object, float_type: DType | None) -> Result:
    result = returned if isinstance(returned, Result) else Result(returned)
    value = device.xp.asarray(result.value)  # NumPy gives scalars where CuPy gives arrays.
    default = float_type if float_type is not None and value.dtype.kind == "f" else value.dtype
    return replace(result, value=value, dtype=default if result.dtype is None else result.dtype)


def tensor_of(result: Result) -> Tensor:
    assert result.dtype is not None
    return Tensor(result.value, result.dtype)


def walk(
    device: Device, graph: Graph, feeds: Mapping[str, HostArray], step: Step
) -> Iterator[tuple[Node, dict[str, Tensor]]]:
    """Take `step` at each node in turn, and yield what it made. A tensor is dropped after its last use."""
    given = {**graph.constants, **feeds}
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    values: dict[str, Tensor] = {}

    def fetch(name: str) -> Tensor | None:
        if name not in values and name in given:
            try:
                values[name] = device.upload(given[name])
            except Unsupported:
                return None
        return values.get(name)

    for node in graph.nodes:
        outputs = step(node, [fetch(name) for name in node.inputs])
        made = {name: t for name, t in zip(node.outputs, outputs, strict=False) if name and t is not None}
        values.update((name, tensor) for name, tensor in made.items() if name in last_reader)
        for name in node.inputs:
            if last_reader[name] is node:
                values.pop(name, None)
        yield node, made
