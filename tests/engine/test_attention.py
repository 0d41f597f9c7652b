"""Attention and its kin against onnxruntime, both ways."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, computed, verdict

both_widths = pytest.mark.parametrize("dtype", ["float32", "float16"])
KEPT = noise(2, 5, 8, seed=7) > -0.5
KEPT[..., 0] = True
LENGTHS = np.int32([8, 3])


def tensors(dtype, *shapes):
    return [noise(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


@both_widths
@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("mask", [None, KEPT[:, None], KEPT[0], "added"])
def test_standard_attention_with_a_past(device, dtype, mode, mask):
    q, k, v, added, *past = tensors(dtype, (2, 5, 32), (2, 5, 16), (2, 5, 12), (2, 4, 5, 8), (2, 2, 3, 8), (2, 2, 3, 6))
    inputs = [q, k, v, added if isinstance(mask, str) else mask, *past]
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "qk_matmul_output_mode": mode, "opset": 23, "outputs": 4}
    masked = "ambiguous" if mode == 2 else "ok"
    assert_bound_holds(device, "Attention", inputs, status=masked if isinstance(mask, np.ndarray) else "ok", **settings)
    assert_bound_holds(device, "Attention", inputs, status=masked, is_causal=1, softcap=2.0, scale=0.4, **settings)


@both_widths
@pytest.mark.parametrize(
    "settings", [{}, {"is_causal": 1}, {"left_window_size": 2, "right_window_size": 1, "opset": 25}]
)
def test_standard_attention_over_a_padded_cache(device, dtype, settings):
    qkv = tensors(dtype, (2, 2, 5, 8), (2, 1, 8, 8), (2, 1, 8, 8))
    assert_bound_holds(device, "Attention", [*qkv, None, None, None, np.int64(LENGTHS)], **{"opset": 24, **settings})


@both_widths
@pytest.mark.parametrize("fill", ["none", "lowest", -np.inf, -1e4])
def test_standard_attention_with_a_row_that_is_masked_whole(device, dtype, fill):
    kept = KEPT[0] & (np.arange(5) != 2)[:, None]
    mask = (
        kept if fill == "none" else np.where(kept, 0, np.finfo(dtype).min if fill == "lowest" else fill).astype(dtype)
    )
    assert_bound_holds(
        device,
        "Attention",
        [*tensors(dtype, (1, 2, 5, 8), *[(1, 2, 8, 8)] * 2), mask],
        opset=23,
        plant=fill in ("none", -np.inf),
        status="ambiguous" if fill == "lowest" else "ok",
    )


@both_widths
@pytest.mark.parametrize(("keys", "size"), [(2000, 1), (40, 1e-3), (40, 5), (40, 30), (40, 1000)])
def test_attention_over_many_keys_and_with_sharp_or_flat_weights(device, dtype, keys, size):
    q, k, v = tensors(dtype, (1, 3, 64), (1, keys, 64), (1, keys, 64))
    plant = size <= 1 and dtype == "float32"
    for qkv in ([q * size, k * size, v], [abs(q) * size, abs(k) * size, abs(v)], [q * size, k * 0 + 0.1, v * 0 + 0.1]):
        assert_bound_holds(device, "Attention", qkv, plant=plant, opset=23, q_num_heads=1, kv_num_heads=1)
        assert_bound_holds(device, "com.microsoft.MultiHeadAttention", qkv, plant=plant, num_heads=1)


def test_onnxruntime_is_blamed_for_letting_a_lone_query_see_later_keys(device):
    """The query stands at the first of two new keys, so the second is in its future."""
    zeros, values = np.zeros((1, 1, 3, 3), np.float32), np.eye(3, dtype=np.float32)[None, None]
    inputs = [zeros[:, :, :1], zeros[:, :, 1:], values[:, :, 1:], None, zeros[:, :, :1], values[:, :, :1]]
    settings = {"opset": 24, "outputs": 3, "is_causal": 1}
    assert computed(device, "Attention", inputs, **settings)[0].ravel().tolist() == [0.5, 0.5, 0]
    assert verdict(device, "Attention", inputs, **settings).status == "wrong"


MASKS = [None, LENGTHS, np.int32([8, 6, 0, 2]), np.int32(KEPT[:, 0]), np.int32(KEPT)]


@both_widths
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("settings", [{}, {"unidirectional": 1, "scale": 0.2}, {"mask_filter_value": -2.0}])
def test_projected_attention_with_each_form_of_mask(device, dtype, mask, settings):
    x, w, b, past, bias = tensors(dtype, (2, 5, 12), (12, 48), (48,), (2, 2, 2, 3, 8), (1, 2, 8, 8))
    op, weights = "com.microsoft.Attention", [w / 4, b / 4]
    assert_bound_holds(device, op, [x, *weights, mask, past], num_heads=2, outputs=2, **settings)
    if mask is None or mask.ndim < 3:
        inputs = [noise(2, 8, 12, dtype=dtype), *weights, mask, None, bias]
        assert_bound_holds(device, op, inputs, num_heads=2, **{**settings, "unidirectional": 0})


def test_projected_attention_at_the_width_of_a_real_model(device):
    x, w, b = tensors("float32", (1, 512, 768), (768, 320), (320,))
    assert_bound_holds(
        device, "com.microsoft.Attention", [x, w / 28, b / 100], num_heads=2, qkv_hidden_sizes=[128, 128, 64]
    )


@pytest.mark.parametrize("size", [0.1, 0.3, 1, 3])
def test_projections_whose_roundings_all_lean_one_way_raise_no_alarm(device, size):
    x = np.repeat(1 + noise(1, 16, 1) / 10, 1024, axis=2)
    inputs = [x, np.full((1024, 384), size / 1000, np.float32), np.zeros(384, np.float32)]
    assert_bound_holds(device, "com.microsoft.Attention", inputs, plant=False, num_heads=1)


@both_widths
@pytest.mark.parametrize("offset", [0, -130, -16400])
def test_repeated_keys_that_round_alike_raise_no_alarm(device, dtype, offset):
    q, k = tensors(dtype, (1, 1, 200, 4), (1, 1, 2, 4))
    k, v = np.repeat(k, 1000, axis=2), np.repeat(np.array([[[[1], [-1]]]], dtype), 1000, axis=2)
    assert_bound_holds(device, "Attention", [q, k, v, np.full((200, 2000), offset, dtype)], plant=False, opset=23)


def test_a_query_that_the_mask_leaves_no_key_is_ambiguous(device):
    inputs = [*tensors("float32", (2, 5, 12), (12, 48), (48,)), np.int32([5, 5, 0, 2])]
    assert_bound_holds(
        device, "com.microsoft.Attention", inputs, plant=False, status="ambiguous", num_heads=2, unidirectional=1
    )


@both_widths
@pytest.mark.parametrize("mask", [*MASKS[:2], *MASKS[3:], np.int32([8, 3, 0, 5, 10, 0, 8, 16])])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_with_a_past(device, dtype, mask, causal):
    q, k, v, b, bias, *past = tensors(dtype, *[(2, 5, 16)] * 3, (48,), (2, 1, 5, 8), *[(2, 2, 3, 8)] * 2)
    inputs = [q, k, v, b, mask, bias, *past]
    assert_bound_holds(
        device, "com.microsoft.MultiHeadAttention", inputs, num_heads=2, outputs=3, unidirectional=causal
    )


@pytest.mark.parametrize("shapes", [[(2, 8, 16), (2, 8, 12), (44,)], [(2, 2, 8, 8), (2, 2, 8, 8), (48,)]])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_across_sequences(device, shapes, causal):
    inputs = tensors("float32", (2, 5, 16), *shapes)
    assert_bound_holds(
        device,
        "com.microsoft.MultiHeadAttention",
        inputs,
        status="ambiguous" if causal else "ok",
        num_heads=2,
        unidirectional=causal,
    )


def test_multi_head_attention_shows_its_scores(device):
    q, k, v, bias = tensors("float32", (2, 5, 16), (2, 8, 16), (2, 8, 16), (2, 1, 5, 8))
    assert_bound_holds(
        device,
        "com.microsoft.MultiHeadAttention",
        [q, k, v, None, LENGTHS, bias],
        num_heads=2,
        output_type=TensorProto.FLOAT,
        outputs=4,
    )


# New tokens, rows of the past, each sequence's tokens afterwards, and whether any row is left undefined.
STEPS = {
    "prompt": (5, 0, [5, 5], "ok"),
    "padded prompt": (5, 0, [5, 2], "ambiguous"),
    "next token": (1, 6, [7, 7], "ok"),
    "next token in a buffer": (1, 9, [7, 3], "ambiguous"),
    "further prompt": (3, 4, [7], "ok"),
}
GROUPED = [
    {},
    {"do_rotary": 1, "local_window_size": 3},
    {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5, "scale": 0.4, "smooth_softmax": 1},
    {"causal": 0},
]


def grouped_inputs(dtype, new, rows, totals):
    batch = len(totals)
    arrays = tensors(dtype, (batch, new, 128), *[(batch, new, 64)] * 2, *[(batch, 2, rows, 32)] * 2)
    return [*arrays[:3], *(arrays[3:] if rows else [None, None]), np.int32(totals) - 1, np.int32(max(totals))]


def angles(dtype, *shape):
    return [function(noise(*shape, seed=9) * 3).astype(dtype) for function in (np.cos, np.sin)]


def check_grouped(device, inputs, status, outputs=3, **settings):
    settings |= {"num_heads": 4, "kv_num_heads": 2, "outputs": outputs, "status": status}
    assert_bound_holds(device, "com.microsoft.GroupQueryAttention", inputs, **settings)


@both_widths
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("settings", GROUPED)
def test_grouped_attention_at_each_kind_of_step(device, dtype, step, settings):
    *sizes, status = STEPS[step]
    tables = angles(dtype, 12, 8) if "do_rotary" in settings else []
    check_grouped(device, grouped_inputs(dtype, *sizes) + tables, status, **settings)


@pytest.mark.parametrize("step", STEPS)
def test_grouped_attention_packed_with_positions_a_bias_and_sinks(device, step):
    new, rows, totals, status = STEPS[step]
    q, k, v, *rest = grouped_inputs("float32", new, rows, totals)
    positions = np.random.default_rng(0).integers(1, 6, (len(totals), new))
    extras = [*angles("float32", 12, 16), positions, noise(1, 4, new, max(totals)), noise(4)]
    check_grouped(device, [np.concatenate([q, k, v], -1), None, None, *rest, *extras], status, do_rotary=1, softcap=2.0)


@pytest.mark.parametrize(("shown", "status"), [(1, "ambiguous"), (2, "ok")])
def test_grouped_attention_shows_its_scores(device, shown, status):
    check_grouped(device, grouped_inputs("float32", 3, 4, [7]), status, outputs=4, qk_output=shown, softcap=2.0)


@pytest.mark.parametrize(("new", "totals"), [(1, [3, 6]), (1, [7, 12]), (8, [8]), (3, [13])])
def test_grouped_attention_evicts_from_a_windowed_cache(device, new, totals):
    inputs = grouped_inputs("float32", new, 6, totals)
    check_grouped(device, inputs, "ambiguous", sliding_window_cache=1, local_window_size=4)


def test_grouped_attention_with_padded_chunks(device):
    inputs = [*grouped_inputs("float32", 3, 9, [7, 4]), *angles("float32", 12, 16), *[None] * 7, np.int32([3, 2])]
    check_grouped(device, inputs, "ambiguous", do_rotary=1)


@both_widths
@pytest.mark.parametrize("shape", [(2, 5, 24), (2, 3, 5, 8)])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [0, 6])
def test_rotary_embeddings(device, dtype, shape, interleaved, width):
    x, pairs = noise(*shape, dtype=dtype), width // 2 or 4
    tables, positions = angles(dtype, 9, pairs), np.random.default_rng(0).integers(9, size=(3, 2, 5))
    settings = {"interleaved": interleaved, "num_heads": 3, "rotary_embedding_dim": width, "opset": 23}
    for inputs in ([*tables, positions[0]], angles(dtype, 2, 5, pairs)):
        assert_bound_holds(device, "RotaryEmbedding", [x, *inputs], **settings)
    for given in (positions[0], np.int64([2])):
        assert_bound_holds(device, "com.microsoft.RotaryEmbedding", [x, given, *tables], **settings)
    for layout in (0, 1):
        sections = {"mrope_section": [pairs - 2, 1, 1], "mrope_layout": layout}
        assert_bound_holds(device, "com.microsoft.MRotaryEmbedding", [x, positions, *tables], **sections, **settings)


@both_widths
@pytest.mark.parametrize("op", ["LinearAttention", "com.microsoft.LinearAttention"])
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("length", [1, 100])
def test_linear_attention_under_each_rule(device, dtype, op, rule, length):
    q, k, v, past, decay, beta = tensors(
        dtype, (1, length, 128), (1, length, 64), (1, length, 12), (1, 2, 32, 6), (1, length, 64), (1, length, 2)
    )
    gates = [-abs(decay) / 20 if "gated" in rule else None, abs(np.tanh(beta)) if "delta" in rule else None]
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule, "opset": 27, "outputs": 2}
    assert_bound_holds(device, op, [q, k / 6, v, past, *gates], **settings)


@pytest.mark.parametrize(("query_heads", "key_heads"), [(2, 4), (2, 2)])
def test_linear_attention_with_fewer_query_heads_than_states(device, query_heads, key_heads):
    inputs = tensors("float32", (2, 5, 8 * query_heads), (2, 5, 8 * key_heads), (2, 5, 24))
    settings = {"q_num_heads": query_heads, "kv_num_heads": 4, "update_rule": "linear", "outputs": 2}
    assert_bound_holds(device, "com.microsoft.LinearAttention", inputs, **settings)


@both_widths
@pytest.mark.parametrize("activation", ["none", "silu"])
def test_causal_convolution_with_and_without_a_state(device, dtype, activation):
    x, w, b, past = tensors(dtype, (2, 3, 5), (3, 1, 4), (3,), (2, 3, 6))
    settings = {"activation": activation, "outputs": 2, "opset": 28}
    assert_bound_holds(device, "CausalConvWithState", [x, w], **settings)
    assert_bound_holds(device, "com.microsoft.CausalConvWithState", [x, w, b, past], dilation=2, **settings)
