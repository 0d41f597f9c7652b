"""With no inputs given, a healthy model passes, and an axis that is free only in name is a finding."""

import numpy as np
import onnx
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.generated.trials import generate
from nodewise.engine.request import Options
from tests.support.models import blamed, model_of, noise, parse, report_on, write_case
from tests.support.pairs import limits, report_on_recording


def ints(*values):
    return np.array(values, np.int64)


def samples_for(proto, **options):
    return generate(model_of(proto), Options(**options), CPU).samples


def report_with_no_inputs(folder, proto, original=None, **options):
    if original:
        onnx.save(original, options.setdefault("against", folder / "original.onnx"))
    return report_on(write_case(folder, proto)[0], **options)


HEALTHY = {
    "audio under a long window": parse(
        "(float[b, 1, t] x) => (float[b, 4, u] y) { y = Conv <strides = [160]> (x, w) }", w=noise(4, 1, 400)
    ),
    "frames that may be none": parse(
        "(float[b, t] x) => (float[b, u] y) { y = Slice (x, first, last, axis) }",
        first=ints(100),
        last=ints(1 << 30),
        axis=ints(1),
    ),
    "a reflection": parse(
        '(float[b, t] x) => (float[b, u] y) { y = Pad <mode = "reflect"> (x, pads) }', pads=ints(0, 100, 0, 100)
    ),
    "a multiple of 64": parse(
        """(float[b, 1, h, w] x) => (float[b, 1, h, w] y) {
            small = MaxPool <kernel_shape = [64, 64], strides = [64, 64]> (x)
            large = Resize (small, "", scales)  y = Add (large, x) }""",
        scales=np.float32([1, 1, 64, 64]),
    ),
    "a mask over the past and the new tokens": parse(
        """(float[b, new, 4] x, float[b, past, 4] cache, float[b, total] mask) => (float[b, total, 4] y) {
            all = Concat <axis = 1> (cache, x)  column = Unsqueeze (mask, last)  y = Mul (all, column) }""",
        last=ints(-1),
    ),
    "a state whose batch has no name": parse(
        "(float[?, ?] x, float[2, ?, 1] state) => (float[2, ?, ?] y) { y = Add (state, x) }"
    ),
    "lengths": parse(
        """(float[5, b, 3] x, int32[b] n) => (float[5, 1, b, 2] y) { y = LSTM <hidden_size = 2> (x, w, r, "", n) }""",
        w=noise(1, 8, 3),
        r=noise(1, 8, 2),
    ),
    "a logarithm": parse("(float[b, 8] x) => (float[b, 8] y) { r = Sqrt (x)  y = Log (r) }"),
    "an integer divisor": parse("(int64[b, 32] x, int64[b, 32] d) => (int64[b, 32] y) { y = Div (x, d) }"),
    "an inverse cosine": parse("(float[b, 8] x) => (float[b, 8] y) { y = Acos (x) }"),
    "a table with one row": parse("(int64[b, t] x) => (float[b, t, 4] y) { y = Gather (w, x) }", w=noise(1, 4)),
    "a short table of positions": parse(
        """(float[b, t, 4] x) => (float[b, t, 4] y) {
            t = Shape <start = 1, end = 2> (x)  rows = Slice (table, zero, t)  y = Add (x, rows) }""",
        table=noise(20, 4),
        zero=ints(0),
    ),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_model_passes_at_more_than_one_size(device, tmp_path, kind):
    report = report_with_no_inputs(tmp_path, HEALTHY[kind], device=device)
    assert (report.verdict, report.findings) == ("pass", [])
    assert not limits(report).keys() & {"not_finite", "all_zero"}
    assert "generated" in report.remarks[0]
    first, second, *_ = samples_for(HEALTHY[kind])
    assert all(first[name].shape != second[name].shape for name in first)


def test_a_size_that_the_model_refuses_is_in_the_coverage(tmp_path):
    report = report_with_no_inputs(tmp_path, HEALTHY["a multiple of 64"])
    assert any('Axis 2 (h) of "x" takes 64, but not 81' in limit.message for limit in report.coverage)


def test_indices_span_their_table_and_a_mask_has_padding():
    proto = parse(
        """(int64[b, t] ids, int64[b, t] attention_mask) => (float[b, t] y) {
            narrow = Cast <to = 6> (ids)  rows = Gather (table, narrow)
            kept = Cast <to = 1> (attention_mask)  y = Mul (rows, kept) }""",
        table=noise(1000),
    )
    sample = samples_for(proto)[1]
    assert 500 < sample["ids"].max() < 1000
    assert sample["attention_mask"][0].all()
    assert sample["attention_mask"][1, 0] > sample["attention_mask"][1, -1]


def test_strings_are_those_that_the_model_knows():
    proto = parse("(string[n] x) => (int64[n] y) { y = Identity (x) }")
    node = onnx.helper.make_node(
        "LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_strings=["red", "blue"], values_int64s=[1, 2]
    )
    proto.graph.node[0].CopyFrom(node)
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    assert set(samples_for(proto)[0]["x"]) == {"red", "blue"}


def choosing(condition, otherwise="Neg"):
    return parse(
        f"""(float[4] x, int64 rate) => (float[4] y) {{ {condition}
            [choice] y = If (c) <then_branch = t () => (float[4] a) {{ a = Relu (x) }},
                                 else_branch = e () => (float[4] b) {{ b = {otherwise} (x) }}> }}""",
        high=np.int64(16000),
        zero=np.float32(0),
    )


@pytest.mark.parametrize(
    "condition", ["c = Equal (rate, high)", "m = ReduceMax <keepdims = 0> (x)  c = Less (m, zero)"]
)
def test_both_sides_of_a_branch_are_tried(tmp_path, condition):
    assert "branch" not in limits(report_with_no_inputs(tmp_path, choosing(condition)))
    report = report_with_no_inputs(tmp_path, choosing(condition, "Abs"), choosing(condition))
    assert blamed(report) == [("conversion", ["choice"])]


BAKED = {
    "the batch, before a product": parse(
        "(float[n, 4, 2] x) => (float[n, 3] y) { [baked] flat = Reshape (x, shape)  y = MatMul (flat, w) }",
        shape=ints(1, -1),
        w=noise(8, 3),
    ),
    "the batch, with nothing to stop it": parse(
        "(float[n, 4, 2] x) => (float[n, 8] y) { [baked] flat = Reshape (x, shape)  y = Relu (flat) }",
        shape=ints(1, -1),
    ),
    "the batch, in a slice": parse(
        "(float[n, 4] x) => (float[n, 4] y) { r = Relu (x)  [baked] y = Slice (r, start, end) }",
        start=ints(0),
        end=ints(1),
    ),
    "a grid of patches": parse(
        """(float[n, 1, h, w] x) => (float[n, 1, 14, 14] y) {
            p = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (x)  [baked] y = Add (p, places) }""",
        places=noise(14, 14),
    ),
    "a length": parse(
        "(float[n, t, 8] x) => (float[n, 7, 2, 4] y) { [baked] y = Reshape (x, shape) }", shape=ints(0, 7, 2, 4)
    ),
    "a traced mask": parse(
        "(float[n, t, t] x) => (float[n, t, t] y) { [baked] y = Mul (x, causal) }", causal=np.tri(7, dtype="float32")
    ),
}


@pytest.mark.parametrize("kind", BAKED)
def test_an_axis_that_works_at_one_size_only_names_its_node(tmp_path, kind):
    report = report_with_no_inputs(tmp_path, BAKED[kind])
    assert blamed(report) == [("model", ["baked"])]
    assert "is declared free, but works only at" in report.summary


def test_the_users_own_inputs_show_such_an_axis_too(tmp_path):
    report = report_on(*write_case(tmp_path, BAKED["a length"], x=noise(2, 9, 8)))
    assert (report.verdict, blamed(report)) == ("fail", [("model", ["baked"])])


def test_inputs_that_are_merely_too_short_are_the_users_error(tmp_path):
    with pytest.raises(InputError, match="Cannot run node"):
        report_on(*write_case(tmp_path, HEALTHY["a multiple of 64"], x=noise(1, 1, 70, 70)))


def test_a_recording_shows_that_the_inputs_are_valid(tmp_path):
    x = noise(1, 1, 70, 70)
    assert blamed(report_on_recording(tmp_path, HEALTHY["a multiple of 64"], {"y": x}, x=x)) == [("model", ["y"])]


def test_an_export_that_declares_even_its_channels_free_gets_a_note(tmp_path):
    proto = parse(
        "(float[n, c, t] x) => (float[n, 4, t] y) { [conv] h = Conv (x, w)  [place] y = Add (h, positions) }",
        w=noise(4, 3, 1),
        positions=noise(4, 50),
    )
    report = report_with_no_inputs(tmp_path, proto)
    assert report.verdict == "pass"
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("model", ["conv"]), ("model", ["place"])]


