"""The outputs have the last word, a bound must be able to fail, and order and waivers change nothing else."""

import itertools

import numpy as np
import pytest

from tests.support.faulty_runtime import delivering
from tests.support.models import blamed, noise, parse, report_on, write_case
from tests.support.pairs import limits, report_on_pair, report_on_recording

X = noise(4, 16)


def small(body, result="float", **weights):
    return parse(f"(float[4, 16] x) => ({result}[4, 16] y) {{ {body} }}", **weights)


def quantised(scale):
    body = "[pack] q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  y = Sin (d)"
    return small(body, s=np.float32(scale), z=np.int8(0))


def test_the_real_loss_is_in_the_report_and_the_summary(device, tmp_path):
    report = report_on_pair(tmp_path, small("y = Sin (x)"), quantised(0.5), {"device": device}, x=X)
    error = np.sin(np.round(X * 2) / 2) - np.sin(X)
    loss_db, (output,) = 10 * np.log10((np.sin(X) ** 2).sum() / (error**2).sum()), report.outputs
    assert (output.against.snr_db, output.against.max_abs) == pytest.approx((loss_db, abs(error).max()), 1e-4)
    assert (report.verdict, f"with original.onnx to {loss_db:.1f} dB" in report.summary) == ("pass", True)


def test_the_loss_is_that_of_the_outputs_as_deployed(tmp_path):
    options = {"runtime": delivering(lambda y: 1.1 * y)}
    report = report_on_recording(tmp_path, small("y = Sin (x)"), {"y": np.sin(X)}, options, x=X)
    assert (round(report.outputs[0].against.snr_db), report.outputs[0].drift.snr_db > 120) == (20, True)


@pytest.mark.parametrize("scale", [4, 100])
def test_an_output_that_keeps_nothing_fails_with_no_budget(device, tmp_path, scale):
    ((kind, nodes),) = blamed(report_on_pair(tmp_path, small("y = Sin (x)"), quantised(scale), {"device": device}, x=X))
    assert (kind, "pack" in nodes) == ("conversion", True)


def test_a_chaotic_original_is_proved_by_its_regions(tmp_path):
    def chain(step):
        steps = " ".join(step.format(i=i, j=i + 1) for i in range(14))
        return parse(f"(float[4, 16] t0) => (float[4, 16] t14) {{ {steps} }}", w=5 * noise(16, 16), b=noise(16))

    original = chain("m{i} = MatMul (t{i}, w)  a{i} = Add (m{i}, b)  t{j} = Sin (a{i})")
    report = report_on_pair(tmp_path, original, chain("g{i} = Gemm (t{i}, w, b)  t{j} = Sin (g{i})"), t0=X)
    assert (report.verdict, report.outputs[0].against.snr_db < 3, "outputs" in limits(report)) == ("pass", True, True)


def test_an_output_of_another_kind_fails_and_a_narrower_float_does_not(tmp_path):
    original = small("y = Round (x)")
    integers, halves = (
        small(f"r = Round (x)  y = Cast <to = {to}> (r)", name) for to, name in ((7, "int64"), (10, "float16"))
    )
    assert [report_on_pair(tmp_path, original, derived, x=X).verdict for derived in (integers, halves)] == [
        "fail",
        "pass",
    ]


@pytest.mark.parametrize("factor", [-1, 0, 1.5])
def test_a_long_mean_is_not_passed_within_a_bound_wider_than_itself(tmp_path, factor):
    original, derived = (
        parse(f"(float[200000] x) => (float y) {{ {body} }}", k=np.float32(factor / 200000))
        for body in ("y = ReduceMean <keepdims = 0> (x)", "s = ReduceSum <keepdims = 0> (x)  y = Mul (s, k)")
    )
    assert report_on_pair(tmp_path, original, derived, x=noise(200000)).verdict != "pass"


def test_a_result_that_cancels_to_nothing_passes(tmp_path):
    centre = "m = ReduceMean <axes = [1]> (x)  c = Sub (x, m)  "
    original, derived = (
        parse(f"(float[4, 16] x) => (float[4, 1] y) {{ {centre}{end} }}", 13, even=np.full((16, 1), 1 / 16, "float32"))
        for end in ("y = ReduceMean <axes = [1]> (c)", "y = MatMul (c, even)")
    )
    assert report_on_pair(tmp_path, original, derived, x=X).verdict == "pass"
    assert report_on_recording(tmp_path, original, {"y": np.zeros((4, 1), "float32")}, x=X).verdict == "pass"


