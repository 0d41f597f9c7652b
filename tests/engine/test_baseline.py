"""A report held to an earlier one: what is known passes, and nothing else is hidden."""

from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fingerprint import fingerprint
from nodewise.engine.report.baseline import held_to_baseline
from nodewise.engine.report.evidence import Claim, Diagnosis, Requirement
from nodewise.engine.report.ledger import Ledger
from nodewise.engine.request import Source
from nodewise.service.junit import junit_xml
from nodewise.service.markdown import markdown
from nodewise.workers.baselines import read_baseline
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, noise, parse, report_on, write_case
from tests.support.pairs import report_on_pair, report_on_recording

X = noise(8, 16)


def held(report, baseline):
    result = held_to_baseline(report, baseline, "old.json")
    return result.verdict, [change.since for change in result.baseline.changes]


@pytest.fixture
def summed(tmp_path):
    def report(text=FAULTY_SUM, x=FAULTY_SUM_INPUT, **options):
        return report_on(*write_case(tmp_path, parse(text), x=x), **options)

    return report


@pytest.fixture
def exported(tmp_path):
    """The original adds 1 twice, each time after a function that keeps the two regions apart."""

    def model(first, second):
        text = """(float[8, 16] x) => (float[8, 16] y, float[8, 16] z) {
            t = Tanh (x)  [first] y = Add (t, a)  s = Sigmoid (x)  [second] z = Add (s, b)
        }"""
        return parse(text, a=np.float32(first), b=np.float32(second))

    return lambda first, second: report_on_pair(tmp_path, model(1, 1), model(first, second), x=X)


@pytest.fixture
def rounded(tmp_path):
    original = parse("(float[8, 16] x) => (float[8, 16] y) { y = Tanh (x) }")
    text = """(float[8, 16] x) => (float[8, 16] y) {
        q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)  y = Tanh (d)
    }"""

    def report(step, x=X, **options):
        return report_on_pair(tmp_path, original, parse(text, step=np.float32(step), zero=np.int8(0)), options, x=x)

    return report


def test_a_known_fault_passes_and_stays_in_every_form_of_the_report(summed):
    report = summed()
    result = held_to_baseline(report, report, "old.json")
    assert (report.verdict, result.verdict, result.findings[0].severity) == ("fail", "pass", "note")
    assert markdown(result).split("\n\n")[1].startswith("**Since the baseline, nothing is new or worse. 1 known")
    assert 'skipped message="Known. onnxruntime computes total' in junit_xml(result)
    assert held(report, result) == held(report, summed(waive=("total",))) == ("pass", ["known"])


def test_a_second_wrong_node_is_new_and_leads_the_markdown(summed):
    text = FAULTY_SUM.replace("y = Neg (total)", "same = ReduceSum <keepdims = 0> (x, axes)  y = Add (total, same)")
    result = held_to_baseline(summed(text), summed(), "old.json")
    assert (result.verdict, [(f.since, f.nodes) for f in result.findings]) == (
        "fail",
        [("new", ["after"]), ("known", ["total"])],
    )
    assert markdown(result).split("\n\n")[2].startswith("- **new (kernel):** onnxruntime computes after")


def test_a_kernel_fault_that_has_grown_is_worse(summed):
    larger = FAULTY_SUM.replace("negated = Neg (x)", "twice = Add (x, x)  negated = Neg (twice)")
    assert held(summed(larger), summed()) == ("fail", ["worse"])
    assert held(summed(), summed(larger)) == ("pass", ["known"])


def test_another_operation_under_a_known_name_is_new(summed):
    text = FAULTY_SUM.replace("<keepdims = 0>", "<keepdims = 1>").replace("int64[2] y", "int64[2, 1] y")
    assert held(summed(text), summed())[0] == "fail"


def test_conversion_faults_are_known_worse_new_or_gone_each_by_its_place(exported):
    baseline = exported(1.1, 1)
    assert held(exported(1.105, 1), baseline) == ("pass", ["known"])
    assert held(exported(1.2, 1), baseline) == ("fail", ["worse", "worse"])  # The region, and the output.
    assert held(exported(1.1, 1.001), baseline)[1][0] == "new"
    assert held(exported(1, 1), baseline) == ("pass", ["better", "gone"])


def test_a_loss_fails_once_it_is_worse_though_no_budget_is_set(rounded):
    baseline, coarse = rounded(0.04), rounded(0.08)
    assert (baseline.verdict, coarse.verdict) == ("pass", "pass")
    assert held(rounded(0.041), baseline) == ("pass", [])
    assert held(baseline, coarse) == ("pass", ["better"])
    assert held(coarse, baseline) == ("fail", ["worse"])