def test_the_sizes_that_only_the_export_fixes_are_kept(tmp_path):
    free, fixed = (parse(f"(float[{size}] x) => (float[{size}] y) {{ y = Relu (x) }}") for size in ("n, t", "2, 7"))
    assert report_with_no_inputs(tmp_path, fixed, free).verdict == "pass"


def test_if_no_inputs_can_be_found_the_error_says_what_to_give(tmp_path):
    proto = parse(
        "(float[2, 3] x, int64[2] shape) => (float[3, 1013] y) { flat = Reshape (x, shape)  y = Add (flat, w) }",
        w=noise(3, 1013),
    )
    with pytest.raises(InputError, match=r"No inputs could be generated.*Give a file of real inputs"):
        report_with_no_inputs(tmp_path, proto)


def test_an_overflow_on_generated_inputs_is_no_verdict(tmp_path):
    proto = parse("(float[8] x) => (float[8] y) { c = Cosh (x)  m = Mul (c, k)  y = Exp (m) }", k=np.float32(100))
    report = report_with_no_inputs(tmp_path, proto)
    assert (report.verdict, "the inputs were generated" in report.nodes[-1].reason) == ("incomplete", True)


def test_many_inputs_are_told_in_one_line(tmp_path):
    names = [f"past_{layer}" for layer in range(60)]
    proto = parse(
        f"({', '.join(f'float[b, t] {n}' for n in names)}) => (float[b, t] y) {{ y = Sum ({', '.join(names)}) }}"
    )
    (remark,) = (remark for remark in report_with_no_inputs(tmp_path, proto).remarks if "generated" in remark)
    assert '"past_2" and 57 more float32[1, 32]' in remark


