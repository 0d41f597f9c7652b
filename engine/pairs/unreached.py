"""Differences between two regions that their values do not show, because these inputs happen not to reach them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nodewise.engine.compare.comparison import compare
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import Intercept, evaluate
from nodewise.engine.interpret.walk import Inputs, Misfit
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.traits import Trait, bodies_of, is_product, only_copies, operator_of, traits_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.pair import Pair
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import Loss, numeric
from nodewise.engine.pairs.twins import changed_attributes

LIMITS, ARITHMETIC = {"Min", "Max", "Clip"}, {"Add", "Sub", "Mul", "Div", "Pow"}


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


def _calls(region: Region) -> dict[Node, Inputs]:
    """Its nodes that work on data, each with the inputs that it met first."""
    found: dict[Node, Inputs] = {}

    def intercept(node: Node, inputs: Inputs) -> Inputs:
        if inputs and all(numeric(tensor) for tensor in inputs if tensor) and not bodies_of(node):
            found.setdefault(node, inputs)
        return inputs

    region.with_intercept(intercept).run()
    return {node: inputs for node, inputs in found.items() if 0 not in region.weight_places.get(node, [0])}


def _may_differ(node: Node, other: Node) -> bool:
    """A product's attributes show on any data, and those of a copy are a matter of layout."""
    is_plain = node.domain == other.domain and not (is_product(node) or only_copies(node) or bodies_of(node))
    return node.op == other.op != "Constant" and is_plain and bool(changed_attributes(node, other))


def other_attributes(ours: Region, theirs: Region, forced: bool = False) -> Iterator[Node]:
    """The derived nodes that have the inputs of one of the original's, and an attribute that matters for other data.

    Where it matters for these too, another node must have made up for it. But the inputs were not meant for a `forced`
    branch, so there its effect may merely have been cut off.
    """
    if not any(_may_differ(node, other) for node in ours.weight_places for other in theirs.weight_places):
        return
    device, derived = ours.device, _calls(theirs)

    def is_same(a: Tensor | None, b: Tensor | None) -> bool:
        return a is b if a is None or b is None else snr_db(device, b.data, a.data) > thresholds.LOSSY_LIKENESS_DB

    def parts_on(node: Node, other: Node, inputs: Inputs) -> bool:
        with contextlib.suppress(Misfit, Unsupported):
            right, got = (evaluate(device, each, inputs)[0].value for each in (node, other))
            return right.shape == got.shape and snr_db(device, got, right) < thresholds.PLAINLY_SAME_DB
        return False

    for node, inputs in (own := _calls(ours)).items():
        alike = [other for other, given in derived.items() if other.op == node.op and len(given) == len(inputs)]
        alike = [other for other in alike if all(map(is_same, inputs, derived[other]))]
        if not alike or not all(_may_differ(node, other) for other in alike):
            continue
        if parts_on(node, alike[0], inputs):
            yield from alike[: forced or len(own) == 1]
        elif _has_other_numbers(node, alike[0]) or any(parts_on(node, alike[0], x) for x in _other_data(ours, inputs)):
            yield alike[0]


def _has_other_numbers(node: Node, other: Node) -> bool:
    """As many of them, such as a tree's thresholds, of which other data would hardly find the one."""
    pairs = [tuple(map(np.asarray, pair)) for pair in changed_attributes(node, other).values()]
    alike = all(a.dtype.kind == b.dtype.kind == "f" and a.shape == b.shape and a.size > 1 for a, b in pairs)
    return alike and not all(np.allclose(a, b, 1e-6, 0) for a, b in pairs)


def _other_data(region: Region, inputs: Inputs) -> Iterator[Inputs]:
    """Ordinary values show an axis or a slope, and small ones an epsilon."""
    if (data := inputs[0]) and is_float(data.dtype):
        noise = region.device.xp.asarray(np.random.default_rng(0).standard_normal(data.data.shape))
        yield from ([replace(data, data=noise * size), *inputs[1:]] for size in (2.0, 0.02))


def other_settings(
    pair: Pair, ours: Region, theirs: Region, is_same_input: Callable[[str, str], bool]
) -> Iterator[tuple[Intercept, Intercept]]:
    """For each region, an intercept that sets a lone integer on or beside a constant that either compares with."""
    leaves = [
        {name for node in region.nodes for name in node.reads if name in region.varying} for region in (ours, theirs)
    ]
    for name in sorted(leaves[0] - pair.wiring.sizes - {name for node in ours.nodes for name in node.writes}):
        if (given := ours.leaf(name)) is None or given.data.dtype.kind not in "iu" or given.data.size != 1:
            continue
        partners = {other for other in leaves[1] if is_same_input(name, other)}
        constants = (
            int(tensor.data.item())
            for region in (ours, theirs)
            for nodes in _thresholds(region).values()
            for node, inputs in nodes.items()
            for place in region.weight_places[node]
            if (tensor := inputs[place]) and numeric(tensor) and tensor.data.size == 1 and abs(tensor.data) < 1 << 30
        )
        values = dict.fromkeys(constant + step for constant in constants for step in (0, -1, 1))
        for value in list(values)[: thresholds.MAX_FORCED_RUNS] if partners else ():
            yield partial(_setting, {name}, value), partial(_setting, partners, value)


def _setting(names: Container[str], value: int, node: Node, inputs: Inputs) -> Inputs:
    return [
        replace(tensor, data=(tensor.data.astype(np.int64) * 0 + value).astype(tensor.data.dtype))
        if tensor and name in names
        else tensor
        for name, tensor in zip(node.inputs, inputs, strict=True)
    ]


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


def _steps(region: Region) -> list[Node]:
    """Its nodes that compute, on data or on sizes."""
    varying = (node for node in region.nodes if any(name in region.varying for name in node.writes))
    return [node for node in varying if not only_copies(node)]


def _lone_numbers(region: Region, node: Node) -> list[float | None]:
    """For each input, its value if that is one stored number."""
    places = region.weight_places[node]
    values = [region.value_of(name) if place in places else None for place, name in enumerate(node.inputs)]
    return [float(value.item()) if value is not None and value.size == 1 else None for value in values]


def adds_a_limit(ours: Region, theirs: Region) -> bool:
    """The derived region is the original's with a clamp put in. One that stands for infinity does not count."""
    limits = [node for node in theirs.nodes if operator_of(node) in LIMITS]
    if not limits or any(operator_of(node) in LIMITS for node in ours.nodes):
        return False
    steps = _steps(theirs)
    if [node.op for node in _steps(ours)] != [node.op for node in steps if node not in limits]:
        return False
    numbers = (number for node in limits if node in steps for number in _lone_numbers(theirs, node))
    return any(number and abs(number) < thresholds.HUGE for number in numbers)


def has_another_factor(ours: Region, theirs: Region) -> bool:
    """The same steps with one other constant, whose effect a limit or a Where keeps from these inputs."""
    steps = _steps(ours), _steps(theirs)
    if [node.op for node in steps[0]] != [node.op for node in steps[1]]:
        return False
    if not any(Trait.PIECEWISE in traits_of(node) for node in steps[0]) or any(n.op[:3] == "Arg" for n in steps[0]):
        return False
    pairs = [
        pair
        for a, b in zip(*steps, strict=True)
        if operator_of(a) in ARITHMETIC
        for pair in zip(_lone_numbers(ours, a), _lone_numbers(theirs, b), strict=False)
    ]
    return sum(a is not None and b is not None and not math.isclose(a, b, rel_tol=2**-7) for a, b in pairs) == 1
