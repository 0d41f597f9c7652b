"""Fused products and activations against onnxruntime, both ways."""

from itertools import product

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, computed, verdict

CONV_ACTIVATIONS = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "LeakyRelu": [0.3],
    "Clip": [-1.0, 2.5],
    "HardSigmoid": [0.3, 0.4],
}
GEMM_ACTIVATIONS = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
    **{name: {"activation_alpha": 0.3} for name in ("LeakyRelu", "Elu", "ThresholdedRelu")},
    **{
        name: {"activation_alpha": 0.3, "activation_beta": 0.4}
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    },
    "Selu": {"activation_alpha": 1.5, "activation_gamma": 1.1},
}


@pytest.mark.parametrize(("activation", "parameters"), CONV_ACTIVATIONS.items())
def test_convolution_adds_its_fourth_input_before_the_activation(device, activation, parameters):
    inputs = [noise(2, 4, 6, 7), noise(6, 2, 3, 3, seed=1), noise(6, seed=2), noise(2, 6, 3, 7, seed=3)]
    settings = {"activation": activation, "group": 2, "pads": [1] * 4, "strides": [2, 1]}
    settings |= {"activation_params": parameters} if parameters else {}
    for count in (2, 4):
        assert_bound_holds(device, "com.microsoft.FusedConv", inputs[:count], **settings)


def test_a_long_convolution_may_round_at_the_size_of_the_sum_that_it_joins(device):
    inputs = [noise(1, 512, 5, 5), noise(8, 512, 3, 3, seed=1), None, noise(1, 8, 3, 3, seed=2) * 1e7]
    assert_bound_holds(device, "com.microsoft.FusedConv", inputs, activation="Relu")


@pytest.mark.parametrize(("activation", "parameters"), GEMM_ACTIVATIONS.items())
def test_gemm_with_each_activation(device, activation, parameters):
    settings = {"activation": activation, "alpha": 0.7, "beta": -2.0, "transB": 1, **parameters}
    for size in (1, 1e-4, 1e4):
        inputs = [noise(5, 64) * size, noise(7, 64, seed=1), noise(7, seed=2)]
        assert_bound_holds(device, "com.microsoft.FusedGemm", inputs, plant=size == 1, **settings)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_matrix_products_with_every_transposition(device, dtype):
    a, b = noise(3, 3, 3, 3, dtype=dtype), noise(3, 3, 3, 3, seed=1, dtype=dtype)
    for flags in product((0, 1), repeat=4):
        settings = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        assert_bound_holds(device, "com.microsoft.FusedMatMul", [a, b], alpha=0.3, **settings)
    assert_bound_holds(device, "com.microsoft.TransposeMatMul", [a[0, 0, 0], b], transA=1, transB=1)
    assert_bound_holds(device, "com.microsoft.TransposeMatMul", [a, b[0, 0, 0]], transB=1)


def test_onnxruntime_is_blamed_for_not_transposing_a_matrix_before_a_vector(device):
    a, b = noise(3, 4), noise(3, seed=1)
    np.testing.assert_allclose(computed(device, "com.microsoft.FusedMatMul", [a, b], transA=1)[0], a.T @ b, rtol=1e-5)
    assert verdict(device, "com.microsoft.FusedMatMul", [a, b], transA=1).status == "wrong"


@pytest.mark.parametrize(
    ("op", "biased"),
    [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 0), ("FastGelu", 1), ("QuickGelu", 0), ("ScaledSiLU", 0)],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_activations_at_every_magnitude(device, op, biased, dtype):
    for exponent in (-30, -6, -2, 0, 1, 2, 6, 30) if dtype == "float32" else (-4, 0, 1, 3):
        x, bias = ((noise(*shape) * 10.0**exponent).astype(dtype) for shape in ((1, 9, 67), (67,)))
        assert_bound_holds(device, f"com.microsoft.{op}", [x, -bias][: 1 + biased], plant=exponent == 0)


def test_gated_sum(device):
    assert_bound_holds(device, "com.microsoft.GatedAdd", [noise(2, 3, 8), noise(2, 3, 8, seed=1), noise(2, 3, 1)])


@pytest.mark.parametrize(("inner", "shape"), [(1, (2, 1, 1, 5)), (0, (1, 1, 4, 5))])
def test_bias_softmax_broadcasts_inwards_or_outwards(device, inner, shape):
    """onnxruntime has no kernel for it on a CPU."""
    x, bias = noise(2, 3, 4, 5), noise(*shape, seed=1)
    (y,) = computed(device, "com.microsoft.BiasSoftmax", [x, bias], axis=3, is_inner_broadcast=inner)
    np.testing.assert_allclose(y, softmax(x + bias, axis=-1), rtol=1e-5)


def test_gates_of_linear_attention(device):
    inputs = [noise(2, 3, 8) * 5, noise(8, seed=1), -abs(noise(8, seed=2)), noise(2, 3, 8, seed=3)]
    assert_bound_holds(device, "com.microsoft.LinearAttentionGate", inputs, outputs=2)
