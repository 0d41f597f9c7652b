"""Evaluating one node, and walking a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from engine.device import Array, Device, Tensor, on_host, storage_type
from engine.errors import Unsupported
from engine.graph import DType, Graph, HostArray, Node, describe
from engine.ops.registry import Call, Latitude, Result, find_operator
from engine.precision import is_float
from engine.values import STRING, Container, arrays_in, layout

Inputs = Sequence[Tensor | None]
Step = Callable[[Node, Inputs], Sequence[Tensor | None]]


class Misfit(Exception):
    """A node's inputs do not suit it: shapes that disagree, or an index out of range."""

    def __init__(self, node: Node, inputs: Inputs, cause: Exception) -> None:
        given = ", ".join(
            f'"{name}" is {_described(tensor)}'
            for name, tensor in zip(node.inputs, inputs, strict=True)
            if tensor is not None
        )
        super().__init__(f"{str(cause).strip().rstrip('.')}. {given}.")
        self.node = node


def _described(tensor: Tensor) -> str:
    return layout(tensor.data) if isinstance(tensor.data, Container) else describe(tensor.dtype, tensor.data.shape)


def evaluate(device: Device, node: Node, inputs: Inputs, *, ideal: bool = True) -> list[Result]:
    """Compute a node in float64. There is one result, with its `dtype` set, for each of the node's outputs."""
    operator = find_operator(node)
    for name, tensor in zip(node.inputs, inputs, strict=True):
        if name and tensor is None:
            raise Unsupported(f'The engine has no value for its input "{name}".')
    types = tuple(None if tensor is None else tensor.dtype for tensor in inputs)
    arrays = [None if tensor is None else tensor.data for tensor in inputs]
    away = device.xp is not np and (operator.host or any(t is not None and t == STRING for t in types))
    if away:
        arrays = [None if array is None else on_host(array) for array in arrays]
    if operator.widen:
        arrays = [a.astype(np.float64, copy=False) if a is not None and a.dtype.kind == "f" else a for a in arrays]
    call = {"call": Call(node, types, ideal)} if "call" in operator.keywords else {}
    try:
        with np.errstate(all="ignore"):
            returned = operator.function(np if away else device.xp, *arrays, **node.attributes, **call)
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Misfit(node, inputs, error) from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"The engine's {node.op} does not give output {len(results) + 1}.")
    given = [t for t in (node.result_type, *types) if t is not None]
    complete = [_complete(device, result, given) for result in results[: len(node.outputs)]]
    return [_from_host(device, result) for result in complete] if away else complete


def _complete(device: Device, returned: object, given: Sequence[DType]) -> Result:
    result = returned if isinstance(returned, Result) else Result(returned)
    value = device.place(result.value)  # NumPy gives scalars where CuPy gives arrays.
    return replace(result, value=value, dtype=_default_type(value, given) if result.dtype is None else result.dtype)


def _default_type(value: Array, given: Sequence[DType]) -> DType:
    """The type of the first input that is held as the value is."""
    held: DType = next((array.dtype for array in arrays_in(value)), given[0] if given else np.dtype(np.float32))
    return next((t for t in given if (is_float(t) if held.kind == "f" else storage_type(t) == held)), held)


def _from_host(device: Device, result: Result) -> Result:
    """The result of an operator that ran on the host, with whatever it computes later moved to the device too."""
    bound = result.bound

    def moved(latitude: Latitude) -> Latitude:
        accept = latitude.accept
        return replace(
            latitude,
            where=device.place(latitude.where),
            other=None if latitude.other is None else device.place(latitude.other),
            accept=accept and (lambda got: device.place(accept([g if g is None else on_host(g) for g in got]))),
        )

    return replace(
        result,
        bound=bound and (lambda precision: device.place(bound(precision))),
        latitude=result.latitude and (lambda: [moved(latitude) for latitude in result.latitudes()]),
    )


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
            values[name] = device.upload(given[name])
        return values.get(name)

    for node in graph.nodes:
        outputs = step(node, [fetch(name) for name in node.inputs])
        made = {name: t for name, t in zip(node.outputs, outputs, strict=False) if name and t is not None}
        values.update((name, tensor) for name, tensor in made.items() if name in last_reader)
        for name in node.inputs:
            if last_reader[name] is node:
                values.pop(name, None)
        yield node, made
