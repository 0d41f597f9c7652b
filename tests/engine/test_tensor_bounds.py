"""The bounds of scans, contractions, transforms and losses both ways, and honest kernels on extreme values."""

import numpy as np
import pytest

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.runtimes.trace import Trace
from tests.support import conformance
from tests.support.models import noise
from tests.support.planting import judge_planted
from tests.support.single_node import assert_bound_holds, verdict

array = np.array
both_types = pytest.mark.parametrize("dtype", ["float32", "float16"])


def integers(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape)


@both_types
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_sums_and_products(device, dtype, exclusive, reverse):
    x = noise(3, 2000 if dtype == "float32" else 12, 2, dtype=dtype)
    for values in (x, abs(x), np.full_like(x, 0.1)):
        assert_bound_holds(device, "CumSum", [values, array(-2)], exclusive=exclusive, reverse=reverse)
    if dtype == "float32":
        assert_bound_holds(device, "CumProd", [1 + x / 50, array(1)], opset=26, exclusive=exclusive, reverse=reverse)


@both_types
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 64), (2, 3, 7, 64)]),
        ("...ij, ...jk", [(2, 4, 300), (1, 300, 3)]),
        ("ij,jk,kl->li", [(4, 200), (200, 150), (150, 3)]),
        ("aA,c->Aca", [(3, 2), (4,)]),
        ("iij->j", [(30, 30, 4)]),
    ],
)
def test_einsum(device, dtype, equation, shapes):
    operands = [noise(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    assert_bound_holds(device, "Einsum", operands, equation=equation)


@both_types
@pytest.mark.parametrize("length", [2, 5, 20, 63, 400, 1024])
def test_fourier_transforms(device, dtype, length):
    x = noise(2, length, 2, dtype=dtype)
    assert_bound_holds(device, "DFT", [x])
    assert_bound_holds(device, "DFT", [x], inverse=1)
    assert_bound_holds(device, "DFT", [x[..., :1], array(32)], onesided=1)
    assert_bound_holds(device, "DFT", [x[:, : length // 2 + 1]], inverse=1, onesided=1)
    assert_bound_holds(
        device, "STFT", [noise(2, 3 * length, 1, dtype=dtype), array(length // 2), noise(length, dtype=dtype)]
    )


@pytest.mark.parametrize("length", [63, 1000, 4096, 16000])
def test_regular_signals_raise_no_false_alarm(device, length):
    steps = np.arange(length)
    signals = np.stack([np.cos(steps * 0.7), np.cos(steps * np.pi), steps >= 0, steps == length - 1])
    assert verdict(device, "DFT", [signals[..., None].astype("float32")]).status == "ok"


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(device, op, periodic):
    for output_datatype in (1, 11):
        assert_bound_holds(device, op, [array(400)], periodic=periodic, output_datatype=output_datatype)
    assert verdict(device, op, [array(9)], periodic=periodic, output_datatype=6).status == "ok"


@pytest.mark.parametrize(("bands", "length", "lower"), [(8, 16, 0), (80, 400, 20), (128, 511, 125)])
def test_mel_filters(device, bands, length, lower):
    assert_bound_holds(
        device, "MelWeightMatrix", [*map(array, (bands, length, 16000)), *array([lower, 7600], "float32")]
    )


@pytest.mark.parametrize("size", [1, 3, 12])
def test_determinants(device, size):
    x = noise(9, size, size)
    x[0, -1] = x[0, 0]
    assert_bound_holds(device, "Det", [x])


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses(device, op, reduction):
    for weights in ([], [abs(noise(7, seed=1))]):
        scores, labels = -abs(noise(40, 7, 3)), integers(0, 7, 40, 3)
        assert_bound_holds(device, op, [scores, labels, *weights], reduction=reduction, ignore_index=2)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_reductions(device, reduction):
    x = noise(5, 6)
    assert_bound_holds(
        device, "ScatterElements", [x, integers(-5, 5, 30, 4), noise(30, 4, seed=1)], reduction=reduction
    )
    assert_bound_holds(device, "ScatterND", [x, integers(-5, 5, 30, 1), noise(30, 6, seed=1)], reduction=reduction)


@pytest.mark.parametrize(
    ("op", "opset", "attributes"),
    [
        ("Celu", 12, {"alpha": 3.0}),
        ("Celu", 12, {"alpha": -2.0}),
        ("Swish", 24, {"alpha": 1.7}),
        ("Shrink", 9, {"bias": 0.3, "lambd": 0.4}),
        ("ThresholdedRelu", 9, {"alpha": 0.3}),
        ("Affine", 9, {"alpha": 1.7, "beta": -0.3}),
        ("ScaledTanh", 9, {"alpha": 1.7, "beta": -0.3}),
        ("ParametricSoftplus", 9, {"alpha": 1.7, "beta": -0.3}),
        ("Scale", 9, {"scale": 0.3}),
        ("ImageScaler", 9, {"scale": 0.3, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", 9, {"border": [1, 2, 3, 0]}),
        ("Crop", 9, {"border": [1, 2, 0, 0], "scale": [3, 4]}),
        ("Hardmax", 11, {"axis": 2}),
    ],
)
def test_operators_with_attributes(device, op, opset, attributes):
    assert_bound_holds(device, op, [noise(2, 3, 8, 9)], opset=opset, **attributes)


@pytest.mark.parametrize("fmod", [0, 1])
def test_remainder_of_a_large_quotient(device, fmod):
    assert_bound_holds(device, "Mod", [noise(99) * 1e20, noise(99, seed=1)], opset=28, fmod=fmod)


@pytest.mark.parametrize("op", ["Adagrad", "Adam", "Momentum", "GroupedMatMul", "LogCumSumExp", "Expm1", "Log1p"])
def test_conformance_values_stand_in_where_onnxruntime_has_no_kernel(device, op):
    planted = []
    for name, case in conformance.cases().items():
        if [node.op_type for node in case.model.graph.node] == [op]:
            model, (inputs, outputs) = conformance.model_of(case.model), case.data_sets[0]
            arrays = conformance.sample_of(model, inputs) | dict(zip(model.graph.outputs, outputs, strict=True))
            trace, (node,) = Trace(device, arrays, {}), model.graph.nodes
            assert check_node(node, trace).status == "ok", name
            y = outputs[0]
            if y.dtype == np.float32 and np.isfinite(y).all() and (abs(y) > 1e-2).any():
                planted.append(judge_planted(node, trace, 1e-3).status)
    assert set(planted) == {"wrong"}


def extreme(kind, dtype, *shape):
    random, limits = np.random.default_rng(shape), np.finfo(dtype)
    x = random.standard_normal(shape)
    if kind == "every exponent":
        x = np.sign(x) * 2.0 ** random.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, shape)
    elif kind == "special":
        x = np.where(random.random(shape) < 0.2, random.choice([0.0, -0.0, np.inf, -np.inf, np.nan], shape), x)
    else:
        x = x * (float(limits.smallest_normal) if kind == "subnormal" else float(limits.max) / 6)
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kind", ["every exponent", "special", "subnormal", "huge"])
def test_extreme_values_raise_no_false_alarm(device, kind, dtype):
    x, rows = extreme(kind, dtype, 30, 6), array([1])
    reductions = ("Sum", "Mean", "L2", "SumSquare", "Prod", "LogSum", "LogSumExp", "Max")
    cases = [
        *((f"Reduce{name}", (x, rows), {}) for name in reductions),
        *((op, (x,), {}) for op in ("Softmax", "ArgMax", "Tanh", "Sigmoid")),
        ("Gelu", (x,), {"approximate": "tanh"}),
        ("Pow", (x, array(0.5, "float32")), {}),
        ("MatMul", (x, extreme(kind, dtype, 6, 4)), {}),
        ("Einsum", (x, x[::-1].copy()), {"equation": "ij,ij->i"}),
        ("CumSum", (x, array(1)), {}),
        ("DFT", (x[..., None],), {}),
        ("TopK", (x, array([3])), {"outputs": 2}),
    ]
    if dtype != "float16":
        cases.append(("ScatterND", (x[:4], integers(0, 4, 30, 1), x), {"reduction": "mul"}))
    for op, inputs, settings in cases:
        judgement = verdict(device, op, inputs, **settings)
        assert judgement.status in ("ok", "ambiguous"), (op, judgement.reason)
