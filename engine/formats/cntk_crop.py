"""The offsets of an automatic Crop, which follow from the windows between its operands and their common ancestor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from engine.graph import HostArray, Node

# For the last axis and the one before it: cell i of a tensor lies at scale * i + shift in another.
Placement = tuple[tuple[Fraction, Fraction], ...]
SAME_PLACE: Placement = ((Fraction(1), Fraction(0)),) * 2
WINDOWED = {"Convolution": 1, "Pooling": 0, "Unpooling": 0}  # And the operand that the windows slide over.
MOVES_CELLS = ("Reshape", "TransposeAxes", "Slice", "Pad", "Times", "TransposeTimes", "ReduceElements", "ROIPooling")


def with_crop_offsets(nodes: Sequence[Node], constants: Mapping[str, HostArray]) -> list[Node]:
    """A Crop whose offsets cannot be derived stays without them, and is refused when it is reached."""
    producers: dict[str, Node] = {}
    for node in nodes:
        if node.op == "Crop" and "offset" not in node.attributes:
            node = replace(node, attributes=_derived(node, producers, constants))
        producers |= dict.fromkeys(node.outputs, node)
    return list(dict.fromkeys(producers.values()))


def _derived(crop: Node, producers: Mapping[str, Node], constants: Mapping[str, HostArray]) -> dict[str, list[int]]:
    first, second = (_ancestors(name, producers, constants) for name in crop.inputs[:2])
    # A third and a fourth operand are declared to lie in the same place.
    pairs = [crop.inputs[2:]] * (len(crop.inputs) == 4) + [(name, name) for name in second if name not in constants]
    for a, b in pairs:
        if a in first and b in second:
            axes = list(zip(first[a], second[b], strict=True))
            if all(mine[0] == other[0] and mine[1] >= other[1] for mine, other in axes):
                return {"offset": [int(mine[1] - other[1]) for mine, other in axes]}
            break
    return {}


def _ancestors(name: str, producers: Mapping[str, Node], constants: Mapping[str, HostArray]) -> dict[str, Placement]:
    """Where the cells of each ancestor lie in the tensor `name`, nearest ancestors first."""
    places, pending = {name: SAME_PLACE}, [name]
    while pending:
        later = pending.pop(0)
        for earlier, step in _steps(producers[later], constants) if later in producers else ():
            if earlier not in places:
                axes = zip(places[later], step, strict=True)
                places[earlier] = tuple((scale * s, scale * t + shift) for (scale, shift), (s, t) in axes)
                pending.append(earlier)
    return places


def _steps(node: Node, constants: Mapping[str, HostArray]) -> list[tuple[str, Placement]]:
    if node.op == "Crop":
        offsets = node.attributes.get("offset")
        return [(node.inputs[0], tuple((Fraction(1), Fraction(-n)) for n in offsets))] if offsets else []
    if node.op in WINDOWED:
        place = _through_windows(node, constants)
        return [(node.inputs[WINDOWED[node.op]], place)] if place else []
    return [] if node.op in MOVES_CELLS else [(name, SAME_PLACE) for name in node.inputs]


def _through_windows(node: Node, constants: Mapping[str, HostArray]) -> Placement | None:
    """A window's result lies at the window's centre."""
    attributes = node.attributes
    kernel = attributes.get("poolingWindowShape") or attributes.get("unpoolingWindowShape")
    if node.op == "Convolution":
        kernel = constants[node.inputs[0]].shape if node.inputs[0] in constants else attributes.get("kernelShape")
    if not kernel:
        return None
    grows = node.op == "Unpooling" or attributes.get("transpose")
    axes = []
    for axis in (1, 2):
        taps, stride, automatic, before, size = (
            values[-min(axis, len(values))]
            for values in (
                kernel,
                *(attributes.get(key) or (0,) for key in ("strides", "autoPadding", "lowerPad", "outputShape")),
            )
        )
        if automatic:
            if stride > 2 and not attributes.get("transpose"):  # The padding then depends on the operand's size.
                return None
            before = (taps - 1) // 2 - (max(size, 1) - 1) % stride // 2
        centre = Fraction(taps - 1, 2) - before
        axes.append((Fraction(stride), centre) if grows else (Fraction(1, stride), -centre / stride))
    return tuple(axes)
