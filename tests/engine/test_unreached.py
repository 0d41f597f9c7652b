"""Bodies, untaken branches and unread weights are compared with the original's, or there is no verdict."""

import numpy as np
import onnx
import pytest

from tests.support.models import blamed, noise, parse, report_on, write_case
from tests.support.pairs import limits, report_on_pair

X = noise(4, 8)


def branch(name, condition, then, otherwise):
    return f"""[{name}] {name}_y = If ({condition}) <
        then_branch = t () => (float[4, 8] {name}_t) {{ {name}_t = {then} }},
        else_branch = e () => (float[4, 8] {name}_e) {{ {otherwise} }}>"""


def choosing(otherwise, condition="c", before=""):
    body = branch("choice", condition, "Relu (x)", f"choice_e = {otherwise}" if "=" not in otherwise else otherwise)
    return parse(
        f"(float[4, 8] x, bool c, bool d) => (float[4, 8] y) {{ {before} {body}  y = Sin (choice_y) }}",
        zero=np.float32(0),
    )


INPUTS = {"x": X, "c": np.array(True), "d": np.array(True)}


@pytest.mark.parametrize(
    ("otherwise", "faults"),
    [("Abs (x)", []), ("n = Neg (x)  choice_e = Max (x, n)", []), ("Neg (x)", [("conversion", ["choice"])])],
)
def test_the_branch_that_the_inputs_do_not_take_is_compared(device, tmp_path, otherwise, faults):
    report = report_on_pair(tmp_path, choosing("Abs (x)"), choosing(otherwise), {"device": device}, **INPUTS)
    assert (report.verdict, blamed(report)) == ("fail" if faults else "pass", faults)


def test_a_branch_inside_an_untaken_branch_is_compared(tmp_path):
    def nested(op):
        return choosing(branch("inner", "d", "Sigmoid (x)", f"inner_e = {op} (x)") + "  choice_e = Identity (inner_y)")

    assert report_on_pair(tmp_path, nested("Tanh"), nested("Tanh"), **INPUTS).verdict == "pass"
    assert blamed(report_on_pair(tmp_path, nested("Tanh"), nested("Atan"), **INPUTS)) == [("conversion", ["choice"])]


def test_a_branch_that_the_data_decides_may_differ_only_where_it_never_runs_so_there_is_no_verdict(tmp_path):
    decide = "peak = ReduceMax <keepdims = 0> (x)  above = Greater (peak, zero)"
    original, derived = (choosing(op, "above", decide) for op in ("Abs (x)", "Neg (x)"))
    report = report_on_pair(tmp_path, original, derived, **INPUTS)
    assert (report.verdict, "Give inputs that run it" in report.nodes[2].reason) == ("incomplete", True)


def test_an_export_that_kept_only_the_taken_branch_does_not_pass(tmp_path):
    traced = parse("(float[4, 8] x, bool c, bool d) => (float[4, 8] y) { r = Relu (x)  y = Sin (r) }")
    assert report_on_pair(tmp_path, choosing("Abs (x)"), traced, **INPUTS).verdict == "incomplete"


def test_a_plain_check_says_that_a_branch_did_not_run_unless_some_sample_ran_it(tmp_path):
    model, first = write_case(tmp_path, choosing("Abs (x)"), **INPUTS)
    np.savez(second := tmp_path / "second.npz", **INPUTS | {"c": np.array(False)})
    assert (limits(report_on(model, first)), limits(report_on(model, first, second))) == ({"branch": ["choice"]}, {})


@pytest.mark.parametrize(("step", "verdict"), [("Tanh", "pass"), ("Sin", "incomplete")])
def test_a_loop_that_never_ran_must_have_the_same_body(tmp_path, step, verdict):
    def looping(op):
        return parse(f"""(float[4, 8] x, int64 n) => (float[4, 8] y) {{ y = Loop (n, , x) <body = b (int64 i, bool c,
            float[4, 8] h) => (bool d, float[4, 8] g) {{ d = Identity (c)  g = {op} (h) }}> }}""")

    assert report_on_pair(tmp_path, looping("Tanh"), looping(step), x=X, n=np.array(0)).verdict == verdict


def calling(name, body):
    proto = parse(f"""(float[4, 8] x) => (float[4, 8] y) {{ [block] y = local.{name} (x) }}
        <domain: "local", opset_import: ["" : 18]> {name} (a) => (b) {{ {body} }}""")
    proto.opset_import.add(domain="local", version=1)
    return proto


@pytest.mark.parametrize("name", ["Block", "QuantizedRandomConv"])
def test_a_function_is_its_body_whatever_it_is_called(tmp_path, name):
    original = calling(name, "b = Relu (a)")
    assert report_on_pair(tmp_path, original, calling("Other", "b = Relu (a)"), x=X).verdict == "pass"
    for body in ("b = Neg (a)", "k = Constant <value_float = 1.002> ()  r = Relu (a)  b = Mul (r, k)"):
        assert blamed(report_on_pair(tmp_path, original, calling(name, body), x=X)) == [("conversion", ["block"])]


