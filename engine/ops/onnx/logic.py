"""Comparisons, and Boolean and bitwise operators. All are exact."""

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Call, Latitude, Result, op

BINARY = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}


def _register_binary(name: str, function: str) -> None:
    op(name, since=7, widen=False)(lambda xp, a, b: getattr(xp, function)(a, b))


for _name, _function in BINARY.items():
    _register_binary(_name, _function)


@op("Not")
def negation(xp: ArrayModule, x: Array) -> Array:
    return xp.logical_not(x)


@op("BitwiseNot", since=18)
def bitwise_not(xp: ArrayModule, x: Array) -> Array:
    return ~x


@op("BitShift", since=11)
def bit_shift(xp: ArrayModule, x: Array, amount: Array, *, direction: str, call: Call) -> Result:
    bits = 8 * x.dtype.itemsize
    beyond = (amount < 0) | (amount >= bits)
    # A shift beyond the width leaves only the fill: the sign for a right shift, else zeros.
    held = xp.where(beyond, xp.full_like(amount, bits - 1), amount)
    if direction == "LEFT":
        y = xp.where(beyond, xp.zeros_like(x), x << held)
    elif direction == "RIGHT":
        y = xp.where(beyond, (x >> held) >> 1, x >> held)
    else:
        raise ValueError(f'there is no direction "{direction}"')
    reason = "Before opset 28, the specification does not define a shift by the type's width or more."
    return Result(y, latitude=lambda: Latitude(xp.broadcast_to(beyond & (call.node.opset < 28), y.shape), reason))


@op("Where", since=9, widen=False)
def where(xp: ArrayModule, condition: Array, x: Array, y: Array) -> Array:
    return xp.where(condition, x, y)


@op("IsNaN", since=9, widen=False)
def is_nan(xp: ArrayModule, x: Array) -> Array:
    return xp.isnan(x)


@op("IsInf", since=10, widen=False)
def is_inf(xp: ArrayModule, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return xp.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))
