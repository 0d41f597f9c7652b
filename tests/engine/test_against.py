"""A model against the original that it was derived from."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from nodewise.engine.cntk.convert.model import convert
from nodewise.engine.errors import InputError
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from tests.support.models import CNTK, blamed, noise, outcome_of, parse, report_on, write_case
from tests.support.pairs import report_on_pair
from tests.support.tampering import change_weight, nth, scrambled, set_attribute

NETWORK = """(float[n, 4, 8, 8] x) => (float[n, 16] y) {
    c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)  b1 = BatchNormalization (c1, s, t, t, s)  r1 = Relu (b1)
    c2 = Conv <pads = [1, 1, 1, 1]> (r1, w2, t)  a = Add (c2, r1)  r2 = Relu (a)
    p = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (r2)  f = Flatten (p)
    m1 = MatMul (f, w3)  norm = LayerNormalization (m1, g)  m2 = MatMul (norm, w4)  y = Softmax (m2)
}"""
WEIGHTS = {
    "w1": noise(8, 4, 3, 3) / 6,
    "w2": noise(8, 8, 3, 3, seed=1) / 8,
    "w3": noise(128, 16, seed=2) / 11,
    "w4": noise(16, 16, seed=3) / 4,
    "s": abs(noise(8, seed=4)) + 0.5,
    "t": noise(8, seed=5) / 4,
    "g": noise(16, seed=6),
}
X = noise(3, 4, 8, 8, seed=7)


@pytest.fixture
def against(tmp_path):
    original, inputs = write_case(tmp_path, parse(NETWORK, **WEIGHTS), x=X)

    def run(derived, **options):
        if isinstance(derived, onnx.ModelProto):
            onnx.save(derived, derived := tmp_path / "derived.onnx")
        return report_on(derived, inputs, against=original, **options)

    run.original = original
    return run


def folded():
    gain = WEIGHTS["s"] / np.sqrt(WEIGHTS["s"] + np.float32(1e-5))
    text = NETWORK.replace("c1 = Conv", "b1 = Conv").replace("w1)  b1 = BatchNormalization (c1, s, t, t, s)", "w1, o)")
    return parse(text, **WEIGHTS | {"w1": WEIGHTS["w1"] * gain[:, None, None, None], "o": WEIGHTS["t"] * (1 - gain)})


def test_with_every_name_changed_each_tensor_finds_its_partner_or_has_none(device, against):
    derived, names = scrambled(folded())
    report = against(derived, device=device)
    assert (report.verdict, report.findings, report.against.name) == ("pass", [], "model.onnx")
    found = {name.source: name.target for name in report.names}
    assert found == {"x": "x", "c1": None} | {old: new for old, new in names.items() if old in found}


def test_two_faults_under_scrambled_names_are_both_named_with_their_cause(device, against):
    derived, _ = scrambled(folded())
    pads = set_attribute(nth(derived, "Conv", 0), "pads", [2, 2, 0, 0])
    weight = change_weight(derived, nth(derived, "MatMul", 1), 1, np.transpose)
    report = against(derived, device=device)
    assert blamed(report) == [("conversion", [pads]), ("conversion", [weight])]
    assert "pads = [2, 2, 0, 0] where the original has [1, 1, 1, 1]" in report.findings[0].message
    assert "is transposed" in report.findings[1].message


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda proto: set_attribute(nth(proto, "LayerNormalization", 0), "epsilon", 1e-3), "epsilon = 0.001"),
        (lambda proto: set_attribute(nth(proto, "Softmax", 0), "axis", 0), "axis = 0 where the original has -1"),
        (lambda proto: change_weight(proto, nth(proto, "Conv", 1), 1, lambda w: w * 1.001), "differs in 576 of 576"),
    ],
)
def test_a_small_change_is_named(against, tamper, cause):
    derived, _ = scrambled(folded())
    node = tamper(derived)
    report = against(derived)
    assert (blamed(report), cause in report.findings[0].message) == ([("conversion", [node])], True)


def test_a_missing_node_is_named(against):
    report = against(parse(NETWORK.replace("r2 = Relu (a)", "").replace("(r2)", "(a)"), **WEIGHTS))
    assert (blamed(report), "Relu is missing" in report.findings[0].message) == ([("conversion", ["p"])], True)


@pytest.mark.parametrize(
    ("original", "derived"),
    [
        ("a = Mul (x, two)  r = Relu (a)  y = MatMul (r, w)", "a = Mul (x, one)  r = Relu (a)  y = MatMul (r, twice)"),
        ("a = Add (x, one)  e = Identity (a)  y = Softmax (e)", "a = Add (x, two)  e = Identity (a)  y = Softmax (e)"),
    ],
)
def test_inner_tensors_may_differ_if_what_follows_does_not(tmp_path, original, derived):
    weights = {"one": np.float32(1), "two": np.float32(2), "w": noise(8, 8), "twice": 2 * noise(8, 8)}
    first, second = (parse(f"(float[4, 8] x) => (float[4, 8] y) {{ {b} }}", **weights) for b in (original, derived))
    onnx.save(first, tmp_path / "original.onnx")
    report = report_on(*write_case(tmp_path, second, x=noise(4, 8)), against=tmp_path / "original.onnx")
    assert (report.verdict, report.findings) == ("pass", [])


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([{"x": X}])

    def get_next(self):
        return next(self.samples, None)


def derive(kind, original):
    if kind == "float16":
        return convert_float_to_float16(onnx.load(original), keep_io_types=True)
    path = original.with_name("quantised.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic(original, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    else:
        quantization.quantize_static(original, path, Calibration(), reduce_range=True, quant_format=kind)
    return onnx.load(path)


@pytest.mark.parametrize(
    "kind", ["float16", "dynamic", quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator]
)
def test_deliberate_loss_is_a_ranked_note_and_fails_only_a_budget(device, against, kind):
    derived = derive(kind, against.original)
    report = against(derived, device=device)
    assert (report.verdict, "but for deliberate loss" in report.summary) == ("pass", True)
    (note,) = [finding for finding in report.findings if finding.kind == "quantization"]
    assert set(note.nodes) <= {node.name for node in report.nodes}
    assert against(derived, min_snr=12, top_k=16).verdict == "pass"
    assert [kind for kind, _ in blamed(against(derived, min_snr=90))] == ["expected"]


def test_a_breached_budget_names_the_nodes_to_keep_and_following_that_meets_it(device, tmp_path):
    outlier = noise(16, 16, seed=1)
    outlier[0] = 0, 90, *[0] * 14  # It sets the scale, and no input reaches it.
    gate = np.float32([0, *[1] * 15])
    text = """(float[32, 16] x) => (float[32, 16] y) {
        [first] a = MatMul (x, w)  b = Mul (a, gate)  [coarse] c = MatMul (b, outlier)
        d = Tanh (c)  [last] y = MatMul (d, v)
    }"""
    weights = {"w": noise(16, 16) / 16, "v": noise(16, 16, seed=2), "outlier": outlier, "gate": gate}
    original, inputs = write_case(tmp_path, parse(text, **weights), x=noise(32, 16, seed=3))

    def quantised(*excluded):
        quantization.quantize_dynamic(original, tmp_path / "q.onnx", reduce_range=True, nodes_to_exclude=list(excluded))
        return report_on(tmp_path / "q.onnx", inputs, against=original, min_snr=26, device=device)

    breach = quantised().findings[0]
    assert (breach.nodes, "nodewise fix" in breach.message) == (["coarse_quant"], True)
    assert quantised("coarse").verdict == "pass"


def test_a_fault_in_a_quantised_model_is_no_deliberate_loss(against):
    derived = derive(quantization.QuantFormat.QDQ, against.original)
    node = set_attribute(nth(derived, "Conv", 1), "pads", [0, 0, 2, 2]) or "c2"
    ((kind, nodes),) = blamed(against(derived))
    assert (kind, any(node in name for name in nodes)) == ("conversion", True)


def test_a_fixed_batch_runs_piece_by_piece_unless_the_original_mixes_samples(tmp_path):
    for body, remark in (("y = Softmax <axis = 1> (x)", "piece by piece"), ("y = Softmax <axis = 0> (x)", "relaxed")):
        onnx.save(parse(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}"), tmp_path / "original.onnx")
        case = write_case(tmp_path, parse(f"(float[1, 4] x) => (float[1, 4] y) {{ {body} }}"), x=noise(3, 4))
        report = report_on(*case, against=tmp_path / "original.onnx")
        assert (report.verdict, remark in report.remarks[0]) == ("pass", True)


def test_a_dropped_output_is_a_fault_and_an_extra_input_is_refused(against, tmp_path):
    onnx.save(parse(NETWORK.replace("y) {", "y, float[n, 128] f) {"), **WEIGHTS), tmp_path / "more.onnx")
    report = report_on(against.original, against=tmp_path / "more.onnx")
    assert (report.verdict, 'no output for "f"' in report.summary) == ("fail", True)
    with pytest.raises(InputError, match='takes the input "extra"'):
        against(parse(NETWORK.replace("x) =>", "x, float[1] extra) =>"), **WEIGHTS))


def test_an_original_that_the_engine_cannot_compute_is_not_passed(tmp_path):
    onnx.save(parse("(float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.SampleOp (x) }"), tmp_path / "o.onnx")
    case = write_case(tmp_path, parse("(float[2, 2] x) => (float[2, 2] y) { y = Neg (x) }"), x=noise(2, 2))
    assert report_on(*case, against=tmp_path / "o.onnx").verdict == "incomplete"


@pytest.mark.parametrize("case", ["convnet", "sequence", "recurrent"])
def test_a_conversion_passes_against_its_cntk_original_and_a_changed_weight_does_not(device, tmp_path, case):
    original, inputs = CNTK / case / "model.cntk", CNTK / case / "inputs.npz"
    derived = convert(load_model(Source.local(original))).proto
    onnx.save(derived, tmp_path / "m.onnx")
    assert report_on(tmp_path / "m.onnx", inputs, against=original, device=device).verdict == "pass"
    weight = max(derived.graph.initializer, key=lambda tensor: np.prod(tensor.dims) * (tensor.data_type == 1))
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.float32(1.01), weight.name))
    onnx.save(derived, tmp_path / "m.onnx")
    assert [kind for kind, _ in blamed(report_on(tmp_path / "m.onnx", inputs, against=original))] == ["conversion"]


def test_a_faulty_regions_reproduction_holds_the_originals_values(against, tmp_path):
    derived = folded()
    set_attribute(nth(derived, "Conv", 1), "pads", [2, 2, 0, 0])
    onnx.save(derived, tmp_path / "derived.onnx")
    outcome = outcome_of(tmp_path / "derived.onnx", tmp_path / "inputs.npz", against=against.original)
    (folder,) = outcome.bundle.write(tmp_path / "out")
    small = onnx.load(folder / "model.onnx")
    assert [node.name for node in small.graph.node] == ["c2"]
    assert subprocess.run([sys.executable, folder / "reproduce.py"]).returncode == 1
    set_attribute(small.graph.node[0], "pads", [1, 1, 1, 1])
    onnx.save(small, folder / "model.onnx")
    assert subprocess.run([sys.executable, folder / "reproduce.py"]).returncode == 0


@pytest.mark.parametrize("scramble", [False, True])
def test_a_quantised_residual_sum_is_not_taken_for_its_larger_term(tmp_path, scramble):
    text = """(float[n, 4, 8, 8] x) => (float[n, 4, 8, 8] y) {
        a = MatMul (x, w)  skip = Add (a, b)  c = MatMul (skip, small)  sum = Add (c, skip)  s = Sin (sum)  y = Neg (s)
    }"""
    proto = parse(text, w=noise(8, 8) / 3, b=noise(8), small=noise(8, 8, seed=1) / 150)
    original, inputs = write_case(tmp_path, proto, x=X)
    derived = derive(quantization.QuantFormat.QOperator, original)
    onnx.save(scrambled(derived)[0] if scramble else derived, tmp_path / "derived.onnx")
    assert report_on(tmp_path / "derived.onnx", inputs, against=original).verdict == "pass"


def test_a_partner_that_makes_the_original_give_nan_is_not_taken_for_the_fault(tmp_path):
    """Put in the place of the square, the fused result has negative means, and what follows their root is open."""
    tail = "m = MatMul (n, w)  r = Relu (m)  o = MatMul (r, w)  y = Add (o, x) }"
    head = "(float[40, 16] x) => (float[40, 16] y) {"
    parts = "p = Pow (x, two)  v = ReduceMean <axes = [-1]> (p)  e = Add (v, tiny)  q = Sqrt (e)  d = Div (x, q)"
    weights = {"w": noise(16, 16), "two": np.float32(2), "tiny": np.float32(1e-5)}
    original, inputs = write_case(
        tmp_path, parse(f"{head} {parts}  n = Mul (d, g) {tail}", 17, g=1 + noise(16) / 9, **weights), x=noise(40, 16)
    )
    fused = parse(f"{head} n = SimplifiedLayerNormalization (x, g) {tail}", 17, g=1 + noise(16) / 8, **weights)
    onnx.save(fused, tmp_path / "fused.onnx")
    assert blamed(report_on(tmp_path / "fused.onnx", inputs, against=original)) == [("conversion", ["n"])]


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("op", "verdict"), [("Mul", "pass"), ("Div", "fail")])
def test_an_optional_input_has_one_value_in_both_models(tmp_path, given, ours, theirs, op, verdict):
    def scaling(op, optional):
        text = f"(float[4, 8] x, float[8] scale) => (float[4, 8] y) {{ y = {op} (x, scale) }}"
        return parse(text, **{"scale": noise(8, seed=1)} if optional else {})

    inputs = {"x": noise(4, 8)} | ({"scale": noise(8, seed=2)} if given or not ours else {})
    assert report_on_pair(tmp_path, scaling("Mul", ours), scaling(op, theirs), **inputs).verdict == verdict


def test_a_second_fault_that_a_long_regions_tolerance_hides_does_not_clear_the_first(tmp_path):
    block = """s# = Mul (x#, x#)  m# = ReduceMean <axes = [-1]> (s#)  r# = Sqrt (m#)  n# = Div (x#, r#)
        [up#] u# = MatMul (n#, a#)  t# = Tanh (u#)  [down#] d# = MatMul (t#, b#)  x@ = Add (n#, d#) """
    body = "".join(block.replace("#", str(n)).replace("@", str(n + 1)) for n in range(8))
    weights = {f"{w}{n}": noise(128, 128, seed=2 * n + (w == "b")) / 11 for n in range(8) for w in "ab"}
    for n in (2, 5):
        weights[f"a{n}"], weights[f"b{n}"] = weights[f"a{n}"] / 1e6, weights[f"b{n}"] * 1e6
    original = parse(f"(float[n, 128] x0) => (float[n, 128] x8) {{ {body} }}", 17, **weights)
    clamped = convert_float_to_float16(copy.deepcopy(original), 1e-7, 1e4, keep_io_types=True)
    report = report_on_pair(tmp_path, original, clamped, x0=noise(64, 128, seed=99))
    assert {"down2", "down5"} <= {node for _, nodes in blamed(report) for node in nodes}
