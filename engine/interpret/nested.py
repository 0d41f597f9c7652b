"""Evaluating a node that has a body: control flow, and calls of functions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.choices import left_open, open_elements
from nodewise.engine.interpret.perturb import Keep, measure_spread
from nodewise.engine.interpret.walk import Inputs, Misfit, misfits, walk
from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import Precision, is_float
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, elements
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.registry import Flow, Latitude, Result, find_operator, tensor_of

Evaluate = Callable[[Node, Inputs, Keep], list[Result]]

# A standard function is a few nodes deep and is judged by its spread alone, so it gets more draws and whole bounds.
STANDARD_DRAWS = 4


def route(flow: Flow, node: Node, inputs: Inputs) -> list[Tensor]:
    """The node's outputs, with `flow` running its bodies."""
    own = inputs[: len(inputs) - len(node.captures)]
    with misfits(node, inputs):
        if isinstance(node, FunctionNode):
            outputs = flow.run(node.body, own, "its body")
        else:
            outputs = find_operator(node).function(flow, *own, **node.attributes)
        if any(node.outputs[len(outputs) :]):
            raise ValueError(f"it has {len(node.outputs)} outputs, and its body gives {len(outputs)}")
    return outputs[: len(node.outputs)]


def inside(place: str, node: Node) -> str:
    return f'In {place}, at "{node.name}" ({node.op}):'


def _run(device: Device, node: Node, inputs: Inputs, evaluate: Evaluate, keep: Keep) -> list[Tensor]:
    outer = {name: tensor for name, tensor in zip(node.inputs, inputs, strict=True) if tensor is not None}

    @cache
    def fixed(body: Body) -> Mapping[str, Tensor]:
        constants = {name: device.upload(array) for name, array in body.graph.constants.items()}
        return {name: outer[name] for name in body.captures} | constants

    def step(place: str, inner: Node, given: Inputs) -> list[Tensor]:
        try:
            return [keep(result) for result in evaluate(inner, given, keep)]
        except Unsupported as error:
            raise type(error)(f"{inside(place, inner)} {error}") from error
        except Misfit as misfit:
            raise ValueError(f"{inside(place, inner)} {misfit}") from misfit

    def run(body: Body, arguments: Inputs, place: str) -> list[Tensor]:
        values = {**fixed(body), **body.bind(arguments)}
        for _, made in walk(device, body.graph, values, partial(step, place)):
            values.update((name, tensor) for name, tensor in made.items() if name in body.graph.outputs)
        return [values[name] for name in body.graph.outputs]

    return route(Flow(device, run), node, inputs)


class _Tolerance:
    """How far a node's outputs may be from the engine's. It takes further runs, so it is found only when asked for."""

    def __init__(self, xp: ArrayModule, node: Node, run: Callable[[Keep], list[Tensor]], outputs: list[Tensor]) -> None:
        self._xp, self._node, self._run, self._outputs = xp, node, run, outputs

    def _pushed_run(self, push: Keep) -> dict[int, Array]:
        try:
            tensors = self._outputs if push is tensor_of else self._run(push)
        except (Misfit, Unsupported):  # A push has tipped an index or a size, and this draw shows nothing.
            return {}
        return {index: elements(self._xp, tensor.data) for index, tensor in enumerate(tensors)}

    @cached_property
    def _spreads(self) -> dict[int, Array]:
        if isinstance(self._node, FunctionNode) and self._node.standard:
            return measure_spread(self._xp, self._pushed_run, STANDARD_DRAWS, sum_share=1.0)
        return measure_spread(self._xp, self._pushed_run)

    @cached_property
    def _open_choice(self) -> str | None:
        reasons: list[str] = []

        def noted(result: Result) -> Tensor:
            reasons.extend(latitude.reason for latitude in result.latitudes() if not latitude.quiet)
            return tensor_of(result)

        self._run(noted)
        return reasons[0] if reasons else None

    @cached_property
    def _open_elements(self) -> dict[int, Array]:
        def run(keep: Keep) -> dict[int, Array]:
            return {index: elements(self._xp, tensor.data) for index, tensor in enumerate(self._run(keep))}

        return open_elements(self._xp, run, partial(left_open, self._xp))

    def bound(self, index: int, precision: Precision) -> Array:
        xp = self._xp
        size = abs(elements(xp, self._outputs[index].data).astype(xp.float64))
        return self._spreads[index] + ARITHMETIC * precision.unit * xp.where(xp.isfinite(size), size, 0.0)

    def latitudes(self, index: int, drawn: bool) -> list[Latitude]:
        found = []
        if reason := "Its body draws at random." if drawn else self._open_choice:
            where, shape = self._open_elements[index], elements(self._xp, self._outputs[index].data).shape
            found.append(Latitude(where if where.shape == shape else self._xp.asarray(True), reason))
        if is_float(self._outputs[index].dtype) or index not in self._spreads:
            return found
        return [
            *found,
            Latitude(self._spreads[index] > 0, "A rounding inside its body can tip this value.", quiet=True),
        ]


def evaluate_nested(device: Device, node: Node, inputs: Inputs, evaluate: Evaluate, keep: Keep | None) -> list[Result]:
    """With `keep`, the caller has had its say on each inner result, and the outputs need no bound of their own."""
    run, drawn = partial(_run, device, node, inputs, evaluate), False

    def watched(result: Result) -> Tensor:
        nonlocal drawn
        drawn = drawn or result.support is not None
        return (keep or tensor_of)(result)

    outputs = run(watched)
    results = [Result(t.data, dtype=t.dtype, support=(-math.inf, math.inf) if drawn else None) for t in outputs]
    if keep is not None:
        return results
    tolerance = _Tolerance(device.xp, node, run, outputs)
    return [
        replace(result, bound=partial(tolerance.bound, index), latitude=partial(tolerance.latitudes, index, drawn))
        for index, result in enumerate(results)
    ]
