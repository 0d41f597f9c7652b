"""The quantised operators that onnxruntime's quantisers and optimiser write, each held both ways."""

import ml_dtypes
import numpy as np
import pytest

from nodewise.engine.checks.kernels import check_node
from tests.support.models import noise
from tests.support.weighted_node import MICROSOFT, assert_tight, codes, scales, status_with, traced

in_each_byte_type = pytest.mark.parametrize("dtype", ["uint8", "int8"])
EITHER = ("ok", "ambiguous")


def grid(dtype, size=0.02, seed=0):
    return scales(size=size, seed=seed), codes(dtype, seed=seed, bits=7)


def tensor(dtype, *shape, seed=0):
    return codes(dtype, *shape, seed=seed), *grid(dtype, seed=seed)


def weights(*shape):
    """Seven bits cannot saturate a processor's 16-bit sums."""
    return codes("int8", *shape, bits=7)


@in_each_byte_type
@pytest.mark.parametrize("seed", range(3))
def test_elementwise_operators(device, dtype, seed):
    a, b = tensor(dtype, 60, 257, seed=seed), tensor(dtype, *[(60, 257), (257,), ()][seed], seed=seed + 5)
    out = grid(dtype, 0.05, seed + 9)
    assert_tight(device, MICROSOFT, "QLinearAdd", *a, *b, *out)
    assert_tight(device, MICROSOFT, "QLinearMul", *a, *b, *out)
    assert_tight(device, MICROSOFT, "QLinearSigmoid", *a, *grid(dtype, 0.004))
    assert_tight(device, MICROSOFT, "QLinearLeakyRelu", *a, *out, alpha=0.3)
    assert_tight(device, MICROSOFT, "QLinearWhere", noise(60, 257) > 0, *a, *b, *out)
    assert_tight(device, MICROSOFT, "QLinearConcat", *out, *a, *tensor(dtype, 60, 3, seed=4), axis=-1)
    assert_tight(device, MICROSOFT, "QuantizeLinear", noise(9, 7), *out)
    assert_tight(device, MICROSOFT, "DequantizeLinear", a[0], scales(60), codes(dtype, 60), axis=0)


@in_each_byte_type
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize(("steps", "status"), [(256, "ok"), (250.9, "ambiguous")])
def test_softmax_may_cut_its_scale_to_whole_steps(device, dtype, opset, steps, status):
    out = np.float32(1 / steps), np.array(np.iinfo(dtype).min, dtype)
    x = tensor(dtype, 40, 5, 3)
    assert_tight(device, MICROSOFT, "QLinearSoftmax", *x, *out, axis=1, opset=opset, allowed=(status,))


@in_each_byte_type
@pytest.mark.parametrize("channels_last", [0, 1])
def test_windows_in_both_layouts(device, dtype, channels_last):
    x, out = tensor(dtype, 2, 8, 8, 8), grid(dtype, seed=2)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "channels_last": channels_last}
    w = weights(6, 8, 3, 2), scales(6, size=0.002), np.zeros(6, "int8")
    assert_tight(device, MICROSOFT, "QLinearConv", *x, *w, *out, codes("int32", 6, bits=12), **window)
    assert_tight(device, MICROSOFT, "QLinearGlobalAveragePool", *x, *out, channels_last=channels_last)
    for include in (0, 1):
        assert_tight(device, MICROSOFT, "QLinearAveragePool", *x, *out, count_include_pad=include, **window)
    overhanging = {**window, "pads": [0] * 4, "ceil_mode": 1, "count_include_pad": 1}
    assert_tight(device, MICROSOFT, "QLinearAveragePool", *x, *out, allowed=EITHER, **overhanging)
    assert_tight(device, MICROSOFT, "NhwcMaxPool", x[0], kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])


