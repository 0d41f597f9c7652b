"""Resize and Upsample against onnxruntime: ties, both readings of the scale, and the bound both ways."""

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.kernels import check_node
from tests.support.engine_alone import computed, status_with
from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, traced, verdict

few = hypothesis.settings(max_examples=20)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
FILTERS = [
    *({"nearest_mode": how} for how in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    *({"mode": mode, "antialias": antialias} for mode in ("linear", "cubic") for antialias in (0, 1)),
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]
filters, transformations = st.sampled_from(FILTERS), st.sampled_from(TRANSFORMATIONS)
scales = st.sampled_from([1, 2, 3, 0.5, 0.6, 1.5, 1 / 3, 0.7, 2.5])


@few
@given(filters, transformations, scales, scales, st.integers(4, 200), st.sampled_from(["float32", "float16"]))
def test_scales_over_generated_modes(device, how, transformation, down, across, width, dtype):
    inputs = [noise(1, 2, 7, width, dtype=dtype), None, np.float32([1, 1, down, across])]
    assert_bound_holds(device, "Resize", inputs, coordinate_transformation_mode=transformation, **how)


@few
@given(filters, transformations, st.integers(1, 20), st.integers(4, 90), st.sampled_from(["stretch", "not_smaller"]))
def test_sizes_over_generated_modes(device, how, transformation, height, width, policy):
    inputs = [noise(1, 2, 6, 35) * 1e6, None, None, np.int64([width, height])]
    settings = {"coordinate_transformation_mode": transformation, "keep_aspect_ratio_policy": policy, "axes": [3, 2]}
    assert_bound_holds(device, "Resize", inputs, **settings, **how)


@few
@given(filters, st.sampled_from([0, 0.1, -0.2, 0.4]), st.sampled_from([1, 0.7, 1.2]), st.integers(12, 30))
def test_crops_that_end_on_the_edge_or_beyond_it(device, how, start, end, width):
    inputs = [noise(1, 2, 6, 11), np.float32([0, 0, 0.4, start, 1, 1, 1, end]), None, np.int64([1, 2, 4, width])]
    assert_bound_holds(device, "Resize", inputs, **CROP, **how)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_versions_before_coordinate_transformations(device, mode):
    x, up = noise(1, 2, 5, 7), [1.0, 1.0, 2.0, 1.5]
    assert_bound_holds(device, "Resize", [x, np.float32([1, 1, 0.6, 2.5])], opset=10, mode=mode)
    assert_bound_holds(device, "Upsample", [x, np.float32(up)], opset=9, mode=mode)
    assert_bound_holds(device, "Upsample", [x], opset=7, mode=mode, scales=up)
    oldest = computed(
        device, "Upsample", [x], opset=1, mode=mode.replace("li", "bili"), height_scale=2, width_scale=1.5
    )
    np.testing.assert_array_equal(oldest, computed(device, "Upsample", [x], opset=7, mode=mode, scales=up))


def test_a_tie_that_float32_cannot_blur_has_one_right_answer():
    inputs, settings = [noise(1, 8), None, np.float32([1, 2])], {"coordinate_transformation_mode": "asymmetric"}
    (other,) = computed(CPU, "Resize", inputs, nearest_mode="round_prefer_ceil", **settings)
    assert status_with(*traced(CPU, "Resize", inputs, **settings), y0=other) == "wrong"


def test_a_tie_behind_an_inexact_scale_goes_either_way_and_no_further():
    inputs = [np.arange(14, dtype=np.float32)[None], None, None, np.int64([1, 3])]  # The middle point is at 6.5.
    node, trace = traced(CPU, "Resize", inputs)
    found = [status_with(node, trace, y0=np.float32([[2, middle, 11]])) for middle in (5, 6, 6.5, 7, 8)]
    assert found == ["wrong", "ok", "wrong", "ok", "wrong"]


def test_a_length_is_the_float32_product():
    assert_bound_holds(CPU, "Resize", [noise(1, 10), None, np.float32([1, 0.7])], mode="linear")


@pytest.mark.parametrize("antialias", [0, 1])
def test_a_scale_that_keeps_the_length_may_be_read_as_one(device, antialias):
    for down in (1.2, 0.4):
        inputs = [noise(1, 2, 4, 4), None, np.float32([1, 1, down, 1.2])]
        assert_bound_holds(device, "Resize", inputs, status="ambiguous", mode="linear", antialias=antialias)


def test_a_long_smooth_signal_is_still_held_tightly():
    x = np.sin(np.arange(400, dtype=np.float32) / 9).reshape(1, 1, -1)
    (long,) = computed(CPU, "Resize", [x, None, np.float32([1, 1, 300])], mode="linear")
    for signal, scale in ((x, 300), (long, 1 / 300)):
        assert_bound_holds(CPU, "Resize", [signal, None, np.float32([1, 1, scale])], mode="linear")


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_an_interpolated_integer_may_be_rounded_either_way(device, dtype):
    x = np.random.default_rng(0).integers(0, 200, (1, 2, 5, 6)).astype(dtype)
    node, trace = traced(device, "Resize", [x, None, np.float32([1, 1, 1.6, 2.5])], mode="linear")
    assert check_node(node, trace).status == "ok"
    assert status_with(node, trace, y0=trace.arrays["y0"] + 4) == "wrong"


def test_bytes_may_be_cut_off_between_the_axes_of_a_cubic(device):
    x = np.random.default_rng(0).choice(np.uint8([0, 255]), (1, 7, 9, 3))
    inputs = [x, None, np.float32([1, 2, 1.7, 1])]
    assert_bound_holds(device, "Resize", inputs, plant=False, mode="cubic", antialias=1)


def test_tensorflows_half_pixel_leaves_unscaled_axes_alone():
    inputs = [noise(2, 3, 5), np.float32([]), np.float32([1, 1, 2])]
    settings = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"}
    assert_bound_holds(CPU, "Resize", inputs, opset=11, **settings)


def test_nearest_keeps_every_bit_of_an_integer(device):
    (y,) = computed(device, "Resize", [np.int64([2**62 + 1, 3]), None, np.float32([2])])
    assert y.tolist() == [2**62 + 1, 2**62 + 1, 3, 3]


def test_an_infinity_spoils_only_its_neighbours(device):
    x = noise(1, 1, 6, 6)
    x[0, 0, 2, 2] = np.inf
    node, trace = traced(device, "Resize", [x, None, np.float32([1, 1, 1, 3])], mode="linear")
    assert check_node(node, trace).status == "ok"
    y = trace.arrays["y0"].copy()
    y[0, 0, 5, 17] = np.nan
    assert status_with(node, trace, y0=y) == "wrong"


@pytest.mark.parametrize("width", [5, 3])
def test_onnxruntime_is_blamed_for_not_cropping_an_axis_that_keeps_its_length(width):
    inputs = [noise(1, 1, 5, 5), np.float32([0, 0, 0.25, 0.25, 1, 1, 0.75, 0.75]), None, np.int64([1, 1, 5, width])]
    assert verdict(CPU, "Resize", inputs, mode="linear", **CROP).status == "wrong"


def test_onnxruntime_is_blamed_for_losing_negative_bytes_to_antialiasing():
    inputs = [np.full((1, 1, 4, 4), -50, np.int8), None, np.float32([1, 1, 0.5, 0.5])]
    assert "is 0 where -50 is right" in verdict(CPU, "Resize", inputs, mode="linear", antialias=1).reason
