"""Which regions of a lossy model must keep the original's precision for the user's budget to be met."""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from nodewise.engine.checks.original.loss import Lossy
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Inputs, Misfit, walk
from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.pairs.layouts import AS_IT_IS
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.replay import Replay
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.wording import listed, title


def _mixed_run(matching: Matching, feeds: Mapping[str, HostArray], kept: Collection[str]) -> dict[str, Tensor]:
    """The derived model in the engine, with the original's regions in place of those that end in a kept tensor."""
    pair, matches = matching.pair, matching.matches
    device, graph = pair.device, pair.derived.graph
    unquantised = {matches[name].read_as: matches[name].target for name in kept if matches[name].read_as}
    # Where a quantiser also does an activation's work, the original's activation has to take that over.
    chosen = [name for name in matches if name in kept or matches[name].target in unquantised]
    sources = {matches[name].target: name for name in chosen if matches[name].view == AS_IT_IS}
    values = {name: device.upload(array) for name, array in feeds.items()}

    def cut(name: str) -> Tensor | None:
        match = matches[name]
        tensor = values.get(match.target if name in kept else match.read_as or match.target)
        return tensor and replace(tensor, data=match.view(device.xp, tensor.data))

    replay = Replay(device, pair.wiring, pair.feeds, matching.is_cut, cut)

    def step(node: Node, inputs: Inputs) -> Sequence[Tensor]:
        made = []
        for name, result in zip(node.outputs, evaluate(device, node, inputs, ideal=False), strict=False):
            better = replay.value(sources[name]) if name in sources else values.get(unquantised.get(name, ""))
            own = tensor_of(result)
            made.append(replace(own, data=better.data) if better else device.upload(device.download(own)))
            if name in matching.boundary or name in graph.outputs:
                values[name] = made[-1]
        return made

    for _ in walk(device, graph, feeds, step):
        pass
    return {name: values[name] for name in graph.outputs if name in values}


def keeping_advice(
    matching: Matching,
    losses: list[Lossy],
    feeds: Mapping[str, HostArray],
    meets: Callable[[Mapping[str, Tensor]], bool],
) -> list[Diagnosis]:
    def enough(count: int) -> bool:
        return meets(_mixed_run(matching, feeds, {loss.tensor for loss in losses[:count]}))

    try:  # The search ends on a count that it has tried.
        count = bisect.bisect_left(range(len(losses) + 1), True, key=enough)
    except (Unsupported, Misfit):
        return []
    if not 0 < count <= len(losses):  # If none need be kept, the engine does not show the runtime's loss.
        return []
    nodes = list(dict.fromkeys(loss.node for loss in losses[:count]))
    headline = (
        f"To meet the budget, keep {count} of the {len(losses)} lossy regions, and their results, in the original's "
        f"precision: {listed([title(node) for node in nodes])}"
    )
    explanation = "The engine ran that mixture, and it meets the budget."
    return [
        Diagnosis("quantization", "note", tuple(node.name for node in nodes), headline, explanation, cause="advice")
    ]
