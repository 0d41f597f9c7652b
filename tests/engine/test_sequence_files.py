"""Test data that holds a SequenceProto or an OptionalProto."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from nodewise.engine.errors import InputError, Unsupported
from tests.support.models import blamed, noise, outcome_of, parse, report_on

A, B, C = noise(2), noise(3, seed=1), noise(2, seed=2)
APPEND = """(seq(float[]) some_items, float[n] x) => (seq(float[]) longer, float[n] y) {
    y = Exp (x)  longer = SequenceInsert (some_items, y)
}"""
OR_ELSE = """(optional(float[2]) maybe, float[2] x) => (float[2] y, optional(float[2]) same) {
    has = OptionalHasElement (maybe)  same = Identity (maybe)
    y = If (has) <then_branch = yes () => (float[2] a) { a = OptionalGetElement (maybe) },
                  else_branch = no () => (float[2] b) { b = Neg (x) }>
}"""
tensor, sequence, optional = numpy_helper.from_array, numpy_helper.from_list, numpy_helper.from_optional


@pytest.fixture
def case(tmp_path):
    def written(model, inputs, outputs):
        onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / "model.onnx")
        (tmp_path / "test_data_set_0").mkdir(exist_ok=True)
        for side, protos in (("input", inputs), ("output", outputs)):
            for number, proto in enumerate(protos):
                (tmp_path / f"test_data_set_0/{side}_{number}.pb").write_bytes(proto.SerializeToString())
        return tmp_path

    return written


@pytest.mark.parametrize("items", [[], [A], [A, B]], ids=["empty", "alike", "ragged"])
@pytest.mark.parametrize("budget", [{}, {"atol": 1e-4}])
def test_sequences_are_fed_and_held_to_the_recorded_ones(case, items, budget):
    y = np.nextafter(np.exp(C), np.float32(9))

    def faults(recorded):
        folder = case(APPEND, [sequence(items, "some_items"), tensor(C)], [sequence(recorded), tensor(y)])
        report = report_on(folder, **budget)
        return report.verdict, {kind for kind, _ in blamed(report)}

    assert faults([*items, y]) == ("pass", set())
    for wrong in ([*items, y + np.float32(0.01)], [*items, y[:1], y[1:]]):
        assert faults(wrong) == ("fail", {"expected"})


@pytest.mark.parametrize(("given", "y"), [(A, A), (None, -C)])
def test_an_optional_holds_a_tensor_or_nothing(case, given, y):
    inputs, other = [optional(given, "maybe"), tensor(C)], A if given is None else None
    assert report_on(case(OR_ELSE, inputs, [tensor(y), optional(given)])).verdict == "pass"
    assert blamed(report_on(case(OR_ELSE, inputs, [tensor(y), optional(other)]))) == [("expected", ["same"])]


def test_an_optional_sequence_goes_through_a_branch_inside_a_loop(case):
    model = """(int64 n, bool go, optional(seq(float[])) start) => (seq(float[]) end) {
        end = Loop (n, go, start) <body = each (int64 i, bool on, optional(seq(float[])) s) => (bool on2, seq(float[]) t) {
            on2 = Identity (on)  has = OptionalHasElement (s)
            old = If (has) <then_branch = yes () => (seq(float[]) a) { a = OptionalGetElement (s) },
                else_branch = no () => (seq(float[]) b) { c = Constant <value = float {7}> ()  b = SequenceConstruct (c) }>
            f = Cast <to = 1> (i)  t = SequenceInsert (old, f)
        }>
    }"""  # noqa: E501
    start, end = ([np.array(value, np.float32) for value in values] for values in ([5], [5, 0, 1]))
    inputs = [tensor(np.array(2)), tensor(np.array(True)), optional(start)]
    assert report_on(case(model, inputs, [sequence(end)])).verdict == "pass"


@pytest.mark.parametrize(("keys", "verdict"), [((3, 7), "pass"), ((7, 3), "fail"), ((3, 8), "fail")])
def test_a_classifiers_sequence_of_maps_is_compared_by_key(case, keys, verdict):
    model = parse("(float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 7]> (x) }")  # fmt: skip # noqa: E501
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    maps = [dict(zip(keys, row, strict=True)) for row in (A, C)]
    assert report_on(case(model, [tensor(np.stack([A, C]))], [sequence(maps)])).verdict == verdict


def test_a_model_of_sequences_is_held_to_its_original(case, tmp_path_factory):
    folder, original = case(APPEND, [sequence([A, B]), tensor(C)], []), tmp_path_factory.mktemp("other") / "m.onnx"
    for op, verdict in (("Exp", "pass"), ("Abs", "fail")):
        onnx.save(parse(APPEND.replace("Exp", op)), original)
        assert report_on(folder, folder, against=original).verdict == verdict


def test_a_fault_behind_a_sequence_is_reproduced(case, tmp_path_factory):
    model = "(seq(int64[]) s) => (int64 y) { x = ConcatFromSequence <axis = 0> (s)  y = ReduceSum <keepdims = 0> (x) }"
    outcome = outcome_of(case(model, [sequence([np.array([2**60 + 1, 3]), np.array([5])])], []))
    assert blamed(outcome.report) == [("kernel", ["y"])]
    assert len(outcome.bundle.write(tmp_path_factory.mktemp("bundle"))) == 1


@pytest.mark.parametrize(
    ("model", "inputs", "outputs", "cause"),
    [
        (APPEND, [tensor(A), tensor(C)], [], "a sequence is given as a SequenceProto"),
        (APPEND, [sequence([A]), sequence([C])], [], "where a tensor belongs"),
        (APPEND, [sequence([[A]]), tensor(C)], [], "where tensors belong"),
        (APPEND, [sequence([A]), tensor(C)], [sequence([A]), sequence([A])], "where a tensor belongs"),
        (OR_ELSE, [sequence([A, C]), tensor(C)], [], "a sequence of 2, where an optional"),
        (APPEND, [onnx.SequenceProto(elem_type=1, tensor_values=[{"data_location": 1}])], [], "in another file"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named(case, model, inputs, outputs, cause):
    with pytest.raises(InputError, match=rf"put_\d\.pb.*{cause}"):
        report_on(case(model, inputs, outputs))


def test_a_sequence_is_not_generated(case):
    with pytest.raises(Unsupported, match='"some_items" is a sequence'):
        report_on(case(APPEND, [], []))
