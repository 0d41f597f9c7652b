"""The sliding-window family against onnxruntime, and against its definition where onnxruntime is at fault."""

import tracemalloc

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.arrays import blocks
from nodewise.engine.arrays.device import CPU
from tests.support.engine_alone import computed, status_with
from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, traced, verdict

few = hypothesis.settings(max_examples=20)
types = st.sampled_from(["float32", "float16"])


@st.composite
def geometries(draw):
    """The data's spatial shape, and a window's attributes. Pads go up to one less than the kernel."""
    rank = draw(st.integers(1, 3))
    per_axis = lambda low, high: draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))  # noqa: E731
    kernel = per_axis(1, 4)
    pads = [draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    return per_axis(4, 7), {"kernel_shape": kernel, "strides": per_axis(1, 3), "pads": pads}


@few
@given(geometries(), st.integers(0, 1), st.integers(0, 1))
def test_max_pool_names_its_cells_and_unpooling_puts_them_back(device, geometry, order, ceil):
    sizes, window = geometry
    x = noise(2, 2, *sizes)
    assert_bound_holds(device, "MaxPool", [x], outputs=2, storage_order=order, ceil_mode=ceil, **window)
    y, places = computed(device, "MaxPool", [x], outputs=2, **window)
    np.testing.assert_array_equal(x.ravel()[places], y)
    assert_bound_holds(device, "MaxUnpool", [y, places, np.int64(x.shape)], **window)


def test_any_tied_cell_may_be_named_but_only_within_its_window(device):
    x = np.float32([[[5, 1, 5, 5, 0, 2]]])
    node, trace = traced(device, "MaxPool", [x], outputs=2, kernel_shape=[3], strides=[3])
    found = [status_with(node, trace, y1=np.int64([[[first, 3]]])) for first in (-1, 0, 1, 2, 3)]
    assert found == ["wrong", "ambiguous", "wrong", "ambiguous", "wrong"]


def test_unpooling_two_values_to_one_cell_may_keep_either(device):
    inputs = [np.float32([[[1, 2]]]), np.int64([[[1, 1]]])]
    node, trace = traced(device, "MaxUnpool", inputs, kernel_shape=[4], strides=[1], pads=[1, 1])
    found = [status_with(node, trace, y0=np.float32([[[0, kept, 0]]])) for kept in (1, 2, 3)]
    assert found == ["ambiguous", "ambiguous", "wrong"]


@few
@given(geometries(), st.integers(1, 3), st.integers(0, 1), types, st.sampled_from([1e-3, 1, 100]))
def test_lp_pooling(device, geometry, p, ceil, dtype, magnitude):
    sizes, window = geometry
    x = (noise(2, 2, *sizes) * magnitude).astype(dtype)
    assert_bound_holds(device, "LpPool", [x], p=p, ceil_mode=ceil, **window)
    assert_bound_holds(device, "GlobalLpPool", [x], p=p)


@pytest.mark.parametrize("magnitude", [1e-30, 1e-14, 1e14, 1e30])
def test_powers_may_leave_the_range_of_float32(magnitude):
    x = noise(1, 8, 4, 4) * np.float32(magnitude)
    assert_bound_holds(CPU, "LpPool", [x], plant=False, p=3, kernel_shape=[2, 2])
    assert_bound_holds(CPU, "LRN", [x], plant=False, size=3, beta=2.0)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_pooling_may_cut_negative_padding(device, op, auto_pad):
    window = {"kernel_shape": [1, 2], "strides": [4, 6], "auto_pad": auto_pad}
    assert_bound_holds(device, op, [noise(1, 2, 8, 12)], outputs=1 + (op == "MaxPool"), status="ambiguous", **window)


@few
@given(geometries(), st.integers(-2, 0), st.integers(1, 2))
def test_transposed_convolution_with_a_given_output_shape(device, geometry, trim, group):
    sizes, window = geometry
    extra = [stride - 1 for stride in window["strides"]]
    axes = zip(sizes, window["strides"], window["kernel_shape"], strict=True)
    shape = [n * stride + taps - 1 + trim for n, stride, taps in axes]
    inputs = [noise(2, 2, *sizes), noise(2, 3, *window["kernel_shape"], seed=1), noise(3 * group)]
    assert_bound_holds(device, "ConvTranspose", inputs, group=group, output_padding=extra, output_shape=shape, **window)
    short, long = (
        computed(device, "ConvTranspose", inputs, group=group, output_shape=[*leading, *shape], **window)
        for leading in ([], [2, 3 * group])
    )
    np.testing.assert_array_equal(short, long)


def test_old_transposed_convolution_cuts_the_other_end(device):
    inputs, settings = [np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])], {"output_shape": [3]}
    old, new = (computed(device, "ConvTranspose", inputs, opset=opset, **settings)[0] for opset in (9, 11))
    assert (old.ravel().tolist(), new.ravel().tolist()) == ([1, 12, 23], [12, 23, 30])
    node, trace = traced(device, "ConvTranspose", inputs, opset=9, **settings)
    found = [status_with(node, trace, y0=y) for y in (old, new, np.float32([[[1, 23, 30]]]))]
    assert found == ["ambiguous", "ambiguous", "wrong"]