@in_each_byte_type
@pytest.mark.parametrize("columns", [(), (24,)])
def test_matrix_products(device, dtype, columns):
    (a, a_scale, a_zero), b = tensor(dtype, 70, 70), weights(70, 24)
    b_scale, b_zero, bias = scales(*columns, seed=1), codes("int8", *columns, bits=3), noise(24)
    assert_tight(device, MICROSOFT, "MatMulIntegerToFloat", a[None], b, a_scale, b_scale, a_zero, b_zero, bias)
    assert_tight(device, MICROSOFT, "DynamicQuantizeMatMul", noise(3, 50, 70), b, b_scale, b_zero, bias)
    assert_tight(device, MICROSOFT, "DynamicQuantizeMatMul", noise(70), b, b_scale)
    operands = a, a_scale, a_zero, b.T, b_scale, b_zero, codes("int32", 24, bits=14)
    assert_tight(device, MICROSOFT, "QGemm", *operands, transA=1, transB=1, alpha=0.7)
    assert_tight(device, MICROSOFT, "QGemm", *operands, *grid(dtype, 0.5), transB=1)


def test_sixteen_bit_matrix_product(device):
    assert_tight(device, MICROSOFT, "MatMulInteger16", codes("int16", 4, 9, bits=13), codes("int16", 9, 5, bits=13))


