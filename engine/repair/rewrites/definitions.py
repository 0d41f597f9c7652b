"""An operator as the simpler ones that define it."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from nodewise.engine.formats.onnx_functions import graphs_in, instantiate, nested_nodes, standard_function, subgraphs
from nodewise.engine.ir.graph import Node
from nodewise.engine.repair.editing import Builder, attributes_of
from nodewise.engine.repair.facts import require

ERF_IS_ONE = 6.0  # From here on, in float64.
QUADRATURE_POINTS = 48  # Gauss-Legendre with these integrates exp(-36 t^2) to the last digit of float64.
EXP_OF_NEGATIVES = ("Elu", "Selu", "Celu")  # Their bodies use the exponential only where it cannot overflow.


def _spliced(b: Builder, node: onnx.NodeProto, function: onnx.FunctionProto, call: onnx.NodeProto) -> list[str]:
    body = instantiate(function, call, call.input)
    names = {"": ""} | {formal.name: given for formal, given in zip(body.input, node.input, strict=False)}

    def renamed(name: str) -> str:
        return names[name] if name in names else names.setdefault(name, b.fresh(name))

    for inner in (graph for each in body.node for top in subgraphs(each.attribute) for graph in graphs_in(top)):
        for value in (*inner.input, *inner.output, *inner.initializer, *inner.value_info):
            value.name = renamed(value.name)
    for each in nested_nodes(body.node):
        each.name = b.fresh(each.name or each.op_type)
        each.input[:], each.output[:] = list(map(renamed, each.input)), list(map(renamed, each.output))
    b.nodes.extend(body.node)
    return [renamed(value.name) for value in body.output]


def function_body(b: Builder, node: onnx.NodeProto) -> list[str]:
    """A body may depend on the inputs' sizes. It is given a free one as unknown.

    One that takes the Exp of unshifted data is not used, since it overflows where a kernel does not.
    """
    require(not subgraphs(node.attribute) and not node.domain)
    types = [(b.facts.dtype(name), b.facts.shape(name)) if name else None for name in node.input]
    plain = Node(node.name, node.op_type, (*node.input,), (*node.output,), attributes_of(node), opset=b.facts.opset)
    found = standard_function(plain, types)  # type: ignore[arg-type]
    require(found)
    assert found
    shifted = {each.output[0] for each in found[0].node if each.op_type == "Sub"}
    overflows = any(each.op_type == "Exp" and each.input[0] not in shifted for each in found[0].node)
    require(not overflows or node.op_type in EXP_OF_NEGATIVES)
    return _spliced(b, node, *found)


def inlined_call(b: Builder, node: onnx.NodeProto) -> list[str]:
    """Of one of the model's own functions."""
    key, proto = (node.domain, node.op_type, node.overload), b.facts.proto
    functions = [function for function in proto.functions if (function.domain, function.name, function.overload) == key]
    require(functions and {e.domain for e in functions[0].opset_import} <= {e.domain for e in proto.opset_import})
    return _spliced(b, node, functions[0], node)


Number = Callable[[object], str]


