"""Recorded gradients. The right ones are derived by hand here, or were recorded from CNTK."""

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.arrays.sequences import filled
from nodewise.engine.check import check
from nodewise.engine.checks.gradients.check import GradientCheck
from nodewise.engine.checks.gradients.runs import Runs
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.gradients import Gradients
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.request import Request, Source
from tests.support.cntk_graphs import Draft
from tests.support.models import SHARED, blamed, noise, parse, write_case

NETWORK = """(float[{}, 6] x) => (float[{}, 3] y) {{
    [first] a = MatMul (x, u)  [squash] h = Tanh (a)  [second] b = MatMul (h, v)  [bias] y = Add (b, c)
}}"""
X, U, V, C, WEIGHTS = (noise(*shape, seed=seed) for seed, shape in enumerate([(4, 6), (6, 5), (5, 3), (3,), (4, 3)]))


def backward(tanh_factor=1.0):
    """In float32, as a framework would."""
    h, of_h = np.tanh(X @ U), WEIGHTS @ V.T
    of_a = of_h * (1 - h * h) * np.float32(tanh_factor)
    return {"x": of_a @ U.T, "u": X.T @ of_a, "a": of_a, "h": of_h, "v": h.T @ WEIGHTS, "c": WEIGHTS.sum(0)}


def checked(folder, proto, inputs, gradients, weights, device=CPU):
    model, given = map(Source.local, write_case(folder, proto, **inputs))
    np.savez(folder / "gradients.npz", **{f"{name}.grad": array for name, array in gradients.items()})
    np.savez(folder / "weights.npz", **weights or {})
    files = {"gradients": Source.local(folder / "gradients.npz")}
    files |= {"output_gradients": Source.local(folder / "weights.npz")} if weights else {}
    return check(Request(model, (given,), **files), device=device).report


def network(folder, gradients, batch="n", weights=WEIGHTS, device=CPU):
    proto = parse(NETWORK.format(batch, batch), u=U, v=V, c=C)
    return checked(folder, proto, {"x": X}, gradients, None if weights is None else {"y": weights}, device)


def one_node(folder, body, x, gradient, weights):
    rank = ", ".join("abcd"[: x.ndim])
    proto = parse(f"(float[{rank}] x) => (float[{', '.join('efgh'[: weights.ndim])}] y) {{ {body} }}")
    return checked(folder, proto, {"x": x}, {"x": gradient}, {"y": weights})


def named(report):
    return sorted(name for finding in report.findings if finding.kind == "gradient" for name in finding.tensors)


@pytest.mark.parametrize("batch", ["n", 2])
def test_right_gradients_of_inputs_parameters_and_inner_tensors_pass(tmp_path, device, batch):
    report = network(tmp_path, backward(), batch, device=device)
    assert (report.verdict, report.findings) == ("pass", [])
    assert "Recorded gradients: 6 right." in report.summary
    assert max(gradient.direction_tolerance for gradient in report.gradients) < 1e-3


def test_right_gradients_cost_three_moved_runs(tmp_path, monkeypatch):
    moved, calls = Runs.moved, []
    monkeypatch.setattr(Runs, "moved", lambda *arguments: calls.append(1) or moved(*arguments))
    assert (network(tmp_path, backward()).verdict, len(calls)) == ("pass", 3)


def test_a_backward_pass_that_is_wrong_by_one_percent_is_named_with_all_behind_it(tmp_path, device):
    report = network(tmp_path, backward(1.01), device=device)
    assert (blamed(report), named(report)) == ([("gradient", ["squash"])], ["a.grad", "u.grad", "x.grad"])
    assert "1.01 times the model's" in report.findings[0].message


def test_without_inner_gradients_the_finding_names_each_node_that_may_be_the_cause(tmp_path):
    report = network(tmp_path, {name: array for name, array in backward(1.01).items() if name in "xuvc"})
    assert blamed(report) == [("gradient", ["first", "squash", "second"])]


@pytest.mark.parametrize(
    "spoil",
    [
        np.zeros_like,
        np.negative,
        lambda g: g * 1e20,
        lambda g: g * 1e-20,
        lambda g: g[::-1],
        lambda g: np.where(np.arange(g.size).reshape(g.shape) == 7, 0, g),  # Along the recording, this does not show.
        lambda g: np.where(np.arange(g.size).reshape(g.shape) == 7, np.nan, g),
    ],
)
def test_one_spoilt_gradient_is_named_alone(tmp_path, spoil):
    assert named(network(tmp_path, backward() | {"u": spoil(backward()["u"])})) == ["u.grad"]


def test_errors_that_would_cancel_are_both_named(tmp_path):
    right = backward()
    report = network(tmp_path, right | {"u": right["u"] * 1.01, "v": right["v"] * 0.99})
    assert named(report) == ["u.grad", "v.grad"]


