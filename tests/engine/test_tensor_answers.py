"""Where several answers are allowed, where onnxruntime's is not among them, and what it no longer runs."""

import numpy as np
import pytest

from tests.support.models import noise
from tests.support.single_node import computed, verdict
from tests.support.traced_node import traced

array = np.array


def floats(*values):
    return array(values, "float32")


def test_any_duplicate_update_may_stay_but_no_other_value(device):
    run = traced(device, "ScatterElements", [floats(1, 2, 3), array([0, 2, -3, 0]), floats(5, 6, 7, 8)])
    assert {run.judged([first, 2, 6]).status for first in (5, 7, 8)} == {"ambiguous"}
    assert {run.judged(y).status for y in ([1, 2, 6], [6, 2, 6], [20, 2, 6], [5, 2, 3], [5, 5, 6])} == {"wrong"}
    assert verdict(device, "ScatterND", [floats(1, 2, 3), array([[0], [2]]), floats(5, 6)]).status == "ok"


def test_unsorted_top_k_may_come_in_any_order_but_must_be_the_top(device):
    run = traced(device, "TopK", [floats(4, 9, 1, 7, 4), array([3])], outputs=2, sorted=0)
    assert run.judged().status == run.judged([4, 9, 7], [0, 1, 3]).status == "ambiguous"
    for answer in (([9, 7, 1], [1, 3, 2]), ([9, 7, 4], [3, 1, 0]), ([9, 9, 7], [1, 1, 3]), ([9, 7, 4], [1, 3, 99])):
        assert run.judged(*answer).status == "wrong"


def test_top_k_gives_a_tie_to_the_lower_index(device):
    run = traced(device, "TopK", [array([3, -(2**63), 3, 2**63 - 1]), array([3])], outputs=2)
    assert run.judged().status == "ok"
    assert run.judged([2**63 - 1, 3, 3], [3, 2, 0]).status == "wrong"


