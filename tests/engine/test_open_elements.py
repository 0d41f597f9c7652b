"""A NaN, a tie or a draw leaves its own elements open, and the rest are still held."""

import numpy as np
import pytest

from tests.support.faulty_runtime import delivering
from tests.support.models import blamed, noise, parse, report_on, write_case
from tests.support.pairs import limits, report_on_pair


def small(body, opset=18, **weights):
    return parse(f"(float[6, 8] x) => (float[6, 8] y) {{ {body} }}", opset, **weights)


def with_nan():
    x = noise(6, 8)
    x[2, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("derived", "verdict"),
    [
        ("a = Max (x, zero)  y = Neg (a)", "pass"),
        ("a = Abs (x)  y = Neg (a)", "fail"),
        ("a = Relu (x)  y = Identity (a)", "fail"),
    ],
)
def test_one_nan_does_not_excuse_the_other_elements(device, tmp_path, derived, verdict):
    original, derived = small("r = Relu (x)  y = Neg (r)"), small(derived, zero=np.float32(0))
    assert report_on_pair(tmp_path, original, derived, {"device": device}, x=with_nan()).verdict == verdict


def test_the_open_element_may_hold_any_value_and_the_report_says_so(tmp_path):
    derived = small("below = Less (zero, x)  y = Where (below, x, zero)", zero=np.float32(0))
    report = report_on_pair(tmp_path, small("y = Relu (x)"), derived, x=with_nan())
    assert (report.verdict, limits(report)["open"]) == ("pass", ["y"])


@pytest.mark.parametrize(("row", "verdict"), [(2, "pass"), (4, "fail")])
def test_as_deployed_only_the_element_that_is_nan_is_open(tmp_path, row, verdict):
    def spoil(y):
        y[row, 3] = 7
        return y

    case = write_case(tmp_path, small("y = Relu (x)"), x=with_nan())
    assert report_on(*case, runtime=delivering(spoil)).verdict == verdict


def test_a_nan_in_a_loop_does_not_excuse_a_wrong_trip_count(tmp_path):
    """onnxruntime stops a counted loop on its body's condition."""
    text = """(float[2] x) => (float[2] y) { [loop] y = Loop (trips, , x) <body = b (int64 i, bool c, float[2] h)
        => (bool d, float[2] g) { d = Constant <value = bool {0}> ()  r = Relu (x)  g = Add (h, r) }> }"""
    report = report_on(*write_case(tmp_path, parse(text, trips=np.array(3)), x=np.float32([1, np.nan])))
    assert blamed(report) == [("kernel", ["loop"])]


@pytest.mark.parametrize(
    ("derived", "verdict"),
    [
        ("i = Identity (x)  n = RandomNormalLike <scale = 2.0> (i)  y = Add (x, n)", "pass"),
        ("n = RandomNormal <scale = 2.0, shape = [6, 8]> ()  y = Add (n, x)", "pass"),
        ("n = RandomNormalLike <scale = 2.5> (x)  y = Add (x, n)", "fail"),
        ("n = RandomNormalLike <scale = 2.0, mean = 0.1> (x)  y = Add (x, n)", "fail"),
        ("n = RandomUniformLike <low = -20.0, high = 20.0> (x)  y = Add (x, n)", "fail"),
        ("n = RandomNormalLike <scale = 2.0> (x)  y = Mul (x, n)", "fail"),
        ("y = Identity (x)", "fail"),
    ],
)
def test_a_draw_must_have_its_distribution_and_what_follows_is_held(device, tmp_path, derived, verdict):
    original = small("n = RandomNormalLike <scale = 2.0> (x)  y = Add (x, n)")
    assert report_on_pair(tmp_path, original, small(derived), {"device": device}, x=noise(6, 8)).verdict == verdict


@pytest.mark.parametrize(
    ("probabilities", "verdict"),
    [("i = Identity (x)  p = Sigmoid (i)", "pass"), ("n = Neg (x)  p = Sigmoid (n)", "fail")],
)
def test_the_probabilities_of_a_draw_are_compared(tmp_path, probabilities, verdict):
    original, derived = small("s = Sigmoid (x)  y = Bernoulli (s)"), small(f"{probabilities}  y = Bernoulli (p)")
    assert report_on_pair(tmp_path, original, derived, x=noise(6, 8)).verdict == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(0.5, "pass"), (0.3, "fail")])
def test_a_dropout_in_training_keeps_its_ratio(tmp_path, ratio, verdict):
    original = small("d = Dropout (x, ratio, yes)  y = Sin (d)", ratio=np.float32(0.5), yes=np.array(True))
    derived = small(
        "i = Neg (x)  j = Neg (i)  e = Dropout (j, r, t)  y = Sin (e)", r=np.float32(ratio), t=np.array(True)
    )
    report = report_on_pair(tmp_path, original, derived, {"level": "none"}, x=noise(6, 8))
    assert report.verdict == verdict


def test_a_dropout_that_the_optimiser_removes_is_a_fault(tmp_path):
    model = small(
        "s = Sigmoid (x)  [drop] d = Dropout (s, ratio, yes)  y = Neg (d)", ratio=np.float32(0.5), yes=np.array(True)
    )
    ((kind, nodes),) = blamed(report_on(*write_case(tmp_path, model, x=noise(6, 8))))
    assert (kind, "drop" in nodes) == ("optimizer", True)


def test_an_overflow_is_not_excused_by_the_relu_behind_it(tmp_path):
    model = small("[grow] e = Exp (x)  d = Div (e, e)  y = Relu (d)")
    assert blamed(report_on(*write_case(tmp_path, model, x=200 * abs(noise(6, 8))))) == [("precision", ["grow"])]