@pytest.mark.parametrize("slope_at_zero", [0, 0.5, 1])
def test_a_kink_is_ambiguous_and_hides_no_fault_in_the_other_elements(tmp_path, slope_at_zero):
    x, weights = np.rint(noise(60)), noise(60, seed=1)
    gradient = weights * np.where(x == 0, slope_at_zero, x > 0).astype(np.float32)
    report = one_node(tmp_path, "y = Relu (x)", x, gradient, weights)
    assert (report.verdict, [(f.kind, f.tensors) for f in report.findings]) == ("pass", [("ambiguous", ["x.grad"])])
    assert named(one_node(tmp_path, "y = Relu (x)", x, gradient * 1.01, weights)) == ["x.grad"]


def test_a_tie_in_a_maximum_may_go_to_the_first_or_be_shared(tmp_path):
    x, weights = np.rint(noise(12, 4)), noise(12, seed=1)
    body, top = "axes = Constant <value_ints = [1]> ()  y = ReduceMax <keepdims = 0> (x, axes)", x == x.max(1)[:, None]
    for share in (np.eye(4)[x.argmax(1)], top / top.sum(1)[:, None]):
        assert one_node(tmp_path, body, x, share * weights[:, None], weights).verdict == "pass"
    assert one_node(tmp_path, body, x, np.eye(4)[x.argmin(1)] * weights[:, None], weights).verdict == "fail"


def test_a_kink_that_rounding_has_crossed_is_no_fault(tmp_path):
    """In float32 the first sum is 0, and in float64 it is above that."""
    x, weights = np.float32([[1, 1e-8, -1], [1, 2, 3]]), np.float32([[1], [1]])
    proto = parse("(float[2, 3] x) => (float[2, 1] y) { s = MatMul (x, w)  y = Relu (s) }", w=np.ones((3, 1), "f"))
    report = checked(tmp_path, proto, {"x": x}, {"x": np.float32([[0, 0, 0], [1, 1, 1]])}, {"y": weights})
    assert (report.verdict, [gradient.status for gradient in report.gradients]) == ("pass", ["ambiguous"])


def test_a_threshold_passes_no_gradient_even_from_a_value_that_lies_on_it(tmp_path):
    x, weights = np.float32([1, 2, 2.5]), np.float32([1, 2, 3])
    report = one_node(tmp_path, "f = Floor (x)  y = Sub (x, f)", x, weights, weights)
    assert (report.verdict, report.findings) == ("pass", [])


def test_an_infinite_slope_is_no_fault(tmp_path):
    x, weights = np.float32([0, 4]), np.float32([1, 1])
    assert one_node(tmp_path, "y = Sqrt (x)", x, np.float32([np.inf, 0.25]), weights).verdict == "pass"
    assert one_node(tmp_path, "y = Sqrt (x)", x, np.float32([np.inf, 0.26]), weights).verdict == "fail"


def test_a_nan_where_the_slope_is_only_steep_is_wrong(tmp_path):
    proto = parse("(float[2] x) => (float[2] y) { a = Add (x, b)  y = Sqrt (a) }", b=np.float32([-1, 1]))
    x, gradient = np.float32([1.0001, 3]), np.float32([np.nan, np.nan])
    assert named(checked(tmp_path, proto, {"x": x}, {"x": gradient}, {"y": np.float32([1, 1])})) == ["x.grad"]


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.01, "wrong")])
def test_positions_that_come_from_a_shape_do_not_blur_a_gradient(tmp_path, factor, status):
    text = """(float[n] x) => (float[n] y) {
        s = Shape (x)  count = Squeeze (s)  r = Range (zero, count, one)  p = Cast <to = 1> (r)
        angle = Mul (p, rate)  c = Cos (angle)  y = Mul (x, c)
    }"""
    proto, weights = parse(text, zero=np.int64(0), one=np.int64(1), rate=np.float32(0.7)), noise(40, seed=1)
    gradient = weights * np.cos(np.arange(40, dtype=np.float32) * np.float32(0.7)) * np.float32(factor)
    report = checked(tmp_path, proto, {"x": noise(40)}, {"x": gradient}, {"y": weights})
    assert [each.status for each in report.gradients] == [status]


def test_a_gradient_that_is_only_rounding_passes_and_is_said_to_be(tmp_path):
    proto = parse("(float[4, 6] x) => (float[4, 6] y) { s = Add (x, b)  y = Softmax (s) }", b=np.float32([0.3]))
    weights, p = noise(4, 6, seed=9), np.exp(X) / np.exp(X).sum(1, keepdims=True)
    of_x = p * (weights - (weights * p).sum(1, keepdims=True))
    report = checked(tmp_path, proto, {"x": X}, {"x": of_x, "b": np.float32([3e-8])}, {"y": weights})
    assert (report.verdict, [gradient.status for gradient in report.gradients]) == ("pass", ["ok", "negligible"])
    assert named(checked(tmp_path, proto, {"x": X}, {"b": np.float32([1e-3])}, {"y": weights})) == ["b.grad"]


