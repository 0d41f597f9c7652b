"""OpenVINO, really run. The faults are real ones of its CPU plugin."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError
from nodewise.engine.runtimes import drivers
from nodewise.engine.runtimes.choosing import runtime_for
from tests.support.decoders import decoder
from tests.support.models import CPU, TINY, TINY_INPUTS, blamed, noise, outcome_of, parse, report_on, write_case

OPENVINO = Target("openvino")
F32 = np.float32
# By what is wrong: the operator's call, its inputs, its weights, and the value that the specification gives first.
FAULTS = {
    "int64 beyond 32 bits": ("Add (x, one)", np.array([2**31]), {"one": np.array([1])}, 2**31 + 1),
    "peepholes": (
        "LSTM <hidden_size = 2> (x, w, r, , , , c, p)",
        noise(3, 1, 2),
        {"w": noise(1, 8, 2), "r": noise(1, 8, 2, seed=1), "c": noise(1, 1, 2), "p": noise(1, 6, seed=2)},
        None,
    ),
    "a small norm": ("LpNormalization (x)", F32([3e-5, 4e-5]), {}, 0.6),
    "antialias": (
        'Resize <mode = "linear", antialias = 1> (x, , scales)',
        noise(1, 1, 8, 8),
        {"scales": F32([1, 1, 0.4, 0.4])},
        None,
    ),
    "float64": ("Mul (x, x)", np.array([0.1]), {}, 0.1 * 0.1),
    "repeats that are no constant": ("Tile (w, x)", np.array([2, 2, 2, 2]), {"w": noise(2, 3, 4, 5)}, None),
    "infinity": ("Cast <to = 11> (x)", F32([np.inf]), {}, np.inf),
}
NORMALISED = """(float[2, 8, 32] x) => (y) {
    product = MatMul (x, w)  mean = ReduceMean <axes = [-1]> (product)  centred = Sub (product, mean)
    square = Pow (centred, two)  variance = ReduceMean <axes = [-1]> (square)  safe = Add (variance, epsilon)
    deviation = Sqrt (safe)  normal = Div (centred, deviation)  scores = MatMul (normal, w)  y = Softmax (scores)
}"""


@pytest.fixture(scope="module")
def openvino():
    return runtime_for(OPENVINO, Deployment(), CPU)


def single(folder, call, x, weights):
    element = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    proto = parse(f"({element}{list(x.shape)} x) => (y) {{ [culprit] y = {call} }}", 19, **weights)
    return write_case(folder, proto, x=x)


@pytest.fixture
def normalised(tmp_path):
    weights = {"w": noise(32, 32) / F32(6), "two": F32(2), "epsilon": F32(1e-5)}
    return write_case(tmp_path, parse(NORMALISED, 13, **weights), x=noise(2, 8, 32) + F32(3))


@pytest.mark.parametrize("fault", FAULTS)
def test_its_faults_are_named_with_the_right_value(openvino, tmp_path, fault):
    *case, right = FAULTS[fault]
    report = report_on(*single(tmp_path, *case), runtime=openvino)
    assert blamed(report) == [("kernel", ["culprit"])]
    assert report.summary.startswith("OpenVINO computes culprit (")
    assert "onnxruntime" not in json.dumps([report.summary, report.findings, report.coverage], default=vars)
    if right is not None:
        assert right in [pytest.approx(float(element.right)) for element in report.nodes[0].profile.worst]


def test_the_same_operators_pass_where_they_are_right(openvino, tmp_path):
    call, x, weights, _ = FAULTS["peepholes"]
    cases = [("Add (x, x)", np.array([2**20]), {}), ("LpNormalization (x)", F32([3, 4]), {})]
    cases += [(call.replace(", p)", ")"), x, weights)]
    assert [report_on(*single(tmp_path, *case), runtime=openvino).verdict for case in cases] == ["pass"] * 3


@pytest.mark.parametrize("precision", [None, "float32", "bfloat16"])
def test_a_model_that_it_fuses_passes_and_a_narrow_float_is_loss_with_a_size(openvino, normalised, precision):
    report = report_on(*normalised, runtime=openvino, precision=precision)
    environment = report.environment
    assert (report.verdict, environment.runtime.name, environment.provider) == ("pass", "openvino", "CPU")
    assert (environment.onnxruntime, environment.runtime.version) == ("", openvino.version)
    used = openvino.arithmetic(Deployment(precision=precision)).precision  # Not every processor has bfloat16.
    assert (f"OpenVINO computes in {used}, and" in report.summary) == (used != "float32")
    tight = report_on(*normalised, runtime=openvino, precision=precision, min_snr=80)
    assert tight.verdict == ("pass" if used == "float32" else "fail")


def test_quantising_the_input_of_compressed_weights_is_deliberate_too(openvino, tmp_path):
    codes = np.random.default_rng(0).integers(0, 255, (256, 128), np.uint8)
    weights = {"codes": codes, "scale": np.full(128, 0.01, F32), "zero": np.full(128, 128, np.uint8)}
    proto = parse(
        "(float[4, 256] x) => (y) { w = DequantizeLinear (codes, scale, zero)  y = MatMul (x, w) }", **weights
    )
    report = report_on(*write_case(tmp_path, proto, x=noise(4, 256)), runtime=openvino, precision="float32")
    assert (report.verdict, {finding.kind for finding in report.findings} <= {"quantization"}) == ("pass", True)


def test_its_loss_is_no_difference_from_an_original(openvino, normalised):
    assert report_on(*normalised, against=normalised[0], runtime=openvino).verdict == "pass"


@pytest.mark.parametrize(
    "body",
    [
        # It holds the end of this Slice in 32 bits.
        """end = Constant <value = int64[1] {9223372036854775807}> ()  ends = Concat <axis = 0> (end, end)
        starts = Constant <value_ints = [1, 2]> ()  y = Slice (x, starts, ends)""",
        # It computes code * scale - zero * scale.
        """scale = Constant <value = float {0.0317}> ()  zero = Constant <value = uint8 {201}> ()
        codes = QuantizeLinear (x, scale, zero)  a = DequantizeLinear (codes, scale, zero)  y = Add (a, a)""",
        # It cannot hand over a sequence.
        """items = SequenceConstruct (x, x)  one = Constant <value_int = 1> ()  a = SequenceAt (items, one)
        y = Tanh (a)""",
        "a = Dropout (x)  y = Identity (a)",
        """low = Constant <value = float {-inf}> ()  zero = Constant <value = float {0}> ()  hidden = Less (x, zero)
        masked = Where (hidden, low, x)  y = Softmax (masked)""",
        "a = RandomNormalLike (x)  b = Mul (a, x)  y = Exp (b)",
        """zero = Constant <value = float {0}> ()  total = ReduceSum <keepdims = 0> (x)  up = Greater (total, zero)
        y = If (up) <then_branch = t () => (float[4, 16] a) { a = Exp (x) },
                     else_branch = e () => (float[4, 16] b) { b = Neg (x) }>""",
    ],
    ids=["slice", "dequantise", "sequence", "copy", "mask", "draw", "branch"],
)
def test_what_it_does_otherwise_and_rightly_passes(openvino, tmp_path, body):
    case = write_case(tmp_path, parse(f"(float[4, 16] x) => (y) {{ {body} }}"), x=noise(4, 16))
    assert report_on(*case, runtime=openvino).verdict == "pass"


def test_an_operator_that_it_lacks_is_a_crash_at_that_node(openvino, tmp_path):
    proto = parse("(float[2, 2] x) => (y) { a = Neg (x)  [det] b = Det (a)  y = Neg (b) }")
    report = report_on(*write_case(tmp_path, proto, x=noise(2, 2)), runtime=openvino)
    assert (blamed(report), report.summary) == ([("crash", ["det"])], "OpenVINO cannot run det (Det).")


def test_a_reproduction_runs_openvino(openvino, tmp_path):
    outcome = outcome_of(*single(tmp_path, *FAULTS["a small norm"][:3]), runtime=openvino)
    (folder,) = outcome.bundle.write(tmp_path / "out")
    assert (folder / "driver.py").read_bytes() == drivers()["openvino"].read_bytes()
    assert json.loads((folder / "case.json").read_text())["provider_options"]["INFERENCE_PRECISION_HINT"] == "f32"


def test_nothing_that_reports_to_intel_is_even_imported(tmp_path):
    script = f"""import runpy, sys; runpy.run_path({str(drivers()["openvino"])!r})
print([name for name, module in sys.modules.items() if module and ("telemetry" in name or "tools.ovc" in name)])"""
    done = subprocess.run([sys.executable, "-c", script], env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert (done.stdout, list(tmp_path.iterdir())) == ("[]\n", [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"level": "basic"}, "OpenVINO has none"),
        ({"precision": "tf32"}, "not in TF32"),
        ({"provider_options": {"NO_SUCH": "1"}}, "does not take those options.*NO_SUCH"),
    ],
)
def test_settings_that_it_lacks_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        report_on(TINY, TINY_INPUTS, target=OPENVINO, **options)


def test_a_decoder_runs_through_its_cache(openvino, tmp_path):
    onnx.save(decoder(), tmp_path / "model.onnx")
    report = report_on(tmp_path / "model.onnx", runtime=openvino, steps=1)
    assert (report.verdict, report.generation.steps) == ("pass", 1)


def test_its_erf_has_an_absolute_error_near_zero(openvino, tmp_path):
    x = np.geomspace(1e-9, 6, 4096, dtype=F32) * np.resize(F32([1, -1]), 4096)
    assert report_on(*single(tmp_path, "Erf (x)", x, {}), runtime=openvino, precision="float32").verdict == "pass"
