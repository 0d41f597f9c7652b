"""Operators that read an image at computed points, against onnxruntime and with their bounds tried both ways."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodewise.engine.arrays.device import CPU
from nodewise.engine.errors import Unsupported
from tests.support.engine_alone import computed, status_with
from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, traced

types, flags, seeds = st.sampled_from(["float32", "float16"]), st.integers(0, 1), st.integers(0, 2**16)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("align", "dtype"), [(0, "float32"), (1, "float32"), (0, "float16")])
def test_grid_sample_on_ties_and_far_outside(device, mode, padding, align, dtype):
    for sizes in [(6, 45), (1, 5)] + [(3, 4, 5)] * (mode != "cubic"):
        grid = noise(2, *[6] * len(sizes), len(sizes), seed=1) * 1.5
        grid[0] = np.round(grid[0], 1)
        inputs = [noise(2, 3, *sizes, dtype=dtype), grid.astype(dtype)]
        assert_bound_holds(device, "GridSample", inputs, mode=mode, padding_mode=padding, align_corners=align)


def test_an_exact_tie_goes_to_the_even_cell():
    inputs = [np.float32([[[[10, 11, 12, 13]]]]), np.float32([[[[0, 0]]]])]
    node, trace = traced(CPU, "GridSample", inputs, opset=16, mode="nearest")
    assert [status_with(node, trace, y0=np.full((1, 1, 1, 1), y, "f")) for y in (11, 12)] == ["wrong", "ok"]


def test_non_finite_points_and_cells_raise_no_alarm(device):
    x, grid = noise(1, 2, 8, 8), noise(1, 5, 5, 2, seed=1) / 2
    x[0, 0, 3, 3], grid[0, 0, 0] = np.inf, (np.nan, 0)
    assert_bound_holds(device, "GridSample", [x, grid], plant=False, status="ambiguous")


@given(st.lists(st.integers(2, 30), min_size=2, max_size=3), flags, types)
def test_affine_grid(device, sizes, align, dtype):
    theta = noise(2, len(sizes), len(sizes) + 1, dtype=dtype)
    assert_bound_holds(device, "AffineGrid", [theta, np.int64([2, 1, *sizes])], align_corners=align)


def test_a_lone_cell_may_lie_at_either_corner(device):
    inputs = [noise(1, 2, 3), np.int64([1, 1, 1, 4])]
    assert_bound_holds(device, "AffineGrid", inputs, status="ambiguous", align_corners=1)


@given(st.integers(1, 2), st.sampled_from([1, 2, 4]), flags, types, seeds)
@settings(max_examples=8)
def test_deformable_convolution(device, group, offset_group, masked, dtype, seed):
    shapes = [(2, 4, 7, 6), (6, 4 // group, 3, 2), (2, offset_group * 12, 3, 6), (6,), (2, offset_group * 6, 3, 6)]
    inputs = [noise(*shape, seed=seed + index, dtype=dtype) for index, shape in enumerate(shapes[: 4 + masked])]
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2], "group": group}
    assert_bound_holds(device, "DeformConv", inputs, opset=22, offset_group=offset_group, **window)


def test_deformable_convolution_in_three_dimensions_with_whole_offsets(device):
    x, w = noise(1, 2, 4, 5, 6), noise(3, 2, 2, 2, 2, seed=1)
    offsets = np.zeros((1, 8, 3, 3, 4, 5), "f")
    offsets[:, :, 1] = 1
    (y,) = computed(device, "DeformConv", [x, w, offsets.reshape(1, 24, 3, 4, 5)])
    (want,) = computed(device, "Conv", [x[:, :, :, 1:], w], pads=[0, 0, 0, 0, 1, 0])
    np.testing.assert_allclose(y, want, atol=1e-6)


def regions(seed, scale, dtype="float32"):
    """Boxes on a 20 by 24 image. Half reach over its edges, and half have whole corners and so meet ties."""
    random = np.random.default_rng(seed)
    start = random.uniform(-3, 18, (8, 2))
    boxes = np.concatenate([start, start + random.uniform(0, 15, (8, 2))], axis=1) / scale
    boxes[::2] = np.round(boxes[::2].clip(0, 19 / scale))
    return noise(2, 3, 20, 24, dtype=dtype), boxes.astype(dtype), random.integers(0, 2, 8)


@given(
    st.sampled_from([10, 16]),
    st.sampled_from(["avg", "max"]),
    st.sampled_from([0, 2]),
    st.sampled_from([1.0, 0.3]),
    types,
    seeds,
)
@settings(max_examples=12)
def test_roi_align(device, opset, mode, ratio, scale, dtype, seed):
    attributes = {"output_height": 3, "output_width": 2, "sampling_ratio": ratio, "spatial_scale": scale, "mode": mode}
    status = "ok" if mode == "avg" else "ambiguous"
    assert_bound_holds(device, "RoiAlign", regions(seed, scale, dtype), opset=opset, status=status, **attributes)


@pytest.mark.parametrize("scale", [1.0, 0.1, 0.3, 0.7])
def test_a_sample_on_the_brink_of_the_image_may_fall_off(device, scale):
    centres, reaches = np.meshgrid([-0.5, 6.5], np.arange(1, 40) / 7)
    boxes = np.stack([centres - reaches] * 2 + [centres + reaches] * 2, axis=-1).reshape(-1, 4) / scale
    inputs = [noise(1, 2, 6, 6), boxes.astype("f"), np.zeros(len(boxes), np.int64)]
    assert_bound_holds(device, "RoiAlign", inputs, plant=False, opset=16, sampling_ratio=1, spatial_scale=scale)


def test_roi_align_may_take_the_largest_interpolated_sample(device):
    inputs = [np.float32([[[[1, 2], [3, 4]]]]), np.float32([[0.5, 0.5, 1.5, 1.5]]), np.int64([0])]
    node, trace = traced(device, "RoiAlign", inputs, opset=16, mode="max")
    found = [status_with(node, trace, y0=np.full((1, 1, 1, 1), y, "f")) for y in (1, 2.5, 2, 4)]
    assert found == ["ambiguous", "ambiguous", "wrong", "wrong"]


def test_a_bin_of_a_whole_length_may_take_either_count_of_samples(device):
    inputs = [noise(1, 2, 9, 9), np.float32([[0, 0, 20, 20]]), np.int64([0])]  # 20 by float32's 0.1 is just over 2.
    node, trace = traced(device, "RoiAlign", inputs, opset=16, spatial_scale=0.1)
    attributes = {"spatial_scale": float(np.float32(0.1))}
    results = [computed(CPU, "RoiAlign", inputs, sampling_ratio=count, **attributes)[0] for count in (2, 3, 4)]
    assert [status_with(node, trace, y0=y) for y in results] == ["ok", "ok", "wrong"]


@given(st.sampled_from([1.0, 0.25, 0.3]), st.integers(1, 7), seeds)
@settings(max_examples=15)
def test_max_roi_pool(device, scale, bins, seed):
    x, boxes, images = regions(seed, scale)
    rois = np.column_stack([images, boxes]).astype("f")
    assert_bound_holds(device, "MaxRoiPool", [x, rois], pooled_shape=[bins, 3], spatial_scale=scale)


def test_no_regions_give_an_empty_result(device):
    x, none = noise(1, 2, 4, 4), np.zeros((0, 5), "f")
    assert computed(device, "MaxRoiPool", [x, none], pooled_shape=[2, 3])[0].shape == (0, 2, 2, 3)
    assert computed(device, "RoiAlign", [x, none[:, 1:], np.zeros(0, np.int64)])[0].shape == (0, 2, 1, 1)


def test_a_region_at_nan_is_declined():
    with pytest.raises(Unsupported, match="NaN"):
        computed(CPU, "RoiAlign", [noise(1, 1, 4, 4), np.full((1, 4), np.nan, "f"), np.int64([0])])
