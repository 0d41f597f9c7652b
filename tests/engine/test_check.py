"""Whole verifications of ONNX models."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.checks import drift
from nodewise.engine.errors import InputError
from nodewise.engine.ops.registry import OPERATORS
from nodewise.engine.report.schema import UNBOUNDED
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import (
    FAULTY_SUM,
    FAULTY_SUM_INPUT,
    TINY,
    TINY_INPUTS,
    blamed,
    noise,
    parse,
    report_on,
    write_case,
)


def statuses(report):
    return {node.name: node.status for node in report.nodes}


def test_a_healthy_model_passes_with_figures_for_every_node(device):
    report = report_on(TINY, TINY_INPUTS, device=device)
    assert (report.verdict, report.findings) == ("pass", [])
    assert (report.environment.engine, report.environment.provider) == (device.engine, CPU_PROVIDER)
    assert {(node.status, node.provider) for node in report.nodes} == {("ok", CPU_PROVIDER)}
    assert 0 < report.nodes[0].local.ratio < 1
    assert 100 < report.outputs[0].drift.snr_db < 200
    assert (report.deployment.level, report.remarks) == ("all", [])


def test_a_real_kernel_fault_is_blamed_on_its_node_alone(tmp_path):
    report = report_on(*write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT))
    assert (report.verdict, blamed(report)) == ("fail", [("kernel", ["total"])])
    assert statuses(report) == {"before": "ok", "axes": "ok", "total": "wrong", "after": "ok"}
    assert report.summary == "onnxruntime computes total (ReduceSum) wrongly. The other 3 nodes are right."
    assert (report.nodes[2].local.at, report.nodes[2].local.max_abs) == ([0], 9)
    assert report.nodes[3].drift.max_abs == 9  # The error travels on, and only drift shows that.


def test_a_wrong_shape_is_a_kernel_fault_and_the_report_stays_strict_json(tmp_path):
    text = """(float[1, 1, 7, 7] x) => (float[a, b, c, d] y) {
        [pool] p = MaxPool <kernel_shape = [3, 3], dilations = [2, 2], auto_pad = "SAME_UPPER"> (x)
        y = Relu (p)
    }"""
    report = report_on(*write_case(tmp_path, parse(text), x=noise(1, 1, 7, 7)))
    assert blamed(report) == [("kernel", ["pool"])]
    assert "[1, 1, 5, 5] where [1, 1, 7, 7] is right" in report.findings[0].message
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["nodes"][0]["local"]["ratio"] == UNBOUNDED
    assert statuses(report)["y"] == "ok"  # A nameless node is called by its output.


def test_two_faults_in_a_row_are_both_named_and_nothing_else(device, tmp_path):
    """onnxruntime is given a graph in which two nodes differ a little from those that the engine reads."""
    text = """(float[3, 8] x) => (float[3, 8] y) {{
        a = Tanh (x)  b = LeakyRelu <alpha = {0}> (a)  c = Exp (b)  d = Neg (c)  e = Elu <alpha = {1}> (d)  y = Sin (e)
    }}"""

    def tamper(model, deployment):
        for node in (node for node in model.graph.node if node.attribute and deployment is None):
            node.attribute[0].f += 1e-4

    report = report_on(
        *write_case(tmp_path, parse(text.format(0.1, 1.0)), x=noise(3, 8)),
        device=device,
        runtime=FaultyRuntime(rewrite_as_written=tamper),
    )
    assert blamed(report) == [("kernel", ["b"]), ("kernel", ["e"])]


def test_an_operator_we_lack_is_unchecked_and_the_rest_is_checked(device, tmp_path):
    text = "(float[4, 4] x) => (float[4, 4] y) { a = Exp (x)  b = com.microsoft.SampleOp (a)  y = Tanh (b) }"
    report = report_on(*write_case(tmp_path, parse(text), x=noise(4, 4)), device=device)
    assert (report.verdict, statuses(report)) == ("incomplete", {"a": "ok", "b": "unchecked", "y": "ok"})
    assert report.nodes[1].reason == "The engine has no com.microsoft.SampleOp operator."
    assert (report.nodes[1].local, report.nodes[1].drift) == (None, None)


def test_an_attribute_we_do_not_know_is_not_ignored(tmp_path, monkeypatch):
    (operator,) = OPERATORS["", "Elu"]
    monkeypatch.setitem(OPERATORS, ("", "Elu"), [replace(operator, function=lambda xp, x: x)])
    report = report_on(
        *write_case(tmp_path, parse("(float[2] x) => (float[2] y) { y = Elu <alpha = 1.0> (x) }"), x=noise(2))
    )
    assert (report.verdict, report.nodes[0].reason) == ("incomplete", "The engine's Elu has no attribute alpha.")


def test_float16_chains_that_run_in_float32_raise_no_false_alarm(device, tmp_path):
    text = """(float16[4, 8] x) => (float16[8, 4] y, float16[4, 8] big) {
        c = Constant <value = float16 {25552}> ()  big = Add (x, c)  small = Sub (big, c)  t = Transpose (big)
        u = Transpose (small)  y = Mul (t, u)
    }"""
    report = report_on(*write_case(tmp_path, parse(text), x=noise(4, 8, dtype="float16")), device=device)
    assert set(statuses(report).values()) == {"ok"}


def test_specified_infinities_nan_and_empty_tensors_are_right(device, tmp_path):
    text = """(float[4] x, float[0, 3] e) => (float[4] a, float[4] b, float[4] c, float[1, 1] d) {
        a = Log (x)  b = Sqrt (x)  c = Reciprocal (x)  d = ReduceSum (e)
    }"""
    case = write_case(tmp_path, parse(text), x=np.float32([0, -0.0, -1, 4]), e=np.zeros((0, 3), "float32"))
    assert report_on(*case, device=device).verdict == "pass"


def test_an_output_lost_to_overflow_fails_though_every_node_is_right(device, tmp_path):
    text = "(float[3] x) => (float[3] y) { e = Exp (x)  s = ReduceSum (e)  y = Div (e, s) }"
    report = report_on(*write_case(tmp_path, parse(text), x=np.float32([1, 100, 3])), device=device)
    assert (blamed(report), set(statuses(report).values())) == ([("precision", ["e"])], {"ok"})


def test_an_undefined_element_is_excused_and_noted(device, tmp_path):
    text = "(float[3] x) => (int32[3] y) { y = Cast <to = 6> (x) }"
    report = report_on(*write_case(tmp_path, parse(text), x=np.float32([1.5, 1e20, -2.5])), device=device)
    assert (report.verdict, statuses(report)) == ("pass", {"y": "ambiguous"})
    assert [(finding.kind, finding.severity) for finding in report.findings] == [("ambiguous", "note")]


def test_random_nodes_take_onnxruntimes_draw(device, tmp_path):
    text = """(float[50] x) => (float[50] y) {
        n = RandomNormalLike (x)  u = RandomUniform <shape = [50], low = 2.0, high = 3.0> ()  y = Mul (n, u)
    }"""
    report = report_on(*write_case(tmp_path, parse(text), x=noise(50)), device=device)
    assert (report.verdict, statuses(report)) == ("pass", {"n": "random", "u": "random", "y": "ok"})
    assert report.outputs[0].drift.snr_db > 100


def test_a_refusal_by_onnxruntime_names_the_node_and_passes_nothing(tmp_path):
    text = "(double[2] x) => (double[2] y) { a = Neg (x)  [erf] y = Erf (a) }"
    report = report_on(*write_case(tmp_path, parse(text), x=noise(2, dtype="float64")))
    assert (blamed(report), set(statuses(report).values())) == ([("crash", ["erf"])], {"unchecked"})


@pytest.mark.parametrize(
    ("body", "cause"),
    [("MatMul (x, x)", "rows of 3 cannot multiply columns of 2"), ("Gather (x, i)", "index 9 is outside an axis of 2")],
)
def test_inputs_that_suit_neither_runtime_are_the_users_error(device, tmp_path, body, cause):
    proto = parse(f"(float[m, n] x, int64[1] i) => (float[p, q] y) {{ [head] y = {body} }}")
    with pytest.raises(InputError, match=rf'node "head".*{cause}.*"x" is float32\[2, 3\]'):
        report_on(*write_case(tmp_path, proto, x=noise(2, 3), i=np.array([9])), device=device)


def test_each_node_shows_its_worst_sample(tmp_path):
    model, bad = write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    np.savez(good := tmp_path / "good.npz", x=np.ones((2, 3), int))
    assert report_on(model, good).verdict == "pass"
    assert blamed(report_on(model, good, bad, good)) == [("kernel", ["total"])]


def test_the_engine_computes_while_onnxruntime_runs(monkeypatch):
    engine_began, evaluate = threading.Event(), drift.evaluate
    monkeypatch.setattr(drift, "evaluate", lambda *arguments: (engine_began.set(), evaluate(*arguments))[1])
    waiting = FaultyRuntime(run_as_written=lambda session, *given: engine_began.wait(30) and session.run(*given))
    assert report_on(TINY, TINY_INPUTS, runtime=waiting).verdict == "pass"
