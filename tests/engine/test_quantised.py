"""Standard quantisation: either code passes on a rounding boundary, and one step off fails anywhere else."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.ops.onnx.gguf import FORMATS
from tests.support.models import noise
from tests.support.weighted_node import STANDARD, assert_tight, codes, computed, scales, status_with, traced

BYTES = ["uint8", "int8"]
LAYOUTS = {
    "tensor": ((), {}),
    "axis": ((5,), {"axis": -2}),
    "blocks": ((3, 5, 5), {"axis": 2, "block_size": 16}),
    "inner blocks": ((3, 3, 70), {"axis": 1, "block_size": 2}),
}
PACKING = ("", 29)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("real", ["float32", "float16"])
@pytest.mark.parametrize("dtype", [*BYTES, "uint16", "int16"])
def test_quantisers_in_each_layout_and_type(device, layout, real, dtype):
    shape, attributes = LAYOUTS[layout]
    scale, zero = scales(*shape, dtype=real), codes(dtype, *shape, bits=7)
    assert_tight(device, STANDARD, "QuantizeLinear", noise(3, 5, 70, dtype=real), scale, zero, **attributes)
    assert_tight(device, STANDARD, "DequantizeLinear", codes(dtype, 3, 5, 70), scale, zero, **attributes)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_quantising_to_narrow_types(device, layout, name):
    shape, attributes = LAYOUTS[layout]
    x, zero = noise(3, 5, 70), np.full(shape, "int" in name, np.int8).astype(getattr(ml_dtypes, name))
    node, trace = traced(device, STANDARD, "QuantizeLinear", x, scales(*shape, size=0.2), zero, **attributes)
    assert check_node(node, trace).status == "ok"
    assert status_with(node, trace, np.roll(trace.arrays["y0"], 1)) == "wrong"


@pytest.mark.parametrize("opset", [10, 13, 19, 21])
def test_every_opset_quantises_to_uint8_by_default(device, opset):
    assert_tight(device, ("", opset), "QuantizeLinear", abs(noise(4, 9)), scales())
    assert_tight(device, ("", opset), "DequantizeLinear", codes("int32", 4, 9), scales())


def test_either_code_passes_on_a_boundary_and_only_there(device):
    scale = np.float32(0.1)
    x = np.array([2.5, 2.5001, 2.4999], np.float32) * scale
    node, trace = traced(device, STANDARD, "QuantizeLinear", x, scale)
    answers = [[2, 3, 2], [3, 3, 2], [4, 3, 2], [1, 3, 2], [2, 2, 2], [2, 3, 3]]
    assert [status_with(node, trace, np.array(y, np.uint8)) for y in answers] == ["ok"] * 2 + ["wrong"] * 4


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*BYTES, "int16"])
def test_an_exact_tie_must_go_to_the_even_step(device, layout, dtype):
    shape, attributes = LAYOUTS[layout]
    x = (codes("uint8", 3, 5, 70, bits=6) + np.float32(0.5)) / 4
    scale, zero = np.full(shape, 0.25, np.float32), np.full(shape, 3, dtype)
    node, trace = traced(device, STANDARD, "QuantizeLinear", x, scale, zero, **attributes)
    assert check_node(node, trace).status == "ok"
    assert status_with(node, trace, (np.ceil(4 * x) + 3).astype(dtype)) == "wrong"


@pytest.mark.parametrize(("name", "value"), [("float8_e4m3fn", 490), ("float8_e5m2", 62000)])
def test_onnxruntime_is_blamed_for_eight_bit_floats_just_out_of_range_without_saturation(device, name, value):
    inputs = np.float32([value]), np.float32(1), np.zeros((), getattr(ml_dtypes, name))
    assert check_node(*traced(device, STANDARD, "QuantizeLinear", *inputs, saturate=0)).status == "wrong"
    assert check_node(*traced(device, STANDARD, "QuantizeLinear", *inputs)).status == "ok"


def test_nan_may_become_any_code_while_infinity_must_saturate(device):
    x = np.array([np.nan, np.inf, -np.inf, 1e30], np.float32)
    node, trace = traced(device, STANDARD, "QuantizeLinear", x, scales())
    assert check_node(node, trace).status == "ambiguous"
    assert status_with(node, trace, np.array([77, 255, 0, 255], np.uint8)) == "ambiguous"
    assert status_with(node, trace, np.array([77, 0, 0, 255], np.uint8)) == "wrong"


@pytest.mark.parametrize("size", [1e-20, 1e-3, 1, 1e20])
@pytest.mark.parametrize("shaping", [lambda x: x, abs, lambda x: -abs(x), lambda x: np.clip(x, -2, 2), np.zeros_like])
def test_dynamic_quantisation_over_any_range(device, size, shaping):
    assert_tight(device, STANDARD, "DynamicQuantizeLinear", shaping(noise(40, 51)) * np.float32(size), outputs=3)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("window", [{}, {"pads": [1, 0, 2, 1], "strides": [2, 1]}, {"group": 2, "dilations": [2, 1]}])
def test_quantised_convolutions(device, dtype, window):
    # Weights of seven bits cannot saturate a processor's 16-bit sums.
    x, w = codes(dtype, 2, 4, 11, 9), codes("int8", 6, 4 // window.get("group", 1), 3, 2, bits=7)
    zero, bias = codes(dtype, bits=7), codes("int32", 6, bits=12)
    assert_tight(device, STANDARD, "ConvInteger", x, w, zero, np.int8(3), **window)
    weights = (w, scales(6, seed=1), np.zeros(6, "int8"))
    assert_tight(device, STANDARD, "QLinearConv", x, scales(), zero, *weights, scales(size=0.3), zero, bias, **window)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("columns", [(), (33,)])
def test_quantised_matrix_product(device, dtype, columns):
    zero, b = codes(dtype, bits=7), (codes("int8", 70, 33, bits=7), scales(*columns), codes("int8", *columns, bits=3))
    assert_tight(device, STANDARD, "QLinearMatMul", codes(dtype, 2, 50, 70), scales(), zero, *b, scales(size=0.5), zero)


def test_scales_that_do_not_fit_the_axis_are_named(device):
    with pytest.raises(InputError, match="axis 1 needs one scale or 4"):
        computed(device, STANDARD, "QuantizeLinear", noise(3, 4), scales(3))


@pytest.mark.parametrize("word", ["uint8", "uint32"])
@pytest.mark.parametrize(("radix", "group"), [(2, 1), (8, 1), (256, 1), (3, 5), (3, 39), (255, 7)])
def test_packing_matches_integer_arithmetic_and_unpacks(device, word, radix, group):
    x = np.random.default_rng(0).integers(0, radix, (41, 2)).astype(np.uint8)
    settings = {"radix": radix, "group_size": group, "axis": 0}
    storage = helper.np_dtype_to_tensor_dtype(np.dtype(word))
    (packed,) = computed(device, PACKING, "Pack", x, output_type=storage, **settings)
    width = (radix**group - 1).bit_length()
    number = sum(int(code) * radix ** (i % group) << (i // group * width) for i, code in enumerate(x[:, 1]))
    assert int.from_bytes(packed[:, 1].tobytes(), "little") == number
    np.testing.assert_array_equal(computed(device, PACKING, "Unpack", packed, np.int64(41), **settings)[0], x)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_decode_apart_from_each_other(device, name):
    elements, size, _ = FORMATS[name]
    payload = codes("uint8", 2 * size)
    (both,) = computed(device, PACKING, "DequantizePacked", payload, format=f"gguf:{name}", shape=[2, elements])
    (last,) = computed(device, PACKING, "DequantizePacked", payload[size:], format=f"gguf:{name}", shape=[elements])
    np.testing.assert_array_equal(both[1], last)


def test_six_bit_scales_and_minima_are_read_from_their_split_fields(device):
    block = np.zeros(144, np.uint8)
    block[:4] = np.array([2, 0.5], "<f2").view(np.uint8)
    block[[4, 8, 12]] = 0b01_000011, 0b10_000101, 0b0111_0010  # Groups 0 and 4: scales 3 and 18, minima 5 and 39.
    block[[16, 16 + 64]] = 9, 4
    (y,) = computed(device, PACKING, "DequantizePacked", block, format="gguf:q4_k", shape=[256])
    assert y[[0, 1, 128, 129]].tolist() == [2 * 3 * 9 - 2.5, -2.5, 2 * 18 * 4 - 19.5, -19.5]


def test_a_format_with_a_codebook_is_refused_by_name(device):
    with pytest.raises(Unsupported, match="codebook of gguf:iq2_xs"):
        computed(device, PACKING, "DequantizePacked", codes("uint8", 74), format="gguf:iq2_xs", shape=[256])
