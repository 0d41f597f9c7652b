"""The engine's own float64 run of the whole model, which goes on while onnxruntime runs."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.index_arithmetic import in_own_types
from nodewise.engine.interpret.walk import Inputs, Misfit, walk
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import Result, tensor_of

Steps = Iterator[tuple[Node, dict[str, Tensor]]]

# The most that the engine piles up while it has nothing to compare with yet.
LEAD_BYTES = 32 << 20


def ideal_run(
    device: Device,
    graph: Graph,
    sample: Mapping[str, HostValue | Tensor],
    stand_in: Callable[[str], Tensor | None],
    keep: Callable[[Result], Tensor] = tensor_of,
) -> Steps:
    """A node that draws at random, or that the engine cannot compute, takes its result from `stand_in`."""

    def step(node: Node, inputs: Inputs) -> Sequence[Tensor | None]:
        try:
            if cut := Blockwise.of(device, node, inputs):
                return cut.tensors(lambda results: list(map(keep, results)))
            results = evaluate(device, node, inputs, keep)
        except (Unsupported, Misfit):
            results = []
        if results and all(result.support is None for result in results):
            return [keep(result) for result in results]
        return list(map(stand_in, node.outputs))

    return walk(device, graph, sample, in_own_types(device, graph, step))


def running_ahead(steps: Steps, pending: Future[Any]) -> Steps:
    """Take steps until the trace is in or enough has piled up. The result yields those, and then the rest."""
    taken: deque[tuple[Node, dict[str, Tensor]]] = deque()
    held = 0
    while not pending.done() and held < LEAD_BYTES and (step := next(steps, None)):
        taken.append(step)
        held += sum(tensor.data.nbytes for tensor in step[1].values())
    return itertools.chain((taken.popleft() for _ in range(len(taken))), steps)
