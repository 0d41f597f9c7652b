"""Comparisons and Boolean operators. All are exact."""

from engine.device import Array, ArrayModule
from engine.ops.registry import op

BINARY = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
}


def _register_binary(name: str, function: str) -> None:
    op(name, since=7, widen=False)(lambda xp, a, b: getattr(xp, function)(a, b))


for _name, _function in BINARY.items():
    _register_binary(_name, _function)


@op("Not")
def negation(xp: ArrayModule, x: Array) -> Array:
    return xp.logical_not(x)


@op("Where", since=9, widen=False)
def where(xp: ArrayModule, condition: Array, x: Array, y: Array) -> Array:
    return xp.where(condition, x, y)


@op("IsNaN", since=9, widen=False)
def is_nan(xp: ArrayModule, x: Array) -> Array:
    return xp.isnan(x)


@op("IsInf", since=10, widen=False)
def is_inf(xp: ArrayModule, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return xp.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))
