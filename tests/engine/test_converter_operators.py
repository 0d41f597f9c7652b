"""The com.microsoft operators that skl2onnx, onnxmltools and tf2onnx write, against onnxruntime, both ways."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nodewise.engine.errors import NodewiseError
from tests.support.models import noise
from tests.support.planting import check_both_ways
from tests.support.single_node import assert_bound_holds, computed, traced, verdict

CDIST, INVERSE, TOKENIZER, HASH, CROP = (
    f"com.microsoft.{name}" for name in ("CDist", "Inverse", "Tokenizer", "MurmurHash3", "CropAndResize")
)
METRICS = ["sqeuclidean", "euclidean"]
PLAIN = {"mark": 0, "mincharnum": 1, "pad_value": "#"}


def strings(values):
    return np.array(values, object)


def status_of(node, trace, y):
    """The node's status, had the runtime given `y`."""
    return check_both_ways(node, replace(trace, arrays={**trace.arrays, "y0": y})).status


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
def test_distances_on_generated_shapes(device, metric, dtype):
    for seed, width in enumerate([1, 2, 5, 17, 64, 300, 2000]):
        rows, others = np.random.default_rng(seed).integers(2, 30, 2)
        a, b = noise(rows, width, seed=seed, dtype=dtype), noise(others, width, seed=seed + 50, dtype=dtype)
        assert_bound_holds(device, CDIST, [a, b], metric=metric)
        np.testing.assert_allclose(computed(device, CDIST, [a, b], metric=metric)[0], cdist(a, b, metric), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
def test_distances_may_cancel_and_underflow(device, metric, dtype):
    a = noise(20, 33, dtype=dtype)
    for rows in (a, a + 1000, a * 1e-22, a * 1e15, np.full((3, 5000), 0.1, dtype), a * 0):
        assert_bound_holds(device, CDIST, [rows, rows], plant=False, metric=metric)


def test_the_engines_own_distances_do_not_cancel(device):
    a = noise(9, 4, dtype="float64") + 1e9
    np.testing.assert_allclose(computed(device, CDIST, [a, a], metric="euclidean")[0], cdist(a, a), rtol=1e-12)


def test_a_distance_from_a_row_to_itself_is_held_to_the_root_of_the_rounding(device):
    a = noise(4, 8)
    node, trace = traced(device, CDIST, [a, a], metric="euclidean")
    for share, status in ((1e-3, "ok"), (1e-2, "wrong"), (np.nan, "wrong")):
        y = cdist(a, a).astype(np.float32)
        y[0, 0] = share * np.linalg.norm(a[0])
        assert status_of(node, trace, y) == status


@pytest.mark.parametrize(("value", "status"), [(1e20, "ambiguous"), (np.inf, "ambiguous"), (np.nan, "ok")])
def test_a_row_out_of_range_leaves_the_other_distances_held(device, value, status):
    a = noise(4, 3)
    a[0, 0] = value
    node, trace = traced(device, CDIST, [a, a], metric="euclidean")
    y = trace.on_host("y0").copy()
    assert status_of(node, trace, y) == status
    y[1, 2] *= 1.001
    assert status_of(node, trace, y) == "wrong"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_inverses_on_generated_shapes(device, dtype):
    for seed, shape in enumerate([(1, 1), (2, 2), (5, 3, 3), (2, 3, 4, 4), (9, 9), (40, 40), (150, 150)]):
        if dtype != "float16" or shape[-1] < 10:
            x = noise(*shape, seed=seed) + 3 * shape[-1] ** 0.5 * np.eye(shape[-1])[::-1]
            assert_bound_holds(device, INVERSE, [x.astype(dtype)])


@pytest.mark.parametrize("size", [2, 3, 8, 30])
def test_inverses_of_ill_conditioned_and_badly_scaled_matrices(device, size):
    x = noise(50, size, size, dtype="float64")
    left, _, right = np.linalg.svd(x)
    assert_bound_holds(device, INVERSE, [(left * np.logspace(0, -4, size) @ right).astype(np.float32)], plant=False)
    assert_bound_holds(device, INVERSE, [(left * np.logspace(-6, 6, size)).astype(np.float32)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inverses_of_orthogonal_matrices_whose_elimination_grows(device, dtype):
    assert_bound_holds(device, INVERSE, [np.linalg.qr(noise(400, 400, dtype="float64"))[0].astype(dtype)], plant=False)


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 4]], [[1, 1], [1, 1 + 2e-7]], [[np.nan, 0], [0, 1]]])
def test_a_singular_matrix_leaves_the_rest_of_its_batch_held(device, matrix):
    node, trace = traced(device, INVERSE, [np.array([matrix, [[2, 1], [1, 3]]], np.float32)])
    y = trace.on_host("y0").copy()
    assert status_of(node, trace, y) == "ambiguous"
    y[1, 0, 0] *= 1.001
    assert status_of(node, trace, y) == "wrong"


@pytest.mark.parametrize(
    "mode",
    [
        *(
            {"tokenexp": p}
            for p in (r"[a-zA-Z0-9_]+", r"\b\w\w+\b", "a|ab|b..", r"\pL*", "^.", "(?i)A.?", r"\S+$", ".")
        ),
        *({"separators": s} for s in ([" "], [" ", "[.]", r"\n"], ["a|ab", "é+"], ["b", "ab"], ["^a", " "], [""])),
    ],
    ids=str,
)
def test_tokens_of_generated_texts(device, mode):
    rng, letters = np.random.default_rng(0), list("aaabbB1_   .\né語🙂")
    by_character = mode in ({"tokenexp": "."}, {"separators": [""]})
    for index, shape in enumerate([(1,), (7,), (3, 1), (2, 4), (9,), (3, 3)]):
        texts = strings(["".join(rng.choice(letters, rng.integers(25))) for _ in range(np.prod(shape))])
        settings = {"mark": index % 2, "mincharnum": 1 if by_character else 1 + index % 3, "pad_value": "é" * index}
        judged = verdict(device, TOKENIZER, [texts.reshape(shape)], **mode, **settings)
        assert judged.status == "ok", judged.reason


