"""Evaluating one node."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import Device, on_host, storage_type
from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.onnx_file import read_standard_call
from nodewise.engine.interpret.nested import evaluate_nested
from nodewise.engine.interpret.perturb import Keep
from nodewise.engine.interpret.walk import Inputs, misfits
from nodewise.engine.ir.bodies import FunctionNode
from nodewise.engine.ir.graph import DType, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import STRING, Array, Container
from nodewise.engine.ops.registry import (
    NEWEST_OPSET,
    OPERATORS,
    Call,
    Latitude,
    Operator,
    Result,
    find_operator,
)

# Sees each node before it is computed, inside bodies too, and gives the inputs that it is to be computed from.
Intercept = Callable[[Node, Inputs], Inputs]
Applier = Callable[[Sequence[Array | None]], list[Result]]


def _own_operator(node: Node) -> Operator | None:
    try:
        return find_operator(node)
    except Unsupported:
        return None


def has_body(node: Node) -> bool:
    """Whether the node is control flow, or calls one of the model's functions. An operator comes before a function."""
    operator = _own_operator(node)
    return isinstance(node, FunctionNode) if operator is None else operator.routes


def evaluate(
    device: Device,
    node: Node,
    inputs: Inputs,
    keep: Keep | None = None,
    *,
    ideal: bool = True,
    intercept: Intercept | None = None,
) -> list[Result]:
    """Compute a node in float64. There is one result, with its `dtype` set, for each of the node's outputs.

    If the node has a body, each result inside goes through `keep`.
    """
    operator, inputs = _own_operator(node), intercept(node, inputs) if intercept else inputs
    if operator is None and not isinstance(node, FunctionNode):
        # The casts in a standard body only name a precision to compute in, so they round nothing here.
        node, ideal = _standard_call(node, inputs), True
    for name, tensor in zip(node.inputs, inputs, strict=True):
        if name and tensor is None:
            raise Unsupported(f'The engine has no value for its input "{name}".')
    if operator is not None and not operator.routes:
        return _applier(device, operator, node, inputs, ideal)([None if t is None else t.data for t in inputs])
    return evaluate_nested(
        device, node, inputs, lambda n, i, k: evaluate(device, n, i, k, ideal=ideal, intercept=intercept), keep
    )


def _standard_call(node: Node, inputs: Inputs) -> Node:
    given = [None if tensor is None else (tensor.dtype, tensor.data.shape) for tensor in inputs]
    lacking = all(version.since > node.opset for version in OPERATORS.get((node.domain, node.op), ()))
    call = read_standard_call(node, given) if lacking and node.opset <= NEWEST_OPSET else None
    if call is None:
        find_operator(node)  # It says what the engine lacks.
    return call or node


def prepared(device: Device, node: Node, inputs: Inputs, ideal: bool) -> Applier:
    """A node that has no body, as a function of arrays of the same types as these inputs."""
    return _applier(device, find_operator(node), node, inputs, ideal)


def widened(node: Node, array: Array) -> Array:
    """An input as the node's operator takes it."""
    return _in_float64(array) if find_operator(node).widen else array


def _in_float64(array: Array | None) -> Array:
    return array.astype(np.float64, copy=False) if array is not None and array.dtype.kind == "f" else array


def _applier(device: Device, operator: Operator, node: Node, inputs: Inputs, ideal: bool) -> Applier:
    types = tuple(None if tensor is None else tensor.dtype for tensor in inputs)
    away = device.xp is not np and (operator.host or any(t is not None and t == STRING for t in types))
    keywords = {**node.attributes, "call": Call(node, types, ideal)} if "call" in operator.keywords else node.attributes
    given = tuple(t for t in (node.result_type, *types) if t is not None)

    def apply(arrays: Sequence[Array | None]) -> list[Result]:
        if away:
            arrays = [None if array is None else on_host(array) for array in arrays]
        with misfits(node, inputs), np.errstate(all="ignore"):
            wide = map(_in_float64, arrays) if operator.widen else arrays
            returned = operator.function(np if away else device.xp, *wide, **keywords)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if any(node.outputs[len(results) :]):
            raise Unsupported(f"The engine's {node.op} does not give output {len(results) + 1}.")
        complete = [_complete(device, result, given, away) for result in results[: len(node.outputs)]]
        return [_from_host(device, result) for result in complete] if away else complete

    return apply


def _complete(device: Device, returned: object, given: Sequence[DType], away: bool) -> Result:
    result = returned if isinstance(returned, Result) else Result(returned)
    # NumPy gives scalars where CuPy gives arrays. A container's items, which may be many, are in place already.
    value = result.value if isinstance(result.value, Container) and not away else device.place(result.value)
    dtype = _default_type(value, given) if result.dtype is None else result.dtype
    return Result(value, result.bound, dtype, result.latitude, result.support, result.unrounded)


def _default_type(value: Array, given: Sequence[DType]) -> DType:
    """The type of the first input that is held as the value is."""
    while isinstance(value, Container):
        value = value.items[0] if value.items else None
    held: DType = value.dtype if value is not None else given[0] if given else np.dtype(np.float32)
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
