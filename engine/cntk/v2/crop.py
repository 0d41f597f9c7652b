"""The offsets of an automatic Crop, which follow from the windows between its operands and their common ancestor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from nodewise.engine.ir.graph import Node, Shape

# For the last axis and the one before it: cell i of a tensor lies at scale * i + shift in another.
Placement = tuple[tuple[Fraction, Fraction], ...]
SAME_PLACE: Placement = ((Fraction(1), Fraction(0)),) * 2
UNKNOWN = -1
WINDOWED = {"Convolution": 1, "Pooling": 0, "Unpooling": 0}  # And the operand that the windows slide over.
MOVES_CELLS = ("Reshape", "TransposeAxes", "Slice", "Pad", "Times", "TransposeTimes", "ReduceElements", "ROIPooling")


def with_crop_offsets(nodes: Sequence[Node], shapes: Mapping[str, Shape]) -> Sequence[Node]:
    """`shapes` are the variables'. A Crop whose offsets cannot be derived is refused when it is reached."""
    if all(node.op != "Crop" or "offset" in node.attributes for node in nodes):
        return nodes
    planes, completed = _Planes(shapes), []
    for node in nodes:
        if node.op == "Crop" and "offset" not in node.attributes:
            node = replace(node, attributes=planes.offsets(node))
        planes.add(node)
        completed.append(node)
    return completed


class _Planes:
    """The last two axes of each tensor: their sizes, and where the cells of its operands lie in them."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._sizes = {uid: (*shape[::-1], 1, 1)[:2] for uid, shape in shapes.items()}
        self._operands: dict[str, list[tuple[str, Placement]]] = {}

    def offsets(self, crop: Node) -> dict[str, list[int]]:
        first, second = map(self._ancestors, crop.inputs[:2])
        # A third and a fourth operand are declared to lie in the same place.
        declared = [crop.inputs[2:]] if len(crop.inputs) == 4 else []
        for a, b in (*declared, *((name, name) for name in second if self._sizes.get(name) != (1, 1))):
            if a in first and b in second:
                axes = list(zip(first[a], second[b], strict=True))
                fits = all(mine[0] == other[0] and mine[1] >= other[1] for mine, other in axes)
                return {"offset": [int(mine[1] - other[1]) for mine, other in axes]} if fits else {}
        return {}

    def _ancestors(self, name: str) -> dict[str, Placement]:
        """Where the cells of each ancestor lie in the tensor `name`, nearest ancestors first."""
        places, pending = {name: SAME_PLACE}, [name]
        while pending:
            later = pending.pop(0)
            for earlier, step in self._operands.get(later, ()):
                if earlier not in places:
                    axes = zip(places[later], step, strict=True)
                    places[earlier] = tuple((scale * s, scale * t + shift) for (scale, shift), (s, t) in axes)
                    pending.append(earlier)
        return places

    def add(self, node: Node) -> None:
        name, sizes = node.outputs[0], [self._sizes.get(uid, (UNKNOWN, UNKNOWN)) for uid in node.inputs]
        if node.op == "Crop" and "offset" in node.attributes:
            place = tuple((Fraction(1), Fraction(-offset)) for offset in node.attributes["offset"])
            self._operands[name], self._sizes[name] = [(node.inputs[0], place)], sizes[1]
        elif node.op in WINDOWED:
            axes = [self._through_window(node, axis, size) for axis, size in enumerate(sizes[WINDOWED[node.op]], 1)]
            if axes[0] and axes[1]:
                self._operands[name] = [(node.inputs[WINDOWED[node.op]], (axes[0][:2], axes[1][:2]))]
                self._sizes[name] = sizes[1] if node.op == "Unpooling" else (axes[0][2], axes[1][2])
        elif node.inputs and node.op not in ("Crop", *MOVES_CELLS):
            operands = node.inputs[:1] if node.op == "BatchNormalization" else node.inputs
            self._operands[name] = [(uid, SAME_PLACE) for uid in operands]
            each = zip(*sizes[: len(operands)], strict=True)
            self._sizes[name] = tuple(max(axis) if min(axis) > 0 else UNKNOWN for axis in each)

    def _through_window(self, node: Node, axis: int, size: int) -> tuple[Fraction, Fraction, int] | None:
        """The scale, the shift and the new size. A window's result lies at its centre, or just before that."""
        attributes = node.attributes
        kernel = attributes.get("poolingWindowShape") or attributes.get("unpoolingWindowShape")
        kernel = kernel or self._shapes.get(node.inputs[0]) or attributes.get("kernelShape")
        if not kernel:
            return None
        lists = (
            attributes.get(key) or (0,) for key in ("strides", "autoPadding", "lowerPad", "upperPad", "outputShape")
        )
        taps, stride, automatic, before, after, output = (v[-min(axis, len(v))] for v in (kernel, *lists))
        grows = node.op == "Unpooling" or attributes.get("transpose")
        overhang = 0 if automatic else taps - 1 - before - after
        if node.op == "Unpooling":
            output = self._sizes.get(node.inputs[1], (UNKNOWN, UNKNOWN))[axis - 1]
        # Automatic padding spreads the windows over the larger of the two axes.
        larger = (output or 1) if grows else size
        if automatic and stride > 2 and larger < 0:
            return None
        centre = Fraction((larger - 1) % stride // 2 if automatic else (taps - 1) // 2 - before)
        if grows:
            return Fraction(stride), centre, UNKNOWN if size < 0 else output or (size - 1) * stride + 1 + overhang
        room = size - 1 - overhang + (stride - 1 if attributes.get("ceilOutDim") and not automatic else 0)
        return Fraction(1, stride), -centre / stride, UNKNOWN if size < 0 else room // stride + 1