def test_padding_lies_outside_the_marks_and_a_changed_token_is_wrong(device):
    node, trace = traced(device, TOKENIZER, [strings(["to be", "or"])], separators=[" "], **(PLAIN | {"mark": 1}))
    assert status_of(node, trace, strings([["\2", "to", "be", "\3"], ["\2", "or", "\3", "#"]])) == "ok"
    assert status_of(node, trace, strings([["\2", "to", "be", "\3"], ["\2", "or", "#", "\3"]])) == "wrong"


@pytest.mark.parametrize("mode", [{"separators": [" "]}, {"tokenexp": "a"}, {"tokenexp": "."}], ids=str)
@pytest.mark.parametrize("shape", [(0,), (2, 0), (2,), (2, 3)])
def test_texts_without_tokens(device, mode, shape):
    judged = verdict(device, TOKENIZER, [np.full(shape, "", object)], **mode, **(PLAIN | {"mark": 1}))
    assert judged.status == "ok", judged.reason


def test_onnxruntime_is_blamed_for_the_shape_of_an_empty_batch_of_texts(device):
    texts, settings = [np.empty((0, 2), object)], {"separators": [" "], **PLAIN}
    assert computed(device, TOKENIZER, texts, **settings)[0].shape == (0, 2, 0)
    assert verdict(device, TOKENIZER, texts, **settings).status == "wrong"


def test_onnxruntime_is_blamed_for_dropping_the_character_after_an_empty_separator(device):
    texts, settings = [strings(["one two"])], {"separators": [r"\b"], **PLAIN}
    assert computed(device, TOKENIZER, texts, **settings)[0].tolist() == [["one", " ", "two"]]
    assert verdict(device, TOKENIZER, texts, **settings).status == "wrong"


@pytest.mark.parametrize(
    ("mode", "words"),
    [({"tokenexp": "(?=a)"}, "RE2 refuses"), ({}, "either separators or tokenexp")],
)
def test_a_tokenizer_that_cannot_work_says_why(device, mode, words):
    with pytest.raises(NodewiseError, match=words):
        computed(device, TOKENIZER, [strings(["a"])], **mode, **PLAIN)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64", "str"])
@pytest.mark.parametrize(("positive", "seed"), [(1, 0), (0, 42), (1, 2**32 - 1)])
def test_hashes_of_every_type(device, dtype, positive, seed):
    rng = np.random.default_rng(seed)
    if dtype == "str":
        x = strings(["".join(rng.choice(list("abcé語"), length % 12)) for length in range(24)])
    else:
        x = np.frombuffer(rng.bytes(24 * np.dtype(dtype).itemsize), dtype)
    node, trace = traced(device, HASH, [x.reshape(4, 6)], positive=positive, seed=seed)
    y = trace.on_host("y0").copy()
    assert status_of(node, trace, y) == "ok"
    y[2, 3] ^= 1
    assert status_of(node, trace, y) == "wrong"


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float32", "float64"])
def test_ranges_with_and_without_a_step(device, dtype):
    for values in ([2, 9], [30, -4, -3.3], [[1], [50], [7.1]], [5, 5]):
        inputs = [np.array(value).astype(dtype) for value in values]
        assert_bound_holds(device, "com.microsoft.Range", inputs, plant=dtype[0] == "f" and values != [5, 5])


@pytest.mark.parametrize("seed", range(6))
def test_transposed_convolution_takes_its_padding_from_an_input(device, seed):
    rng, group = np.random.default_rng(seed), 1 + seed % 2
    x, w = noise(2, 4, *rng.integers(4, 8, 2), seed=seed), noise(4, 3, *rng.integers(2, 4, 2), seed=seed + 9)
    inputs = [x, w, rng.integers(0, 3, 4), noise(3 * group) if seed % 3 else None]
    settings = {"group": group, "strides": rng.integers(1, 4, 2).tolist(), "dilations": rng.integers(1, 3, 2).tolist()}
    assert_bound_holds(device, "com.microsoft.ConvTransposeWithDynamicPads", inputs, **settings)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("seed", range(12))
def test_crops_on_generated_shapes(device, mode, seed):
    rng = np.random.default_rng(seed)
    x = noise(2, 3, *rng.integers(1, 40, 2), seed=seed)
    # Tenths put points on the image's edge and midway between cells.
    boxes = np.concatenate([rng.uniform(-0.2, 1.2, (8, 4)), rng.integers(-2, 13, (30, 4)) / 10, [[0, 0, 1, 1]]])
    owners, size = rng.integers(0, 2, len(boxes), np.int32), np.array([1 + seed, 12 - seed], np.int32)
    assert_bound_holds(device, CROP, [x, boxes.astype(np.float32), owners, size], mode=mode, extrapolation_value=0.5)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_the_edge_of_a_crop_is_held_and_infinities_may_spread(device, mode):
    x = noise(1, 1, 6, 6)
    x[0, 0, 2, 2] = np.inf
    inputs = [x, np.array([[0, 0, 1, 1]], np.float32), np.zeros(1, np.int32), np.array([11, 6], np.int32)]
    node, trace = traced(device, CROP, inputs, mode=mode)
    y = trace.on_host("y0").copy()
    assert status_of(node, trace, y) == "ok"
    y[0, 0, -1, -1] *= 0.999
    assert status_of(node, trace, y) == "wrong"
