"""Derived tensors that have the values of one of the original's, though the graphs show that they play another part."""

from collections.abc import Container

from nodewise.engine.ops.traits import only_copies
from nodewise.engine.pairs.pair import Pair
from nodewise.engine.pairs.twins import same_operation, same_values

# What a fused kernel may have taken in after the node that it is named for, with little change to the values.
SMALL_STEPS = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "Clip"} | {
    "Plus",
    "Minus",
    "ElementTimes",
    "ReLU",
}


def plays_another_part(pair: Pair, name: str, target: str, matched: Container[str]) -> bool:
    """A fault can give a tensor the values of another. Its name and operator, or its readers, then tell."""
    producers = pair.original.producers
    op = pair.derived.graph.producers[target].op
    namesake = producers.get(target) if target not in matched else None
    is_later = namesake is not None and pair.wiring.places[namesake] > pair.wiring.places[producers[name]]
    is_named_so = (
        namesake is not None and is_later and namesake.op == op != producers[name].op and not only_copies(namesake)
    )
    return is_named_so or _is_done_again(pair, name, target)


def _is_done_again(pair: Pair, name: str, target: str) -> bool:
    """Whether the original's node still follows the target, as when a normalisation was folded and also kept."""
    node = pair.original.producers[name]
    weights = [place for place, read in enumerate(node.inputs) if read and read not in pair.wiring.varying]
    if not (pair.is_export and weights and node.op in SMALL_STEPS - {"Clip"}):
        return False
    twins = (other for other in pair.derived.wiring.readers.get(target, ()) if same_operation(node, other))
    return pair.derived.graph.producers[target].op != node.op and any(
        all(_is_same_weight(pair, node.inputs[place], twin.inputs[place]) for place in weights) for twin in twins
    )


def is_a_step_on(pair: Pair, name: str, target: str, others: set[str]) -> bool:
    """Whether the target is another candidate after the very step that the original takes next.

    A factor near 1 or a small bias can vanish in quantisation noise, so the values do not tell the two apart.
    """
    derived, readers = pair.derived, pair.wiring.readers.get(name, [])
    step = (maker := derived.graph.producers[target]).op.removeprefix("QLinear")
    is_next = step in SMALL_STEPS and [node.op for node in readers] == [step] != [pair.original.producers[name].op]
    return is_next and any(others.intersection(derived.with_sources(read)) for read in maker.reads)


def _is_same_weight(pair: Pair, ours: str, theirs: str) -> bool:
    stored, other = pair.original.stored(ours), pair.derived.weight(theirs)
    return stored is not None and other is not None and same_values(stored, other)
