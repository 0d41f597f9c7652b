"""CNTK models of our own, with the values that CNTK 2.7 gave for them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.convert import elementwise, layers
from engine.convert.builder import RULES
from engine.convert.model import convert
from engine.convert.names import Names
from engine.device import CPU
from engine.errors import InputError, Unsupported
from engine.formats.model import load_model
from engine.graph import CNTK_DOMAIN, Graph, Node
from engine.ops.registry import OPERATORS
from engine.request import Source
from engine.run import run_model
from engine.samples import read_samples
from tests.support.models import CNTK, assert_as_recorded, blamed, report_on

CASES = ["convnet", "windows", "elementwise", "shapes", "sequence"]


def load(case):
    model = load_model(Source.local(CNTK / case / "model.cntk"))
    return model, read_samples(model, [Source.local(CNTK / case / "inputs.npz")], [])[0]


def verify(case, **options):
    return report_on(CNTK / case / "model.cntk", CNTK / case / "inputs.npz", **options)


@pytest.mark.parametrize("case", CASES)
def test_the_native_run_gives_what_cntk_gave(device, case):
    assert_as_recorded(run_model(*load(case), device), CNTK / case / "expected.npz")


@pytest.mark.parametrize("case", CASES)
def test_the_converted_model_is_valid_and_gives_what_cntk_gave(case):
    model, sample = load(case)
    conversion = convert(model)
    onnx.checker.check_model(conversion.proto, full_check=True)
    session = onnxruntime.InferenceSession(conversion.proto.SerializeToString(), providers=[CPU.provider])
    feeds = {conversion.targets[uid]: array for uid, array in sample.items()}
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
    got = {uid: outputs[name] for uid, name in conversion.targets.items() if name in outputs}
    assert_as_recorded(got, CNTK / case / "expected.npz")


@pytest.mark.parametrize("case", CASES)
def test_a_check_proves_the_conversion(device, case):
    report = verify(case, expected=CNTK / case / "expected.npz", device=device)
    assert (report.verdict, report.model.format, report.findings) == ("pass", "cntk-v2", [])
    assert f"matches CNTK in {len(load(case)[0].graph.nodes)} functions" in report.summary


def test_every_operator_can_be_converted_and_is_in_a_recorded_case():
    native = {name for domain, name in OPERATORS if domain == CNTK_DOMAIN}
    assert native == set(RULES)
    recorded = {node.op for case in CASES for node in load(case)[0].graph.nodes}
    # CNTK 2.7 no longer writes these. They share their code with StableSigmoid, NoOp and Softmax.
    assert native - recorded == {"Sigmoid", "Pass", "LogSoftmax"}


def test_a_fault_of_the_converter_is_blamed_on_its_region(device, monkeypatch):
    placement = layers._placement

    def swapped(windows):
        pads = placement(windows)["pads"]
        return placement(windows) | {"pads": pads[2:] + pads[:2]}

    monkeypatch.setattr(layers, "_placement", swapped)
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


def test_a_model_beyond_the_converter_is_incomplete_and_says_why():
    report = verify("recurrent")
    assert (report.verdict, {node.status for node in report.nodes}) == ("incomplete", {"unchecked"})
    assert "no PastValue operator" in report.summary
    with pytest.raises(Unsupported, match="recurrence"):
        run_model(*load("recurrent"), CPU)