def block_product(rows, length, bits, block, zeros, dtype="float32"):
    blocks = -(-length // block)
    zero = {
        "none": None,
        "packed": codes("uint8", 20, -(-blocks * bits // 8), seed=3),
        "float": scales(20, blocks, size=2 ** (bits - 1), dtype=dtype),
    }[zeros]
    b, scale = codes("uint8", 20, blocks, block * bits // 8), scales(20, blocks, dtype=dtype)
    inputs = noise(2, rows, length, dtype=dtype), b, scale, zero, None, noise(20, dtype=dtype)
    return (MICROSOFT, "MatMulNBits", *inputs), {"K": length, "N": 20, "bits": bits, "block_size": block}


@pytest.mark.parametrize("level", [0, 1, 4])
@pytest.mark.parametrize(("rows", "length", "block"), [(1, 80, 16), (9, 100, 32), (5, 640, 128)])
@pytest.mark.parametrize(("bits", "zeros"), [(2, "none"), (4, "none"), (4, "packed"), (4, "float"), (8, "packed")])
def test_products_with_weights_of_a_few_bits(device, level, rows, length, block, bits, zeros):
    node, settings = block_product(rows, length, bits, block, zeros)
    assert_tight(device, *node, accuracy_level=level, allowed=("ambiguous" if level == 4 else "ok",), **settings)


@pytest.mark.parametrize(("dtype", "level"), [("float16", 0), ("float16", 4), ("float32", 2), ("float32", 3)])
def test_block_products_in_narrow_floats(device, dtype, level):
    node, settings = block_product(4, 64, 4, 32, "packed", dtype)
    assert_tight(device, *node, accuracy_level=level, allowed=EITHER, share=5e-2, **settings)


def test_a_kernel_may_quantise_its_input_row_by_row(device):
    (*head, a, b, scale, zero, index, bias), settings = block_product(4, 64, 4, 32, "none")
    low, high = a.min(axis=-1, keepdims=True), a.max(axis=-1, keepdims=True)
    factor = 255 / (high - low)
    zero_point = np.rint(-128 - low * factor)
    rounded = (np.clip(np.rint(a * factor) + zero_point, -128, 127) - zero_point) / factor
    got = traced(device, *head, rounded, b, scale, zero, index, bias, **settings)[1].arrays["y0"]
    for level, status in ((4, "ambiguous"), (0, "wrong")):
        case = traced(device, *head, a, b, scale, zero, index, bias, accuracy_level=level, **settings)
        assert status_with(*case, got) == status


def test_rounding_the_input_to_eight_bits_is_wrong_unless_asked_for(device):
    node, settings = block_product(4, 64, 4, 32, "none")
    exact, coarse = (traced(device, *node, accuracy_level=level, **settings) for level in (0, 4))
    assert status_with(*coarse, exact[1].arrays["y0"]) == "ambiguous"
    assert status_with(*exact, coarse[1].arrays["y0"]) == "wrong"


@pytest.mark.parametrize("zeros", ["none", "float"])
def test_blocks_may_be_assigned_by_index(device, zeros):
    (*head, _, bias), settings = block_product(3, 64, 4, 16, zeros)
    assert_tight(device, *head, codes("uint8", 64, bits=2).astype(np.int32), bias, **settings)


def test_onnxruntime_is_blamed_for_ignoring_packed_zero_points_beside_a_block_index(device):
    (*head, _, bias), settings = block_product(3, 64, 4, 16, "packed")
    node, trace = traced(device, *head, np.arange(64, dtype=np.int32) // 16, bias, **settings)
    assert check_node(node, trace).status == "wrong"
    assert status_with(node, trace, traced(device, *head, None, bias, **settings)[1].arrays["y0"]) == "ok"


@pytest.mark.parametrize("quant_type", [0, 1])
def test_products_with_four_bit_float_weights(device, quant_type):
    inputs = noise(3, 40), codes("uint8", 7 * 20), scales(9)
    assert_tight(device, MICROSOFT, "MatMulBnb4", *inputs, K=40, N=7, block_size=32, quant_type=quant_type)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "gather_axis"),
    [("uint8", 8, 0), ("uint8", 4, 0), ("uint8", 2, 0), (ml_dtypes.int4, 4, 0), (ml_dtypes.uint4, 4, 1)],
)
def test_gathering_from_quantised_blocks(device, zeros, dtype, bits, gather_axis):
    per_byte, held = (8 // bits, 8) if dtype == "uint8" else (1, 4)
    data, zero = codes(dtype, 30, 48 // per_byte, bits=held), codes(dtype, 30, -(-3 // per_byte), seed=1, bits=held)
    settings = {"bits": bits, "block_size": 16, "gather_axis": gather_axis}
    inputs = data, np.array([[29, 0], [-3, 17]]), scales(30, 3), zero if zeros else None
    node, trace = traced(device, MICROSOFT, "GatherBlockQuantized", *inputs, **settings)
    assert check_node(node, trace).status == "ok"
    assert status_with(node, trace, trace.arrays["y0"] * np.float32(1.001)) == "wrong"


@pytest.mark.parametrize("columns", [(), (48,)])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_quantised_attention(device, columns, unidirectional):
    x, x_scale, x_zero = tensor("uint8", 2, 7, 16)
    inputs = x, weights(16, 48), noise(48), x_scale, scales(*columns, size=0.004), np.array([7, 4], np.int32), x_zero
    w_zero = codes("int8", *columns, bits=3)
    assert_tight(device, MICROSOFT, "QAttention", *inputs, w_zero, num_heads=2, unidirectional=unidirectional)


@in_each_byte_type
def test_quantised_embeddings(device, dtype):
    shapes = [(16, 24), (9, 24), (2, 24), (24,), (24,)]
    tables, sizes, zeros = zip(*(tensor(dtype, *shape, seed=n) for n, shape in enumerate(shapes)), strict=True)
    ids, segments = (codes("uint8", 3, 9, bits=bits).astype(np.int32) for bits in (4, 1))
    inputs = ids, segments, *tables, np.ones_like(ids), *sizes, *zeros
    assert_tight(device, MICROSOFT, "QEmbedLayerNormalization", *inputs, outputs=2)


@pytest.mark.parametrize("lengths", [None, np.array([9, 3, 7], np.int32)])
@pytest.mark.parametrize("columns", [(), (64,)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_quantised_lstm_is_checked_to_within_its_noise(device, lengths, columns, direction):
    count = 1 + (direction == "bidirectional")
    grids = [scales(count, *columns, size=0.006), np.zeros((count, *columns), np.int8)] * 2
    state = np.tanh(noise(count, 3, 16))
    inputs = noise(12, 3, 10), weights(count, 10, 64), weights(count, 16, 64), noise(count, 128), lengths, state, state
    settings = {"hidden_size": 16, "direction": direction, "outputs": 3, "allowed": ("ambiguous",), "share": 5e-2}
    assert_tight(device, MICROSOFT, "DynamicQuantizeLSTM", *inputs, None, *grids, **settings)
