"""Casts, strings and random draws against onnxruntime, and such values in tensor files."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.errors import InputError
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.interpret.run import run_model
from tests.support.models import model_of, noise, parse, report_on, write_case
from tests.support.planting import judge_planted, trace_of

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int4", "uint4", "int2"]


def text(*strings):
    return np.array(strings, object)


def code(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def one_node(op, opset, x, outputs=1, **attributes):
    node = helper.make_node(op, ["x"], [f"y{k}" for k in range(outputs)], **attributes)
    declared = helper.make_tensor_value_info("x", code(x.dtype), x.shape)
    graph = helper.make_graph([node], "test", [declared], [onnx.ValueInfoProto(name="y0")])
    return model_of(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=13))


def judged(device, op, opset, x, *, instead=None, **attributes):
    """The judgement of onnxruntime's answer, or of what `instead` makes of its first output."""
    model = one_node(op, opset, x, **attributes)
    trace = trace_of(model, {"x": x}, device)
    if instead:
        trace = replace(trace, arrays={**trace.arrays, "y0": instead(trace.on_host("y0").copy())})
    return check_node(model.graph.nodes[0], trace)


def flip_lowest_bit(y):
    y.view(f"u{y.itemsize}")[0] ^= 1
    return y


@pytest.mark.parametrize("name", [*NARROW, "float8_e8m0fnu"])
def test_casts_to_and_from_a_narrow_type_are_checked_to_the_last_bit(device, name):
    x = np.float32([1, 0, 1]) if "int" in name else np.float32([1, *abs(noise(500)) * np.exp(4 * noise(500, seed=1))])
    for given, target in ((x, name), (x.astype(name), "float32")):
        assert judged(device, "Cast", 25, given, to=code(target)).status == "ok"
        assert judged(device, "Cast", 25, given, to=code(target), instead=flip_lowest_bit).status == "wrong"


@pytest.mark.parametrize(
    ("x", "target", "saturate"),
    [
        (np.float32([490]), "float8_e4m3fn", 0),
        (np.float32([63000]), "float8_e5m2", 0),
        (np.array([-0.0], "float8_e5m2"), "bool", 1),
    ],
)
def test_onnxruntime_is_blamed_for_its_casts_at_the_edges_of_float8(x, target, saturate):
    assert judged(CPU, "Cast", 25, x, to=code(target), saturate=saturate).status == "wrong"


def test_a_model_with_both_bfloat16_and_sequences_is_checked_throughout(tmp_path):
    proto = parse("""(bfloat16[4, 2] x) => (float[4, 2] y) {
        same = Identity (x)  wide = Cast <to = 1> (same)  rows = SplitToSequence (wide)
        y = ConcatFromSequence <axis = 0> (rows)
    }""")
    assert report_on(*write_case(tmp_path, proto, x=noise(4, 2))).verdict == "pass"


def test_the_first_cast_names_its_type():
    x = np.float32([1.5, -2])
    assert run_model(one_node("Cast", 1, x, to="INT32"), {"x": x}, CPU)["y0"].tolist() == [1, -2]


def test_a_bit_cast_is_exact(device):
    assert judged(device, "BitCast", 26, noise(9), to=TensorProto.INT32).status == "ok"
    assert judged(device, "BitCast", 26, noise(9), to=TensorProto.INT32, instead=flip_lowest_bit).status == "wrong"


@pytest.mark.parametrize(
    ("first", "status"), [("0.1", "ambiguous"), ("1E-1", "ambiguous"), ("0.1001", "wrong"), ("a", "wrong")]
)
def test_a_number_as_text_may_have_any_notation_but_no_other_value(device, first, status):
    x = np.float32([0.1, 1e20, np.nan, -np.inf, 1 / 3])
    assert judged(device, "Cast", 19, x, to=code(object), instead=lambda y: text(first, *y[1:])).status == status


@pytest.mark.parametrize(
    ("x", "target", "status"),
    [
        (text("9007199254740993", "-3"), "int64", "ok"),
        (text("1", "100.5"), "int32", "ambiguous"),
        (text("0.3", "-inf", "NaN"), "float32", "ok"),
    ],
)
def test_text_is_read_as_numbers(device, x, target, status):
    assert judged(device, "Cast", 19, x, to=code(target)).status == status
    assert judged(device, "Cast", 19, x, to=code(target), instead=lambda y: y * 2).status == "wrong"


@pytest.mark.parametrize(
    "pattern",
    [r"\d+", r"\w+", r"[[:alpha:]]+", r"\p{Lu}\PL*", r"[^\W_]+", r"(?i)école", r"\Qa.b\E", r"a\sb", r"[]a]+",
     r"\x{e9}.*", r"(?<n>a)b\z", r"a{,2}", r".*\bb", r"ab$\n", r"(?i)\W", r"\p{Greek}+", r"(?U)a+", r"\C\C"],
)  # fmt: skip
def test_patterns_mean_what_they_do_in_re2(device, pattern):
    x = text("12", "١٢", "ab", "école", "ÉCOLE", "a.b", "a\vb", "a b", "]a", "A1", "aa", "a{,2}", "éb", "ab\n")
    x = np.concatenate([x, text("k", "S", "\N{KELVIN SIGN}", "-", "λόγος", "")])
    assert judged(device, "RegexFullMatch", 20, x, pattern=pattern).status == "ok"