def test_a_loss_needs_no_output_gradients(tmp_path):
    proto = parse("(float[4, 6] x) => (float y) { y = ReduceSumSquare <keepdims = 0> (x) }")
    assert checked(tmp_path, proto, {"x": X}, {"x": 2 * X}, None).verdict == "pass"
    assert checked(tmp_path, proto, {"x": X}, {"x": X}, None).verdict == "fail"


@pytest.mark.parametrize("body", ["r = RandomNormalLike (x)  y = Mul (x, r)", "y = Log (x)"])
def test_gradients_through_a_draw_or_of_nan_get_no_verdict(tmp_path, body):
    report = one_node(tmp_path, body, X, X, X)
    assert (report.verdict, "gradients.npz could not be checked" in report.summary) == ("incomplete", True)


@pytest.mark.parametrize(
    ("gradients", "weights", "words"),
    [
        ({"xx": X}, WEIGHTS, 'Did you mean "x.grad"'),
        ({"u": U.T}, WEIGHTS, r"has the shape \[5, 6\], but that tensor of model.onnx has \[6, 5\]"),
        ({}, WEIGHTS, "holds no gradients"),
        ({"u": U}, None, "--output-gradients"),
        ({"u": U}, WEIGHTS[:2], r"in weights.npz has the shape \[2, 3\]"),
        ({"u": U}, 0 * WEIGHTS, "only zeros"),
        ({"u": U}, np.nan * WEIGHTS, "not finite"),
    ],
)
def test_files_that_do_not_fit_are_refused(tmp_path, gradients, weights, words):
    with pytest.raises(InputError, match=words):
        network(tmp_path, gradients, weights=weights)


def wrong_in_cntk(draft, output, gradients, weights, device=CPU):
    model = draft.model(output)
    sample = draft.sample_for(model)
    recorded, given = (Gradients("file", a, {name: name for name in a}) for a in (gradients, {output: weights}))
    found = GradientCheck(model, [sample], recorded, given)
    evidence = [item for item in found.evidence(Subject.of(model), device) if isinstance(item, Diagnosis)]
    assert all(item.kind == "gradient" for item in evidence)
    return sorted(name for item in evidence for name in item.tensors)


def test_stop_gradient_and_straight_through_mean_what_they_say():
    draft = Draft(0)
    x = draft.input((40,), 1)
    held = draft.apply("ElementTimes", x, draft.apply("StopGradient", x))
    y, values = draft.apply("Plus", held, draft.apply("StraightThrough", x)), draft.sample[x]
    weights = noise(*values.shape)
    assert wrong_in_cntk(draft, y, {x: weights * (values + (abs(values) <= 1))}, weights) == []
    for slope in (2 * values + (abs(values) <= 1), values + 1, values):
        assert wrong_in_cntk(draft, y, {x: weights * slope}, weights) == [x]


def running_sum(stopped):
    draft = Draft(0)
    draft.lengths = np.array([4, 2])
    x, zero = draft.input((3,), 2), draft.weights(value=0)
    total = f"Plus{2 if stopped else 1}_Output_0"
    before = draft.apply("PastValue", total, zero, offset=1)
    assert draft.apply("Plus", x, draft.apply("StopGradient", before) if stopped else before) == total
    return draft, x, before, total


def test_a_loop_has_inner_gradients_and_gives_its_gaps_none(device):
    draft, x, before, total = running_sum(stopped=False)
    weights = noise(2, 5, 3)
    right, with_gaps = (np.cumsum(w[:, ::-1], 1)[:, ::-1] for w in (filled(np, weights, draft.lengths), weights))
    assert wrong_in_cntk(draft, total, {x: right, before: right, total: right}, weights, device) == []
    assert wrong_in_cntk(draft, total, {x: right, before: right * 1.01}, weights, device) == [before]
    assert wrong_in_cntk(draft, total, {x: filled(np, with_gaps, draft.lengths)}, weights, device) == [x]
    assert wrong_in_cntk(draft, total, {x: filled(np, right, draft.lengths, 1)}, weights, device) == [x]


def test_stop_gradient_holds_inside_a_loop():
    draft, x, _, total = running_sum(stopped=True)
    weights = filled(np, noise(2, 5, 3), draft.lengths)
    assert wrong_in_cntk(draft, total, {x: weights}, weights) == []
    assert wrong_in_cntk(draft, total, {x: np.cumsum(weights[:, ::-1], 1)[:, ::-1]}, weights) == [x]


@pytest.mark.parametrize("case", sorted(SHARED.glob("cntk/cases/*/gradients.npz"))[::6], ids=lambda p: p.parent.name)
def test_gradients_from_cntk_pass(case):
    files = (case.with_name(name) for name in ("model.cntk", "inputs.npz", case.name, "output_gradients.npz"))
    model, inputs, gradients, weights = map(Source.local, files)
    report = check(Request(model, (inputs,), gradients=gradients, output_gradients=weights), device=CPU).report
    assert (report.verdict, {gradient.status for gradient in report.gradients}) == ("pass", {"ok"})
