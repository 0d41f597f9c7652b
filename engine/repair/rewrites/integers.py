"""Integer products that saturate, and integer reductions that pass through floats."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx
from onnx import helper

from nodewise.engine.ir.graph import DType
from nodewise.engine.repair.editing import Builder, Operand, attributes_of, inputs_of
from nodewise.engine.repair.facts import require

# The place of each operand that holds codes, and that of its zero point.
CODES = {
    "MatMulInteger": {0: 2, 1: 3},
    "ConvInteger": {0: 2, 1: 3},
    "QLinearMatMul": {3: 5},
    "QLinearConv": {3: 5},
    "QGemm": {3: 5},
    "MatMulIntegerToFloat": {0: 4, 1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "DequantizeLinear": {0: 2},
}
STEPS = {"Sum": "Add", "L1": "Add", "SumSquare": "Add", "Mean": "Add", "Prod": "Mul", "Max": "Greater", "Min": "Less"}


def _unsigned(b: Builder, name: str) -> Operand:
    if name in b.facts.stored:
        return b.facts.constant(name).view(np.uint8) ^ np.uint8(128)
    return b.cast(b("Add", b.cast(name, np.int32), np.array(128, np.int32)), np.uint8)


def unsigned_operands(b: Builder, node: onnx.NodeProto) -> list[str]:
    """Without VNNI, x86 kernels add two products of uint8 and int8 in 16 bits. Those of two uint8 do not saturate."""
    signed = {
        codes: zero for codes, zero in CODES.get(node.op_type, {}).items() if b.facts.holds(node.input[codes], np.int8)
    }
    is_weight = node.op_type != "DequantizeLinear" or node.input[0] in b.facts.stored
    require(signed and is_weight)
    given = inputs_of(node, max(len(node.input), max(signed.values()) + 1))
    inputs: list[Operand] = [*given]
    for codes, zero in signed.items():
        shape = b.facts.fixed(given[1], slice(None)) if node.op_type == "DequantizeLinear" else []
        inputs[codes] = _unsigned(b, given[codes])
        inputs[zero] = _unsigned(b, given[zero]) if given[zero] else np.full(shape, 128, np.uint8)
    return b.again(node, inputs)


def int32_product(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type == "MatMulInteger")
    left, right, left_zero, right_zero = (name and b.cast(name, np.int32) for name in inputs_of(node, 4))
    if left_zero and len(b.facts.shape(node.input[2])) == 1 and len(b.facts.shape(node.input[0])) > 1:
        left_zero = b("Unsqueeze", left_zero, axes=[1])  # One for each row.
    operands = (b("Sub", x, zero) if zero else x for x, zero in ((left, left_zero), (right, right_zero)))
    return [b("MatMul", *operands)]


def _reduced_axes(b: Builder, node: onnx.NodeProto) -> list[int]:
    given, rank = attributes_of(node), len(b.facts.shape(node.input[0]))
    axes = b.facts.constant(name).tolist() if (name := inputs_of(node, 2)[1]) else given.get("axes", [])
    require(rank and (axes or not given.get("noop_with_empty_axes")))
    return sorted({axis % rank for axis in axes} or range(rank))


def _terms(b: Builder, node: onnx.NodeProto) -> str:
    x = node.input[0]
    return b("Abs", x) if node.op_type == "ReduceL1" else b("Mul", x, x) if node.op_type == "ReduceSumSquare" else x


def _one_slice(b: Builder, x: str, axis: int, rank: int, value: str) -> str:
    """It goes before the others, so that an empty axis has a result too."""
    others = [int(other != axis) for other in range(rank)]
    return b("Expand", value, b("Add", b("Mul", b("Shape", x), others), [1 - one for one in others]))


def _integer_mean(b: Builder, x: str, count: str, total: Callable[[str, DType], str]) -> str:
    """The sum may wrap around where the mean fits. So quotients and remainders are summed apart, in 64 bits."""
    own = b.facts.dtype(x)
    wide = own if own == np.uint64 else np.dtype(np.int64)
    count = b.cast(b("Add", count, b.cast(b("Equal", count, 0), np.int64)), wide)  # An empty axis must not raise.

    def divided(value: str) -> tuple[str, str]:
        quotient = b("Div", value, count)
        return quotient, b("Sub", value, b("Mul", quotient, count))

    quotients, remainders = divided(x if own == wide else b.cast(x, wide))
    carry, rest = divided(total(remainders, wide))
    y = b("Add", total(quotients, wide), carry)
    if own.kind == "i":  # A rest of the other sign takes the mean towards zero.
        is_opposed = b("Less", b("Mul", b("Sign", y), rest), 0)
        y = b("Where", is_opposed, b("Sub", y, b("Sign", y)), y)
    return y if own == wide else b.cast(y, own)


def _reduced(b: Builder, node: onnx.NodeProto, along: Callable[[str, DType, int, int], str]) -> list[str]:
    """`along` reduces a tensor of a type and a rank along one axis, which it keeps."""
    x, axes = node.input[0], _reduced_axes(b, node)
    dtype, rank = b.facts.dtype(x), len(b.facts.shape(x))

    def total(y: str, dtype: DType) -> str:
        for axis in axes:
            y = along(y, dtype, rank, axis)
        return y

    if node.op_type == "ReduceMean":
        count = reduce(partial(b, "Mul"), [b("Gather", b("Shape", x), axis) for axis in axes])
        is_integer = dtype.kind in "iu"
        y = _integer_mean(b, x, count, total) if is_integer else b("Div", total(x, dtype), b.cast(count, dtype))
    else:
        y = total(_terms(b, node), dtype)
    return [y if attributes_of(node).get("keepdims", 1) else b("Squeeze", y, axes=axes)]


def sum_as_cumulative(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(STEPS.get(node.op_type.removeprefix("Reduce")) == "Add" and node.op_type.startswith("Reduce"))

    def along(y: str, dtype: DType, rank: int, axis: int) -> str:
        padded = b.joined(_one_slice(b, y, axis, rank, b.constant(0, dtype)), y, axis=axis)
        return b("Gather", b("CumSum", padded, axis), [-1], axis=axis)

    return _reduced(b, node, along)


def reduction_as_scan(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type.startswith("Reduce") and node.op_type.removeprefix("Reduce") in STEPS)
    require(b.facts.dtype(node.input[0]).kind in "iu")
    step = STEPS[node.op_type.removeprefix("Reduce")]

    def along(y: str, dtype: DType, rank: int, axis: int) -> str:
        neutral = {"Add": 0, "Mul": 1, "Greater": np.iinfo(dtype).min, "Less": np.iinfo(dtype).max}[step]
        inner, so_far, term = b.inner(), b.fresh("so_far"), b.fresh("term")
        result = inner(step, so_far, term)
        result = result if step in ("Add", "Mul") else inner("Where", result, so_far, term)
        code = helper.np_dtype_to_tensor_dtype(dtype)
        *inputs, output = (helper.make_tensor_value_info(name, code, None) for name in (so_far, term, result))
        body = helper.make_graph(inner.nodes, b.fresh("body"), inputs, [output])
        first = _one_slice(b, y, axis, rank, b.constant(neutral, dtype))
        start, terms = b("Squeeze", first, axes=[axis]), b.joined(first, y, axis=axis)
        return b(
            "Unsqueeze", b("Scan", start, terms, body=body, num_scan_inputs=1, scan_input_axes=[axis]), axes=[axis]
        )

    return _reduced(b, node, along)
