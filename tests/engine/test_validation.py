"""An ONNX model is checked, or gets a message that names what is wrong with it."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from nodewise.engine.arrays.device import CPU
from nodewise.engine.errors import InputError, NodewiseError, Unsupported
from nodewise.engine.feeds.generated.trials import generate
from nodewise.engine.ops.forms import form_of
from nodewise.engine.request import Options
from tests.support.damage import SAMPLES, damaged, run_alone
from tests.support.models import blamed, model_of, noise, parse, report_on, write_case

X = noise(1, 1, 3, 3)


def model(nodes, **initializers):
    return parse(f"(float[1, 1, 3, 3] x) => (float[a, b, c, d] y) {{ {nodes} }}", w=noise(1, 1, 2, 2), **initializers)


def changed(proto, change):
    change(proto.graph)
    return proto


def in_a_branch(nodes):
    branch = f"so () => (float[a, b, c, d] z) {{ {nodes} }}"
    return model(f"y = If (yes) <then_branch = {branch}, else_branch = {branch}>", yes=np.array(True))


INVALID = {
    "auto_pad = 1, where that attribute must be of type STRING": model("y = Conv <auto_pad = 1> (x, w)"),
    r'"y" \(ConvTranspose\) lacks its input X': model('y = ConvTranspose ("", w)'),
    r'"z" \(Identity\) lacks its input': in_a_branch("z = Identity ()"),
    "lacks its input b": model("y = com.microsoft.FusedMatMul (x)"),
    "alpha = 'big', where": model('y = com.microsoft.QuickGelu <alpha = "big"> (x)'),
    "leaves its input 2 empty": model('y = Concat <axis = 0> (x, "", x)'),
    "lacks its attribute to": model("y = Cast (x)"),
    f"there is no opset {2**40}": parse("(float[1, 1, 3, 3] x) => (float y) { y = Neg (x) }", 2**40),
    "it needs a tensor": model("s = SequenceConstruct (x)  y = SequenceAt (s, s)"),
    "to = 99, which is no element type": model("y = Cast <to = 99> (x)"),
    "indices must be letters": model('y = Einsum <equation = "1jkl"> (x)'),
    f"axis = {2**40}, and no tensor has such an axis": model(f"y = Softmax <axis = {2**40}> (x)"),
    r"\(ReduceSum, .*out of all range": model("y = ReduceSum (x, axes)", axes=np.array([2**40])),
    "gives its attribute alpha no type": changed(
        model("y = LeakyRelu <alpha = 0.5> (x)"), lambda graph: graph.node[0].attribute[0].ClearField("type")
    ),
    r'"w" is declared as float32\[1, 1, 2, 2, 2\], and its values do not fit': changed(
        model("y = Conv (x, w)"), lambda graph: graph.initializer[0].dims.append(2)
    ),
    '"w" has the element type 99': changed(
        model("y = Conv (x, w)"), lambda graph: setattr(graph.initializer[0], "data_type", 99)
    ),
    '2 inputs called "x"': changed(model("y = Neg (x)"), lambda graph: graph.input.append(graph.input[0])),
}


@pytest.mark.parametrize("cause", INVALID)
def test_an_invalid_model_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        report_on(*write_case(tmp_path, INVALID[cause], x=X))


@pytest.mark.parametrize(
    ("sizes", "cause"), [([1] * 70, "has 70 axes, and the limit is 64"), ([2**40], "would take 4,194,304 MiB")]
)
def test_an_input_that_no_array_can_hold_is_over_the_limit(tmp_path, sizes, cause):
    onnx.save(parse(f"(float{sizes} x) => (float{sizes} y) {{ y = Neg (x) }}"), tmp_path / "model.onnx")
    with pytest.raises(Unsupported, match=cause) as refusal:
        report_on(tmp_path / "model.onnx")
    assert refusal.value.code == "over_limit"


def test_names_in_latin_1_are_read_and_the_model_is_checked(tmp_path):
    proto = parse("(float[nQQ] grQQe) => (float[nQQ] y) { [stQQe] tQQ = Neg (grQQe)  [Ende] y = Abs (tQQ) }")
    proto.graph.node[1].name = "Süd"
    path, inputs = write_case(tmp_path, proto, größe=noise(2))
    path.write_bytes(path.read_bytes().replace(b"QQ", "öß".encode("latin-1")))
    report = report_on(path, inputs)
    assert (report.verdict, [node.name for node in report.nodes]) == ("pass", ["stöße", "Süd"])


@pytest.mark.parametrize("other", ["string[2]", "seq(float[2])"])
def test_an_original_that_takes_another_kind_of_input_is_refused(tmp_path, other):
    text = "(T x) => (T y) { y = Identity (x) }"
    onnx.save(parse(text.replace("T", other)), derived := tmp_path / "derived.onnx")
    original, inputs = write_case(tmp_path, parse(text.replace("T", "float[2]")), x=noise(2))
    with pytest.raises(InputError, match=r'derived.onnx takes "x" as .*, but model.onnx takes float32\[2\]'):
        report_on(derived, inputs, against=original)


def test_a_count_beyond_all_sizes_costs_nothing(tmp_path):
    node = f"""TfIdfVectorizer <mode = "TF", min_gram_length = 2, max_gram_length = 2, max_skip_count = {2**40},
        ngram_counts = [0, 0], ngram_indexes = [0], pool_int64s = [1, 2]>"""
    proto = parse(f"(int64[4] x) => (float[1] y) {{ y = {node} (x) }}")
    path, inputs = write_case(tmp_path, proto, x=np.array([1, 2, 0, 2]))
    assert run_alone(path, [inputs])[0]["y"].tolist() == [2]


def test_what_the_engine_can_compute_is_left_for_onnxruntime_to_refuse(tmp_path):
    path, inputs = write_case(tmp_path, model("y = LeakyRelu <alpha = 2> (x)"), x=X)
    np.testing.assert_array_equal(run_alone(path, [inputs])[0]["y"], np.where(X < 0, 2 * X, X))
    assert blamed(report_on(path, inputs)) == [("crash", ["y"])]


def test_nothing_is_required_that_onnxruntime_leaves_optional():
    pairs = [(s, form) for s in get_all_operator_schema() if (form := form_of(s.domain, s.name, s.since_version))]
    assert len(pairs) > 500
    for schema, form in pairs:
        for formal, places in ((schema.inputs, form.inputs), (schema.outputs, form.outputs)):
            assert all(formal[place].option.name != "Optional" for place in places), schema.name
        # onnxruntime keeps the schema of GivenTensorFill, but has no kernel for it.
        assert all(schema.attributes[name].required for name in form.required) or schema.name == "GivenTensorFill"
        for name in form.attributes.keys() & schema.attributes.keys():
            assert int(schema.attributes[name].type) == getattr(onnx.AttributeProto, form.attributes[name]), schema.name


@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_a_damaged_model_gives_only_our_own_errors(tmp_path, number):
    path, draw, outcomes = tmp_path / "damaged.onnx", random.Random(number), Counter()
    np.savez(inputs := tmp_path / "inputs.npz", **generate(model_of(SAMPLES[number]), Options(), CPU).samples[0])
    for _ in range(80):
        path.write_bytes(damaged(SAMPLES[number], draw))
        try:
            outcomes["ran"] += bool(run_alone(path, [inputs]))
        except NodewiseError as error:
            outcomes[error.code] += 1
    assert min(outcomes["ran"], outcomes["invalid_model"]) > 5
