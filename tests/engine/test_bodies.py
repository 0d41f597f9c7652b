"""Control flow and functions: healthy ones pass, and a fault inside is traced to its node and iteration."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.errors import InputError
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ops.registry import OPERATORS
from tests.support.models import blamed, model_of, noise, parse, report_on, write_case
from tests.support.planting import judge_planted, trace_of, tracer_of

RECURRENCE = """(T[2, 16] x) => (T[2, 16] y, T[n, 2, 16] steps) {
    [loop] y, steps = Loop (trips, yes, x) <body = step (int64 i, bool c, T[2, 16] h) => (bool d, T g, T s) {
        d = Identity (c)
        m = MatMul (h, w)
        a = Add (m, x)
        g = Tanh (a)
        s = Neg (g)
    }>
}""".replace("T g, T s", "T[2, 16] g, T[2, 16] s")


def recurrence(trips, dtype="float32", gain=0.1):
    text = RECURRENCE.replace("T[", {"float32": "float[", "float16": "float16["}[dtype])
    weights = (gain * noise(16, 16, seed=1)).astype(dtype)
    return parse(text, trips=np.array(trips), yes=np.array(True), w=weights), {"x": noise(2, 16, dtype=dtype)}


def judged(proto, sample, device=CPU):
    model = model_of(proto)
    trace = (tracer := tracer_of(model, device)).trace(sample)
    return {node.name: check_node(node, trace, tracer) for node in model.graph.nodes}


def statuses(proto, sample, device=CPU):
    return {judgement.status for judgement in judged(proto, sample, device).values()}


@pytest.mark.parametrize(("trips", "dtype", "gain"), [(300, "float32", 1.0), (20, "float16", 0.1), (0, "float32", 1.0)])
def test_a_healthy_loop_passes_even_when_it_is_chaotic(tmp_path, trips, dtype, gain):
    proto, sample = recurrence(trips, dtype, gain)
    report = report_on(*write_case(tmp_path, proto, **sample))
    assert (report.verdict, report.nodes[0].status) == ("pass", "ok")


@pytest.mark.parametrize("replayed", [True, False])
def test_an_error_in_a_loops_output_is_caught_by_the_replay_and_by_the_measured_bound(device, replayed):
    proto, sample = recurrence(10)
    model = model_of(proto)
    trace = (tracer := tracer_of(model, device)).trace(sample)
    tracer = tracer if replayed else None
    assert check_node(model.graph.nodes[0], trace, tracer).status == "ok"
    assert judge_planted(model.graph.nodes[0], trace, 1e-3, tracer=tracer).status == "wrong"


def test_a_fault_inside_nested_bodies_is_traced_to_its_node_and_iteration(tmp_path):
    proto = parse("""(int64[3, 2] x) => (int64[3] y) {
        [scan] y = Scan <num_scan_inputs = 1, body = step (int64[2] row) => (int64 out) {
            yes = Constant <value = bool {1}> ()
            [choice] out = If (yes) <
                then_branch = a () => (int64 t) { [total] t = ReduceSum <keepdims = 0> (row) },
                else_branch = b () => (int64 e) { e = Size (row) }>
        }> (x)
    }""")
    report = report_on(*write_case(tmp_path, proto, x=np.array([[1, 2], [2**60 + 1, 2], [3, 4]])))
    assert blamed(report) == [("kernel", ["scan"])]
    assert report.nodes[0].reason.startswith('In iteration 1, at "choice" (If): In its then branch, at "total"')


def test_onnxruntime_is_blamed_for_heeding_the_condition_of_a_counted_loop():
    proto = parse(
        """(float[1] x) => (float[1] y) {
        [loop] y = Loop (trips, "", x) <body = step (int64 i, bool c, float[1] h) => (bool d, float[1] g) {
            d = Constant <value = bool {0}> ()
            g = Add (h, x)
        }>
    }""",
        trips=np.array(3),
    )
    judgement = judged(proto, {"x": np.float32([1])})["loop"]
    assert judgement.status == "wrong"
    assert "is 2 where 4 is right" in judgement.reason


@pytest.mark.parametrize(("inner", "status"), [("RandomUniformLike", "random"), ("Abs", "unchecked")])
def test_a_body_hands_its_status_to_its_node(monkeypatch, inner, status):
    monkeypatch.delitem(OPERATORS, ("", "Abs"))
    proto = parse(f"""(bool c, float[3] x) => (float[3] y) {{ y = If (c) <
        then_branch = a () => (float[3] t) {{ t = {inner} (x) }}, else_branch = b () => (float[3] e) {{ e = Neg (x) }}>
    }}""")
    assert statuses(proto, {"c": np.array(True), "x": noise(3)}) == {status}
    assert statuses(proto, {"c": np.array(False), "x": noise(3)}) == {"ok"}


SCAN_BODY = "body = step (float[2] s, float[2] a) => (float[2] t, float[2] o) { t = Add (s, a)  o = Mul (t, a) }"


def test_scan_follows_its_axes_and_directions(device):
    proto = parse(f"""(float[2] h, float[2, 5] x) => (float[2] last, float[2, 5] y) {{
        last, y = Scan <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                        scan_output_axes = [1], scan_output_directions = [1], {SCAN_BODY}> (h, x)
    }}""")
    assert statuses(proto, {"h": noise(2), "x": noise(2, 5)}, device) == {"ok"}


def test_the_first_scan_takes_each_sample_to_its_own_length(device):
    text = f"""(int64[3] n, float[3, 2] h, float[3, 4, 2] x) => (float[3, 2] last, float[3, 4, 2] y) {{
        last, y = Scan <num_scan_inputs = 1, directions = [1], {SCAN_BODY}> (n, h, x)
    }}"""
    sample = {"n": np.array([4, 1, 2]), "h": noise(3, 2), "x": noise(3, 4, 2)}
    assert statuses(parse(text, opset=8), sample, device) == {"ok"}


def test_sequences_pass_through_loops_and_maps(device):
    proto = parse(
        """(float[4, 3] x) => (float[?, 3] y) {
        empty = SequenceEmpty ()
        rows = SplitToSequence (x)
        full = Loop (trips, "", empty) <body = step (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
            d = Identity (c)
            row = SequenceAt (rows, i)
            t = SequenceInsert (s, row)
        }>
        short = SequenceErase (full)
        mapped = SequenceMap (short, x) <body = f (float[1, 3] a, float[4, 3] b) => (float[4, 3] p) { p = Mul (a, b) }>
        maybe = Optional (mapped)
        has = OptionalHasElement (maybe)
        got = OptionalGetElement (maybe)
        y = ConcatFromSequence <axis = 0> (got)
    }""",
        trips=np.array(4),
    )
    assert statuses(proto, {"x": noise(4, 3)}, device) == {"ok"}


def with_functions(graph, functions):
    head = '<ir_version: 9, opset_import: ["" : 18, "own" : 1]>'
    declared = "".join(f'\n<domain: "own", opset_import: ["" : 18, "own" : 1]> {text}' for text in functions)
    return onnx.parser.parse_model(f"{head} test {graph}{declared}")


def test_functions_take_attributes_defaults_and_optional_inputs(device):
    proto = with_functions(
        "(float[4] x) => (float[4] y, float[4] z) { y = own.Outer <slope = 0.5> (x)  z = own.Inner (x) }",
        [
            "Outer <slope> (a) => (b) { b = own.Inner <alpha: float = @slope> (a) }",
            "Inner <alpha: float = 0.25> (a, low) => (b) "
            "{ r = LeakyRelu <alpha: float = @alpha> (a)  b = Clip (r, low) }",
        ],
    )
    sample = {"x": np.float32([-4, -2, 0, 1])}
    outputs = run_model(model_of(proto), sample, device)
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([-2, -1, 0, 1], [-1, -0.5, 0, 1])
    assert statuses(proto, sample, device) == {"ok"}


def test_a_fault_inside_a_function_is_reported_under_its_call():
    proto = with_functions(
        "(int64[2] x) => (int64[1] y) { [call] y = own.Outer (x) }",
        ["Outer (a) => (b) { [inner] b = own.Total (a) }", "Total (a) => (b) { [total] b = ReduceSum (a) }"],
    )
    judgement = judged(proto, {"x": np.array([2**60 + 1, 2])})["call"]
    assert judgement.status == "wrong"
    assert judgement.reason.startswith('In its body, at "inner" (Total): In its body, at "total"')


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(InputError, match="calls itself"):
        model_of(with_functions("(float x) => (float y) { y = own.F (x) }", ["F (a) => (b) { b = own.F (a) }"]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("call", ["Softsign (x)", "HardSwish (x)", "Softmax (x)", "LayerNormalization (x, w)"])
def test_the_standard_body_stands_in_for_a_missing_operator(monkeypatch, device, call, dtype):
    monkeypatch.delitem(OPERATORS, ("", call.split()[0]), raising=False)
    kind = {"float32": "float", "float16": "float16"}[dtype]
    model = model_of(parse(f"({kind}[32, 64] x) => ({kind}[32, 64] y) {{ y = {call} }}", w=noise(64, dtype=dtype)))
    (node,), trace = model.graph.nodes, trace_of(model, {"x": 3 * noise(32, 64, dtype=dtype)}, device)
    (result,) = evaluate(device, node, [trace.tensor(name) for name in node.inputs])
    assert (result.value.dtype, result.dtype) == (np.float64, dtype)
    assert check_node(node, trace).status == "ok"
    assert judge_planted(node, trace, 1e-3 if dtype == "float32" else 0.3).status == "wrong"


@pytest.mark.parametrize(("flipped", "status"), [(0, "ok"), (1, "wrong")])
def test_without_a_replay_only_a_comparison_that_rounding_can_tip_may_differ(device, flipped, status):
    model = model_of(
        parse("""(bool c, float[3] x) => (bool[3] y) { y = If (c) <
        then_branch = a () => (bool[3] t) {
            e = Exp (x)  l = Log (e)  k = Constant <value_float = 0.3> ()  t = Less (l, k)
        },
        else_branch = b () => (bool[3] f) { f = IsNaN (x) }>
    }""")
    )
    trace = trace_of(model, {"c": np.array(True), "x": np.float32([0.3, 0.1, 0.7])}, device)
    changed = {**trace.arrays, "y": trace.on_host("y") ^ (np.arange(3) == flipped)}
    assert check_node(model.graph.nodes[0], replace(trace, arrays=changed)).status == status
