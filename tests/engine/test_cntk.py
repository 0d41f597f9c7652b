"""CNTK models of our own, with the values that CNTK 2.7 gave for them."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.arrays.device import CPU
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.cntk.convert import cells, elementwise, loops, saving, sequences, windows
from nodewise.engine.cntk.convert.builder import RULES
from nodewise.engine.cntk.convert.model import convert
from nodewise.engine.cntk.convert.names import Names
from nodewise.engine.cntk.v2.dictionary import Axis
from nodewise.engine.cntk.v2.loops import functions_of
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import CNTK_DOMAIN, Graph, Node
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import with_outputs
from nodewise.engine.ops.registry import OPERATORS
from nodewise.engine.request import Source
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER
from tests.support.cntk_graphs import Draft, random_model
from tests.support.models import CNTK, TINY, TINY_INPUTS, assert_as_recorded, blamed, noise, report_on

CASES = sorted(path.parent.name for path in CNTK.glob("*/model.cntk"))


def load(case):
    model = load_model(Source.local(CNTK / case / "model.cntk"))
    return model, read_samples(model, [Source.local(CNTK / case / "inputs.npz")])[0]


def run_converted(model, sample, opset=18):
    """With onnxruntime's own optimisations, as a user would deploy it."""
    conversion = convert(model, opset)
    onnx.checker.check_model(conversion.proto, full_check=True)
    session = onnxruntime.InferenceSession(conversion.proto.SerializeToString(), providers=[CPU_PROVIDER])
    feeds = {conversion.targets[uid]: array for uid, array in sample.items()}
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
    return {uid: outputs[name] for uid, name in conversion.targets.items() if name in outputs}


def assert_same(got, want):
    assert set(got) == set(want)
    for key, array in want.items():
        np.testing.assert_allclose(got[key], array, 1e-3, 1e-4, equal_nan=False, err_msg=key, strict=True)


def verify(case, **options):
    return report_on(CNTK / case / "model.cntk", CNTK / case / "inputs.npz", **options)


@pytest.mark.parametrize("case", CASES)
def test_the_native_run_gives_what_cntk_gave(device, case):
    assert_as_recorded(run_model(*load(case), device), CNTK / case / "expected.npz")


@pytest.mark.parametrize("case", CASES)
def test_the_converted_model_is_valid_and_gives_what_cntk_gave(case):
    assert_as_recorded(run_converted(*load(case)), CNTK / case / "expected.npz")


@pytest.mark.parametrize("case", CASES)
def test_a_check_proves_the_conversion(device, case):
    report = verify(case, expected=CNTK / case / "expected.npz", device=device)
    assert (report.verdict, report.model.format, blamed(report)) == ("pass", "cntk-v2", [])
    assert f"matches CNTK in {len(convert(load(case)[0]).regions)} function" in report.summary


def test_every_operator_can_be_converted_and_is_in_a_recorded_case():
    native = {name for domain, name in OPERATORS if domain == CNTK_DOMAIN}
    assert native == set(RULES)
    recorded = {f.op for case in CASES for node in load(case)[0].graph.nodes for f in (node, *functions_of(node))}
    # CNTK 2.7 writes these only when it has read them from a v1 file.
    old = {"Sigmoid", "Pass", "LogSoftmax", "SumAll", "SquaredError", "CrossEntropyWithSoftmax"}
    assert native - recorded == {*old, "UserFunction"}


@pytest.mark.parametrize("case", ["sequence", "cells", "loops", "stack", "dynamic", "training"])
def test_neither_the_gaps_nor_wider_padding_reach_a_result(case):
    model, sample = load(case)
    wide = dict(sample)
    for uid in set(sample) & set(model.graph.lengths):
        padded = np.pad(sample[uid], [(0, 0), (0, 2), *[(0, 0)] * (sample[uid].ndim - 2)])
        wide[uid] = filled(np, padded, sample[f"{uid}.lengths"], np.nan)
    expected = np.load(CNTK / case / "expected.npz")
    for got in (run_model(model, wide, CPU), run_converted(model, wide)):
        cut = {k: v[:, : expected[k].shape[1]] if k in model.graph.lengths else v for k, v in got.items()}
        assert_as_recorded(cut, CNTK / case / "expected.npz")


