"""Tensors that another runtime dumped, all or some."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from safetensors.numpy import save_file

from nodewise.engine.errors import InputError
from nodewise.engine.formats.tensors import save_tensors
from tests.benchmark.models import deep
from tests.support.models import TINY, TINY_INPUTS, blamed, noise, outcome_of, parse, report_on, write_case
from tests.support.traces import dumped, thinned

HALVES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}


class Case:
    def __init__(self, model, inputs):
        self.files, self.proto, self.feeds = (model, inputs), onnx.load(model), dict(np.load(inputs))
        self.outputs = [value.name for value in self.proto.graph.output]

    def dumped(self, *wrong, **how):
        return dumped(self.proto, self.feeds, wrong, **how)

    def outcome(self, tensors, **options):
        save_tensors(trace := self.files[0].with_name("trace.npz"), tensors)
        return outcome_of(*self.files, trace=trace, **options)

    def report(self, tensors, **options):
        return self.outcome(tensors, **options).report


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Three residual blocks with a normalisation each: n0 to n38 make t0 to t38."""
    model = deep(tmp_path_factory.mktemp("blocks") / "model.onnx", 3, width=32)
    return Case(model, model.with_suffix(".npz"))


def case_of(folder, text, **inputs):
    return Case(*write_case(folder, parse(text), **inputs))


def test_a_healthy_trace_passes_with_all_its_tensors_some_or_only_the_output(blocks):
    whole = blocks.dumped()
    parts = whole, thinned(whole, blocks.outputs, 0), {"t38": whole["t38"]}
    reports = list(map(blocks.report, parts))
    assert {report.summary for report in reports} == {"All 39 nodes are right in the trace."}
    assert [any("judged together" in limit.message for limit in r.coverage) for r in reports] == [False, True, True]
    assert (reports[0].environment.runtime.name, reports[0].verdict) == ("trace", "pass")


@pytest.mark.parametrize("number", range(0, 39, 5))
def test_a_fault_is_named_alone_from_all_tensors_and_among_few_from_a_quarter(blocks, number):
    whole, culprit = blocks.dumped(f"n{number}", error=1e-3), f"n{number}"
    assert blamed(blocks.report(whole)) == [("kernel", [culprit])]
    report = blocks.report({name: whole[name] for name in (*list(whole)[number % 4 :: 4], "t38")})
    ((_, nodes),) = blamed(report)
    assert (culprit in nodes, len(nodes) <= 16) == (True, True)
    assert {node.status for node in report.nodes if node.name in nodes} <= {"wrong", "unchecked"}
    assert report.summary.startswith("The runtime behind trace.npz computes ")


def test_two_faults_are_two_findings(blocks):
    whole = blocks.dumped("n1", "n27")
    found = blamed(blocks.report({name: whole[name] for name in ("t3", "t12", "t25", "t29", "t38")}))
    assert found == [("kernel", ["n0", "n1", "n2", "n3"]), ("kernel", ["n26", "n27", "n28", "n29"])]


def test_a_tensor_that_is_only_measured_does_not_clear_its_node(tmp_path):
    text = "(float[4, 8] x) => (y) { [a] a = Tanh (x)  size = Shape (a)  b = Exp (a)  y = Reshape (b, size) }"
    case = case_of(tmp_path, text, x=noise(4, 8))
    report = case.report({"size": np.array([4, 8])})
    assert (report.verdict, report.nodes[0].status) == ("incomplete", "unchecked")


def test_what_lies_behind_the_last_tensor_is_not_passed(blocks):
    report = blocks.report({"t12": blocks.dumped()["t12"]})
    assert (report.verdict, [node.status for node in report.nodes]) == ("incomplete", ["ok"] * 13 + ["unchecked"] * 26)


