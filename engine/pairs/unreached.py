"""Differences between two regions that their values do not show, because these inputs happen not to reach them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nodewise.engine.compare.comparison import compare
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.traits import Trait, operator_of, traits_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.pair import Pair
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import Loss, numeric


def has_thresholds(region: Region) -> bool:
    return any(Trait.PIECEWISE in traits_of(node) and places for node, places in region.weight_places.items())


def _thresholds(region: Region) -> dict[str, dict[Node, Inputs]]:
    """By operator, its piecewise nodes that read a constant, each with the inputs that it met first."""
    found: dict[str, dict[Node, Inputs]] = defaultdict(dict)

    def intercept(node: Node, inputs: Inputs) -> Inputs:
        if Trait.PIECEWISE in traits_of(node) and 0 < len(region.weight_places.get(node, ())) < len(node.reads):
            found[operator_of(node)].setdefault(node, inputs)
        return inputs

    region.with_intercept(intercept).run()
    return found


def other_thresholds(ours: Region, theirs: Region, loss: Loss) -> Iterator[Node]:
    """The derived nodes that cut the same data at another constant than the original's, to the same effect here."""
    device, derived = ours.device, _thresholds(theirs)

    def is_same(a: Tensor, b: Tensor) -> bool:
        if not is_float(a.dtype):
            return not compare(device.xp, b.data, a.data).failed
        # Converters to float16 clamp what stands for infinity.
        x, y = (t.data.astype(np.float64).clip(-thresholds.HUGE, thresholds.HUGE) for t in (a, b))
        return not compare(device.xp, y, x, 2 * max(loss.unit, precision_of(a.dtype).unit) * abs(x), loss.floor).failed

    for op, nodes in _thresholds(ours).items():
        for (node, inputs), (other, others) in zip(nodes.items(), derived[op].items(), strict=False):
            places = ours.weight_places[node]
            pairs = {n: (a, b) for n, (a, b) in enumerate(zip(inputs, others, strict=False)) if a and b}
            if places != theirs.weight_places[other] or not all(
                numeric(a) and numeric(b) and a.data.size == b.data.size for a, b in pairs.values()
            ):
                continue
            pairs = {n: (a, replace(b, data=b.data.reshape(a.data.shape))) for n, (a, b) in pairs.items()}
            data = (pair for place, pair in pairs.items() if place not in places)
            if all(is_same(*pairs[place]) for place in places) or any(
                snr_db(device, b.data, a.data) < thresholds.LOSSY_LIKENESS_DB for a, b in data
            ):
                continue
            exchanged = [pairs[place][1] if place in places else tensor for place, tensor in enumerate(inputs)]
            results = (evaluate(device, node, given)[0].value for given in (inputs, exchanged))
            if not compare(device.xp, *results).failed:
                yield other


def _plain_sources(wiring: Wiring, region: Region, plain: frozenset[str]) -> set[str]:
    """The plain inputs whose values the region reads, directly or through tensors that are made of nothing else."""
    made, found = {name for node in region.nodes for name in node.writes}, set[str]()
    for read in {name for node in region.nodes if _reads_values(wiring, node) for name in node.reads} - made:
        found |= wiring.made_only_of(plain).get(read, set())
    return found


def _reads_values(wiring: Wiring, node: Node) -> bool:
    return wiring.carries_values(node) and Trait.READS_SHAPE not in traits_of(node)


def ignores_an_input(pair: Pair, ours: Region, theirs: Region) -> bool:
    needed = _plain_sources(pair.wiring, ours, pair.plain_inputs)
    targets = frozenset(pair.inputs[name].target for name in pair.plain_inputs)
    return not {pair.inputs[name].target for name in needed} <= _plain_sources(pair.derived.wiring, theirs, targets)
