"""A finding names the node that can be the cause, says what the cause is, and says it once."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from nodewise.engine.errors import InputError
from tests.support.models import blamed, noise, parse, report_on, write_case
from tests.support.pairs import limits, report_on_pair, report_on_recording

X, W = noise(8, 16), noise(16, 16, seed=1) / 4


def network(body, outputs="float[8, 16] y", **weights):
    return parse(f"(float[8, 16] x) => ({outputs}) {{ {body} }}", **{"w": W, "v": W.T.copy()} | weights)


def run(model, **inputs):
    return dict(zip((o.name for o in model.graph.output), ReferenceEvaluator(model).run(None, inputs), strict=True))


def messages(report):
    return " ".join(finding.message for finding in report.findings)


def test_a_changed_transpose_is_blamed_and_not_its_reader(tmp_path):
    text = """(float[4, 4, 4] x) => (float[4, 4, 4] y) {{
        [turn] t = Transpose <perm = {}> (x)  [product] y = MatMul (t, w) }}"""
    original, derived = (parse(text.format(perm), w=noise(4, 4)) for perm in ([0, 2, 1], [1, 0, 2]))
    assert blamed(report_on_pair(tmp_path, original, derived, x=noise(4, 4, 4))) == [("conversion", ["turn"])]


def test_a_wrong_edge_is_one_finding_at_its_node_however_many_outputs_it_reaches(tmp_path):
    body = "a = Relu (x)  b = Tanh (x)  [product] p = MatMul ({}, w)  s = Add (p, a)  y = Sin (s)  z = Mul (p, b)"
    original, derived = (network(body.format(edge), "float[8, 16] y, float[8, 16] z") for edge in "ab")
    report = report_on_pair(tmp_path, original, derived, x=X)
    assert (blamed(report), 'product reads "b"' in messages(report)) == ([("conversion", ["product"])], True)


@pytest.mark.parametrize(
    ("kept", "rest", "readers"),
    [
        ("Erf (a)", "[one] p = MatMul ({0}, w)  q = Erf (p)  y = Add (q, p)", ["one"]),
        ("Add (a, k)", "[one] p = Relu ({0})  [two] q = MatMul ({0}, w)  y = Mul (p, q)", ["one", "two"]),
        ("Sub (a, x)", "[one] p = Mul ({0}, {0})  q = Sqrt (p)  [two] y = Div ({0}, q)", ["one", "two"]),
    ],
)
def test_a_missing_node_is_called_so_at_the_nodes_that_should_read_it(tmp_path, kept, rest, readers):
    original = network(f"a = MatMul (x, v)  [lost] b = {kept}  {rest.format('b')}", k=noise(16))
    report = report_on_pair(tmp_path, original, network(f"a = MatMul (x, v)  {rest.format('a')}"), x=X)
    assert (blamed(report), "lost (" in messages(report)) == ([("conversion", readers)], True)
    assert "is missing" in messages(report)


def test_a_fused_node_that_lost_its_bias_is_named_across_casts(tmp_path):
    original = network("p = MatMul (x, w)  y = Add (p, k)", k=noise(16))
    derived = in_float16("[fused] g = Gemm (h, w, k)  c = Cast <to = 10> (g)  out = Flatten (c)", k=-noise(16))
    assert blamed(report_on_pair(tmp_path, original, derived, x=X)) == [("conversion", ["fused"])]


def test_codes_that_are_read_with_another_scale_name_their_maker_and_their_reader(tmp_path):
    body = """[pack] a = QuantizeLinear (x, wrong, z)  b = QuantizeLinear (t, s, z)
        [sum] c = com.microsoft.QLinearAdd (a, s, z, b, s, z, s, z)  y = DequantizeLinear (c, s, z)"""
    grids = {"s": np.float32(0.04), "wrong": np.float32(0.08), "z": np.uint8(128)}
    original, derived = network("t = Sin (x)  y = Add (x, t)"), network(f"t = Sin (x)  {body}", **grids)
    assert blamed(report_on_pair(tmp_path, original, derived, x=X)) == [("conversion", ["pack", "sum"])]


def test_a_step_that_was_folded_and_also_kept_is_blamed_on_the_weights(tmp_path):
    body, gain = "[product] p = MatMul (x, w)  q = Mul (p, gain)  y = Relu (q)", 1 + noise(16) / 4
    original, derived = (network(body, w=w, gain=gain) for w in (W, W * gain))
    assert blamed(report_on_pair(tmp_path, original, derived, x=X)) == [("conversion", ["product"])]


@pytest.mark.parametrize("end", ["y = Softmax (s)", "y = Sigmoid (s)"])
def test_a_confident_classifier_hides_no_fault(tmp_path, end):
    body = "[act] a = {} (x)  p = MatMul (a, w)  s = Add (p, sure)  " + end
    sure = np.float32([200] + [-200] * 15)
    original, derived = (network(body.format(op), sure=sure) for op in ("Tanh", "Erf"))
    assert blamed(report_on_pair(tmp_path, original, derived, x=X)) == [("conversion", ["act"])]


def test_a_shift_that_softmax_ignores_is_no_fault(tmp_path):
    original, derived = (network("s = Add (x, k)  t = Identity (s)  y = Softmax (t)", k=np.float32(k)) for k in (1, 3))
    assert report_on_pair(tmp_path, original, derived, x=X).verdict == "pass"


def test_an_attribute_that_these_inputs_do_not_show_gives_no_verdict(tmp_path):
    original, derived = (
        parse(f"(float[4, 4] x) => (float[4, 4] y) {{ y = Softmax <axis = {n}> (x) }}") for n in (1, 0)
    )
    assert report_on_pair(tmp_path, original, derived, x=np.eye(4, dtype="float32")).verdict == "incomplete"


def eight_bit_weights(body):
    step = np.float32(abs(W).max() / 7)
    return network(f"w = DequantizeLinear (codes, step)  {body}", codes=np.rint(W / step).astype("int8"), step=step)


def test_the_noise_of_quantised_weights_hides_no_fault_before_them(tmp_path):
    body = "[act] a = {} (x)  y = MatMul (a, w)"
    derived = eight_bit_weights(body.format("Tanh"))
    del derived.graph.initializer[0]
    assert blamed(report_on_pair(tmp_path, network(body.format("Erf")), derived, x=X)) == [("conversion", ["act"])]


def in_float16(body, **weights):
    text = f"h = Cast <to = 10> (x)  {body}  y = Cast <to = 1> (out)"
    return network(text, **{name: np.float16(value) for name, value in {"w": W, **weights}.items()})


NORMALISE = "[square{n}] s{n} = Mul ({x}, {x})  m{n} = ReduceMean (s{n})  r{n} = Sqrt (m{n})  n{n} = Div ({x}, r{n})"


def twice_normalised(x):
    steps = NORMALISE.format(n=1, x=x), "again = Mul (n1, k)", NORMALISE.format(n=2, x="again")
    return "  ".join(steps)


def test_overflows_are_one_finding_that_says_so(tmp_path):
    original = network(f"{twice_normalised('x')}  y = Identity (n2)", k=np.float32(300))
    derived = in_float16(f"{twice_normalised('h')}  out = Identity (n2)", k=300)
    report = report_on_pair(tmp_path, original, derived, x=300 * X)
    assert [kind for kind, _ in blamed(report)] == ["conversion"]
    assert "square1 (Mul) overflows float16" in report.findings[0].message


def test_a_cast_between_two_float32_nodes_is_named_for_its_overflow(tmp_path):
    body = "s = Mul (x, x)  {}  m = ReduceMean ({})  r = Sqrt (m)  y = Div (x, r)"
    derived = network(body.format("[narrow] h = Cast <to = 10> (s)  wide = Cast <to = 1> (h)", "wide"))
    report = report_on_pair(tmp_path, network(body.format("", "s")), derived, x=300 * X)
    assert (blamed(report), "overflows float16" in report.summary) == ([("conversion", ["narrow"])], True)


def test_an_overflow_that_the_cpu_provider_hides_gets_a_note(tmp_path):
    model = in_float16(f"{NORMALISE.format(n=1, x='h')}  out = MatMul (n1, w)")
    (finding,) = report_on(*write_case(tmp_path, model, x=300 * X)).findings
    assert (finding.severity, finding.nodes, "65,504" in finding.message) == ("note", ["square1"], True)


def test_lost_digits_are_blamed_where_they_underflow(tmp_path):
    model = network("[square] s = Mul (x, x)  r = Sqrt (s)  [divide] y = Div (x, r)")
    report = report_on(*write_case(tmp_path, model, x=X * np.float32(1e-30)))
    assert (blamed(report), "underflows float32" in messages(report)) == ([("precision", ["square"])], True)


def test_a_clamped_constant_is_called_so(tmp_path):
    original, derived = network("y = Div (x, k)", k=np.float32(32768)), in_float16("[scale] out = Div (h, k)", k=1e4)
    report = report_on_pair(tmp_path, original, derived, x=1000 * X)
    assert (blamed(report), "was clamped to 10000" in messages(report)) == ([("conversion", ["scale"])], True)


def test_float16_passes_on_a_flat_image_whose_roundings_all_lean_one_way(tmp_path):
    text = "(float[1, 64, 16, 16] x) => (float[1, 64, 14, 14] y)"
    w = np.float16(abs(noise(64, 64, 3, 3)) * np.repeat([1, -1], 32).reshape(64, 1, 1))
    x = np.repeat(np.float32([1 + 0.499 * 2**-10, 1 + 0.501 * 2**-10]), 32 * 16 * 16).reshape(1, 64, 16, 16)
    original = parse(f"{text} {{ y = Conv (x, w) }}", w=np.float32(w))
    derived = parse(f"{text} {{ h = Cast <to = 10> (x)  c = Conv (h, w)  y = Cast <to = 1> (c) }}", w=w)
    assert report_on_pair(tmp_path, original, derived, x=x).verdict == "pass"


def test_index_arithmetic_is_done_in_the_models_own_types(tmp_path):
    text = """(int64[16] n) => (float[16] y) { f = Cast <to = 1> (n)  l = Log (f)  q = Div (l, base)
        i = Cast <to = 7> (q)  y = Gather (table, i) }"""
    model = parse(text, base=np.log(np.float32(2)), table=noise(8))
    report = report_on_pair(tmp_path, model, model, {"min_snr": 60}, n=np.tile([2, 4], 8))
    assert (report.verdict, report.outputs[0].against.snr_db) == ("pass", 400)


def requantised(tensor, scale):
    grid = f"{scale}, z"
    pack = f"[pack_{tensor}] {tensor}q = QuantizeLinear ({tensor}, {grid})"
    return f"{pack}  {tensor}d = DequantizeLinear ({tensor}q, {grid})"


def two_branches(quantise=False, coarse=0.5, fine=0.1, zero=0):
    """The coarser quantiser lies on a branch that hardly counts."""
    packs, read = (f"{requantised('a', 'coarse')}  {requantised('b', 'fine')}", "d") if quantise else ("", "")
    body = f"""[minor] a = MatMul (x, w)  [major] b = MatMul (x, v)  {packs}
        small = Mul (a{read}, k)  y = Add (small, b{read})"""
    return network(body, k=np.float32(0.01), coarse=np.float32(coarse), fine=np.float32(fine), z=np.int8(zero))


def test_quantisation_loss_is_ranked_by_what_it_costs_the_outputs(tmp_path):
    report = report_on_pair(tmp_path, two_branches(), two_branches(True), {"min_snr": 50}, x=X)
    assert blamed(report) == [("expected", ["pack_b", "major"])]
    assert next(finding for finding in report.findings if "Restoring" in finding.message).nodes[0] == "major"


def test_a_quantiser_that_clips_the_bulk_of_its_values_is_a_fault(tmp_path):
    report = report_on_pair(tmp_path, two_branches(), two_branches(True, fine=0.005), x=X)
    assert (blamed(report), "saturates" in report.summary) == ([("conversion", ["pack_b", "major"])], True)


DECODER = "logits = MatMul (x, w)  present = Add (x, k)", "float[8, 16] logits, float[8, 16] present"


def test_top_k_leaves_a_cache_alone_unless_it_is_named(tmp_path):
    model = network(*DECODER, k=np.float32(1e4))
    recorded = run(model, x=X / 1e4)
    recorded["present"] = recorded["present"] + np.float32(1e-3) * (np.arange(16) == 3)
    assert report_on_recording(tmp_path, model, recorded, {"top_k": 1}, x=X / 1e4).verdict == "pass"
    report = report_on_recording(tmp_path, model, recorded, {"top_k": 1, "judged": ("present",)}, x=X / 1e4)
    assert (report.verdict, "not applied to logits" in report.coverage[0].message) == ("fail", True)
    with pytest.raises(InputError, match=r'no output "logit".*logits'):
        report_on_recording(tmp_path, model, recorded, {"top_k": 1, "judged": ("logit",)}, x=X)


def test_a_node_that_only_passes_values_on_is_not_blamed_but_can_be_waived(tmp_path):
    model = network("[product] p = MatMul (x, w)  c = Cast <to = 1> (p)  [last] y = Identity (c)")
    recorded = {"y": X @ W + (np.arange(16) == 5)}
    report = report_on_recording(tmp_path, model, recorded, x=X)
    assert (blamed(report), "only 5 of 16 differ" in messages(report)) == ([("expected", ["product"])], True)
    assert report_on_recording(tmp_path, model, recorded, {"waive": ("last",)}, x=X).verdict == "pass"


def test_rows_with_nan_are_named(tmp_path):
    x = X.copy()
    x[2, 3] = np.nan
    report = report_on_recording(tmp_path, network("y = Neg (x)"), {"y": -np.nan_to_num(x)}, x=x)
    assert 'Only rows with NaN in "x" differ' in messages(report)


def test_a_row_that_depends_on_its_neighbours_names_the_node_that_mixes_them(tmp_path):
    model = parse(
        "(float[n, 16] x) => (float[n, 16] y) { p = MatMul (x, w)  [peak] m = ReduceMax (p)  y = Div (p, m) }", w=W
    )
    recorded = {"y": np.concatenate([run(model, x=row[None])["y"] for row in X])}
    assert blamed(report_on_recording(tmp_path, model, recorded, x=X)) == [("expected", ["peak"])]


@pytest.mark.parametrize(("index", "verdict"), [(2, "pass"), (1, "fail")])
def test_another_choice_among_ties_is_no_fault(tmp_path, index, verdict):
    model = parse("(float[1, 3] x) => (int64[1] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }")
    report = report_on_recording(tmp_path, model, {"y": np.array([index])}, x=np.float32([[5, 1, 5]]))
    assert (report.verdict, "ties" in messages(report)) == (verdict, verdict == "pass")


def test_a_recording_by_module_is_told_in_its_own_keys(tmp_path):
    model = network("p = MatMul (x, w)  a = Relu (p)  y = MatMul (a, v)")
    for node, name in zip(
        model.graph.node, ("/block/block.0/fc/MatMul", "/block/block.0/act/Relu", "/head/MatMul"), strict=True
    ):
        node.name = name
    other = noise(8, 16, seed=5)
    recorded = {"block.0.fc": other, "block.0.bn": -other, "block.0.act": np.maximum(-other, 0)}
    report = report_on_recording(tmp_path, model, recorded | {"y": recorded["block.0.act"] @ W.T}, x=X)
    assert blamed(report) == [("expected", ["/block/block.0/fc/MatMul"])]
    assert report.summary.startswith('"block.0.bn" (in the model, "p") differs')


@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_chaotic_recurrence_is_held_to_its_recording_until_it_becomes_so(tmp_path, gain, verdict):
    def model(gain):
        text = "(float[200, 2, 4] x) => (float[200, 1, 2, 48] y) { y = RNN <hidden_size = 48> (x, w, r) }"
        return parse(text, w=noise(1, 48, 4) * np.float32(gain / 10), r=noise(1, 48, 48, seed=1) / 2)

    x = noise(200, 2, 4)
    report = report_on_recording(tmp_path, model(1), run(model(gain), x=x), x=x)
    assert (report.verdict, "open" in limits(report)) == (verdict, True)


def test_tiny_probabilities_vanish_in_a_zero_point_without_being_a_fault(tmp_path):
    body = f"p = Softmax (x)  {requantised('p', 'step').replace('pd = ', 'y = ')}"
    derived = network(body, step=np.float32(1 / 255), z=np.int8(-128))
    assert report_on_pair(tmp_path, network("y = Softmax (x)"), derived, x=20 * X).verdict == "pass"


@pytest.mark.parametrize("clamp", ["Relu", "HardSigmoid"])
@pytest.mark.parametrize("half", [False, True])
def test_a_scaled_filter_is_a_fault_though_a_clamp_hides_it_for_these_inputs(tmp_path, clamp, half):
    body, gain = (
        f"[first] p = MatMul ({{}}, w)  s = Add (p, k)  c = {clamp} (s)  {{}} = MatMul (c, v)",
        np.ones(16, "f"),
    )
    k, gain[3] = np.float32(-50) * (np.arange(16) == 3), 1.5
    weights = {"w": W * gain, "v": W.T, "k": k}
    derived = in_float16(body.format("h", "out"), **weights) if half else network(body.format("x", "y"), **weights)
    report = report_on_pair(tmp_path, network(body.format("x", "y"), k=k), derived, x=X)
    assert (blamed(report), "differs in 16 of 256" in messages(report)) == ([("conversion", ["first"])], True)


def test_a_scale_that_moves_through_a_dead_relu_into_the_next_weights_is_no_fault(tmp_path):
    body, gain = "p = MatMul (x, w)  s = Add (p, k)  c = Relu (s)  y = MatMul (c, v)", 1 + abs(noise(16))
    k = np.float32(-50) * (np.arange(16) == 3)
    derived = network(body, w=W * gain, k=k * gain, v=W.T / gain[:, None])
    assert report_on_pair(tmp_path, network(body, k=k), derived, x=X).verdict == "pass"


def test_a_mask_that_becomes_infinite_is_not_taken_for_the_overflow_that_matters(tmp_path):
    body = f"[masked] a = Add (h, mask)  e = Softmax (a)  {NORMALISE.format(n=1, x='h')}  t = Add (e, n1)"
    model = in_float16(f"{body}  out = MatMul (t, w)", mask=-65504 * (np.arange(16) > 11))
    (finding,) = report_on(*write_case(tmp_path, model, x=300 * X)).findings
    assert finding.nodes == ["square1"]


@pytest.mark.parametrize(("op", "shift", "culprits"), [("Erf", 0, [["act"]]), ("Tanh", 3, [])])
def test_in_float16_a_confident_classifier_hides_no_fault_and_ignores_a_shift(tmp_path, op, shift, culprits):
    body, sure = (
        "[act] a = {} ({})  p = MatMul (a, w)  s = Add (p, sure)  {} = Softmax (s)",
        30.0 * (np.arange(16) == 0),
    )
    original = network(body.format("Tanh", "x", "y"), sure=np.float32(sure))
    derived = in_float16(body.format(op, "h", "out"), sure=sure + shift)
    assert [nodes for _, nodes in blamed(report_on_pair(tmp_path, original, derived, x=X))] == culprits


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "pass"), (1.1, "fail"), (0.8, "fail")])
def test_the_noise_of_coarse_weights_hides_no_wrong_scale(tmp_path, gain, verdict):
    w, x = 3 * noise(64, 64, seed=3), noise(8, 64)
    w[0, 0], x[:, 0] = 127, 0  # One outlier leaves the others a few codes.
    signature = "(float[8, 64] x) => (float[8, 64] y)"
    original = parse(f"{signature} {{ y = MatMul (x, w) }}", w=w)
    body = "{ w = DequantizeLinear (codes, scale)  y = MatMul (x, w) }"
    derived = parse(f"{signature} {body}", codes=np.rint(w).astype(np.int8), scale=np.float32(gain))
    assert report_on_pair(tmp_path, original, derived, x=x).verdict == verdict


@pytest.mark.parametrize(("divisor", "verdict"), [(2.0, "pass"), (0.5, "incomplete")])
def test_a_constant_that_a_limit_hides_from_these_inputs_gives_no_verdict(tmp_path, divisor, verdict):
    text = """(float[length] x) => (int64[length] y) {
        size = Size (x)  n = Range (zero, size, one)
        f = Cast <to = 1> (n)  part = Div (f, divisor)  far = Cast <to = 7> (part)
        is_near = Less (n, eight)  y = Where (is_near, n, far) }"""
    whole = {"zero": np.int64(0), "one": np.int64(1), "eight": np.int64(8)}
    original, derived = (parse(text, divisor=np.float32(each), **whole) for each in (2.0, divisor))
    assert report_on_pair(tmp_path, original, derived, x=noise(4)).verdict == verdict