@pytest.mark.parametrize("precision", HALVES)
def test_a_stated_precision_allows_its_rounding_and_no_more(blocks, precision):
    rounded = blocks.dumped(rounded_to=HALVES[precision])
    assert blocks.report(rounded).verdict == "fail"
    for tensors in (rounded, thinned(rounded, blocks.outputs, 1)):
        report = blocks.report(tensors, precision=precision)
        assert (report.verdict, [finding.kind for finding in report.findings]) == ("pass", ["quantization"])
        assert f'computes in {precision}, and "t38" agrees' in report.summary
    for culprit in ("n13", "n23"):
        faulty = blocks.dumped(culprit, rounded_to=HALVES[precision], error={"float16": 0.02}.get(precision, 0.15))
        assert blamed(blocks.report(faulty, precision=precision)) == [("kernel", [culprit])]


def test_tf32_excuses_products_alone(blocks):
    reports = [blocks.report(blocks.dumped(node, error=3e-4), precision="tf32") for node in ("n13", "n14")]
    assert list(map(blamed, reports)) == [[], [("kernel", ["n14"])]]


@pytest.mark.parametrize("precision", HALVES)
def test_a_trace_in_a_narrow_type_states_its_precision_itself(blocks, tmp_path, precision):
    dtype, rounded = (
        onnx.helper.tensor_dtype_to_np_dtype(HALVES[precision]),
        blocks.dumped(rounded_to=HALVES[precision]),
    )
    save_file({name: values.astype(dtype) for name, values in rounded.items()}, tmp_path / "trace")
    report = report_on(*blocks.files, trace=tmp_path / "trace")
    assert (report.verdict, f"as {precision}, so that was taken" in report.remarks[0]) == ("pass", True)


def test_regions_are_judged_on_cupy_too(blocks, cupy_device):
    whole = blocks.dumped("n14", rounded_to=HALVES["float16"], error=0.1)
    report = blocks.report({n: whole[n] for n in ("t12", "t15", "t38")}, device=cupy_device, precision="float16")
    assert blamed(report) == [("kernel", ["n13", "n14", "n15"])]


def test_types_that_a_runtime_or_json_has_changed_are_no_fault_but_a_changed_value_is(tmp_path):
    text = """(float[4, 8] x) => (y) { [size] size = Size (x)  n = Cast <to = 1> (size)  up = Greater (x, n)
        a = Div (x, n)  y = Where (up, x, a) }"""
    case = case_of(tmp_path, text, x=noise(4, 8))
    tensors = case.dumped() | {"size": np.array([32], np.int32), "up": np.zeros((4, 8), np.uint8)}
    (tmp_path / "trace.json").write_text(json.dumps({name: value.tolist() for name, value in tensors.items()}))
    assert (case.report(tensors).verdict, report_on(*case.files, trace=tmp_path / "trace.json").verdict) == (
        "pass",
    ) * 2
    assert ("kernel", ["size"]) in blamed(case.report(tensors | {"size": np.array(32.5)}))


def test_a_hidden_draw_or_a_tolerance_wider_than_the_values_proves_nothing(tmp_path):
    drawn = case_of(tmp_path, "(float[4, 8] x) => (y) { a = RandomNormalLike (x)  y = Add (a, x) }", x=noise(4, 8))
    assert (drawn.report(drawn.dumped()).verdict, drawn.report({"y": noise(4, 8)}).verdict) == ("pass", "incomplete")
    text = "(float[64] x) => (y) { big = Constant <value = float {9000}> ()  a = Mul (x, big)  y = Sin (a) }"
    wild = case_of(tmp_path, text, x=noise(64) + np.float32(5))
    assert wild.report({"y": np.sin(noise(64, seed=1))}, precision="bfloat16").verdict != "pass"


def test_an_open_element_may_not_hold_just_any_value(tmp_path):
    text = "(float[4] x) => (v, i) { k = Constant <value_ints = [2]> ()  [top] v, i = TopK <sorted = 0> (x, k) }"
    case, right = case_of(tmp_path, text, x=np.float32([1, 4, 2, 3])), {"v": np.float32([3, 4]), "i": np.array([3, 1])}
    assert case.report(right).verdict == "pass"
    assert blamed(case.report({"v": np.float32([3, 2]), "i": np.array([3, 2])})) == [("kernel", ["top"])]