def test_suppression_may_take_equal_scores_in_either_order(device):
    boxes = floats([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    run = traced(device, "NonMaxSuppression", [boxes, floats([[0.9, 0.9, 0.5]]), array([3]), floats(0.5)])
    assert run.judged().status == run.judged([[0, 0, 1], [0, 0, 2]]).status == "ambiguous"
    assert run.judged([[0, 0, 0], [0, 0, 1]]).status == run.judged([[0, 0, 2], [0, 0, 0]]).status == "wrong"


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_over_batches_and_classes(device, centred):
    inputs = abs(noise(2, 80, 4)), noise(2, 3, 80, seed=1), array([12]), floats(0.2), floats(0.1)
    assert verdict(device, "NonMaxSuppression", inputs, center_point_box=centred).status == "ok"


def test_training_dropout_may_drop_any_element_but_must_scale_the_rest(device):
    run = traced(device, "Dropout", [floats(1, 2, 3), array(0.5, "float32"), array(True)], outputs=2)
    assert run.judged().status == run.judged([2, 0, 6], [1, 0, 1]).status == "random"
    assert run.judged([1, 0, 3], [1, 0, 1]).status == run.judged([2, 4, 6], [1, 0, 1]).status == "wrong"


def test_old_dropout_has_a_free_mask(device):
    run = traced(device, "Dropout", [floats(1, 2)], opset=10, outputs=2)
    assert (run.judged().status, run.judged([1, 0]).status) == ("ambiguous", "wrong")


@pytest.mark.parametrize(("op", "x", "below"), [("ReduceMean", [-3, -4], -4), ("ReduceL2", [2, 3], 3)])
def test_an_integer_result_may_be_rounded_either_way(device, op, x, below):
    run = traced(device, op, [array(x, "int32")])
    assert [run.judged([below + step]).status for step in (-1, 0, 1, 2)] == ["wrong", "ambiguous", "ambiguous", "wrong"]


def test_integer_means_keep_their_low_bits(device):
    top = 2**63 - 1
    assert computed(device, "ReduceMean", [array([top, top - 4])])[0].tolist() == [top - 2]
    inputs = array([top, -3]), array([0, 1]), array([top - 3, -4])
    assert computed(device, "ScatterElements", inputs, opset=29, reduction="mean")[0].tolist() == [top - 2, -4]


def test_strings_are_indexed_like_numbers(device):
    words = array([["b", "a"], ["b", "a"], ["", "c"]], object)
    assert verdict(device, "Unique", [words], axis=0, sorted=0, outputs=4).status == "ok"
    assert verdict(device, "GatherND", [words, array([[2, 1], [0, 0]])]).status == "ok"
    assert verdict(device, "ScatterND", [words, array([[2, 1]]), array(["z"], object)]).status == "ok"
    assert computed(device, "Trilu", [words])[0].tolist() == [["b", "a"], ["", "a"], ["", ""]]


FAULTS = {
    "Shrink rounds float64 to float32": ("Shrink", [array([1 + 2.0**-30])], {}),
    "Shrink rounds integers to float32": ("Shrink", [array([2**24 + 1], "int32")], {}),
    "NonZero gives a scalar one row": ("NonZero", [array(1.0, "float32")], {}),
    "Slice backwards to INT_MAX": ("Slice", [floats(1, 2, 3), *array([[1], [2**63 - 1], [0], [-1]])], {}),
    "inverse DFT scales float64 in float32": ("DFT", [noise(1, 5, 2, dtype="float64")], {"inverse": 1}),
    "inverse real DFT of another length": ("DFT", [noise(1, 9, 2), array(8)], {"inverse": 1, "onesided": 1}),
    "LogSoftmax of float64 drops NaN": ("LogSoftmax", [array([1, np.nan, 2, 3])], {}),
    "ReduceLogSumExp truncates each term": ("ReduceLogSumExp", [array([5] + [4] * 30, "int32")], {}),
    "ReduceMean takes int64 through float64": ("ReduceMean", [array([2**60 + 1, 2**60 + 5])], {}),
    "ReduceL1 takes int64 through float64": ("ReduceL1", [array([2**60 + 1, -4])], {}),
    "Einsum takes int64 through float64": ("Einsum", [array([[2**60 + 1, 4], [3, 5]])], {"equation": "ij->j"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_onnxruntime_is_blamed(device, fault):
    op, inputs, attributes = FAULTS[fault]
    assert verdict(device, op, inputs, **attributes).status == "wrong"


X = np.arange(-4, 4, dtype="float32").reshape(2, 2, 2)
PAIR = floats(10, 100)
# onnxruntime has no kernel for these, so the expected values are the specification's, in NumPy.
UNRUN = {
    "Add from an axis": ("Add", 6, [X, PAIR], {"broadcast": 1, "axis": 0}, X + PAIR[:, None, None]),
    "Mul from the end": ("Mul", 1, [X, PAIR], {"broadcast": 1}, X * PAIR),
    "Less from an axis": ("Less", 1, [X, floats(-3, 3)], {"broadcast": 1, "axis": 1}, np.less(X, [[-3], [3]])),
    "PRelu by channel": ("PRelu", 6, [X, PAIR], {}, np.where(X < 0, X * PAIR[:, None], X)),
    "Gemm": ("Gemm", 6, [X[0], X[1], PAIR], {"broadcast": 1, "transB": 1}, X[0] @ X[1].T + PAIR),
    "Gemm of int64": ("Gemm", 13, [array([[2**55 + 1]]), array([[3]]), array([2])], {"beta": -1.0}, [[3 * 2**55 + 1]]),
    "Selu": ("Selu", 1, [floats(1, -np.inf)], {}, floats(1.0507, -np.float32(1.0507) * np.float32(1.6732))),
    "Reshape": ("Reshape", 1, [X], {"shape": [0, -1]}, X.reshape(2, 4)),
    "Concat": ("Concat", 1, [X, -X], {}, np.concatenate([X, -X], 1)),
    "Split": ("Split", 1, [X, floats(2)], {"axis": 2}, X),
    "Tile": ("Tile", 1, [X, floats(3), floats(1)], {}, np.tile(X, (1, 3, 1))),
    "Pad": ("Pad", 1, [PAIR], {"paddings": [1, 2], "value": 7.0}, floats(7, 10, 100, 7, 7)),
    "Clip": ("Clip", 1, [X], {"min": -1.0}, X.clip(-1)),
    "Dropout": ("Dropout", 6, [X], {"is_test": 1}, X),
    "DynamicSlice": ("DynamicSlice", 9, [X, array([1]), array([9]), array([2])], {}, X[..., 1:]),
    "ConstantFill": ("ConstantFill", 7, [PAIR], {"value": 3.0, "dtype": 7, "extra_shape": [1]}, [[3], [3]]),
    "ConstantFill of a shape": ("ConstantFill", 7, [array([1, 2])], {"input_as_shape": 1}, floats([0, 0])),
    "GivenTensorFill": ("GivenTensorFill", 7, [], {"values": [1.0, 2.0], "shape": [2, 1]}, floats([1], [2])),
}


@pytest.mark.parametrize("case", UNRUN)
def test_a_form_that_onnxruntime_lacks_is_computed(device, case):
    op, opset, inputs, attributes, want = UNRUN[case]
    (got,) = computed(device, op, inputs, opset=opset, **attributes)
    np.testing.assert_array_equal(got, array(want), strict=True)
