"""The operators whose results can be computed block by block, and the axes along which they can.

An operator that is not listed here is computed whole, which is as right and only slower.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.blocks import block_size
from nodewise.engine.ir.graph import Node, Shape

Shapes = Sequence[Shape]  # An input that is left out counts as a scalar.


@dataclass(frozen=True)
class Cutting:
    lead: Shape  # The leading axes of the results, along which no element depends on another.
    # For each input, the axes of `lead` that its own first axes run along.
    along: Sequence[Sequence[int | None]]
    each: int = 1  # About how many values belong to one cell of `lead`.
    large: bool = False  # The work is quick only in large pieces.
    pointwise: bool = False  # Each element of the result depends on one element of each input.
    by_columns: bool = False  # Only the last axis is cut, so that no more than a part of a large weight is widened.
    # An attribute that counts those columns. The inputs that run along them may then be flat, one column after another.
    counted_by: str | None = None


UNCUT = range(0)
FEW_ROWS = 64  # With no more, a product's time goes to reading its weight, so small blocks are best.


def _broadcast(shapes: Shapes, whole_axes: int = 0) -> Cutting:
    shape = np.broadcast_shapes(*shapes)
    cut = len(shape) - whole_axes
    along = [range(len(shape) - len(own), cut) for own in shapes]
    return Cutting(shape[:cut], along, math.prod(shape[cut:]), pointwise=not whole_axes)


def _elementwise(node: Node, shapes: Shapes) -> Cutting | None:
    return _broadcast(shapes) if node.domain or node.opset >= 7 else None  # Earlier opsets broadcast otherwise.


def _from_axis(node: Node, shapes: Shapes, default: int = -1) -> Cutting | None:
    axis, rank = node.attributes.get("axis", default), len(shapes[0])
    fits = -rank <= axis < rank and np.broadcast_shapes(*shapes) == shapes[0]
    return _broadcast(shapes, rank - axis % rank) if fits else None


def _softmax(node: Node, shapes: Shapes) -> Cutting | None:
    return _from_axis(node, shapes, -1 if node.opset >= 13 else 1)


def _by_channel(node: Node, shapes: Shapes) -> Cutting | None:
    trains = node.attributes.get("training_mode") or len(node.writes) > 1
    if trains or len(shapes[0]) < 2 or any(len(shape) != 1 for shape in shapes[1:]):
        return None
    return Cutting(shapes[0], [range(len(shapes[0])), *[range(1, 2)] * (len(shapes) - 1)], pointwise=True)


def _quantiser(node: Node, shapes: Shapes) -> Cutting | None:
    one_grid = all(math.prod(shape) == 1 for shape in shapes[1:]) and not node.attributes.get("block_size")
    return Cutting(shapes[0], [range(len(shapes[0])), *[UNCUT] * (len(shapes) - 1)]) if one_grid else None


def _pool(node: Node, shapes: Shapes) -> Cutting | None:
    (x,) = shapes
    return Cutting(x[:2], [range(2)], math.prod(x[2:]) // 4) if len(node.writes) == 1 and len(x) > 2 else None


def _convolution(node: Node, shapes: Shapes) -> Cutting | None:
    x, w, *rest = shapes
    each = max(x[1], w[0]) * math.prod(x[2:])
    return Cutting(x[:1], [range(1), UNCUT, *[UNCUT] * len(rest)], each, large=True)


def _columns(lead: Shape, depth: int, axes: Sequence[int | None], counted_by: str | None = None) -> Cutting | None:
    """For a product with a large matrix. `axes` has, for each input, the one that runs along the result's columns."""
    rows = math.prod(lead[:-1])
    if depth * lead[-1] <= block_size(np, large=rows > FEW_ROWS):
        return None
    along = [() if axis is None else (*[None] * axis, len(lead) - 1) for axis in axes]
    return Cutting(lead, along, max(depth, rows), rows > FEW_ROWS, by_columns=True, counted_by=counted_by)


