"""Normalisations against onnxruntime: honest ways of taking the variance pass, and a small error does not."""

import numpy as np
import pytest

from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, computed

# The operator, the lengths of its further inputs (0 for the last axis), and its settings.
NORMS = [
    ("LayerNormalization", [0, 0], {"outputs": 3}),
    ("LayerNormalization", [0], {"opset": 14, "epsilon": 1e-12}),
    ("RMSNormalization", [0], {"opset": 23}),
    ("SimplifiedLayerNormalization", [0], {"opset": 14, "outputs": 2}),
    ("InstanceNormalization", [4, 4], {}),
    ("GroupNormalization", [4, 4], {"num_groups": 2}),
    ("GroupNormalization", [2, 2], {"num_groups": 2, "opset": 18}),
    ("LpNormalization", [], {}),
    ("LpNormalization", [], {"p": 1, "axis": 1}),
    ("MeanVarianceNormalization", [], {"axes": [1, 3]}),
    ("MeanVarianceNormalization", [], {"opset": 8}),
    ("MeanVarianceNormalization", [], {"opset": 8, "across_channels": 1, "normalize_variance": 0}),
    ("BatchNormalization", [4] * 4, {"training_mode": 1, "outputs": 3, "momentum": 0.7}),
    ("BatchNormalization", [4] * 4, {"opset": 9, "outputs": 5, "status": "ambiguous"}),
]
# Length, spread and mean: far from zero, constant, all zero, and with squares that underflow or overflow.
HARD_ROWS = [(768, 1, 60), (16, 1, 3000), (768, 0, 1000.1), (9, 0, 0), (9, 1e-4, 0), (9, 300, 0), (1, 1, 0)]
EXTREME_ROWS = [(9, 1e25, 0), (9, 1e-21, 0), (9, 1e-25, 0), (5000, 1, 1)]


@pytest.mark.parametrize(("op", "lengths", "settings"), NORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_normalisation_bounds_hold_both_ways(device, op, lengths, settings, dtype):
    rows = [(300, 1, 0.3), *HARD_ROWS, *(EXTREME_ROWS if dtype == "float32" else [])]
    for index, (length, spread, mean) in enumerate(rows if device.xp is np else rows[:1]):
        x = (noise(2, 4, 1, length, seed=index) * spread + mean).astype(dtype)
        parameters = [noise(size or length, seed=seed, dtype=dtype) for seed, size in enumerate(lengths)]
        assert_bound_holds(device, op, [x, *parameters], plant=index == 0, **settings)


def test_layer_normalisation_spans_every_axis_from_the_one_named(device):
    inputs = [noise(2, 3, 4, 5), noise(3, 1, 5, seed=1), noise(5, seed=2)]
    assert_bound_holds(device, "LayerNormalization", inputs, axis=1, outputs=3)


def test_float64_may_be_normalised_in_the_float32_that_the_stash_type_names(device):
    x, scale = noise(2, 4, 9, dtype="float64"), noise(4, seed=1, dtype="float64")
    assert_bound_holds(device, "GroupNormalization", [x, scale, scale], num_groups=2)


def test_an_error_is_caught_in_the_long_rows_of_an_image(device):
    assert_bound_holds(device, "InstanceNormalization", [noise(1, 2, 128, 128), noise(2), noise(2, seed=1)])


@pytest.mark.parametrize(("opset", "old"), [(1, {"consumed_inputs": [0, 0, 0, 1, 1]}), (6, {})])
def test_the_oldest_batch_normalisations_use_the_stored_statistics(device, opset, old):
    inputs = [np.float32(values) for values in ([[[3], [7]]], [2, 1], [1, 0], [1, 4], [4, 9])]
    (y,) = computed(device, "BatchNormalization", inputs, opset=opset, is_test=1, epsilon=0.0, **old)
    assert y.tolist() == [[[3], [1]]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("skip_shape", [(2, 3, 384), (1, 3, 384), (3, 384)])
def test_skip_normalisations(device, dtype, skip_shape):
    skip = noise(*skip_shape, seed=4, dtype=dtype)
    gamma, beta, bias = (noise(384, seed=seed, dtype=dtype) for seed in (1, 2, 3))
    for mean in (0, 60, 3000):
        given = [noise(2, 3, 384, dtype=dtype) + mean, skip, gamma]
        for op, rest in (("SkipLayerNormalization", [beta, bias]), ("SkipSimplifiedLayerNormalization", [bias])):
            assert_bound_holds(device, f"com.microsoft.{op}", given, plant=not mean)
            assert_bound_holds(device, f"com.microsoft.{op}", given + rest, plant=not mean, outputs=4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_embeddings_with_and_without_their_optional_inputs(device, dtype):
    ids, mask = np.int32([[1, 6, 2, 0], [3, 3, 5, 4]]), np.int32([[1, 1, 1, 0], [1, 0, 0, 0]])
    words, positions, segments = (noise(rows, 48, seed=rows, dtype=dtype) for rows in (7, 5, 2))
    norm, op = [noise(48, dtype=dtype), noise(48, seed=1, dtype=dtype)], "com.microsoft.EmbedLayerNormalization"
    assert_bound_holds(device, op, [ids, None, words, positions, None, *norm], outputs=2)
    for position_ids in (None, ids % 5, ids[:1] % 5):
        assert_bound_holds(device, op, [ids, ids % 2, words, positions, segments, *norm, mask, position_ids], outputs=3)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_normalisation_of_each_head(device, activation):
    inputs = [noise(2, 3, 32), noise(8, seed=1), noise(2, 3, 32, seed=2)]
    assert_bound_holds(device, "com.microsoft.GatedRMSNorm", inputs, activation=activation)


@pytest.mark.parametrize("scale", [None, noise(8), noise(24), noise(3, 8)])
def test_each_branch_is_normalised_by_itself(device, scale):
    assert_bound_holds(device, "com.microsoft.BranchwiseRMSNorm", [noise(2, 3, 8, seed=1), scale])
    assert_bound_holds(device, "com.microsoft.BranchwiseRMSNorm", [noise(2, 24, seed=1), scale], num_branches=3)
