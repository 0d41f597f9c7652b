"""Recorded tensors, and the user's own budget."""

import numpy as np
import onnxruntime
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.errors import InputError
from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER
from tests.support.models import TINY, TINY_INPUTS, blamed, noise, parse, report_on, write_case


@pytest.fixture
def tensors():
    return run_model(load_model(Source.local(TINY)), dict(np.load(TINY_INPUTS)), CPU, all_nodes=True)


@pytest.fixture
def against(tmp_path):
    def run(recorded, case=(TINY, TINY_INPUTS), **options):
        np.savez(tmp_path / "recorded.npz", **recorded)
        return report_on(*case, expected=tmp_path / "recorded.npz", **options)

    return run


def test_tensors_from_another_honest_runtime_agree(device, against, tensors):
    report = against(tensors, device=device)
    assert (report.verdict, [tensor.name for tensor in report.expected]) == ("pass", list(tensors))
    optimised = onnxruntime.InferenceSession(TINY, providers=[CPU_PROVIDER]).run(None, dict(np.load(TINY_INPUTS)))
    assert against({"probabilities": optimised[0]}, device=device).verdict == "pass"


def test_the_first_tensor_that_departs_is_named(device, against, tensors):
    for name in ("probabilities", "pooled"):
        tensors[name].flat[5] *= 1.0002
    report = against(dict(reversed(tensors.items())), device=device)
    assert blamed(report) == [("expected", ["pool"])]
    assert "first of 2" in report.findings[0].message


@pytest.mark.parametrize("spoil", [lambda y: y[:1], lambda y: y * np.nan, lambda y: y + np.inf, lambda y: y[::-1]])
def test_a_spoilt_recording_fails(against, tensors, spoil):
    assert against({"probabilities": spoil(tensors["probabilities"])}).verdict == "fail"
    assert against({"probabilities": spoil(tensors["probabilities"])}, rtol=1e-4).verdict == "fail"


def test_a_dump_with_other_names_and_layouts_is_matched_by_value(device, against, tensors):
    dump = {"stem": tensors["active"].transpose(0, 2, 3, 1), "head": tensors["logits"], "out": tensors["probabilities"]}
    # Neither of these is in the ONNX model, though the first resembles a tensor that is.
    report = against(dump | {"unbiased": tensors["convolved"] + 0.01, "other": noise(7)}, device=device)
    assert report.verdict == "pass"
    assert [tensor.name for tensor in report.expected if tensor.error] == ["active", "logits", "probabilities"]
    spoilt = against(dump | {"head": dump["head"] * 1.01, "out": dump["out"] * 1.01})
    assert blamed(spoilt) == [("expected", ["pool", "dense"])]
    assert blamed(against({"stem": dump["stem"], "out": noise(2, 10)})) == [("expected", ["pool", "dense", "softmax"])]


def test_a_huge_element_does_not_excuse_the_others(against, tmp_path):
    x = np.float32([1e30, 0.3, 0.7, 0.9, 1.1])
    case = write_case(tmp_path, parse("(float[5] x) => (float[5] y) { y = Sqrt (x) }"), x=x)
    assert against({"y": np.sqrt(x)}, case).verdict == "pass"
    assert against({"y": np.sqrt(x) + np.float32([0, 1e-4, 0, 0, 0])}, case).verdict == "fail"


def test_the_tolerance_follows_the_models_conditioning(against, tmp_path):
    text = "(float[64] x, float[64] big) => (float[64] y) { s = Add (x, big)  y = Sub (s, big) }"
    x = noise(64)
    assert against({"y": x}, write_case(tmp_path, parse(text), x=x, big=np.full(64, 1e4, "float32"))).verdict == "pass"
    assert against({"y": x + 1e-3}, write_case(tmp_path, parse(text), x=x, big=noise(64, seed=1))).verdict == "fail"


def test_integers_must_be_equal(against, tmp_path):
    x = np.array([2**60, 5])
    case = write_case(tmp_path, parse("(int64[2] x) => (int64[2] y) { y = Neg (x) }"), x=x)
    assert against({"y": -x}, case).verdict == "pass"
    assert against({"y": 1 - x}, case).verdict == "fail"


def test_a_budget_replaces_the_derived_tolerance_for_outputs(against, tensors):
    loose = {"probabilities": tensors["probabilities"] * 1.001}
    assert (against(loose).verdict, against(loose, rtol=0.002).verdict) == ("fail", "pass")


def test_with_no_recording_a_budget_is_held_against_float64(device):
    assert blamed(report_on(TINY, TINY_INPUTS, atol=1e-12, device=device)) == [("expected", ["softmax"])]
    assert report_on(TINY, TINY_INPUTS, atol=1e-5, device=device).verdict == "pass"


def test_a_difference_behind_an_unchecked_node_is_not_judged_without_a_budget(against, tmp_path):
    case = write_case(
        tmp_path, parse("(float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.SampleOp (x) }"), x=noise(2, 2)
    )
    report = against({"y": np.ones((2, 2), "float32")}, case)
    assert (report.verdict, report.expected[0].error) == ("incomplete", None)
    assert against({"y": np.ones((2, 2), "float32")}, case, atol=0.01).verdict == "fail"


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"probabilites": [1.0]}, 'Did you mean "probabilities"'),
        ({}, "holds no tensors"),
        ({"logits": ["a"]}, "no numbers"),
    ],
)
def test_a_recording_that_compares_nothing_is_refused(against, recorded, message):
    with pytest.raises(InputError, match=message):
        against(recorded)
