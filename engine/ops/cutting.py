"""The operators whose results can be computed block by block, and the axes along which they can.

An operator that is not listed here is computed whole, which is as right and only slower.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.ir.graph import Node, Shape

Shapes = Sequence[Shape]  # An input that is left out counts as a scalar.


@dataclass(frozen=True)
class Cutting:
    lead: Shape  # The leading axes of the results, along which no element depends on another.
    # For each input, the axes of `lead` that its own first axes run along.
    along: Sequence[range]
    each: int = 1  # About how many values belong to one cell of `lead`.
    large: bool = False  # The work is quick only in large pieces.
    pointwise: bool = False  # Each element of the result depends on one element of each input.


UNCUT = range(0)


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


def _product(node: Node, shapes: Shapes) -> Cutting | None:
    a, b = shapes
    if min(len(a), len(b)) < 2:
        return None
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
}


def cutting_of(node: Node, shapes: Shapes) -> Cutting | None:
    """None too if the inputs do not fit each other, which only the whole of them would show."""
    try:
        cutting = RULES[node.domain, node.op](node, shapes)
    except (KeyError, ValueError, IndexError, TypeError):
        return None
    if cutting is None:
        return None
    pairs = (pair for shape, axes in zip(shapes, cutting.along, strict=True) for pair in zip(shape, axes, strict=False))
    return cutting if all(size in (1, cutting.lead[axis]) for size, axis in pairs) else None