def test_a_breach_of_the_budget_is_new_however_small_the_step_to_it(rounded):
    level = rounded(0.04).outputs[0].against.snr_db
    within, beyond = rounded(0.04, min_snr=level - 0.01), rounded(0.04, min_snr=level + 0.01)
    assert (held(beyond, within), held(beyond, beyond)) == (("fail", ["new"]), ("pass", ["known"]))


def test_more_rows_with_other_classes_are_worse_though_the_noise_is_the_same(tmp_path):
    def report(swapped):
        x = np.tile(np.float32([1, 1.001, 0, 0]), (8, 1))
        recorded = x + np.float32([0, 0, 0.5, 0])
        recorded[:swapped, :2] = 1.001, 1
        model = parse("(float[8, 4] x) => (float[8, 4] y) { y = Identity (x) }")
        return report_on_recording(tmp_path, model, {"y": recorded}, {"top_k": 1}, x=x)

    assert (held(report(2), report(2))[0], held(report(4), report(2))[0]) == ("pass", "fail")


def test_a_recorded_tensor_that_newly_differs_does_not_hide_behind_a_known_one(tmp_path):
    def report(error):
        model = parse("(float[8, 16] x) => (float[8, 16] y) { t = Neg (x)  y = Neg (t) }")
        return report_on_recording(tmp_path, model, {"t": 0.5 - X, "y": X + np.float32(error)}, x=X)

    assert (held(report(0), report(0))[0], held(report(0.01), report(0))[0]) == ("pass", "fail")


def test_a_baseline_of_other_inputs_another_model_or_an_earlier_release_excuses_nothing(summed):
    report = summed()
    other = replace(report, model=replace(report.model, sha256=""))
    strangers = [replace(node, name=f"other {node.name}") if node.status == "ok" else node for node in report.nodes]
    for baseline, why in (
        (summed(x=2 * FAULTY_SUM_INPUT), "other inputs"),
        (replace(other, nodes=strangers), "another model"),
        (replace(other, outputs=[]), "another model"),
        (replace(report, inputs_sha256=None), "which inputs"),
    ):
        result = held_to_baseline(report, baseline, "old.json")
        assert (result.verdict, result.findings, why in result.summary) == ("fail", report.findings, True)
    assert held(summed(x=FAULTY_SUM_INPUT % 7), report) == ("pass", [])  # Nor is the fault said to be gone.


def test_a_loss_that_cannot_be_held_to_the_baseline_is_no_pass(rounded):
    report = rounded(0.04)
    assert held(report, rounded(0.04, x=X / 2))[0] == "incomplete"
    assert held(report, replace(report, outputs=[replace(report.outputs[0], against=None)]))[0] == "incomplete"


def test_what_was_not_checked_stays_incomplete(summed, tmp_path):
    text = FAULTY_SUM.replace("y = Neg (total)", "f = Cast <to = 1> (total)  y = com.microsoft.SampleOp (f)")
    report = summed(text.replace("int64[2] y", "float[2] y"))
    assert (report.verdict, held(report, report)) == ("fail", ("incomplete", ["known"]))
    crashed = report_on(*write_case(tmp_path, parse("(double[2] x) => (double[2] y) { y = Erf (x) }"), x=np.ones(2)))
    assert held(crashed, crashed) == ("incomplete", ["known"])


def test_a_wrong_node_does_not_cover_up_that_something_else_about_it_is_unchecked(summed):
    blank, ledger = summed(), Ledger()
    wrong = Diagnosis("kernel", "error", ("total",), "It is wrong")
    ledger.enter(0, [*blank.nodes, wrong, Claim(Requirement("original", "total", ("total",)), "It could not be.")])
    report = ledger.close(blank, ())
    assert held(report, report) == ("incomplete", ["known"])


def test_the_fingerprint_goes_by_names_types_shapes_and_values_alone():
    a, b = {"x": X, "words": np.array(["a", "b"], object)}, {"x": [X, X[0]], "words": None}
    assert fingerprint([a, b]) == fingerprint([b, {"words": a["words"].copy(), "x": np.asfortranarray(X)}])
    others = [{"x": X.T}, {"x": X.reshape(16, 8)}, {"x": X.view("int32")}, {"words": np.array(["ab", ""], object)}]
    assert len({fingerprint([a | other]) for other in [{}, *others]}) == 5


def test_a_baseline_is_read_in_any_encoding_and_another_file_is_refused(summed, tmp_path):
    report, path = summed(), tmp_path / "old.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(report.to_json(), encoding)
        assert read_baseline(Source.local(path)) == report
    for content in (b"", b"{}", b"\xff\x08\x00", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"old\.json is no report"):
            read_baseline(Source.local(path))