@pytest.mark.parametrize("size", [(5, 9), (6, 4), (11, 5)])
def test_a_free_size_stays_free(size):
    model, sample = load("free")
    sample = {uid: noise(3, 2, *size) for uid in sample}
    assert_same(run_converted(model, sample), run_model(model, sample, CPU))


@pytest.mark.parametrize("seed", range(60))
def test_the_native_run_and_the_conversion_agree_on_a_random_graph(seed):
    model, sample = random_model(seed)
    assert_same(run_converted(model, sample, (18, 13, 21, 28)[seed % 4]), run_model(model, sample, CPU))


@pytest.mark.parametrize(
    ("case", "operators"),
    [
        ("cells", ["GRU", "LSTM", "RNN", "RNN"]),
        ("stack", ["LSTM", "LSTM", "RNN", "RNN", "RNN"]),
        ("loops", ["Scan"] * 6),  # The last two are LSTMs with a projection, and with every step's memory read.
    ],
)
def test_a_loop_becomes_a_standard_cell_just_where_that_is_exact(case, operators):
    written = [node.op_type for node in convert(load(case)[0]).proto.graph.node]
    assert sorted(op for op in written if op in ("LSTM", "GRU", "RNN", "Scan")) == operators
    assert case != "cells" or "MatMul" not in written  # The cells project their own input.


def test_a_product_with_one_hot_vectors_becomes_a_lookup():
    draft = Draft(1)
    words = draft.input((2,), 2)
    draft.sample[words] *= 3  # Some indices are negative, and some too large.
    model = draft.model(
        draft.apply("Times", draft.weights(3, 4), draft.apply("OneHot", words, numClass=3, onehotAxis=Axis(0)))
    )
    assert "MatMul" not in [node.op_type for node in convert(model).proto.graph.node]
    assert_same(run_converted(model, draft.sample), run_model(model, draft.sample, CPU))


def swap_gates(monkeypatch):
    weights = cells._weights
    monkeypatch.setattr(cells, "_weights", lambda forms, g, states: weights(forms, [*g[1::-1], *g[2:]], states))


def run_on_into_the_gaps(monkeypatch):
    exist = sequences.steps_ahead_exist
    monkeypatch.setattr(loops, "steps_ahead_exist", lambda region, x, lengths, offset: exist(region, x, lengths, 0))


def nudge_a_bias(monkeypatch):
    layer = loops._layer
    monkeypatch.setattr(
        loops, "_layer", lambda r, each, *rest: layer(r, [replace(c, b=c.b + 1e-3) for c in each], *rest)
    )


@pytest.mark.parametrize(
    ("case", "plant", "operators"),
    [
        ("cells", swap_gates, ["GRU"]),
        ("recurrent", swap_gates, ["LSTM"]),
        ("loops", run_on_into_the_gaps, ["Scan"]),
        ("loops", lambda monkeypatch: monkeypatch.setitem(elementwise.UNARY, "Sin", "Tanh"), ["Scan"]),
        ("recurrent", nudge_a_bias, ["LSTM"]),
        ("stack", nudge_a_bias, ["LSTM", "LSTM", "RNN", "RNN", "RNN"]),
    ],
)
def test_a_fault_in_a_converted_loop_is_blamed_on_that_loop(monkeypatch, case, plant, operators):
    plant(monkeypatch)
    report = verify(case)
    named = {name for _, nodes in blamed(report) for name in nodes}
    assert {kind for kind, _ in blamed(report)} == {"conversion"}
    assert sorted(n.op for n in report.nodes if n.name in named and n.op in ("LSTM", "GRU", "RNN", "Scan")) == operators


