"""Conversion rules for elementwise primitives."""

import numpy as np
from onnx import helper

from nodewise.engine.cntk.convert.builder import FLOAT64, Region, Value, rule
from nodewise.engine.cntk.ops.elementwise import LOG_BELOW_LIMIT, LOG_LIMIT, USER_FUNCTION
from nodewise.engine.errors import Unsupported

SAME_NAME = "Abs Floor Exp Tanh Sigmoid Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Atanh".split()  # noqa: SIM905
UNARY = {"Negate": "Neg", "ReLU": "Relu", "ELU": "Elu", "StableSigmoid": "Sigmoid"} | {op: op for op in SAME_NAME}
ONLY_FLOAT32 = ("Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Atanh")
BINARY = {"Plus": "Add", "Minus": "Sub", "ElementTimes": "Mul", "Pow": "Pow"}
COMPARISONS = {
    "Equal": "Equal",
    "NotEqual": "Equal",
    "Less": "Less",
    "LessEqual": "LessOrEqual",
    "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
}


@rule("Block", "Dropout", "NoOp", "Pass", "StopGradient", "LabelsToGraph")
def unchanged(region: Region, x: Value) -> Value:
    return x


@rule("Assign")
def assign(region: Region, parameter: Value, value: Value) -> Value:
    region.costs.append("the value is passed on, but an ONNX model cannot keep it in the parameter for later runs")
    return region.reshape(value, parameter.shape)


@rule("UserFunction")
def user_function(region: Region, *operands: Value, title: str) -> Value:
    raise Unsupported(USER_FUNCTION.format(title))


@rule("Cast")
def cast(region: Region, x: Value, *, newDataType: int) -> Value:
    assert region.source.result_type is not None
    return region.cast(x, region.source.result_type)


@rule(*UNARY)
def unary(region: Region, x: Value) -> Value:
    op = UNARY[region.source.op]
    if op == "Elu" and x.dtype == FLOAT64:  # onnxruntime has none in float64.
        zero, one = (region.constant(value, x.dtype) for value in (0, 1))
        below = region.emit("Sub", region.emit("Exp", region.emit("Min", x, zero)), one)
        return x.become(region.emit("Add", region.emit("Relu", x), below))
    operand = region.narrowed(x, op) if op in ONLY_FLOAT32 else x
    return region.cast(operand.become(region.emit(op, operand)), x.dtype)


@rule("Log")
def log(region: Region, x: Value) -> Value:
    limit = region.constant(max(LOG_LIMIT, float(np.finfo(x.dtype).smallest_subnormal)), x.dtype)
    below = region.emit("Less", x, limit)
    return x.become(region.emit("Where", below, region.constant(LOG_BELOW_LIMIT, x.dtype), region.emit("Log", x)))


@rule("Sqrt")
def sqrt(region: Region, x: Value) -> Value:
    return x.become(region.emit("Sqrt", region.emit("Relu", x)))


@rule("Reciprocal")
def reciprocal(region: Region, x: Value) -> Value:
    zero = region.constant(0, x.dtype)
    return x.become(region.emit("Where", region.emit("Equal", x, zero), zero, region.emit("Reciprocal", x)))


@rule("StraightThrough")
def straight_through(region: Region, x: Value) -> Value:
    zero, low, high = (region.constant(value, x.dtype) for value in (0, -1, 1))
    return x.become(region.emit("Where", region.emit("LessOrEqual", x, zero), low, high))


@rule(*BINARY)
def binary(region: Region, a: Value, b: Value) -> Value:
    operands, y = region.align(a, b)
    return y.become(region.emit(BINARY[region.source.op], *operands))


@rule(*COMPARISONS)
def compare(region: Region, a: Value, b: Value) -> Value:
    operands, y = region.align(a, b)
    holds = region.emit(COMPARISONS[region.source.op], *operands)
    if region.source.op == "NotEqual":
        holds = region.emit("Not", holds)
    return y.become(region.emit("Cast", holds, to=helper.np_dtype_to_tensor_dtype(y.dtype)))


@rule("LogPlus")
def log_plus(region: Region, a: Value, b: Value) -> Value:
    operands, y = region.align(a, b)
    larger = region.emit("Max", *operands)
    gap = region.emit("Sub", region.emit("Min", *operands), larger)
    # Two equal infinities are no distance apart, though their difference is NaN.
    gap = region.emit("Where", region.emit("Equal", *operands), region.constant(0, y.dtype), gap)
    ratio = region.emit("Add", region.emit("Exp", gap), region.constant(1, y.dtype))
    return y.become(region.emit("Add", larger, region.emit("Log", ratio)))


@rule("Clip")
def clip(region: Region, x: Value, low: Value, high: Value) -> Value:
    # ONNX's Clip takes only scalar limits, and lets the upper one win where they cross.
    (data, floor, ceiling), y = region.align(x, low, high)
    return y.become(region.emit("Where", region.emit("Less", data, floor), floor, region.emit("Min", data, ceiling)))


@rule("Select")
def select(region: Region, flag: Value, a: Value, b: Value) -> Value:
    (test, chosen, otherwise), y = region.align(flag, a, b)
    return y.become(region.emit("Where", region.emit("Equal", test, region.constant(0, flag.dtype)), otherwise, chosen))
