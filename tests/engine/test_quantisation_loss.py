"""Deliberate loss has the size that the model's own scales give it. What goes beyond that is a fault."""

import numpy as np
import pytest

from tests.support.models import blamed, noise, parse
from tests.support.pairs import report_on_pair

K, N, BLOCK = 128, 256, 32
X, W, BIAS = noise(8, K), noise(K, N, seed=1) / 8, noise(N, seed=2)
SIGNATURE = f"(float[8, {K}] x) => (float[8, {N}] y)"
ORIGINAL = parse(f"{SIGNATURE} {{ [product] y = MatMul (x, w) }}", w=W)


def four_bits(change=lambda codes, scales: None, level=0, reach=1.0):
    blocks = W.T.reshape(N, -1, BLOCK)
    scales = reach * abs(blocks).max(axis=2) / 7
    codes = (np.clip(np.rint(blocks / scales[..., None]), -8, 7) + 8).astype(np.uint8)
    change(codes, scales)
    attributes = f"K = {K}, N = {N}, bits = 4, block_size = {BLOCK}, accuracy_level = {level}"
    text = f"{SIGNATURE} {{ [product] y = com.microsoft.MatMulNBits <{attributes}> (x, b, s) }}"
    return parse(text, b=codes[..., ::2] | codes[..., 1::2] << 4, s=scales.ravel())


def assign(array, index, values):
    array[index] = values


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("reach", [1.0, 0.75])
def test_four_bits_pass_with_their_largest_weights_clipped_too(device, tmp_path, level, reach):
    report = report_on_pair(tmp_path, ORIGINAL, four_bits(level=level, reach=reach), {"device": device}, x=X)
    assert (report.verdict, 15 < report.outputs[0].against.snr_db < 25) == ("pass", True)


SPOILT = {
    "one scale": lambda codes, scales: assign(scales, (7, 2), 2 * scales[7, 2]),
    "every scale": lambda codes, scales: assign(scales, ..., 1.3 * scales),
    "one code": lambda codes, scales: assign(codes, (7, 2, 3), codes[7, 2, 3] ^ 8),
    "one channel": lambda codes, scales: assign(codes, 9, 8),
    "two channels swapped": lambda codes, scales: assign(codes, [3, 4], codes[[4, 3]]),
    "the zero point": lambda codes, scales: assign(codes, ..., codes - 1),
    "every weight": lambda codes, scales: assign(codes, ..., codes[::-1].copy()),
}


@pytest.mark.parametrize("fault", SPOILT)
@pytest.mark.parametrize("level", [0, 4])
def test_a_fault_in_four_bit_weights_is_no_deliberate_loss(device, tmp_path, fault, level):
    report = report_on_pair(tmp_path, ORIGINAL, four_bits(SPOILT[fault], level), {"device": device}, x=X)
    assert blamed(report) == [("conversion", ["product"])]


def eight_bits(activation="Identity", scale=0.03, read_at=None, zero=0, bias=BIAS):
    step = abs(W).max(axis=0) / 127
    text = f"""{SIGNATURE} {{ q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, t, z)
        w = DequantizeLinear <axis = 1> (codes, steps, zeros)  [product] g = Gemm (d, w, b)  a = {activation} (g)
        r = QuantizeLinear (a, u, zero)  y = DequantizeLinear (r, u, zero) }}"""
    grids = {"s": np.float32(scale), "t": np.float32(read_at or scale), "z": np.int8(0), "u": np.float32(0.04)}
    return parse(
        text,
        codes=np.rint(W / step).astype(np.int8),
        steps=step,
        zeros=np.zeros(N, np.int8),
        b=bias,
        zero=np.int8(zero),
        **grids,
    )


def layer(activation="Identity"):
    return parse(f"{SIGNATURE} {{ g = Gemm (x, w, b)  y = {activation} (g) }}", w=W, b=BIAS)


EXACT_KERNELS = {"session_config": {"session.x64quantprecision": "1"}}


@pytest.mark.parametrize(
    ("original", "derived"),
    [
        (layer(), eight_bits()),
        (layer(), eight_bits(scale=0.008)),  # A third of the inputs saturate.
        (layer(), eight_bits(zero=90)),  # So do many outputs.
        (layer("Relu"), eight_bits(zero=-128)),  # The quantiser does the Relu's work.
    ],
)
def test_values_beyond_the_calibrated_range_saturate_honestly(tmp_path, original, derived):
    assert report_on_pair(tmp_path, original, derived, EXACT_KERNELS, x=X).verdict == "pass"


@pytest.mark.parametrize(
    ("original", "derived"),
    [
        (layer(), eight_bits(read_at=0.033)),
        (layer("Relu"), eight_bits()),
        (layer(), eight_bits(scale=0.4, bias=BIAS + np.float32(0.1))),  # Smaller than the noise of those activations.
    ],
)
def test_the_noise_of_activations_leaves_no_room_for_a_fault(tmp_path, original, derived):
    assert [kind for kind, _ in blamed(report_on_pair(tmp_path, original, derived, EXACT_KERNELS, x=X))] == [
        "conversion"
    ]