@pytest.mark.parametrize("rows", [slice(700, 701), slice(2, None)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_that_no_input_reads_are_held_to_the_originals(device, tmp_path, rows, dtype):
    def lookup(table):
        text = "(int64[5] ids) => (float[5, 8] y) { [lookup] g = Gather (table, ids)  y = Cast <to = 1> (g) }"
        return parse(text, table=table)

    table, ids, options = noise(1000, 8), np.array([0, 1, 1, 0, 1]), {"device": device}
    copy = table.astype(dtype)
    assert report_on_pair(tmp_path, lookup(table), lookup(copy), options, ids=ids).verdict == "pass"
    copy[rows] *= 1.5
    assert blamed(report_on_pair(tmp_path, lookup(table), lookup(copy), options, ids=ids)) == [
        ("conversion", ["lookup"])
    ]


def product(weight, before="Identity"):
    return parse(f"(float[4, 8] x) => (float[4, 8] y) {{ a = {before} (x)  [product] y = MatMul (a, w) }}", w=weight)


def test_a_weight_that_meets_only_zeros_is_held_to_the_originals(tmp_path):
    x, other = X * (np.arange(8) != 5).astype("float32"), noise(8, 8, seed=1)
    other[5, 2] += 1
    report = report_on_pair(tmp_path, product(noise(8, 8, seed=1)), product(other), x=x)
    assert (blamed(report), "at [5, 2]" in report.findings[0].message) == ([("conversion", ["product"])], True)


@pytest.mark.parametrize(("before", "x"), [("Log", -abs(X)), ("Relu", -abs(X))])
def test_other_weights_do_not_pass_on_nothing_but_nan_or_zero(tmp_path, before, x):
    original, derived = (product(noise(8, 8, seed=seed), before) for seed in (1, 2))
    assert report_on_pair(tmp_path, original, derived, x=x).verdict == "incomplete"
    report = report_on_pair(tmp_path, original, original, x=x)
    assert (report.verdict, limits(report)["not_finite" if before == "Log" else "all_zero"]) == (
        "pass",
        ["a", "product"],
    )


def test_the_shapes_and_rows_that_were_tried_are_stated(tmp_path):
    model = parse("(int64[n] ids) => (float[n, 8] y) { [lookup] y = Gather (table, ids) }", table=noise(9, 8))
    report = report_on(*write_case(tmp_path, model, ids=np.arange(3)))
    assert (limits(report), '"ids" [3]' in report.coverage[0].message) == ({"shapes": [], "rows": ["lookup"]}, True)


@pytest.mark.parametrize(("limit", "verdict"), [(6.0, "pass"), (60.0, "incomplete"), (0.5, "fail")])
def test_a_limit_that_the_inputs_do_not_reach_must_be_the_same(tmp_path, limit, verdict):
    def clipping(high):
        text = "(float[4, 8] x) => (float[4, 8] y) { c = Clip (x, low, high)  y = Sin (c) }"
        return parse(text, low=np.float32(0), high=np.float32(high))

    assert report_on_pair(tmp_path, clipping(6.0), clipping(limit), x=X).verdict == verdict


def test_an_export_that_ignores_a_mask_of_ones_does_not_pass(tmp_path):
    signature = "(float[4, 8] x, float[4, 8] mask) => (float[4, 8] y)"
    original, derived = (
        parse(f"{signature} {{ m = Mul (x, mask)  y = Sin (m) }}"),
        parse(f"{signature} {{ y = Sin (x) }}"),
    )
    assert report_on_pair(tmp_path, original, derived, x=X, mask=np.ones_like(X)).verdict == "incomplete"
    assert report_on_pair(tmp_path, original, derived, x=X, mask=np.float32(X > 0)).verdict == "fail"


@pytest.mark.parametrize(("op", "faults"), [("Tanh", []), ("Atan", [("conversion", ["second"])])])
def test_a_function_is_held_to_its_body_written_out(tmp_path, op, faults):
    flat = parse(f"(float[4, 8] x) => (float[4, 8] y) {{ [first] r = Relu (x)  [second] y = {op} (r) }}")
    assert blamed(report_on_pair(tmp_path, calling("Block", "r = Relu (a)  b = Tanh (r)"), flat, x=X)) == faults


def test_an_attribute_in_a_forced_branch_counts_though_these_inputs_cut_its_effect_off(tmp_path):
    def padding(mode):
        body = f'p = Pad <mode = "{mode}"> (x, pads)  choice_e = Slice (p, start, end, axis)'
        model = choosing(body)
        constants = {"pads": [0, 0, 0, 2], "start": [0], "end": [8], "axis": [1]}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.int64(v), k) for k, v in constants.items())
        return model

    assert report_on_pair(tmp_path, padding("reflect"), padding("constant"), **INPUTS).verdict == "incomplete"


@pytest.mark.parametrize(
    ("condition", "verdict"),
    [("c = Less (rate, above)", "incomplete"), ("d = Sub (rate, high)  b = Cast <to = 9> (d)  c = Not (b)", "pass")],
)
def test_a_condition_on_a_setting_is_compared_beside_its_constants(tmp_path, condition, verdict):
    def model(condition):
        body = branch("choice", "c", "Relu (x)", "choice_e = Neg (x)")
        text = f"(float[4, 8] x, int64 rate) => (float[4, 8] choice_y) {{ {condition} {body} }}"
        return parse(text, high=np.int64(16000), above=np.int64(16001))

    report = report_on_pair(tmp_path, model("c = Equal (rate, high)"), model(condition), x=X, rate=np.int64(16000))
    assert report.verdict == verdict


@pytest.mark.parametrize("gain", [-1, 0, 2])
def test_rows_that_a_one_hot_code_does_not_select_are_compared(device, tmp_path, gain):
    table, text = noise(32, 16), "(float[8, 32] x) => (float[8, 16] y) { [lookup] y = MatMul (x, w) }"
    spoilt = np.concatenate([table[:16], gain * table[16:]])
    x = np.eye(8, 32, dtype="float32")
    report = report_on_pair(tmp_path, parse(text, w=table), parse(text, w=spoilt), {"device": device}, x=x)
    assert blamed(report) == [("conversion", ["lookup"])]