def _erf(b: Builder, x: str, number: Number) -> str:
    """x / sqrt(pi) times the integral of exp(-x^2 t^2) from -1 to 1, whose two halves are alike."""
    points, weights = (part[QUADRATURE_POINTS // 2 :] for part in np.polynomial.legendre.leggauss(QUADRATURE_POINTS))
    x = b("Clip", x, number(-ERF_IS_ONE), number(ERF_IS_ONE))
    heights = b("Exp", b("Mul", b("Unsqueeze", b("Mul", x, x), axes=[-1]), number(-(points**2))))
    areas = b("Mul", heights, number(2 * weights / math.sqrt(math.pi)))
    return b("Mul", x, b("ReduceSum", areas, axes=[-1], keepdims=0))


def _angle(b: Builder, rough: str, sine: str, cosine: str) -> str:
    """One step from a float32 angle to that of (cosine, sine). It adds the tangent of the difference."""
    angle = b.cast(rough, np.float64)
    s, c = b("Sin", angle), b("Cos", angle)
    across, along = b("Sub", b("Mul", sine, c), b("Mul", cosine, s)), b("Add", b("Mul", cosine, c), b("Mul", sine, s))
    return b("Add", angle, b("Div", across, along))


def _atan(b: Builder, x: str, number: Number) -> str:
    x = b("Clip", x, number(-1e300), number(1e300))
    return _angle(b, b("Atan", b.cast(x, np.float32)), x, number(1))


def _other_leg(b: Builder, x: str, number: Number) -> str:
    return b("Sqrt", b("Mul", b("Sub", number(1), x), b("Add", number(1), x)))


def _acos(b: Builder, x: str, number: Number) -> str:
    half = _atan(b, b("Sqrt", b("Div", b("Sub", number(1), x), b("Add", number(1), x))), number)
    return b("Add", half, half)


def _cosh(b: Builder, x: str, number: Number) -> str:
    root = b("Exp", b("Mul", b("Abs", x), number(0.5)))  # exp(x) itself overflows before cosh(x) does.
    half = b("Mul", b("Mul", root, number(0.5)), root)
    return b("Add", half, b("Div", number(0.25), half))


def _log1p(b: Builder, x: str, number: Number) -> str:
    """Kahan's: the quotient makes up for the rounding of 1 + x."""
    total = b("Add", x, number(1))
    kept, log = b("Sub", total, number(1)), b("Log", total)
    corrected = b("Where", b("Less", x, number(1)), b("Mul", log, b("Div", x, kept)), log)
    return b("Where", b("Less", b("Abs", x), number(1e-15)), x, corrected)


def _atanh(b: Builder, x: str, number: Number) -> str:
    size = b("Abs", x)
    twice = _log1p(b, b("Div", b("Add", size, size), b("Sub", number(1), size)), number)
    return b("Mul", b("Mul", b("Sign", x), number(0.5)), twice)


def _asinh(b: Builder, x: str, number: Number) -> str:
    size = b("Abs", x)
    inverse = b("Div", number(1), size)
    beyond = b("Div", size, b("Add", inverse, b("Sqrt", b("Add", b("Mul", inverse, inverse), number(1)))))
    return b("Mul", b("Sign", x), _log1p(b, b("Add", size, beyond), number))


def _acosh(b: Builder, x: str, number: Number) -> str:
    above = b("Sub", x, number(1))
    return _log1p(b, b("Add", above, b("Mul", b("Sqrt", above), b("Sqrt", b("Add", x, number(1))))), number)


FORMULAS: dict[str, Callable[[Builder, str, Number], str]] = {
    "Erf": _erf,
    "Tan": lambda b, x, number: b("Div", b("Sin", x), b("Cos", x)),
    "Atan": _atan,
    "Asin": lambda b, x, number: _atan(b, b("Div", x, _other_leg(b, x, number)), number),
    "Acos": _acos,
    "Cosh": _cosh,
    "Sinh": lambda b, x, number: b("Mul", b("Tanh", x), _cosh(b, x, number)),
    "Atanh": _atanh,
    "Asinh": _asinh,
    "Acosh": _acosh,
}


def formula(b: Builder, node: onnx.NodeProto) -> list[str]:
    """For the functions that runtimes often lack in float64."""
    require(node.op_type in FORMULAS and b.facts.holds(node.input[0], np.float64))
    return [FORMULAS[node.op_type](b, node.input[0], lambda value: b.constant(value, np.float64))]


def _softplus(b: Builder, node: onnx.NodeProto, x: str, number: Number) -> str:
    return b("Add", b("Max", x, number(0)), _log1p(b, b("Exp", b("Neg", b("Abs", x))), number))


def _log_sum_exp(b: Builder, node: onnx.NodeProto, x: str, number: Number) -> str:
    axes, given = node.input[1:], attributes_of(node)

    def peak(**changes: int) -> str:
        largest = b("ReduceMax", x, *axes, **given | changes)
        return b("Where", b("Less", b("Abs", largest), number(np.inf)), largest, number(0))

    return b("Add", b("ReduceLogSum", b("Exp", b("Sub", x, peak(keepdims=1))), *axes, **given), peak())


STABLE_FORMS = {"Softplus": _softplus, "ReduceLogSumExp": _log_sum_exp}


def stable_form(b: Builder, node: onnx.NodeProto) -> list[str]:
    """In float64, and with no exponent above zero."""
    require(node.op_type in STABLE_FORMS)
    is_double = (dtype := b.facts.dtype(node.input[0])) == np.float64
    x = node.input[0] if is_double else b.cast(node.input[0], np.float64)
    y = STABLE_FORMS[node.op_type](b, node, x, lambda value: b.constant(value, np.float64))
    return [y if is_double else b.cast(y, dtype)]