def test_each_sample_is_held_to_its_own_tensors(blocks, tmp_path):
    samples = [{name: y.tolist() for name, y in blocks.dumped(*wrong).items()} for wrong in ((), ("n5",))]
    (tmp_path / "trace.json").write_text(json.dumps(samples))
    report = report_on(*blocks.files, blocks.files[1], trace=tmp_path / "trace.json")
    assert blamed(report) == [("kernel", ["n5"])]
    with pytest.raises(InputError, match="tensors of 2 samples, and the inputs are 1 sample"):
        report_on(*blocks.files, trace=tmp_path / "trace.json")


def test_a_reproduction_shows_the_traced_values_until_right_ones_are_saved(blocks, tmp_path):
    def run():
        return subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True).returncode

    whole = blocks.dumped("n14")
    bundle = blocks.outcome({name: whole[name] for name in ("t12", "t15", "t38")}).bundle
    (folder,) = bundle.write(tmp_path)
    assert (bundle.shortfall([folder]), bundle.shortfall([]).startswith("No reproduction was written")) == (None, True)
    assert ([node.name for node in onnx.load(folder / "model.onnx").graph.node], run()) == (["n13", "n14", "n15"], 1)
    np.savez(folder / "traced.npz", t15=blocks.dumped()["t15"])
    assert run() == 0


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        ({"other": noise(2)}, {}, 'holds "other", which tiny.onnx does not have'),
        ({"image": noise(2, 3, 16, 16, seed=9), "probabilities": noise(2, 4)}, {}, "made from other inputs"),
        ({}, {"level": "basic"}, "no option for one applies"),
        ({}, {"against": TINY}, "Check each by itself"),
    ],
)
def test_a_trace_that_does_not_belong_is_refused(tmp_path, tensors, options, words):
    np.savez(tmp_path / "trace.npz", **tensors)
    with pytest.raises(InputError, match=words):
        report_on(TINY, TINY_INPUTS, trace=tmp_path / "trace.npz", **options)


def test_the_users_own_names_stay_when_the_runtimes_is_put_in(tmp_path):
    case = case_of(
        tmp_path, '(float[8] x) => (onnxruntime) { ["my onnxruntime op"] onnxruntime = Exp (x) }', x=noise(8)
    )
    message = case.report(case.dumped("my onnxruntime op")).findings[0].message
    assert message.startswith("The runtime behind trace.npz computes my onnxruntime op (Exp) wrongly")
    assert 'In "onnxruntime", ' in message


@pytest.mark.parametrize("precision", HALVES)
def test_a_long_region_is_held_to_the_noise_of_real_rounding(blocks, precision):
    right, rounded = blocks.dumped()["t38"], blocks.dumped(rounded_to=HALVES[precision])["t38"]
    noisier = (right + np.float32(times) * (rounded - right) for times in (1, 7, 20))
    reports = [blocks.report({"t38": values}, precision=precision) for values in noisier]
    assert [report.verdict for report in reports] == ["pass", "incomplete", "fail"]
    assert "which rounding does not explain" in reports[1].nodes[-1].reason
    scaled = blocks.report({"t38": right * np.float32({"float16": 1.03}.get(precision, 1.25))}, precision=precision)
    assert (scaled.verdict, [finding.kind for finding in scaled.findings]) == ("fail", ["kernel"])


def test_one_tensor_in_a_narrow_type_does_not_loosen_the_others(blocks):
    whole, faulty = blocks.dumped(), blocks.dumped("n38", error=1e-3)
    narrow = {"t3": whole["t3"].astype(np.float16)}
    for others in (whole, {"t38": whole["t38"]}):
        report = blocks.report(others | narrow)
        assert (report.verdict, report.findings, "only there" in report.remarks[0]) == ("pass", [], True)
        assert blocks.report(others | narrow | {"t38": faulty["t38"]}).verdict == "fail"
    assert blamed(blocks.report(whole | {"t3": narrow["t3"] * np.float16(1.1)}))[0] == ("kernel", ["n3"])
