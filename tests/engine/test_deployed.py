"""The model as it is deployed. The faults are real ones of onnxruntime's optimiser."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from nodewise.engine.check import check
from nodewise.engine.errors import Died
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.replay import Replay
from nodewise.engine.request import Request, Source
from tests.support.faulty_runtime import FaultyRuntime, delivering
from tests.support.models import (
    FAULTY_SUM,
    FAULTY_SUM_INPUT,
    TINY,
    TINY_INPUTS,
    blamed,
    noise,
    outcome_of,
    parse,
    report_on,
    write_case,
)

# The optimiser turns (1 / a) * b into b / a, which is not the same for integers.
DIV_MUL = """(int64[3] a, int64[3] b) => (int64[3] y) {
    first = Abs (a)  [div] quotient = Div (one, first)  [mul] product = Mul (quotient, b)  y = Neg (product)
}"""
# A rewrite rule raises on float64 limits.
RELU_CLIP = "(double[4] x) => (double[4] y) { a = Neg (x)  r = Relu (a)  [clip] c = Clip (r, low, high)  y = Neg (c) }"


def normalisation(name, x, order):
    """A written-out layer normalisation. It is fused whichever way round its subtraction is."""
    centred = ", ".join((x, f"{name}_mean")[::order])
    return f"""{name}_mean = ReduceMean <axes = [-1]> ({x})  {name}_sub = Sub ({centred})
        {name}_pow = Pow ({name}_sub, two)  {name}_var = ReduceMean <axes = [-1]> ({name}_pow)
        {name}_eps = Add ({name}_var, eps)  {name}_root = Sqrt ({name}_eps)  {name}_div = Div ({name}_sub, {name}_root)
        {name}_mul = Mul ({name}_div, gain)  {name} = Add ({name}_mul, bias)"""


def normalised(folder, *orders):
    body = " ".join(f"{normalisation(f'n{i}', f't{i}', o)}  t{i + 1} = Sin (n{i})" for i, o in enumerate(orders))
    weights = {"two": np.float32(2), "eps": np.float32(1e-5), "gain": noise(8), "bias": noise(8, seed=1)}
    proto = parse(f"(float[2, 3, 8] t0) => (float[2, 3, 8] t{len(orders)}) {{ {body} }}", 13, **weights)
    return write_case(folder, proto, t0=noise(2, 3, 8))


@pytest.fixture
def div_mul(tmp_path):
    return write_case(tmp_path, parse(DIV_MUL, one=np.array(1)), a=np.array([2, 3, 1]), b=np.array([10, 9, 8]))


@pytest.fixture
def relu_clip(tmp_path):
    return write_case(tmp_path, parse(RELU_CLIP, low=np.array(0.1), high=np.array(1.0)), x=noise(4, dtype="float64"))


def test_a_wrong_rewrite_is_named_with_its_rule_and_the_advice_turns_the_check_green(div_mul):
    report = report_on(*div_mul)
    assert (blamed(report), report.findings[0].optimizers) == ([("optimizer", ["div", "mul"])], ["DivMulFusion"])
    assert "--disable-optimizer DivMulFusion" in report.findings[0].message
    assert {node.status for node in report.nodes} == {"ok"}
    assert report_on(*div_mul, disabled_optimizers=("DivMulFusion",)).verdict == "pass"
    assert report_on(*div_mul, level="none").verdict == "pass"


def test_right_fusions_pass_and_each_wrong_one_between_them_is_named(device, tmp_path):
    healthy = report_on(*normalised(tmp_path, 1, 1, 1), device=device)
    assert (healthy.verdict, healthy.findings, healthy.deployment.nodes) == ("pass", [], 6)
    (finding,) = report_on(*normalised(tmp_path, 1, -1, 1, -1, 1), device=device).findings
    assert {name.partition("_")[0] for name in finding.nodes} == {"n1", "n3"}
    assert (finding.kind, finding.optimizers) == ("optimizer", ["LayerNormFusionL2"])


def test_folded_and_blocked_convolutions_pass(device, tmp_path):
    text = """(float[2, 16, 9, 9] x) => (float[2, 20, 4, 4] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1)  b = BatchNormalization (a, s, t, t, s)  c = Relu (b)  d = Add (c, x)
        e = Conv (d, w2)  f = Sigmoid (e)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
    }"""
    weights = {"w1": noise(16, 16, 3, 3), "w2": noise(20, 16, 1, 1) / 50, "s": abs(noise(16)) + 1, "t": noise(16)}
    report = report_on(*write_case(tmp_path, parse(text, **weights), x=noise(2, 16, 9, 9)), device=device)
    assert (report.verdict, report.findings) == ("pass", [])


def test_a_small_fault_in_the_optimised_graph_is_found_though_the_output_is_chaotic(tmp_path):
    steps = " ".join(f"m{i} = MatMul (t{i}, w)  a{i} = Add (m{i}, b)  t{i + 1} = Sin (a{i})" for i in range(12))
    proto = parse(f"(float[4, 16] t0) => (float[4, 16] t12) {{ {steps} }}", w=5 * noise(16, 16), b=noise(16))
    case = write_case(tmp_path, proto, t0=noise(4, 16))
    healthy = report_on(*case)
    assert (healthy.verdict, healthy.outputs[0].drift.snr_db < 10) == ("pass", True)

    def tamper(changed, deployment):
        changed.graph.initializer.append(onnx.numpy_helper.from_array(noise(16) + 0.01, "other"))
        for node in (node for node in changed.graph.node if node.name == "a4"):
            node.input[1] = "other"

    report = report_on(*case, runtime=FaultyRuntime(rewrite_as_deployed=tamper))
    assert blamed(report) == [("optimizer", ["m4", "a4"])]
    assert "No optimiser pass or setting was found" in report.findings[0].message


def test_outputs_that_differ_from_the_traced_graphs_are_what_is_judged():
    assert blamed(report_on(TINY, TINY_INPUTS, runtime=delivering(lambda y: y[::-1].copy()))) == [
        ("optimizer", ["softmax"])
    ]


def test_a_crash_of_the_optimiser_names_the_node_and_the_rule(relu_clip):
    report = report_on(*relu_clip)
    assert (blamed(report), report.findings[0].optimizers) == ([("crash", ["clip"])], ["FuseReluClip"])
    assert report_on(*relu_clip, disabled_optimizers=("FuseReluClip",)).verdict == "pass"


def test_a_crash_whose_message_names_no_node_is_located(tmp_path):
    text = """(float[1, 2, 3] x) => (float[1, 2, 1, 2] y) {
        a = Neg (x)  [lstm] h = LSTM <hidden_size = 2, layout = 1> (a, w, r)  y = Neg (h)
    }"""
    case = write_case(tmp_path, parse(text, w=noise(1, 8, 3), r=noise(1, 8, 2)), x=noise(1, 2, 3))
    assert blamed(report_on(*case)) == [("crash", ["lstm"])]


def test_the_node_at_which_onnxruntime_dies_is_named_and_another_death_is_not_its_fault(tmp_path):
    text = '(float[3, 0] x) => (float[3, 3] y) { a = Neg (x)  [dies] y = Einsum <equation = "ij,kj->ik"> (a, a) }'
    model, inputs = map(Source.local, write_case(tmp_path, parse(text), x=noise(3, 0)))
    assert blamed(check(Request(model, (inputs,)), after_death="was ended by SIGFPE").report) == [("crash", ["dies"])]
    with pytest.raises(Died, match="was ended by SIGKILL"):
        check(Request(Source.local(TINY)), after_death="was ended by SIGKILL")


@pytest.mark.parametrize("waiver", ["optimizer", "mul"])
def test_a_waived_fault_passes_and_stays_in_the_report(div_mul, waiver):
    report = report_on(*div_mul, waive=(waiver,))
    assert (report.verdict, [(found.severity, found.waived) for found in report.findings]) == ("pass", [("note", True)])
    assert "wrongly. That is waived." in report.summary
    other = report_on(*div_mul, waive=("kernel", "first"))
    assert (other.verdict, other.remarks) == ("fail", ["No fault matches the waiver of kernel, first."])


def reproduce(folder):
    return subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)


def test_a_kernels_reproduction_holds_only_that_node_and_the_right_values(tmp_path):
    (folder,) = outcome_of(*write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)).bundle.write(tmp_path / "out")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert [node.name for node in onnx.load(folder / "model.onnx").graph.node] == ["axes", "total"]
    right = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0/output_0.pb"))
    assert right.tolist() == (-FAULTY_SUM_INPUT.sum(axis=1)).tolist()
    assert (reproduce(folder).returncode, reproduce(folder).stdout[:5]) == (1, "WRONG")


@pytest.mark.parametrize(("case", "rule"), [("div_mul", "DivMulFusion"), ("relu_clip", "FuseReluClip")])
def test_an_optimisers_reproduction_fails_until_the_rule_is_off(request, tmp_path, case, rule):
    (folder,) = outcome_of(*request.getfixturevalue(case)).bundle.write(tmp_path / "out")
    assert reproduce(folder).returncode == 1
    settings = json.loads((folder / "case.json").read_text())
    (folder / "case.json").write_text(json.dumps(settings | {"disabled_optimizers": [rule]}))
    assert reproduce(folder).returncode == 0


def many_layers(count, faulty=None):
    """Each layer ends in a normalisation that the optimiser fuses. In the `faulty` one, it does so wrongly."""
    steps = " ".join(
        f"""m{i} = MatMul (t{i}, w)  u{i} = ReduceMean <axes = [-1]> (m{i})
        [sub{i}] d{i} = Sub ({f"u{i}, m{i}" if i == faulty else f"m{i}, u{i}"})  p{i} = Pow (d{i}, two)
        v{i} = ReduceMean <axes = [-1]> (p{i})  e{i} = Add (v{i}, tiny)  r{i} = Sqrt (e{i})  n{i} = Div (d{i}, r{i})
        s{i} = Mul (n{i}, g)  t{i + 1} = Add (s{i}, b)"""
        for i in range(count)
    )
    weights = {"w": np.linalg.qr(noise(16, 16))[0], "g": 1 + noise(16) / 100, "b": noise(16, seed=1) / 100}
    weights |= {"two": np.float32(2), "tiny": np.float32(1e-5)}
    return parse(f"(float[N, 16] t0) => (float[N, 16] t{count}) {{ {steps} }}", 17, **weights)


@pytest.mark.parametrize("rows", [4, 2000])
def test_a_cure_is_sought_near_the_fault_and_run_once_on_the_whole(tmp_path, rows):
    runtime = FaultyRuntime()
    (finding,) = report_on(
        *write_case(tmp_path, many_layers(8, faulty=3), t0=noise(rows, 16)), runtime=runtime
    ).findings
    assert (finding.optimizers, "sub3" in finding.nodes, len(finding.nodes)) == (["LayerNormFusionL1"], True, 9)
    assert [opening.nodes for opening in runtime.opened if opening.as_deployed].count(80) == 2


def test_the_comparisons_of_matching_grow_no_faster_than_the_model(tmp_path, monkeypatch):
    counts, likeness = [], Matching.likeness

    def counting(*given):
        counts[-1] += 1
        return likeness(*given)

    monkeypatch.setattr(Matching, "likeness", counting)
    for layers in (100, 200):
        counts.append(0)
        assert report_on(*write_case(tmp_path, many_layers(layers), t0=noise(4, 16))).verdict == "pass"
    assert counts[1] < 2.5 * counts[0]


@pytest.mark.parametrize(("share", "verdict"), [(0, "pass"), (1e-3, "fail")])
def test_a_large_fused_region_is_settled_from_a_sample_unless_one_element_is_off(
    device, tmp_path, monkeypatch, share, verdict
):
    text = """(float[2, 16, 40, 40] x) => (float[2, 16, 40, 40] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = BatchNormalization (a, s, t, t, s)  c = Add (b, x)  y = Relu (c) }"""
    proto = parse(text, w=noise(16, 16, 3, 3), s=abs(noise(16)) + 1, t=noise(16))
    whole_runs, pushed_values = [], Replay.pushed_values

    def one_element_off(y):
        y[1, 7, 3, 20] += share * y.max()
        return y

    monkeypatch.setattr(Replay, "pushed_values", lambda *given: whole_runs.append(1) or pushed_values(*given))
    report = report_on(
        *write_case(tmp_path, proto, x=noise(2, 16, 40, 40)), device=device, runtime=delivering(one_element_off)
    )
    assert (report.verdict, bool(whole_runs)) == (verdict, verdict == "fail")


def test_a_name_that_the_optimiser_keeps_on_a_rounded_side_copy_raises_no_false_alarm(tmp_path):
    """The float16 result is only read for its shape. The layers behind it go on from the float32 one."""
    text = """(float[N, 3, H, W] x) => (float[N, T, 32] y) {
        h = Cast <to = 10> (x)  c = Conv <strides = [2, 2]> (h, w, b)
        s = Shape <end = 2> (c)  flat = Concat <axis = 0> (s, rest)  r = Reshape (c, flat)
        t = Transpose <perm = [0, 2, 1]> (r)  u = ReduceMean <axes = [-1]> (t)  d = Sub (t, u)  p = Pow (d, two)
        v = ReduceMean <axes = [-1]> (p)  e = Add (v, tiny)  q = Sqrt (e)  n = Div (d, q)
        g = Mul (n, b)  a = Add (g, b)  y = Cast <to = 1> (a)
    }"""
    weights = {"w": noise(32, 3, 2, 2) / 4, "b": noise(32) / 4, "two": 2, "tiny": 1e-3}
    proto = parse(text, 15, rest=np.array([-1]), **{name: np.asarray(w, "float16") for name, w in weights.items()})
    report = report_on(*write_case(tmp_path, proto, x=noise(2, 3, 16, 16)))
    assert (report.verdict, blamed(report)) == ("pass", [])


@pytest.mark.parametrize(
    "steps",
    [
        "p = Sigmoid (x)  d = Bernoulli (p)  y = Mul (d, x)",
        "d = Dropout (x, half, yes)  y = Relu (d)",
        "d = local.Noisy (x)  y = Relu (d)",
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_a_draw_raises_no_false_alarm_and_leaves_nothing_unproven(tmp_path, steps, seed):
    function = (
        '<domain: "local", opset_import: ["" : 18]> Noisy (a) => (b) { r = RandomNormalLike (a)  b = Add (a, r) }'
    )
    text = f"(float[4, 1024] x) => (float[4, 1024] y) {{ {steps} }} {function}"
    proto = parse(text, half=np.float32(0.5), yes=np.array(True))
    proto.opset_import.add(domain="local", version=1)
    assert report_on(*write_case(tmp_path, proto, x=2 * noise(4, 1024, seed=seed))).verdict == "pass"