@pytest.mark.parametrize("block", [1, 100, 700, 3000])
def test_convolutions_are_right_in_blocks_of_any_size(device, monkeypatch, block):
    monkeypatch.setattr(blocks, "LARGE", block)
    monkeypatch.setattr(blocks, "ON_DEVICE", block)
    x, w = noise(3, 4, 7, 6), noise(4, 2, 3, 2, seed=1)
    for op in ("Conv", "ConvTranspose"):
        assert_bound_holds(device, op, [x, w], group=2, strides=[1, 2], dilations=[2, 1], pads=[4, 0, 1, 3])


def test_a_long_signal_is_never_unfolded_whole():
    x, w = noise(1, 4, 100_000), noise(1, 4, 101, seed=1)
    tracemalloc.start()
    computed(CPU, "Conv", [x, w])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.size * 101  # An eighth of the bytes that all its patches take.


@few
@given(geometries(), types)
def test_col2im(device, geometry, dtype):
    sizes, window = geometry
    block = window.pop("kernel_shape")
    (pooled,) = computed(CPU, "MaxPool", [noise(1, 1, *sizes)], kernel_shape=block, **window)
    x = noise(2, 2 * np.prod(block), pooled.size, dtype=dtype)
    assert_bound_holds(device, "Col2Im", [x, np.int64(sizes), np.int64(block)], **window)


@few
@given(
    st.sampled_from([1, 3, 5]), st.sampled_from([1e-4, 1.0]), st.sampled_from([0.75, 2.0]), st.integers(-2, 2), types
)
def test_local_response_normalisation(device, size, alpha, beta, exponent, dtype):
    x = (noise(2, 48, 2, 3) * 10.0**exponent).astype(dtype)
    plant = size > 1 or exponent <= 0  # Alone in its window, a small value drowns in the running sum's rounding.
    assert_bound_holds(device, "LRN", [x], plant=plant, size=size, alpha=alpha, beta=beta, bias=2.0)


def test_an_even_response_window_reaches_forward():
    (y,) = computed(CPU, "LRN", [np.float32([[[1], [2], [3]]])], size=2, alpha=2.0, beta=1.0, bias=0.0)
    np.testing.assert_allclose(y.ravel(), [1 / 5, 2 / 13, 3 / 9], 1e-6)


def test_onnxruntime_is_blamed_for_negative_padding_in_a_convolution():
    inputs, settings = [noise(1, 1, 8), np.ones((1, 1, 1), "f")], {"strides": [4], "auto_pad": "SAME_UPPER"}
    np.testing.assert_array_equal(computed(CPU, "Conv", inputs, **settings)[0], inputs[0][..., ::4])
    assert verdict(CPU, "Conv", inputs, **settings).status == "wrong"


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_onnxruntime_is_blamed_for_rounding_up_without_padding(op):
    judgement = verdict(CPU, op, [noise(1, 1, 6)], kernel_shape=[3], strides=[2], auto_pad="VALID", ceil_mode=1)
    assert "the shape is [1, 1, 3] where [1, 1, 2] is right" in judgement.reason


def test_onnxruntime_is_blamed_for_dilated_col2im_outside_two_dimensions():
    inputs, settings = [noise(1, 6, 2), np.int64([9]), np.int64([2])], {"strides": [4], "dilations": [2]}
    want = np.zeros((1, 3, 9), "f")
    want[..., [0, 4, 2, 6]] = inputs[0].reshape(1, 3, 4)
    np.testing.assert_array_equal(computed(CPU, "Col2Im", inputs, **settings)[0], want)
    assert verdict(CPU, "Col2Im", inputs, **settings).status == "wrong"


def test_onnxruntime_is_blamed_for_a_finite_maximum_of_minus_infinity():
    x = np.full((1, 1, 4), -np.inf, "f")
    assert verdict(CPU, "MaxPool", [x], kernel_shape=[2]).status == "wrong"
    assert verdict(CPU, "GlobalMaxPool", [x]).status == "wrong"
    assert verdict(CPU, "MaxRoiPool", [x[None], np.float32([[0, 0, 0, 3, 0]])], pooled_shape=[1, 1]).status == "wrong"


def test_a_transposed_convolution_with_a_stride_wider_than_its_kernel_follows_the_padding_equations(device):
    x, w = np.float32([[[1, 2]]]), np.float32([[[1, 10]]])
    (y,) = computed(device, "ConvTranspose", [x, w], strides=[3], auto_pad="SAME_UPPER")
    assert y.tolist() == [[[0, 1, 10, 0, 2, 20]]]


def test_onnxruntime_is_blamed_for_short_outputs_under_same_padding():
    x, same = noise(1, 1, 7), {"auto_pad": "SAME_UPPER"}
    assert verdict(CPU, "ConvTranspose", [x, noise(1, 1, 2)], strides=[3], **same).status == "wrong"
    assert verdict(CPU, "AveragePool", [x], kernel_shape=[3], dilations=[2], **same).status == "wrong"
