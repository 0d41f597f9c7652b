"""CNTK v1 files of our own making, at each model version."""

import contextlib
import random

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk import v1 as cntk_v1
from nodewise.engine.cntk.v1.builder import PYTHON_NAME, PYTHON_UID, RULES
from nodewise.engine.cntk.v1.fields import READERS
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from tests.support.models import assert_as_recorded, report_on
from tests.support.v1_cases import CASES, INSIDE, windows
from tests.support.v1_files import LENGTHS, File, binary, numbers

# One version of each network is enough for what follows the reading.
NETWORKS = sorted({name.rpartition("-")[0]: name for name in CASES}.values())


def save(folder, file, outputs):
    """The paths of the model, its inputs and its expected outputs."""
    paths = folder / "model.cntk", folder / "inputs.npz", folder / "expected.npz"
    paths[0].write_bytes(file.to_bytes([name for name in outputs if not name.endswith(".lengths")]))
    np.savez(paths[1], **file.feeds)
    expected = {name: np.array(y) for name, y in outputs.items()}
    for name in [name for name, y in expected.items() if y.shape[:2] == INSIDE.shape]:
        expected[name][~INSIDE], expected[f"{name}.lengths"] = 0, LENGTHS
    np.savez(paths[2], **{name: y.astype(file.dtype) if y.dtype.kind == "f" else y for name, y in expected.items()})
    return paths


def run(model_path, inputs_path, device=CPU):
    model = load_model(Source.local(model_path))
    return run_model(model, read_samples(model, [Source.local(inputs_path)])[0], device)


def read(data):
    return cntk_v1.read_graph(data, "old.dnn")


def with_input(version=31):
    file = File(version)
    file.input("x", 3)
    return file


@pytest.mark.parametrize("case", CASES)
def test_each_version_gives_the_values_worked_out_in_numpy(tmp_path, case):
    model, inputs, expected = save(tmp_path, *CASES[case]())
    assert_as_recorded(run(model, inputs), expected)


@pytest.mark.parametrize("case", NETWORKS)
def test_a_check_proves_the_conversion(tmp_path, device, case):
    model, inputs, expected = save(tmp_path, *CASES[case]())
    report = report_on(model, inputs, expected=expected, device=device)
    assert (report.verdict, report.model.format) == ("pass", "cntk-v1"), report.summary


def test_the_report_says_that_cntk_pools_hwc_images_differently(tmp_path):
    (remark,) = [
        r for r in report_on(*save(tmp_path, *CASES["hwc_pooling-v1"]())[:2]).remarks if "CNTK 2.7 differs" in r
    ]
    assert '"largest"' in remark
    assert '"mean"' in remark


def test_a_shallow_kernel_saved_from_python_means_groups(tmp_path):
    file = File(31)
    x, w = file.input("x", 4, 4, 4), file.draw(2, 3, 2, 2, 2)
    fields = file.window((2, 2, 2), (1,), 6), b"\0", (1,)
    name = file.node("Convolution", file.parameter(w), "x", fields=fields, name=f"{PYTHON_UID}C1{PYTHON_NAME}conv")
    cells = windows(x, (2, 2), (1, 1)).reshape(2, 3, 2, 2, 3, 3, 2, 2)
    y = np.einsum("btgcyxij,gmcij->btgmyx", cells, w).reshape(2, 3, 6, 3, 3)
    model, inputs, expected = save(tmp_path, file, {name: y})
    assert_as_recorded(run(model, inputs), expected)
    assert read(model.read_bytes()).labels == {name: "conv"}


def test_tensors_keep_their_nodes_names():
    file, outputs = CASES["dense-v1"]()
    graph = read(file.to_bytes())  # With no tagged output, it is the node that nothing reads.
    assert graph.outputs == tuple(outputs)
    assert graph.constants["W"].shape == (4, 3, 2, 5)


def test_a_helper_never_takes_a_nodes_name():
    file = with_input()
    file.node("MatrixL1Reg", "x", name="y")
    file.node("Negate", "x", name="y/Abs")
    graph = read(file.to_bytes())
    assert {name: node.op for name, node in graph.producers.items()} == {
        "y": "SumAll",
        "y/Abs": "Negate",
        "y/Abs_2": "Abs",
    }


@pytest.mark.parametrize("seed", ["I", "Q"], ids=["windows", "linux"])
def test_version_16_has_a_seed_of_either_size(seed):
    file = with_input(16)
    file.node(
        "Dropout", file.node("Dropout", "x", fields=[numbers(f"{seed}Q", 7, 0)]), fields=[numbers(f"{seed}Q", 8, 0)]
    )
    assert [node.op for node in read(file.to_bytes()).nodes] == ["Dropout", "Dropout"]


def test_a_float16_parameter_is_stored_in_32_bits_and_a_cast_has_two_precisions():
    file, halves = with_input(), np.array([0.5, -3, 1e-7], np.float16)
    matrix = b"d", "BMAT", numbers("Q", 2), "", numbers("iQQ3i", 0, 3, 1, *halves.view(np.int16)), "EMAT"
    file.node("LearnableParameter", fields=(numbers("f", 0), (3,), *matrix), name="W", precision="half")
    file.node("Plus", "x", file.node("Cast", "W", precision="float,half"))
    graph = read(file.to_bytes())
    np.testing.assert_array_equal(graph.constants["W"], halves, strict=True)
    assert [node.result_type for node in graph.nodes] == [np.float32, np.float32]