def _last_axis(shape: Shape) -> int | None:
    return len(shape) - 1 if shape else None


def _gemm(node: Node, shapes: Shapes) -> Cutting | None:
    (a, b, *c), (a_turned, b_turned) = shapes, (int(bool(node.attributes.get(key))) for key in ("transA", "transB"))
    if len(a) != 2 or len(b) != 2 or node.opset < 7:
        return None
    return _columns((a[a_turned], b[1 - b_turned]), b[b_turned], [None, 1 - b_turned, *map(_last_axis, c)])


def _integer_product(node: Node, shapes: Shapes) -> Cutting | None:
    """The scales, zero points and bias of the right operand may have a value for each column."""
    (a, b, *rest), of_a = shapes, {"MatMulInteger": (0,), "MatMulIntegerToFloat": (0, 2)}.get(node.op, ())
    axes = [None if place in of_a else _last_axis(shape) for place, shape in enumerate(rest)]
    return _columns((*a[:-1], b[1]), b[0], [None, 1, *axes]) if len(a) > 1 and len(b) == 2 else None


def _block_product(node: Node, shapes: Shapes) -> Cutting | None:
    columns, axes = node.attributes["N"], [0 if shape else None for shape in shapes[1:]]
    if any(shapes[4:5]) or any(math.prod(shape) % columns or 0 in shape for shape in shapes[1:] if shape):
        return None
    return _columns((*shapes[0][:-1], columns), node.attributes["K"], [None, *axes], "N")


def _product(node: Node, shapes: Shapes) -> Cutting | None:
    a, b = shapes
    if min(len(a), len(b)) < 2:
        return None
    if len(b) == 2 and (cutting := _columns((*a[:-1], b[1]), b[0], [None, 1])):
        return cutting
    stack = np.broadcast_shapes(a[:-2], b[:-2])
    along = [range(len(stack) + 2 - len(a), len(stack) + 1), range(len(stack) + 2 - len(b), len(stack))]
    return Cutting((*stack, a[-2]), along, max(b[-2:]), large=True)


Rule = Callable[[Node, Shapes], Cutting | None]
ELEMENTWISE = """Add Sub Mul Div Pow Sum Mean Max Min Where Reciprocal Sqrt Erf Sin Cos Tan Tanh Exp Log Neg Abs
    Relu LeakyRelu PRelu Elu Selu Sigmoid HardSigmoid HardSwish Softplus Gelu Mish Swish Clip"""
RULES: dict[tuple[str, str], Rule] = {
    **{("", name): _elementwise for name in ELEMENTWISE.split()},
    **{("com.microsoft", name): _elementwise for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")},
    **{("", name): _from_axis for name in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")},
    **{("", name): _softmax for name in ("Softmax", "LogSoftmax")},
    **{("", name): _quantiser for name in ("QuantizeLinear", "DequantizeLinear")},
    **{("", name): _pool for name in ("MaxPool", "AveragePool", "GlobalAveragePool")},
    ("", "BatchNormalization"): _by_channel,
    ("", "Conv"): _convolution,
    ("", "MatMul"): _product,
    ("", "Gemm"): _gemm,
    ("", "MatMulInteger"): _integer_product,
    **{("com.microsoft", name): _integer_product for name in ("MatMulIntegerToFloat", "DynamicQuantizeMatMul")},
    ("com.microsoft", "MatMulNBits"): _block_product,
}


def cutting_of(node: Node, shapes: Shapes) -> Cutting | None:
    """None too if the inputs do not fit each other, which only the whole of them would show."""
    try:
        cutting = RULES[node.domain, node.op](node, shapes)
    except (KeyError, ValueError, IndexError, TypeError):
        return None
    if cutting is None or cutting.counted_by:
        return cutting
    pairs = (pair for shape, axes in zip(shapes, cutting.along, strict=True) for pair in zip(shape, axes, strict=False))
    return cutting if all(axis is None or size in (1, cutting.lead[axis]) for size, axis in pairs) else None
