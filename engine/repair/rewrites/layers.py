"""Layers for which the specification has a formula, but no function body."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from nodewise.engine.repair.editing import Builder, attributes_of, inputs_of
from nodewise.engine.repair.facts import require

Attributes = dict[str, Any]


def _spatial_axes(b: Builder, x: str) -> list[int]:
    require(axes := list(range(2, len(b.facts.shape(x)))))
    return axes


def _global_lp_pool(b: Builder, inputs: list[str], given: Attributes) -> str:
    x, power = inputs[0], given.get("p", 2)
    total = b("ReduceSum", b("Pow", b("Abs", x), b.like(x, power)), axes=_spatial_axes(b, x))
    return b("Pow", total, b.like(x, 1 / power))


def _instance_normalization(b: Builder, inputs: list[str], given: Attributes) -> str:
    axes = _spatial_axes(b, x := inputs[0])
    scale, bias = (b("Reshape", name, [-1, *[1] * len(axes)]) for name in inputs[1:])
    centred = b("Sub", x, b("ReduceMean", x, axes=axes))
    variance = b(
        "Add", b("ReduceMean", b("Mul", centred, centred), axes=axes), b.like(x, given.get("epsilon", np.float32(1e-5)))
    )
    return b("Add", b("Mul", centred, b("Div", scale, b("Sqrt", variance))), bias)


def _lrn(b: Builder, inputs: list[str], given: Attributes) -> str:
    x, size = inputs[0], given["size"]
    rest = [0] * (len(b.facts.shape(x)) - 2)
    squares = b("Pad", b("Mul", x, x), [0, (size - 1) // 2, *rest, 0, size // 2, *rest])
    total = b("Sum", *(b("Slice", squares, [start], [start + 1 - size or 2**62], [1]) for start in range(size)))
    base = b(
        "Add",
        b("Mul", total, b.like(x, float(given.get("alpha", np.float32(1e-4))) / size)),
        b.like(x, given.get("bias", 1)),
    )
    return b("Div", x, b("Pow", base, b.like(x, given.get("beta", 0.75))))


def _gemm(b: Builder, inputs: list[str], given: Attributes) -> str:
    (left, right, addend), dtype = inputs, b.facts.dtype(inputs[0])
    require(all(len(b.facts.shape(x)) == 2 for x in (left, right)))

    def scaled(x: str, key: str) -> str:
        require(float(factor := given.get(key, 1)).is_integer() or dtype.kind not in "iu")
        return x if factor == 1 else b("Mul", x, b.constant(factor, dtype))

    operands = (b("Transpose", x) if given.get(key) else x for x, key in ((left, "transA"), (right, "transB")))
    y = scaled(b("MatMul", *operands), "alpha")
    return b("Add", y, scaled(addend, "beta")) if addend and given.get("beta", 1) else y


def _hardmax(b: Builder, inputs: list[str], given: Attributes) -> str:
    require(b.facts.opset >= 13)  # It flattened its input before.
    rank = len(b.facts.shape(x := inputs[0]))
    axis = given.get("axis", -1) % rank
    places = b("Reshape", b("Range", 0, b("Gather", b("Shape", x), axis), 1), [-1, *[1] * (rank - axis - 1)])
    return b.cast(b("Equal", b("ArgMax", x, axis=axis), places), b.facts.dtype(x))


def _integer_power(b: Builder, inputs: list[str], given: Attributes) -> str:
    """By repeated squaring, where a kernel would go through floats."""
    square, exponents, one = inputs[0], b.facts.constant(inputs[1]), b.like(inputs[0], 1)
    require(b.facts.dtype(square).kind in "iu" and exponents.dtype.kind in "iu" and exponents.min(initial=0) >= 0)
    y = one
    for bit in range(max(int(exponents.max(initial=0)).bit_length(), 1)):
        y, square = (
            b("Mul", y, b("Where", b.constant(exponents >> bit & 1, bool), square, one)),
            b("Mul", square, square),
        )
    return y


LAYERS: dict[str, Callable[[Builder, list[str], Attributes], str]] = {
    "GlobalAveragePool": lambda b, inputs, given: b("ReduceMean", inputs[0], axes=_spatial_axes(b, inputs[0])),
    "GlobalMaxPool": lambda b, inputs, given: b("ReduceMax", inputs[0], axes=_spatial_axes(b, inputs[0])),
    "GlobalLpPool": _global_lp_pool,
    "InstanceNormalization": _instance_normalization,
    "LRN": _lrn,
    "Gemm": _gemm,
    "Hardmax": _hardmax,
    "Pow": _integer_power,
}


def definition(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type in LAYERS and b.facts.opset >= 11)
    return [LAYERS[node.op_type](b, inputs_of(node, 3), attributes_of(node))]