def test_a_recorded_tensor_inside_a_loop_is_judged(tmp_path):
    tensors = run_model(*load("recurrent"), CPU, all_nodes=True)
    np.savez(tmp_path / "right.npz", **tensors)
    report = verify("recurrent", expected=tmp_path / "right.npz")
    assert (report.verdict, sum(entry.error is not None for entry in report.expected)) == ("pass", len(tensors))
    gate = next(name.source for name in report.names if name.target is None and "Sigmoid" in name.source)
    np.savez(tmp_path / "wrong.npz", **{gate: tensors[gate] * 1.001})
    assert [kind for kind, _ in blamed(verify("recurrent", expected=tmp_path / "wrong.npz"))] == ["expected"]


def test_a_form_that_costs_something_says_so():
    remarks = " ".join(verify("doubles").remarks)
    assert '" and 1 more, onnxruntime has no float64 convolution' in remarks
    assert "no float64 Sinh, so that is computed in float32" in remarks


@pytest.mark.parametrize(
    ("case", "opset", "message"), [("dynamic", 13, "opset 16 or"), ("draws", 22, "up to opset 21")]
)
def test_an_opset_that_cannot_express_the_model_is_refused(case, opset, message):
    with pytest.raises(Unsupported, match=message):
        convert(load(case)[0], opset)