def test_an_rnn_stack_before_version_14_has_its_inputs_swapped_and_an_old_cell_name():
    old, new = with_input(13), with_input(14)
    sizes, weights = numbers("3Q", 1, 2, 2), np.zeros(3 * 4 * (3 + 4 + 2 * 4))
    old.node("RNN", "x", old.parameter(weights, "W"), fields=(sizes, "GRU"))
    new.node("OptimizedRNNStack", new.parameter(weights, "W"), "x", fields=(sizes, "gru", numbers("i", -1)))
    for file in (old, new):
        (node,) = read(file.to_bytes()).nodes
        assert (node.inputs[:2], node.attributes["recurrentOp"]) == (("x", "W"), "gru")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("NCEBasedCrossEntropyWithSoftmax", [numbers("i", 2)]),
        ("NCEBasedCrossEntropyWithSoftmax", []),
        ("LatticeSequenceWithSoftmax", [*"abcde", numbers("6d??", *[0] * 8)]),
        ("TopK", []),
        ("Mean", [b"\0", File(31).matrix(np.zeros(3))]),
    ],
)
def test_a_node_that_cannot_be_computed_is_named_and_spares_the_others(tmp_path, kind, fields):
    file = with_input()
    file.node("Exp", file.node(kind, "x", fields=fields, name="loss"))
    file.node("Tanh", "x", name="y")
    model, inputs, _ = save(tmp_path, file, {})
    with pytest.raises(Unsupported, match=f'"loss" \\(v1.{kind}'):
        run(model, inputs)
    assert report_on(model, inputs).verdict == "incomplete"
    assert report_on(model, inputs, outputs=("y",)).verdict == "pass"


def test_every_rule_has_a_reader():
    assert set(RULES) <= set(READERS)


def test_an_unknown_type_or_version_is_named():
    file = with_input()
    file.node("Teleport", "x", name="far")
    with pytest.raises(Unsupported, match=r'old.dnn: node "far" \(Teleport\) is of an unknown type'):
        read(file.to_bytes())
    with pytest.raises(Unsupported, match="model version 32"):
        read(with_input(32).to_bytes())


HUGE_MATRIX = binary(numbers("f", 0), (2,), b"d", "BMAT", numbers("Q", 4), "", numbers("iQQ", 0, 2**40, 2**40))


@pytest.mark.parametrize(
    ("kind", "inputs", "fields", "cause"),
    [
        ("LearnableParameter", [], [HUGE_MATRIX], "needs .* bytes"),
        ("Reshape", ["x"], [numbers("iiI", 1, 0, 2**30)], "1,073,741,824 axes"),
        ("Reshape", ["x"], [numbers("ii", 1, 0), (2, 2)], r"takes \[3\] for \[2, 2\]"),
        ("RowRepeat", ["x"], [numbers("Q", 2**50)], "repeats its input"),
        ("Slice", ["x"], [numbers("i", 2**30)], "1,073,741,824 items"),
        ("Slice", ["x"], [numbers("iqqii", 1, 2, 5, 1, 1)], "cuts 2:7:1 from an axis of 3"),
        ("Plus", ["x"], [], "cannot have 1 inputs"),
        ("Plus", ["x", "y"], [], "depends on itself"),
    ],
)
def test_an_absurd_node_is_named(kind, inputs, fields, cause):
    file = with_input()
    file.node(kind, *inputs, fields=fields, name="y")
    with pytest.raises(InputError, match=f'old.dnn is a damaged CNTK v1 model: .*"y" \\({kind}\\).*{cause}'):
        read(file.to_bytes(["y"]))


def test_a_recurrence_that_grows_is_refused():
    file = with_input()
    file.node("RowStack", "x", file.delay("PastValue", "h", size=3), fields=[numbers("i", 1)], name="h")
    with pytest.raises(InputError, match="never settle"):
        read(file.to_bytes(["h"]))


@pytest.mark.parametrize("case", ["dense-v1", "shaping-v27"])
def test_a_file_cut_anywhere_is_refused(case):
    data = CASES[case]()[0].to_bytes()
    for end in range(len(cntk_v1.MARK), len(data)):
        with pytest.raises(InputError, match=r"old\.dnn is a damaged .*cut off"):
            read(data[:end])


@pytest.mark.parametrize("case", NETWORKS)
def test_a_damaged_file_gives_only_our_own_errors(case):
    file, outputs = CASES[case]()
    whole, draw, refused = file.to_bytes([next(iter(outputs))]), random.Random(case), 300
    for _ in range(refused):
        data = bytearray(whole)
        for _ in range(draw.choice([1, 1, 3])):
            data[draw.randrange(len(data))] = draw.choice([0, 1, 2, 3, 255, draw.randrange(256)])
        with contextlib.suppress(InputError, Unsupported):
            read(bytes(data))
            refused -= 1
    assert 0 < refused < 300
