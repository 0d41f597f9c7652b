"""The engine's run of a candidate: how far it gets, and what stops it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Endless, Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Inputs, Misfit, walk
from nodewise.engine.ir.graph import CNTK_DOMAIN, Graph, Node, Sample, Shape
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Tensor, arrays_in, holds_numbers
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import is_product, nodes_inside, operator_of

MOST_SIZES = 8  # A vector of integers up to this long may be a shape.
ENDLESS_WORK = 1_500_000_000  # A Loop takes as long to reach its limit as this many elements do to be read.
SELECTING = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}


@dataclass(frozen=True)
class Call:
    """One evaluation of a node, as far as sizes go."""

    node: Node
    shapes: tuple[Shape, ...]  # Of its inputs.
    sizes: tuple[int, ...]  # The values of those of its inputs that may be shapes.

    @classmethod
    def of(cls, node: Node, inputs: Inputs) -> "Call":
        arrays = [tensor.data for tensor in inputs if tensor]
        small = (x for x in arrays[1:] or arrays if x.dtype.kind == "i" and x.ndim <= 1 and x.size <= MOST_SIZES)
        return cls(node, tuple(x.shape for x in arrays), tuple(size for x in small for size in x.ravel().tolist()))


@dataclass
class DryRun:
    misfit: Misfit | None = None  # At a node of the main graph.
    last: Call | None = None  # The last node that was tried, which may lie in a body.
    steps: int = 0
    calls: dict[Node, Call] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    branches: set[tuple[Node, bool]] = field(default_factory=set)
    not_finite: Node | None = None  # Where a value first leaves its type, or where an output's NaN or infinity arises.
    is_whole: bool = True  # The engine has every operator.
    work: int = 0  # The elements that were read.
    largest: int = 0

    @property
    def is_clean(self) -> bool:
        return self.misfit is None and self.not_finite is None


def _require_room(node: Node, inputs: Inputs, outputs: Sequence[Tensor]) -> None:
    """The specification gives these a result, but runtimes refuse them."""
    op, first = operator_of(node), inputs[0] if inputs else None
    if first is None or not holds_numbers(first.data) or not first.data.size or node.domain == CNTK_DOMAIN:
        return
    if ("Conv" in op or op.endswith("Pool") or op == "STFT") and not outputs[0].data.size:
        raise Misfit(node, inputs, ValueError("its window is larger than its input"))
    if op == "Pad" and node.attributes.get("mode") == "reflect":
        pads = node.attributes["pads"] if len(inputs) < 2 or not inputs[1] else inputs[1].data.tolist()
        if len(pads) == 2 * first.data.ndim and any(np.array(pads) >= 2 * first.data.shape):
            raise Misfit(node, inputs, ValueError("it reflects more than its input holds"))


def _has_run_empty(graph: Graph, node: Node, outputs: Sequence[Tensor]) -> bool:
    """As when audio is shorter than one frame. The model may run, but it shows nothing."""
    is_empty = bool(outputs) and holds_numbers(outputs[0].data) and not outputs[0].data.size
    return is_empty and (is_product(node) or node.outputs[0] in graph.outputs)


def _largest_magnitude(tensor: Tensor) -> float:
    arrays = [x for x in arrays_in(tensor.data) if x.dtype.kind == "f" and x.size]
    sizes = [abs(float(x.max())) + abs(float(x.min())) for x in arrays]
    return sum(sizes) / max(len(sizes), 1)


def dry_run(device: Device, graph: Graph, sample: Sample) -> DryRun:
    run, origins = DryRun(), dict[str, Node]()
    selected: set[str] = set()  # The tensors that may be empty because nothing was selected.

    def watch(node: Node, inputs: Inputs) -> Inputs:
        run.last = run.calls[node] = Call.of(node, inputs)
        run.steps += 1
        run.work += sum(map(math.prod, run.last.shapes))
        if operator_of(node) == "If" and inputs[0] and inputs[0].data.size == 1:
            run.branches.add((node, bool(inputs[0].data.item())))
        return inputs

    def step(node: Node, inputs: Inputs) -> Sequence[Tensor]:
        try:
            if cut := Blockwise.of(device, node, inputs):
                watch(node, inputs)
                outputs = cut.tensors(lambda results: list(map(tensor_of, results)), ideal=False)
            else:
                outputs = list(map(tensor_of, evaluate(device, node, inputs, tensor_of, ideal=False, intercept=watch)))
        except Endless as error:  # Other values may end it.
            run.work += ENDLESS_WORK
            raise Misfit(node, inputs, error) from error
        except Unsupported:
            run.is_whole = False
            return []
        _require_room(node, inputs, outputs)
        if any(operator_of(each) in SELECTING for each in (node, *nodes_inside(node))) or not selected.isdisjoint(
            node.reads
        ):
            selected.update(node.writes)
        elif _has_run_empty(graph, node, outputs):
            raise Misfit(node, inputs, ValueError("its result is empty"))
        return outputs

    try:
        for node, made in walk(device, graph, sample, step):
            for name, tensor in made.items():
                run.shapes[name] = tensor.data.shape
                run.largest = max(run.largest, math.prod(tensor.data.shape))
                if not math.isfinite(magnitude := _largest_magnitude(tensor)):
                    origins[name] = next(filter(None, map(origins.get, node.reads)), node)
                elif is_float(tensor.dtype) and magnitude > 2 * precision_of(tensor.dtype).largest:
                    run.not_finite = run.not_finite or node
    except Misfit as misfit:
        # Its traceback would keep the run's tensors.
        run.misfit, misfit.__cause__, misfit.__context__ = misfit.with_traceback(None), None, None
    run.not_finite = run.not_finite or next(filter(None, map(origins.get, graph.outputs)), None)
    return run
