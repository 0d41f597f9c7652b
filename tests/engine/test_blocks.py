"""Working block by block gives what working on whole tensors does."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.arrays import blocks
from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.fast_path import fast_check
from nodewise.engine.checks.kernels import LocalCheck, check_node
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.cutting import ELEMENTWISE, RULES
from nodewise.engine.ops.registry import tensor_of
from tests.support.models import noise
from tests.support.single_node import traced

X = noise(3, 4, 5, 6)
CODES = (abs(X) * 10).astype("int8")
OTHERS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"), (noise(4, 1, 6, seed=1),)),
    **dict.fromkeys(("Sum", "Mean"), (noise(6, seed=1), noise(3, 1, 1, 1))),
    "Pow": (np.float32(2),),
    "Clip": (None, np.float32(0.5)),
}
CASES = [
    *((op, [abs(X) if op in ("Sqrt", "Log") else X, *OTHERS.get(op, ())], {}) for op in ELEMENTWISE.split()),
    *((f"com.microsoft.{op}", [X], {}) for op in ("Gelu", "QuickGelu")),
    *((f"com.microsoft.{op}", [X, noise(6)], {}) for op in ("BiasGelu", "FastGelu")),
    *((op, [X], {"axis": axis}) for op in ("Softmax", "LogSoftmax") for axis in (-1, 2)),
    ("Softmax", [X], {"opset": 11}),
    ("LayerNormalization", [X, noise(5, 6), noise(5, 6, seed=1)], {"axis": 2, "outputs": 3}),
    ("RMSNormalization", [X, noise(6)], {"opset": 23}),
    ("SimplifiedLayerNormalization", [X, noise(6)], {}),
    ("QuantizeLinear", [X, np.float32(0.1), np.uint8(100)], {}),
    ("DequantizeLinear", [(X * 20).astype("int8"), np.float32([0.1])], {}),
    *((op, [X], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}) for op in ("MaxPool", "AveragePool")),
    ("GlobalAveragePool", [X], {}),
    ("BatchNormalization", [X, noise(4), noise(4, seed=1), noise(4, seed=2), 1 + abs(noise(4))], {}),
    ("Conv", [X, noise(6, 2, 3, 3), noise(6)], {"group": 2, "strides": [1, 2]}),
    *(("MatMul", [X, noise(*shape)], {}) for shape in ((6, 7), (4, 6, 2), (2, 3, 1, 6, 5))),
    ("MatMul", [X[:1, :1], noise(6, 7)], {}),
    *(("Gemm", [X[0, 0], noise(6, 6), noise(6)], {"transB": turned}) for turned in (0, 1)),
    ("MatMulInteger", [CODES.astype("uint8"), CODES[0, 0].T, np.uint8(3), CODES[0, 0, :, 0]], {}),
    ("com.microsoft.MatMulIntegerToFloat", [CODES.astype("uint8"), CODES[0, 0].T, np.float32(2), noise(5)], {}),
    ("com.microsoft.DynamicQuantizeMatMul", [X, CODES[0, 0].T, noise(5), CODES[0, 0, :, 0], noise(5)], {}),
    (
        "com.microsoft.MatMulNBits",
        [noise(2, 32), CODES.astype("uint8").reshape(-1)[:80].reshape(5, 2, 8), noise(10)],
        {"K": 32, "N": 5, "block_size": 16},
    ),
    ("Add", [noise(5, 1), noise(4, 1, 9)], {}),
]
CASES = [(op, [X > 0, X, noise(6)] if op == "Where" else inputs, settings) for op, inputs, settings in CASES]
CASES = [(op, inputs, {"opset": 24} if op == "Swish" else settings) for op, inputs, settings in CASES]


def small_blocks(monkeypatch, size=7):
    for name in ("CACHED", "LARGE", "ON_DEVICE"):
        monkeypatch.setattr(blocks, name, size)


def quickly(node, trace):
    return fast_check(node, trace, reducer_for(trace.device.xp))()


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 60))
def test_boxes_cover_each_cell_once_and_in_order(shape, most):
    cells = np.arange(math.prod(shape)).reshape(shape)
    parts = [cells[box].ravel() for box in blocks.boxes(shape, most)]
    assert np.concatenate(parts).tolist() == cells.ravel().tolist()
    assert max(map(len, parts)) <= most


def test_every_operator_that_is_cut_has_a_case():
    assert {tuple(op.rpartition(".")[::2]) for op, _, _ in CASES} == set(RULES)


@pytest.mark.parametrize(("op", "inputs", "settings"), CASES, ids=[case[0] for case in CASES])
def test_a_node_in_blocks_has_the_same_values_and_the_same_judgement(device, monkeypatch, op, inputs, settings):
    node, trace = traced(device, op, inputs, **settings)
    given_tensors = [trace.tensor(name) for name in node.inputs]
    whole, judgement = evaluate(device, node, given_tensors), check_node(node, trace)
    small_blocks(monkeypatch)
    joined = Blockwise.of(device, node, given_tensors).tensors(lambda results: list(map(tensor_of, results)))
    for result, tensor in zip(whole, joined, strict=True):
        np.testing.assert_allclose(device.download(tensor), device.download(tensor_of(result)), 1e-7, strict=True)
    quick = quickly(node, trace)
    assert (quick.status, quick.error.at) == ("ok", judgement.error.at)
    assert quick.error.ratio == pytest.approx(judgement.error.ratio, rel=1e-6)

    spoilt = trace.on_host(node.outputs[0]).copy()
    spoilt.reshape(-1)[-1] += 2
    trace = replace(trace, arrays={**trace.arrays, node.outputs[0]: spoilt})
    (local := LocalCheck(trace, None, reducer_for(device.xp))).begin(node)
    found = local.judgement(node)
    assert (found.status, found.error.at) == ("wrong", [size - 1 for size in spoilt.shape])


def test_an_output_with_rows_to_spare_is_not_passed_block_by_block(monkeypatch):
    node, trace = traced(CPU, "Exp", [X])
    small_blocks(monkeypatch)
    longer = np.concatenate([trace.arrays["y0"], trace.arrays["y0"]])
    assert quickly(node, replace(trace, arrays={**trace.arrays, "y0": longer})) is None


@pytest.mark.parametrize(("op", "others"), [("Add", [noise(7)]), ("BatchNormalization", [noise(5)] * 4)])
def test_inputs_that_do_not_fit_are_not_cut_to_fit(monkeypatch, op, others):
    small_blocks(monkeypatch)
    inputs = list(map(CPU.upload, [X, *others]))
    node = Node("n", op, tuple("abcde"[: len(inputs)]), ("y",), opset=17)
    assert Blockwise.of(CPU, node, inputs) is None
    with pytest.raises(Misfit):
        evaluate(CPU, node, inputs)


@pytest.mark.parametrize("op", ["Tanh", "Softmax", "Transpose"])
def test_a_large_node_is_checked_with_no_temporary_of_its_size(op):
    node, trace = traced(CPU, op, [x := noise(64 * blocks.CACHED // 1024, 1024)])
    tracemalloc.start()
    try:
        assert quickly(node, trace).status == "ok"
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 3
    finally:
        tracemalloc.stop()
