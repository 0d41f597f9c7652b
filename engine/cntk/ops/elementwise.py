"""CNTK's elementwise primitives. Several are total where the mathematical function is not."""

from nodewise.engine.cntk.ops.operands import aligned, primitive
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import LIBRARY, QUOTIENT, rounded, scaled
from nodewise.engine.ops.registry import Call, Result

# Below this CNTK's Log gives a constant, which is near the logarithm of the limit.
LOG_LIMIT, LOG_BELOW_LIMIT = 1e-37, -85.1
USER_FUNCTION = 'It is the user-defined function "{}", whose code is not in the file and is never run.'
COMPARISONS = {
    "Equal": "equal",
    "NotEqual": "not_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
}


@primitive("Block", "Dropout", "NoOp", "Pass", "StopGradient", widen=False)
def unchanged(xp: ArrayModule, x: Array) -> Array:
    return x


@primitive("Assign", widen=False)
def assign(xp: ArrayModule, parameter: Array, value: Array) -> Array:
    """CNTK also stores the value in the parameter for later runs. Here every run starts from the file."""
    return value.reshape(parameter.shape)


@primitive("UserFunction")
def user_function(xp: ArrayModule, *operands: Array, title: str) -> Array:
    raise Unsupported(USER_FUNCTION.format(title))


@primitive("Cast")
def cast(xp: ArrayModule, x: Array, *, newDataType: int, call: Call) -> Result:
    return Result(x if call.ideal else x.astype(call.node.result_type), lambda p: p.unit * abs(x))


@primitive("ReLU", widen=False)
def relu(xp: ArrayModule, x: Array) -> Array:
    return xp.maximum(x, 0)


@primitive("Sigmoid", "StableSigmoid")
def sigmoid(xp: ArrayModule, x: Array) -> Result:
    return kernels.sigmoid(xp, x)


@primitive("ELU")
def elu(xp: ArrayModule, x: Array) -> Result:
    return kernels.elu(xp, x)


@primitive("Log")
def log(xp: ArrayModule, x: Array) -> Result:
    return rounded(xp.where(x < LOG_LIMIT, LOG_BELOW_LIMIT, xp.log(x)), LIBRARY)


@primitive("Sqrt")
def sqrt(xp: ArrayModule, x: Array) -> Result:
    return rounded(xp.sqrt(xp.maximum(x, 0.0)), QUOTIENT)


@primitive("Reciprocal")
def reciprocal(xp: ArrayModule, x: Array) -> Result:
    return rounded(xp.where(x == 0, 0.0, 1 / x), QUOTIENT)


@primitive("StraightThrough")
def straight_through(xp: ArrayModule, x: Array) -> Array:
    return xp.where(x <= 0, -1.0, 1.0)


@primitive("Plus")
def plus(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    return rounded(xp.add(*aligned(call, a, b)))


@primitive("Minus")
def minus(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    return rounded(xp.subtract(*aligned(call, a, b)))


@primitive("ElementTimes")
def element_times(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    return rounded(xp.multiply(*aligned(call, a, b)))


@primitive("Pow")
def power(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    return kernels.power(xp, *aligned(call, a, b))


@primitive("LogPlus")
def log_plus(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Result:
    y = xp.logaddexp(*aligned(call, a, b))
    return scaled(y, lambda: abs(y) + 1, LIBRARY)  # The larger operand plus a logarithm in (0, 1), which can cancel.


@primitive("Clip", widen=False)
def clip(xp: ArrayModule, x: Array, low: Array, high: Array, *, call: Call) -> Array:
    x, low, high = aligned(call, x, low, high)
    return xp.where(x < low, low, xp.where(x > high, high, x))


@primitive("Select", widen=False)
def select(xp: ArrayModule, flag: Array, a: Array, b: Array, *, call: Call) -> Array:
    flag, a, b = aligned(call, flag, a, b)
    return xp.where(flag != 0, a, b)


def _register_comparison(name: str, function: str) -> None:
    @primitive(name, widen=False)
    def compare(xp: ArrayModule, a: Array, b: Array, *, call: Call) -> Array:
        return getattr(xp, function)(*aligned(call, a, b)).astype(a.dtype)


for _name, _function in COMPARISONS.items():
    _register_comparison(_name, _function)
for _name, _function in {"Negate": "negative", "Abs": "abs", "Floor": "floor"}.items():
    primitive(_name, widen=False)(kernels.exact_function(_function))
for _name in ("Exp", "Tanh", "Sin", "Cos", "Tan", "Sinh", "Cosh"):
    primitive(_name)(kernels.library_function(_name.lower()))
for _name in ("Asin", "Acos", "Atan", "Asinh", "Atanh"):
    primitive(_name)(kernels.library_function(f"arc{_name[1:]}"))