def test_a_pattern_that_re2_refuses_is_named(capfd):
    model = model_of(parse('(string[1] x) => (bool[1] y) { y = RegexFullMatch <pattern = "a(?=b)"> (x) }', 20))
    with pytest.raises(InputError, match=r"RE2 refuses the pattern 'a\(\?=b\)'"):
        run_model(model, {"x": text("a")}, CPU)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"maxsplit": 0}, {"delimiter": "--", "maxsplit": 1}])
def test_strings_are_split(device, attributes):
    assert judged(device, "StringSplit", 20, text(" a  b c ", "a--b--", "-"), outputs=2, **attributes).status == "ok"


def test_onnxruntime_is_blamed_for_not_splitting_at_a_tab():
    assert judged(CPU, "StringSplit", 20, text("a\tb", "c d"), outputs=2).status == "wrong"


@pytest.mark.parametrize("action", ["UPPER", "LOWER", "NONE"])
def test_strings_are_normalised(device, action):
    x, attributes = text("Straße", "The", "É"), {"case_change_action": action, "stopwords": ["the"], "locale": "C"}
    assert judged(device, "StringNormalizer", 10, x, **attributes).status in ("ok", "ambiguous")
    assert judged(device, "StringNormalizer", 10, x, **attributes, instead=lambda y: y + "s").status == "wrong"


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("words", [False, True])
def test_n_grams_are_counted(device, mode, words):
    x, pool = np.random.default_rng(0).integers(0, 3, (4, 300)), [0, 1, 0, 1, 2, 2, 0, 1, 2]
    x, pool = (x.astype(str).astype(object), {"pool_strings": map(str, pool)}) if words else (x, {"pool_int64s": pool})
    sizes = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "ngram_counts": [0, 2, 6]}
    model = one_node(
        "TfIdfVectorizer",
        9,
        x,
        mode=mode,
        ngram_indexes=[4, 2, 0, 1, 3],
        weights=[0.1, 0.2, 0.3, 0.4, 0.7],
        **sizes,
        **pool,
    )
    (node,), trace = model.graph.nodes, trace_of(model, {"x": x}, device)
    assert check_node(node, trace).status == "ok"
    assert judge_planted(node, trace, 1e-3).status == "wrong"


@pytest.mark.parametrize(("instead", "status"), [(None, "random"), (np.ones_like, "wrong"), (lambda y: y + 3, "wrong")])
def test_a_multinomial_draw_must_be_a_possible_class(device, instead, status):
    x = np.float32([[0, -np.inf, 1], [3, 3, -np.inf]])
    assert judged(device, "Multinomial", 7, x, sample_size=50, seed=1.0, instead=instead).status == status


@pytest.mark.parametrize(
    ("draw", "status"), [([0, 1, 0], "random"), ([0, 1, 1], "random"), ([1, 1, 1], "wrong"), ([0, 1, 0.5], "wrong")]
)
def test_a_bernoulli_draw_must_be_possible(device, draw, status):
    assert judged(device, "Bernoulli", 15, np.float32([0, 1, 0.5]), instead=lambda _: np.float32(draw)).status == status


def test_onnxruntime_is_blamed_for_drawing_a_one_with_the_probability_of_a_zero():
    assert judged(CPU, "Bernoulli", 15, np.float32([0, 1])).status == "wrong"
    assert judged(CPU, "Bernoulli", 15, np.float32([0.2, 0.7])).status == "random"


def test_the_engine_draws_with_the_given_probabilities():
    p = np.full(4000, 0.2, np.float32)
    assert run_model(one_node("Bernoulli", 15, p, seed=1.0), {"x": p}, CPU)["y0"].mean() == pytest.approx(0.2, abs=0.03)
    x = np.log(np.float32([[1, 4]]))
    drawn = run_model(one_node("Multinomial", 7, x, seed=1.0, sample_size=4000), {"x": x}, CPU)["y0"]
    assert drawn.mean() == pytest.approx(0.8, abs=0.03)


def test_a_model_of_strings_passes_and_its_outputs_are_saved_without_pickle(tmp_path, device):
    proto = parse(
        """(string[2] x) => (string[2] y) {
        end = Constant <value_strings = ["é", "!"]> ()
        joined = StringConcat (x, end)
        order = Constant <value_ints = [1, 0]> ()
        y = Gather (joined, order)
    }""",
        opset=20,
    )
    assert report_on(*write_case(tmp_path, proto, x=np.array(["a", "b"])), device=device).verdict == "pass"
    save_tensors(tmp_path / "out.npz", run_model(model_of(proto), {"x": text("a", "b")}, device))
    assert np.load(tmp_path / "out.npz")["y"].tolist() == ["b!", "aé"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [([noise(2)], "a sequence"), ({1: 0.5}, "a map"), (None, "an empty optional"), (text("a\0"), "null character")],
)
def test_what_an_npz_cannot_hold_is_refused_before_anything_is_written(tmp_path, value, cause):
    with pytest.raises(InputError, match=f'"y" to out.npz.*{cause}'):
        save_tensors(tmp_path / "out.npz", {"x": noise(2), "y": value})
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_a_sparse_initializer_is_made_dense(tmp_path, indices):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { y = Add (x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(np.float32([3, 4]), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    assert model_of(proto).graph.constants["w"].tolist() == [[0, 3], [4, 0]]
    assert report_on(*write_case(tmp_path, proto, x=noise(2, 2))).verdict == "pass"
