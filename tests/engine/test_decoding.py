"""A decoder runs through its cache, is held to one pass of its own, and is compared with its original by its text."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer, models, pre_tokenizers

import nodewise
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.state import state_pairs
from nodewise.engine.runtimes.onnxruntime import driver
from tests.support.decoders import WIDTH, WORDS, decoder, grouped, merged
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import TINY, model_of, noise, parse, report_on

PROMPT = [3, 1, 4, 15, 9]
NO_OFFSET = (
    "positions = Unsqueeze (queries, zero)",
    "n = Squeeze (new)  own = Range (nought, n, one)  positions = Unsqueeze (own, zero)",
)


@pytest.fixture
def saved(tmp_path):
    def save(proto, name="model.onnx"):
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def prompt(tmp_path):
    np.savez(tmp_path / "prompt.npz", input_ids=[PROMPT])
    return tmp_path / "prompt.npz"


def quantised(path):
    quantize_dynamic(path, copy := path.with_name("int8.onnx"), op_types_to_quantize=["MatMul"], reduce_range=True)
    return copy


@pytest.mark.parametrize(
    "make",
    [decoder, lambda: decoder("counted"), lambda: merged(decoder(), decoder()), grouped, lambda: grouped(capacity=12)],
    ids=["position_ids", "counted", "merged", "grouped", "fixed size"],
)
def test_each_form_passes_with_no_inputs(saved, make):
    report = report_on(saved(make()), steps=4)
    assert (report.verdict, {finding.kind for finding in report.findings} - {"ambiguous"}) == ("pass", set())
    assert (report.generation.steps, report.generation.top1_agreement, report.generation.reference) == (
        4,
        1,
        "one pass",
    )


@pytest.mark.parametrize("is_quantised", [False, True], ids=["float", "dynamically quantised"])
@pytest.mark.parametrize(
    ("positions", "change", "node", "step"),
    [
        ("counted", NO_OFFSET, "own", 1),
        (
            "given",
            (
                "positions = Identity (position_ids)",
                "least = ReduceMin (position_ids)  positions = Sub (position_ids, least)",
            ),
            "positions",
            1,
        ),
        (
            "given",
            ("rows = Unsqueeze (queries", "n = Squeeze (new)  own = Range (nought, n, one)  rows = Unsqueeze (own"),
            "causal",
            1,
        ),
        (
            "given",
            ("causal = LessOrEqual (keys, rows)", "late = Add (rows, one)  causal = LessOrEqual (keys, late)"),
            "weights",
            0,
        ),
        ("given", ("seen = And (causal, real_keys)", "seen = Identity (causal)"), "weights", 0),
        (
            "given",
            ("present_key = Identity (all_k)", "present_key = Concat <axis = 1> (past_key, k)"),
            "present_key",
            1,
        ),
        ("given", ("present_value = Identity (all_v)", "present_value = Mul (all_v, most)"), "present_value", 1),
        ("given", ("(past_value, v)", "(v, past_value)"), "all_v", 1),
        ("given", ("present_key = Identity (all_k)", "present_key = Identity (rotated_k)"), "present_key", 2),
    ],
    ids=[
        "rotary offset",
        "positions",
        "mask offset",
        "sees ahead",
        "no padding mask",
        "unrotated keys",
        "decay",
        "order",
        "dropped past",
    ],
)
def test_a_fault_that_leaves_every_node_right_is_named(saved, prompt, positions, change, node, step, is_quantised):
    path = saved(decoder(positions, change))
    report = report_on(quantised(path) if is_quantised else path, prompt, steps=4)
    first = next(finding for finding in report.findings if finding.severity == "error")
    assert (first.kind, node in first.nodes, len(first.nodes) <= 8) == ("model", True, True), first.message
    assert first.step == step or (is_quantised and first.step >= step)


@pytest.mark.parametrize("depth", ["-200.0", "-1e9", "-inf"])
def test_a_suppressed_token_hides_no_fault_and_is_none(saved, depth):
    ban = ", ".join([depth] + ["0.0"] * (WORDS - 1))
    banned = f"ban = Constant <value_floats = [{ban}]> ()  logits = Add (raw, ban)"
    suppress = "logits = MatMul (residual, head)", f"raw = MatMul (residual, head)  {banned}"
    reports = [report_on(saved(decoder("counted", suppress, *fault)), steps=3) for fault in ([], [NO_OFFSET])]
    assert [report.verdict for report in reports] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (
            (
                "real = Cast <to = 9> (attention_mask)",
                "top = Slice (attention_mask, zero, axis1, zero)  real = Cast <to = 9> (top)",
            ),
            0,
        ),
        (
            (
                "real = Cast <to = 9> (attention_mask)",
                "later = Add (attention_mask, old)  real = Cast <to = 9> (later)",
            ),
            1,
        ),
        (
            (
                "all_v = Concat <axis = 1> (past_value",
                "order = Constant <value_ints = [-1]> ()  lowest = Constant <value_ints = [-9]> ()  "
                "swapped = Slice (past_value, order, lowest, zero, order)  all_v = Concat <axis = 1> (swapped",
            ),
            1,
        ),
    ],
    ids=["the first row's mask", "no mask in a step", "another row's cache"],
)
def test_a_fault_that_only_a_batch_shows_fails(saved, prompt, change, step):
    first = report_on(saved(decoder("given", change)), prompt, steps=2).findings[0]
    assert (first.kind, first.severity, first.step, first.message.startswith("Padding")) == (
        "model",
        "error",
        step,
        True,
    )


def test_a_causal_mask_that_is_lost_on_top_of_a_cache_is_a_note(saved):
    lost = (
        "causal = LessOrEqual (keys, rows)",
        "skip = Mul (old, all)  late = Add (rows, skip)  causal = LessOrEqual (keys, late)",
    )
    report = report_on(saved(decoder("given", lost)), steps=4)
    assert (report.verdict, report.findings[0].message.startswith("Several new tokens")) == ("pass", True)


def test_a_fault_in_one_branch_of_a_merged_model_is_named_inside_it(saved):
    (finding,) = report_on(saved(merged(decoder("counted"), decoder("counted", NO_OFFSET))), steps=3).findings
    assert (finding.nodes, "in the then_branch of choice" in finding.message) == (["choice"], True)


def test_dynamic_quantisation_is_no_fault_of_the_cache(saved):
    report = report_on(quantised(saved(decoder())), steps=6)
    assert (report.verdict, report.generation.kl_max > 1e-6) == ("pass", True)


@pytest.mark.parametrize(
    ("stage", "tensor"), [("run_as_written", "mixed"), ("run_as_written", "logits"), ("run_as_deployed", "logits")]
)
def test_a_kernel_that_goes_wrong_in_one_late_step_is_found_there(saved, prompt, stage, tensor):
    def run(session, feeds, device):
        outputs = session.run(feeds, device)
        is_late = "past_key" in feeds and feeds["past_key"].shape[1] == len(PROMPT) + 4
        return outputs | {tensor: outputs[tensor] * np.float32(1.01)} if is_late else outputs

    report = report_on(saved(decoder()), prompt, steps=6, runtime=FaultyRuntime(**{stage: run}))
    assert (report.verdict, report.findings[0].step, report.findings[0].nodes[-1]) == ("fail", 5, tensor)


def plain_loop(path, tokens, steps):
    """The logits of each step, from one pass each. It goes on with its own best token once `tokens` run out."""
    session, rows, tokens = onnxruntime.InferenceSession(path), [], list(tokens)
    for count in range(len(PROMPT), len(PROMPT) + steps + 1):
        ids, empty = np.array([tokens[:count]]), np.zeros((1, 0, WIDTH), "float32")
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(count)[None]}
        rows.append(session.run(["logits"], feeds | {"past_key": empty, "past_value": empty})[0][0, -1])
        tokens += [int(rows[-1].argmax())] * (len(tokens) == count)
    return tokens, np.array(rows, float)


def test_the_figures_against_an_original_are_those_of_a_plain_loop(saved, tmp_path):
    original, changed = saved(decoder(), "original.onnx"), decoder()
    head = next(tensor for tensor in changed.graph.initializer if tensor.name == "head")
    head.raw_data = (onnx.numpy_helper.to_array(head) + noise(WIDTH, WORDS, seed=9)).tobytes()
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    found = nodewise.check(saved(changed), against=original, prompt="w3 w1 w4 w15 w9", steps=8).generation

    tokens, want = plain_loop(original, PROMPT, 8)
    got, own = plain_loop(tmp_path / "model.onnx", tokens, 8)[1], plain_loop(tmp_path / "model.onnx", PROMPT, 8)[0]
    p, q = (np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) for x in (want, got))
    same, kl = got.argmax(axis=1) == want.argmax(axis=1), (p * np.log(p / q)).sum(axis=1)
    assert (found.top1_agreement, found.first_divergence, same.all()) == (same.mean(), same.argmin(), False)
    assert [found.kl_mean, found.kl_max] == pytest.approx([kl.mean(), kl.max()], rel=1e-3)
    assert [found.reference_text, found.text] == [tokenizer.decode(ids[len(PROMPT) :]) for ids in (tokens, own)]


def test_the_budgets_judge_the_logits_of_every_step(saved, prompt):
    copy = quantised(original := saved(decoder()))
    found = report_on(copy, prompt, against=original, steps=6).generation
    worst = max(range(7), key=lambda step: found.predictions[step].kl)
    assert report_on(copy, prompt, against=original, steps=6, max_kl=found.kl_max * 1.01).verdict == "pass"
    report = report_on(copy, prompt, against=original, steps=6, max_kl=found.kl_max * 0.99)
    assert [(f.kind, f.step) for f in report.findings if f.severity == "error"] == [("expected", worst)]
    assert report_on(copy, prompt, against=original, steps=6, top_k=20).verdict == "fail"


def test_a_budget_on_the_divergence_needs_an_original(saved):
    assert report_on(saved(decoder()), steps=1, max_kl=1.0, min_snr=20).verdict == "incomplete"


def test_a_cache_that_the_user_gives_is_run_as_it_is(saved, tmp_path):
    cache = dict.fromkeys(("past_key", "past_value"), noise(1, 2, WIDTH))
    np.savez(tmp_path / "x.npz", input_ids=[[1]], attention_mask=[[1, 1, 1]], **cache)
    report = report_on(saved(decoder("counted")), tmp_path / "x.npz")
    assert (report.verdict, report.generation) == ("pass", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "a"}, "tokenizer.json"),
        ({"states": {"past_kye": "present_key"}}, "past_key"),
        ({"prompt": "a", "tokenizer": TINY}, "is no tokenizer"),
    ],
)
def test_a_wrong_call_names_its_cause(saved, options, cause):
    with pytest.raises(InputError, match=cause):
        report_on(saved(decoder()), **options)


def test_a_model_with_no_cache_takes_no_prompt():
    with pytest.raises(InputError, match="not known as a decoder"):
        report_on(TINY, steps=2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_0", "present_0"),
        ("state", "stateN"),
        ("h0", "hn"),
        ("in_cache_3", "out_cache_3"),
        ("key_cache_in", "key_cache_out"),
    ],
)
def test_a_state_is_paired_by_its_name(old, new):
    model = model_of(
        parse(f'(float[2] "{old}") => (float[2] y, float[2] "{new}") {{ y = Neg ("{old}")  "{new}" = Abs (y) }}')
    )
    assert state_pairs(model, {}) == {old: new}


def test_a_stream_carries_the_state_that_the_user_pairs(saved, tmp_path):
    path = saved(parse("(float[b, 3] x, float[b, 3] a) => (float[b, 3] z) { both = Add (x, a)  z = Exp (both) }"))
    np.savez(tmp_path / "x.npz", x=np.full((2, 3), 1.3, "float32"))
    assert report_on(path, tmp_path / "x.npz", states={"a": "z"}, steps=1).verdict == "pass"
    (finding,) = report_on(path, tmp_path / "x.npz", states={"a": "z"}, steps=2).findings  # exp(145) overflows.
    assert (finding.kind, finding.nodes, finding.step) == ("precision", ["z"], 2)


def merged_int8(path):
    copy = path.with_name("int8.onnx")
    options = {"op_types_to_quantize": ["MatMul"], "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
    quantize_dynamic(path, copy, **options)
    return copy


def test_the_losses_of_a_merged_model_are_those_of_the_layers_in_its_branches(saved):
    original = saved(merged(decoder(), decoder()))
    report = report_on(merged_int8(original), against=original, steps=2)
    assert (report.verdict, {tuple(loss.nodes) for loss in report.losses}) == ("pass", {("choice",)})
    assert {"q", "k", "v", "logits"} <= {loss.tensor for loss in report.losses}
    assert any(loss.gain_db for loss in report.losses)


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_difference_in_either_branch_is_held_to_the_original(saved, step, is_quantised):
    branches = [decoder(), decoder()]
    original = saved(merged(*branches), "original.onnx")
    branches[step] = decoder("given", ("residual = Add (x, mixed)", "residual = Sub (x, mixed)"))
    path = saved(merged(*branches))
    report = report_on(merged_int8(path) if is_quantised else path, against=original, steps=2)
    (found,) = (finding for finding in report.findings if finding.kind == "conversion")
    assert (found.nodes, found.step, found.message.startswith("residual (Sub)")) == (["choice"], step, True)


def test_a_branch_that_never_ran_passes_only_if_it_is_the_originals(saved):
    original = saved(merged(decoder(), decoder()), "original.onnx")
    changed = saved(merged(decoder(), decoder("given", ("Add (x, mixed)", "Sub (x, mixed)"))))
    verdicts = [report_on(path, against=original, steps=0).verdict for path in (original, changed)]
    assert verdicts == ["pass", "incomplete"]


def test_a_plain_decoder_is_held_to_a_merged_original(saved):
    original = saved(merged(decoder(), decoder()), "merged.onnx")
    assert report_on(saved(decoder()), against=original, steps=2).verdict == "pass"


def test_a_fault_as_deployed_is_named_inside_a_merged_model(saved):
    def run(session, feeds, device):
        outputs = session.run(feeds, device)
        return outputs | {"logits": outputs["logits"] * np.float32(1.01)}

    report = report_on(saved(merged(decoder(), decoder())), steps=1, runtime=FaultyRuntime(run_as_deployed=run))
    found = report.findings[0]
    assert (found.kind, found.nodes, "logits (MatMul)" in found.message) == (
        "optimizer",
        ["choice"],
        True,
    )


def test_an_original_is_told_the_positions_that_the_model_counts_itself(saved):
    original = saved(decoder("given"), "original.onnx")
    assert report_on(saved(decoder("counted")), against=original, steps=2).verdict == "pass"


def test_the_steps_share_their_sessions_even_in_segments(saved, monkeypatch):
    monkeypatch.setattr("nodewise.engine.runtimes.trace.HEAVY_BYTES", 0)
    monkeypatch.setattr("nodewise.engine.runtimes.segments.HEAVY_BYTES", 4000)
    path, opened, counts = saved(decoder()), [], []
    start = driver.opened
    monkeypatch.setattr(driver, "opened", lambda *arguments: opened.append(1) or start(*arguments))
    for steps in (3, 8):
        opened.clear()
        assert report_on(path, steps=steps).verdict == "pass"
        counts.append(len(opened))
    assert counts[0] == counts[1] > 20


CLAMP = (
    "positions = Identity (position_ids)",
    "ninth = Constant <value_int = 9> ()  positions = Min (position_ids, ninth)",
)


@pytest.mark.parametrize(("steps", "verdict"), [(2, "incomplete"), (8, "fail")])
def test_positions_that_go_wrong_late_do_not_pass_for_quantisation(saved, prompt, steps, verdict):
    original, clamped = saved(decoder(), "original.onnx"), decoder("given", CLAMP)
    (quantiser := MatMulNBitsQuantizer(clamped, block_size=16, is_symmetric=True)).process()
    report = report_on(saved(quantiser.model.model), prompt, against=original, steps=steps)
    named = [node.name for node in report.nodes if node.status == "unchecked"] or report.findings[0].nodes
    assert (report.verdict, named) == (verdict, ["positions"])


def with_a_source(*changes):
    """It adds the mean of the source's rows that the mask keeps."""
    context = (
        "residual = Add (x, mixed)",
        """kept = Cast <to = 1> (encoder_attention_mask)  kept_rows = Unsqueeze (kept, axis1)
        source = MatMul (kept_rows, encoder_hidden_states)  own = Add (x, mixed)  residual = Add (own, source)""",
    )
    model, declared = decoder("given", context, *changes), onnx.helper.make_tensor_value_info
    model.graph.input.append(declared("encoder_hidden_states", onnx.TensorProto.FLOAT, ["batch", "source", WIDTH]))
    model.graph.input.append(declared("encoder_attention_mask", onnx.TensorProto.INT64, ["batch", "source"]))
    return model


def test_the_padding_of_an_encoders_source_must_not_matter(saved):
    ignored = "Cast <to = 1> (encoder_attention_mask)", "Cast <to = 1> (every)"
    every = "kept =", "every = Max (encoder_attention_mask, one)  kept ="
    healthy, faulty = (report_on(saved(with_a_source(*changes)), steps=1) for changes in ((), (ignored, every)))
    assert (healthy.verdict, faulty.verdict, faulty.findings[0].nodes[0]) == ("pass", "fail", "source")


def test_wrong_positions_made_of_sizes_are_blamed_where_they_arise(saved):
    original = saved(decoder("counted"), "original.onnx")
    doubled = saved(decoder("counted", ("Mul (column, frequencies)", "Add (column, frequencies)")))
    errors = [found for found in report_on(doubled, against=original, steps=0).findings if found.severity == "error"]
    assert [found.nodes for found in errors] == [["angle"]]