def test_a_recording_within_a_tolerance_wider_than_its_values_is_no_agreement(tmp_path):
    model = small("a = Add (x, big)  y = Sub (a, big)", big=np.float32(3e7))
    assert report_on_recording(tmp_path, model, {"y": -X}, x=X).verdict == "incomplete"


@pytest.mark.parametrize(
    ("recorded", "verdict"),
    [
        ({"x": X}, "incomplete"),
        ({"x": X, "logits": noise(4, 10)}, "incomplete"),
        ({"s": np.sin(X), "logits": noise(4, 10)}, "incomplete"),
        ({"s": np.sin(X)}, "pass"),
    ],
)
def test_a_recording_must_hold_something_that_the_model_computes(tmp_path, recorded, verdict):
    report = report_on_recording(tmp_path, small("s = Sin (x)  y = Exp (s)"), recorded, x=X)
    assert (report.verdict, list(limits(report))) == (verdict, ["outputs" if verdict == "pass" else "unchecked"])


@pytest.mark.parametrize("budget", [{}, {"atol": 0.1}, {"min_snr": 20}])
def test_nan_everywhere_on_both_sides_is_no_agreement(tmp_path, budget):
    report = report_on_recording(tmp_path, small("y = Log (x)"), {"y": X * np.nan}, budget, x=-abs(X))
    assert report.verdict == "incomplete"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "incomplete"), (1000, "fail")])
def test_a_budget_that_cannot_apply_judges_nothing_and_switches_nothing_off(tmp_path, offset, verdict):
    assert (
        report_on_recording(tmp_path, small("y = Sin (x)"), {"y": np.sin(X) + offset}, {"top_k": 16}, x=X).verdict
        == verdict
    )


def test_a_waiver_covers_neither_another_output_nor_a_later_difference(tmp_path):
    model = parse("(float[4, 16] x) => (float[4, 16] b, float[4, 16] c) { a = Sin (x)  b = Exp (a)  c = Cos (x) }")
    a = np.sin(X) + np.float32(1)
    for recorded, left in (
        ({"a": a, "b": np.exp(a), "c": np.cos(X)}, []),
        ({"a": a, "b": np.exp(a), "c": np.cos(X) + 1}, [("expected", ["c"])]),
        ({"a": a, "b": np.exp(a) + 1, "c": np.cos(X)}, [("expected", ["b"])]),
    ):
        assert blamed(report_on_recording(tmp_path, model, recorded, {"waive": ("a",)}, x=X)) == left


def test_each_samples_optimiser_fault_is_found_in_any_order_and_waived_by_itself(tmp_path):
    """(1 / a) * b becomes b / a, which for integers is the same only where a is 1."""
    text = """(int64[3] a, int64[3] b) => (int64[3] y, int64[3] z) {
        p = Div (one, a)  [first] q = Mul (p, b)  y = Neg (q)
        r = Div (one, b)  [second] s = Mul (r, a)  z = Neg (s) }"""
    others = np.array([2, 3, 4])
    model, _ = write_case(tmp_path, parse(text, one=np.array(1)))
    samples = [tmp_path / "a.npz", tmp_path / "b.npz"]
    np.savez(samples[0], a=others, b=6 * others)
    np.savez(samples[1], a=6 * others, b=others)
    for order in itertools.permutations(samples):
        assert blamed(report_on(model, *order, waive=("first",))) == [("optimizer", ["r", "second"])]
        assert report_on(model, *order, waive=("first", "second")).verdict == "pass"


def test_an_overflow_in_any_sample_fails(tmp_path):
    model, mild = write_case(tmp_path, small("[grow] y = Exp (x)"), x=X)
    np.savez(wild := tmp_path / "wild.npz", x=100 * X)
    assert blamed(report_on(model, mild, wild)) == blamed(report_on(model, wild, mild)) == [("precision", ["grow"])]


def test_a_waived_kernel_does_not_hide_a_difference_from_the_original(tmp_path):
    """onnxruntime sums int64 in floating point."""
    original, derived = (
        parse(
            f"(int64[2, 3] x) => (int64[2] y) {{ [total] t = ReduceSum <keepdims = 0> (x, axes)  y = {op} (t) }}",
            axes=np.array([1]),
        )
        for op in ("Identity", "Neg")
    )
    x, options = np.array([[2**60 + 1, 3, 5], [1, 2, 3]]), {"waive": ("total",)}
    assert report_on_pair(tmp_path, original, original, options, x=x).verdict == "pass"
    assert report_on_pair(tmp_path, original, derived, options, x=x).verdict == "fail"
