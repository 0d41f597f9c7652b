"""Each bound both ways: onnxruntime's honest rounding passes, and a small planted error does not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.compare.comparison import compare_result
from nodewise.engine.compare.statistics import excess_of
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import walk
from nodewise.engine.ir.precision import precision_of
from nodewise.engine.ops.registry import OPERATORS, tensor_of
from tests.support import conformance
from tests.support.models import model_of, noise, parse
from tests.support.planting import judge_planted, trace_of

TYPES = {"float32": "float", "float16": "float16", "float64": "double"}
ANY, POSITIVE, UNIT = (
    (lambda x: x),
    (lambda x: abs(x) + x.dtype.type(1e-3)),
    (lambda x: np.tanh(x) * x.dtype.type(0.99)),
)
UNARY = {
    **dict.fromkeys(["Sin", "Cos", "Atan", "Asinh", "Erf", "Tanh", "Sigmoid", "Softplus", "Elu", "Selu", "Gelu"], ANY),
    **dict.fromkeys(["Exp", "Sinh", "Cosh", "Tan", "HardSigmoid", "HardSwish", "LeakyRelu", "Reciprocal"], ANY),
    **dict.fromkeys(
        ["Softmax", "LogSoftmax", "ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"], ANY
    ),
    **dict.fromkeys(["ReduceLogSumExp", "GlobalAveragePool", "Softsign", "Mish", "Shrink"], ANY),
    **dict.fromkeys(["Log", "Sqrt", "ReduceLogSum"], POSITIVE),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], UNIT),
}
seeds = st.integers(0, 2**16)


def judge(device, body, plant=True, opset=20, **inputs):
    declared = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape) or ''} {name}" for name, x in inputs.items())
    proto = parse(f"({declared}) => (float y) {{ y = {body} }}", opset)
    proto.graph.output[0].ClearField("type")
    model = model_of(proto)
    trace, (node,) = trace_of(model, inputs, device), model.graph.nodes
    honest = check_node(node, trace)
    assert honest.status in ("ok", "ambiguous"), honest.reason
    if plant:
        share = 2e-2 if any(x.dtype == np.float16 for x in inputs.values()) else 1e-3
        assert judge_planted(node, trace, share).status == "wrong"


@pytest.mark.parametrize("op", UNARY)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_unary_bounds_hold_at_every_magnitude(device, op, dtype):
    exponents = range(-30, 31, 2) if dtype == "float32" else range(-4, 5)
    for exponent in exponents:
        x = UNARY[op]((noise(1, 3, 67, seed=abs(exponent)) * 10.0**exponent).astype(dtype))
        judge(device, f"{op} (x)", plant=exponent == 0 and (dtype == "float32" or op != "Tan"), x=x)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "PRelu"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_binary_bounds_hold_at_every_magnitude(device, op, dtype):
    for exponent in (-30, -8, 0, 1, 8, 30) if dtype == "float32" else (-4, 0, 1, 4):
        a, b = (noise(4, 129, seed=1) * 10.0**exponent).astype(dtype), noise(4, 129, seed=2, dtype=dtype)
        judge(device, f"{op} (a, b)", plant=exponent == 0, a=abs(a) if op == "Pow" else a, b=b)


@pytest.mark.parametrize("length", [1, 7, 300, 5000, 200_000])
@pytest.mark.parametrize("values", ["mixed", "positive", "constant"])
def test_long_sums_raise_no_false_alarm(device, length, values):
    make = {"mixed": ANY, "positive": abs, "constant": lambda x: np.full_like(x, 0.1)}[values]
    a, b = make(noise(2, length, seed=1)), make(noise(length, 3, seed=2))
    judge(device, "MatMul (a, b)", plant=length <= 5000, a=a, b=b)
    judge(device, "ReduceSum <axes = [0]> (b)", plant=length <= 300, opset=11, b=b)
    judge(device, "ReduceMean <axes = [1]> (a)", plant=length <= 300, opset=11, a=a)


@pytest.mark.parametrize("dtype", list(TYPES))
def test_products_and_normalisation_in_each_type(device, dtype):
    a, b, c = noise(5, 64, dtype=dtype), noise(7, 64, seed=1, dtype=dtype), noise(7, seed=2, dtype=dtype)
    judge(device, "Gemm <alpha = 0.7, beta = -2.0, transB = 1> (a, b, c)", a=a, b=b, c=c)
    judge(device, "MatMul (v, m)", v=c, m=b)
    judge(device, "BatchNormalization (x, s, b, m, v)", x=b[None] + 5, s=c, b=-c, m=c + 5, v=abs(c) + 1)


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))
    per_axis = lambda low, high: draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))  # noqa: E731
    kernel = per_axis(1, 3)
    pads = [draw(st.integers(0, k - 1)) for k in kernel * 2]
    return per_axis(5, 8), kernel, f"kernel_shape = {kernel}, strides = {per_axis(1, 3)}, pads = {pads}", per_axis(1, 2)


@given(windows(), st.integers(1, 2), seeds)
def test_convolutions_over_generated_geometry(device, window, groups, seed):
    sizes, kernel, attributes, dilations = window
    x, b = noise(2, 2 * groups, *sizes, seed=seed), noise(3 * groups)
    attributes += f", dilations = {dilations}, group = {groups}"
    judge(device, f"Conv <{attributes}> (x, w, b)", x=x, w=noise(3 * groups, 2, *kernel, seed=1), b=b)
    judge(device, f"ConvTranspose <{attributes}> (x, w, b)", x=x, w=noise(2 * groups, 3, *kernel, seed=1), b=b)


@given(windows(), st.integers(0, 1), st.integers(0, 1), seeds)
def test_pooling_over_generated_geometry(device, window, ceil, include, seed):
    sizes, _, attributes, dilations = window
    x, attributes = noise(2, 2, *sizes, seed=seed), f"{attributes}, dilations = {dilations}, ceil_mode = {ceil}"
    judge(device, f"MaxPool <{attributes}> (x)", x=x)
    judge(device, f"AveragePool <{attributes}, count_include_pad = {include}> (x)", x=x)


def test_every_bound_and_latitude_is_computed_on_the_device(device):
    """A run never asks for these, so the conformance test alone would leave them untried on CuPy."""
    tried = set()

    def step(node, inputs):
        results = evaluate(device, node, inputs)
        for result in results:
            assert all(latitude.where.dtype == bool for latitude in result.latitudes())
            rounded = device.upload(device.download(tensor_of(result)))
            assert not compare_result(device.xp, rounded.data, result).failed or result.bound is None, node.op
        tried.add(node.op)
        return [tensor_of(result) for result in results]

    for name, case in conformance.cases().items():
        if "expanded" not in name:
            try:
                model = conformance.model_of(case.model)
                list(walk(device, model.graph, conformance.sample_of(model, case.data_sets[0][0]), step))
            except Unsupported:
                continue
    with_cases = {
        case.model.graph.node[0].op_type for case in conformance.cases().values() if len(case.model.graph.node) == 1
    }
    assert {name for _, name in OPERATORS} & with_cases <= tried


@pytest.mark.parametrize("pattern", [[0.0], [0.1], [0.1, -0.1], [0.3, -0.1, -0.2], [0.1] * 8 + [-0.1] * 8])
@pytest.mark.parametrize(("shape", "axes"), [((1, 192_000), [1]), ((96_000, 2), [0]), ((400, 2, 240), [0, 2])])
def test_a_long_sum_is_held_to_its_partial_sums_in_any_order_that_a_kernel_takes(device, pattern, shape, axes):
    x = np.resize(np.float32(pattern), shape) + noise(*shape) * np.float32(1e-3 if any(pattern) else 1)
    judge(device, f"ReduceSum <axes = {axes}> (x)", plant=False, opset=11, x=x)


def test_the_mean_of_much_noise_cannot_be_off_by_half(device):
    model = model_of(parse("(float[200000] x) => (float[1] y) { y = ReduceMean (x) }"))
    trace = trace_of(model, {"x": noise(200_000, seed=3) + np.float32(0.002)}, device)
    assert judge_planted(model.graph.nodes[0], trace, 0.5).status == "wrong"


def test_a_mask_of_booleans_is_compared_with_one_of_floats():
    got, want, float32 = np.array([True, False]), np.array([0.0, -np.inf]), precision_of(np.dtype(np.float32))
    assert excess_of(np, got, want, np.full(2, 1e-7), overflow=float32).off == 2