def test_a_given_shape_is_kept_and_one_seed_gives_the_same_values():
    proto = HEALTHY["a mask over the past and the new tokens"]
    first, again, other = (samples_for(proto, shapes={"x": (3, 5, 4)}, seed=seed) for seed in (1, 1, 2))
    assert all(sample["x"].shape == (3, 5, 4) for sample in first)
    assert all(sample["mask"].shape == (3, 5 + sample["cache"].shape[1]) for sample in first)
    assert np.array_equal(first[0]["x"], again[0]["x"])
    assert not np.array_equal(first[0]["x"], other[0]["x"])


def test_an_image_of_four_bit_integers_can_be_generated():
    (sample, *_) = samples_for(parse("(uint4[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Cast <to = 1> (x) }", 21))
    assert sample["x"].astype(int).max() == 15


def test_an_image_of_a_fixed_count_of_patches_is_square():
    text = """(float[1, 3, h, w] x) => (float[1, 4, 196] y) {
        c = Conv <strides = [16, 16]> (x, w)  r = Reshape (c, flat)  y = Add (r, places) }"""
    (sample, *_) = samples_for(parse(text, w=noise(4, 3, 16, 16), flat=ints(1, 4, -1), places=noise(4, 196)))
    assert sample["x"].shape == (1, 3, 224, 224)