def test_weights_too_large_for_one_file_are_saved_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 100)
    draft = Draft(0)
    model = draft.model(draft.apply("Times", draft.weights(40, 30), draft.input((40,), 1)))
    for _ in range(2):
        saving.save_model(convert(model).proto, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == 40 * 30 * 4
    (weights,) = onnx.load(tmp_path / "m.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), *model.graph.constants.values())


def test_chosen_outputs_need_only_their_own_inputs(tmp_path):
    whole, sample = load("training")
    model = with_outputs(whole, ["z"])
    assert [model.graph.labels.get(port.name) for port in model.graph.inputs] == ["features", None]
    own = {port.name: sample[port.name] for port in model.graph.inputs}
    everything = run_model(whole, sample, CPU, all_nodes=True)
    for got in (run_model(model, own, CPU), run_converted(model, own)):
        assert_same(got, {key: everything[key] for uid in model.graph.outputs for key in (uid, f"{uid}.lengths")})
    np.savez(tmp_path / "features.npz", **own)
    assert report_on(CNTK / "training/model.cntk", tmp_path / "features.npz", outputs=("z",)).verdict == "pass"


def test_outputs_may_be_chosen_in_an_onnx_model_too():
    first = load_model(Source.local(TINY)).graph.nodes[0]
    report = report_on(TINY, TINY_INPUTS, outputs=first.outputs)
    assert (report.verdict, [node.name for node in report.nodes]) == ("pass", [first.name])


@pytest.mark.parametrize(("key", "message"), [("layer", "2 tensors called"), ("scor", 'Did you mean "score"')])
def test_an_output_that_is_unknown_or_ambiguous_is_refused(key, message):
    with pytest.raises(InputError, match=message):
        with_outputs(load("sequence")[0], [key])


def test_a_fault_of_the_converter_is_blamed_on_its_region(device, monkeypatch):
    placement = windows._placement

    def swapped(placed):
        pads = placement(placed)["pads"]
        return placement(placed) | {"pads": pads[2:] + pads[:2]}

    monkeypatch.setattr(windows, "_placement", swapped)
    monkeypatch.setitem(elementwise.UNARY, "ReLU", "Abs")
    report = verify("convnet", device=device)
    functions = {name.target: load("convnet")[0].graph.producers.get(name.source) for name in report.names}
    found = [(kind, functions[nodes[-1]].op) for kind, nodes in blamed(report)]
    assert found == [("conversion", "Convolution"), ("conversion", "ReLU")]
    assert {node.status for node in report.nodes} == {"ok"}  # onnxruntime did as it was told.


def test_a_changed_weight_is_a_conversion_fault(monkeypatch):
    from_array = onnx.numpy_helper.from_array
    monkeypatch.setattr(
        onnx.numpy_helper, "from_array", lambda a, name: from_array(a * 1.001 if name == "W" else a, name)
    )
    assert {kind for kind, _ in blamed(verify("convnet"))} == {"conversion"}


def test_names_are_one_to_one_and_keep_the_users_own():
    model, _ = load("sequence")
    names = convert(model).names
    assert {name.source for name in names} >= {*model.graph.producers, *model.graph.constants}
    assert len({name.target for name in names}) == len(names)
    assert [name.target for name in names if name.label in ("steps", "score", "größe <b>")] == [
        "steps",
        "score",
        "größe <b>",
    ]
    assert sorted(name.target[:6] for name in names if name.label == "layer") == ["layer", "layer_"]
    assert {name.target for name in names if name.source.endswith(".lengths")} == {"steps.lengths", "score.lengths"}


@given(st.lists(st.sampled_from(["", "a", "a_F1", "F0", "F2", "a_2", "a/Add"]), min_size=1, max_size=6))
def test_no_choice_of_labels_makes_two_names_collide(labels):
    nodes = tuple(Node(f"F{i}", "NoOp", (), (f"F{i}",)) for i in range(len(labels)))
    graph = Graph(nodes, (), (nodes[-1].name,), {}, {f"F{i}": label for i, label in enumerate(labels) if label})
    names = Names(graph).of
    assert len(set(names.values())) == len(labels)
    assert names[nodes[-1].name] == labels[-1] or labels[-1] in ("", "F0", "F2")


def test_the_same_model_converts_to_the_same_bytes():
    first, second = (convert(load("convnet")[0]).proto.SerializeToString() for _ in range(2))
    assert first == second


def test_inputs_may_be_keyed_by_the_users_names(tmp_path):
    model, sample = load("sequence")
    keyed = {
        key.replace(uid, label): array
        for key, array in sample.items()
        for uid, label in model.graph.labels.items()
        if key.split(".")[0] == uid
    }
    assert set(keyed) == {"steps", "steps.lengths", "context"}
    np.savez(tmp_path / "named.npz", **keyed)
    assert (
        report_on(CNTK / "sequence/model.cntk", tmp_path / "named.npz", expected=CNTK / "sequence/expected.npz").verdict
        == "pass"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps.lengths": [4, 1]}, "none above 3"),
        ({"context": np.zeros((5, 3), "float32")}, "2 samples of .* but 5 of"),
    ],
)
def test_dynamic_axes_that_disagree_are_refused(tmp_path, change, message):
    np.savez(
        tmp_path / "x.npz",
        **{"steps": np.zeros((2, 3, 1, 4, 4), "float32"), "context": np.zeros((2, 3), "float32")} | change,
    )
    with pytest.raises(InputError, match=message):
        report_on(CNTK / "sequence/model.cntk", tmp_path / "x.npz")


def test_a_user_function_is_named_and_never_run_but_what_precedes_it_is_usable():
    draft = Draft(0)
    before = draft.apply("Tanh", draft.input((3,), 1))
    model = draft.model(draft.apply("Exp", draft.apply("UserFunction", before)))
    for attempt in (lambda: convert(model), lambda: run_model(model, draft.sample, CPU)):
        with pytest.raises(Unsupported, match='user-defined function "UserFunction1"'):
            attempt()
    assert list(run_converted(with_outputs(model, [before]), draft.sample)) == [before]


@pytest.mark.parametrize(
    ("ops", "message"),
    [(["Tanh"], "its own result at the same step"), (["PastValue", "FutureValue"], "back and ahead")],
)
def test_a_cycle_that_is_no_recurrence_is_refused(ops, message):
    draft = Draft(0)
    y = draft.apply("Plus", draft.input((3,), 2), None)
    for op in ops:
        y = draft.apply(op, y, *[draft.weights()] * (op != "Tanh"))
    draft.functions[0]["inputs"][1] = y
    with pytest.raises(InputError, match=message):
        draft.model(y)
