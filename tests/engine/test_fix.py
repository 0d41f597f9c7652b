"""Whole repairs, in process."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from nodewise.engine.arrays.device import CPU
from nodewise.engine.check import check
from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import InputError
from nodewise.engine.fix import fix
from nodewise.engine.interpret.run import run_model
from nodewise.engine.repair import candidates, mending
from nodewise.engine.repair.search import fewest
from nodewise.engine.request import Budget, Options, Request, Source
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from tests.support.decoders import decoder
from tests.support.models import blamed, model_of, noise, parse, report_on, write_case

POOL = 'MaxPool <kernel_shape = [3], dilations = [2], strides = [2], auto_pad = "SAME_UPPER">'
FREE_POOL = f"(float[1, 2, n] x) => (float[1, 2, m] y) {{ [act] t = Tanh (x)  [pool] y = {POOL} (t) }}"
FUSION = "q = Div (one, x)  y = Mul (q, k)"
INTEGERS = {"one": np.array(1), "k": np.int64([7, 9, 11])}


def fixed(model, *inputs, against=None, output=None, fatal=(), **budget):
    sources = tuple(map(Source.local, inputs))
    request = Request(
        Source.local(model), sources, None, Options("cpu", Budget(**budget)), against and Source.local(against)
    )
    return fix(request, check(request).report, output or model.with_name("out.onnx"), fatal=fatal)


def deployed(path, **feeds):
    return OnnxRuntime().open_as_deployed(onnx.load(path), Deployment()).run(feeds)["y"]


def right(proto, **feeds):
    return run_model(model_of(proto), feeds, CPU)["y"]


def test_a_repair_holds_at_other_sizes_and_keeps_all_else(tmp_path):
    proto = parse(FREE_POOL, spare=noise(3))
    proto.doc_string, proto.graph.node[1].doc_string = "mine", "my pool"
    proto.metadata_props.add(key="labels", value="a,b")
    report = fixed(*write_case(tmp_path, proto, x=noise(1, 2, 8)))
    assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["pool"]])
    assert "other sizes of the free axes too" in report.repair.proofs[1]
    for x in (noise(1, 2, size) for size in (5, 8, 13)):
        np.testing.assert_allclose(deployed(tmp_path / "out.onnx", x=x), right(proto, x=x), atol=1e-6)
    after = onnx.load(tmp_path / "out.onnx")
    assert [(node.name, node.doc_string) for node in after.graph.node if "/" not in node.name] == [
        ("act", ""),
        ("pool", "my pool"),
    ]
    for each in (proto, after):
        each.graph.ClearField("node")
    assert after == proto


@pytest.mark.parametrize(
    "wrong",
    [
        lambda b, node: b.again(node, auto_pad=None, pads=[2, 1]),
        lambda b, node: b.again(node, auto_pad=None, pads=[1, 2]),  # Right for even sizes alone.
    ],
)
def test_a_candidate_that_is_wrong_at_any_size_is_refused(tmp_path, monkeypatch, wrong):
    monkeypatch.setattr(candidates, "REWRITES", {"Spoilt": wrong})
    report = fixed(*write_case(tmp_path, parse(FREE_POOL), x=noise(1, 2, 8)))
    assert (blamed(report), report.repair.written) == ([("kernel", ["pool"])], [])
    assert not (tmp_path / "out.onnx").exists()


def test_a_step_that_brought_the_process_down_is_skipped(tmp_path):
    files = write_case(tmp_path, parse(FREE_POOL), x=noise(1, 2, 8))
    first, second = (fixed(*files, fatal=fatal) for fatal in ((), (1,)))
    assert (first.verdict, second.verdict) == ("pass", "pass")
    assert first.repair.edits[0].description != second.repair.edits[0].description


@pytest.mark.parametrize(
    "body",
    [
        FUSION,
        "y = local.Scaled (one, x, k)",
        """flag = Constant <value = bool {1}> ()
           y = If (flag) <then_branch = a () => (int64[3] u) { q = Div (one, x)  u = Mul (q, k) },
                          else_branch = b () => (int64[3] v) { v = Neg (x) }>""",
    ],
    ids=["plain", "function", "branch"],
)
def test_an_optimiser_fault_is_hidden_wherever_it_lies(tmp_path, body):
    function = f'<domain: "local", opset_import: ["" : 18]> Scaled (one, x, k) => (y) {{ {FUSION} }}'
    proto, x = parse(f"(int64[3] x) => (int64[3] y) {{ {body} }} {function}", **INTEGERS), np.int64([2, 3, 1])
    proto.opset_import.add(domain="local", version=1)
    report = fixed(*write_case(tmp_path, proto, x=x))
    assert (report.verdict, bool(report.repair.edits)) == ("pass", True)
    assert deployed(tmp_path / "out.onnx", x=x).tolist() == [0, 0, 11]


def test_faults_behind_crashes_are_repaired_in_turn(tmp_path):
    text = f"(double[1, 2, 8] x) => (double[1, 2, 4] y) {{ a = Erf (x)  b = Tan (a)  y = {POOL} (b) }}"
    report = fixed(*write_case(tmp_path, proto := parse(text), x=(x := noise(1, 2, 8, dtype="float64"))))
    assert (report.verdict, len(report.repair.edits), report.repair.edits[0].before.milliseconds) == ("pass", 3, None)
    np.testing.assert_allclose(deployed(tmp_path / "out.onnx", x=x), right(proto, x=x), 1e-12)


def test_a_replacement_that_the_runtime_lacks_too_is_replaced_in_turn(tmp_path):
    proto, x = parse("(double[8] x) => (double[8] y) { y = Gelu (x) }", opset=20), noise(8, dtype="float64")
    report = fixed(*write_case(tmp_path, proto, x=x))
    assert (report.verdict, len(report.repair.edits)) == ("pass", 2)
    np.testing.assert_allclose(deployed(tmp_path / "out.onnx", x=x), right(proto, x=x), 1e-12)


def test_what_cannot_be_repaired_is_still_reported_beside_what_was(tmp_path):
    text = f"(float[1, 2, 8] x) => (float[1, 2, 4] y, float[1, 2, 8] z) {{ y = {POOL} (x)  [grow] z = Exp (x) }}"
    report = fixed(*write_case(tmp_path, parse(text), x=noise(1, 2, 8) * 200))
    assert (blamed(report), report.repair.written) == ([("precision", ["grow"])], ["out.onnx"])


def test_external_data_stays_external_and_no_input_is_overwritten(tmp_path):
    text = f"(float[1, 2, 1024] x) => (float[1, 2, 550] y) {{ t = MatMul (x, w)  y = {POOL} (t) }}"
    model, inputs = write_case(tmp_path, proto := parse(text, w=noise(1024, 1100)), x=noise(1, 2, 1024))
    onnx.save(proto, model, save_as_external_data=True, location="taken.onnx.data")
    for source, name in ((model, "taken.onnx"), (model, "taken.onnx.data"), (model, "model.onnx")):
        with pytest.raises(InputError, match="already uses"):
            fixed(source, inputs, output=tmp_path / name)
    (tmp_path / "elsewhere").mkdir()
    report = fixed(model, inputs, output=(output := tmp_path / "elsewhere" / "out.onnx"))
    assert (report.repair.written, output.stat().st_size < 4000) == (["out.onnx", "out.onnx.data"], True)
    assert (again := report_on(output, inputs)).verdict == "pass"
    assert again.model == report.model


def half_pair(folder, body, clamp=np.inf, **weights):
    """A float16 copy as converters make it, its inputs, and its original."""
    signature = "(float[n, 16] x) => (float[n, 16] y)"
    onnx.save(
        parse(f"{signature} {{ {body.replace('IN', 'x').replace('OUT', 'y')} }}", **weights), folder / "original.onnx"
    )
    with np.errstate(over="ignore"):
        narrow = {name: np.asarray(value.clip(-clamp, clamp), np.float16) for name, value in weights.items()}
    proto = parse(f"{signature} {{ IN = Cast <to = 10> (x)  {body}  y = Cast <to = 1> (OUT) }}", **narrow)
    return *write_case(folder, proto, x=noise(8, 16, seed=5)), folder / "original.onnx"


@pytest.mark.parametrize(
    ("factor", "clamp", "edit", "nodes"),
    [
        (3e4, 1e4, "Restored the original's constants", ["up"]),
        (1e6, np.inf, "Restored up", ["up", "down"]),
    ],
)
def test_a_constant_comes_back_in_the_narrowest_type_that_holds_it(tmp_path, factor, clamp, edit, nodes):
    body = "a = MatMul (IN, w)  [up] b = Mul (a, factor)  [down] c = Div (b, divisor)  OUT = MatMul (c, w)"
    weights = {"w": noise(16, 16) / 16, "factor": np.float32(factor), "divisor": np.float32(8192)}
    model, inputs, original = half_pair(tmp_path, body, clamp, **weights)
    report = fixed(model, inputs, against=original)
    assert (report.verdict, [(e.description[: len(edit)], e.nodes) for e in report.repair.edits]) == (
        "pass",
        [(edit, nodes)],
    )
    assert report.outputs[0].against.snr_db > 55


@pytest.mark.parametrize("has_original", [True, False])
def test_only_the_nodes_that_overflow_are_widened(tmp_path, has_original):
    body = """a = MatMul (IN, w)  [square] s = Mul (a, a)  [mean] m = ReduceMean (s)  [root] r = Sqrt (m)
              c = Div (a, r)  OUT = Tanh (c)"""
    model, inputs, original = half_pair(tmp_path, body, w=noise(16, 16) * 200)
    report = fixed(model, inputs, against=original if has_original else None)
    assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["square", "mean", "root"]])
    assert [tensor.data_type for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer] == [
        onnx.TensorProto.FLOAT16
    ]


def test_an_underflow_in_float32_is_repaired_in_float64(tmp_path):
    proto = parse("(float[3] x) => (float[3] y) { [square] s = Mul (x, x)  [root] r = Sqrt (s)  y = Div (x, r) }")
    report = fixed(*write_case(tmp_path, proto, x=(x := np.float32([1, 2e-25, -2e-25]))))
    assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["square", "root"]])
    assert deployed(tmp_path / "out.onnx", x=x).tolist() == [1, 1, -1]


def test_without_an_original_a_budget_is_met_by_widening(tmp_path):
    text = """(float[64] x) => (float[64] y) {
        a = Tanh (x)  [up] b = Add (a, big)  [down] c = Sub (b, big)  y = Neg (c)
    }"""
    report = fixed(*write_case(tmp_path, parse(text, big=np.float32(1e5)), x=noise(64)), min_snr=100)
    assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["up", "down"]])


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.samples = iter([{"x": x}])

    def get_next(self):
        return next(self.samples, None)


def quantised_pair(folder, form, outlier=5):
    """One of its three products has a weight that takes up the whole range, and that meets only zeros."""
    coarse = noise(16, 16, seed=1) / 4
    coarse[0, 0] = outlier
    text = """(float[n, 16] x) => (float[n, 16] y) {
        [first] a = MatMul (x, w)  [act] b = Relu (a)  [coarse] c = MatMul (b, u)  [last] y = MatMul (c, v)
    }"""
    weights = {"w": noise(16, 16) * np.float32([0, *[1] * 15]), "u": coarse, "v": noise(16, 16, seed=2)}
    original, inputs = write_case(folder, parse(text, **weights), x=(x := noise(256, 16, seed=3)))
    if form == "dynamic":
        quantization.quantize_dynamic(original, folder / "q.onnx", reduce_range=True)
    else:
        settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(original, folder / "q.onnx", Calibration(x), reduce_range=True, **settings)
    return folder / "q.onnx", inputs, original


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_the_region_that_buys_most_is_restored_and_confirmed_on_other_inputs(tmp_path, form):
    model, inputs, original = quantised_pair(tmp_path, form)
    np.savez(tmp_path / "more.npz", x=noise(32, 16, seed=9))
    report = fixed(model, inputs, tmp_path / "more.npz", against=original, min_snr=22)
    search = report.repair.search
    assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["coarse"]])
    assert (search.unseen_inputs, search.unseen.meets_budget) == ("the last sample", True)
    x = np.load(tmp_path / "more.npz")["x"]
    got, want = deployed(tmp_path / "out.onnx", x=x), deployed(original, x=x)
    assert search.unseen.snr_db == pytest.approx(10 * np.log10((want**2).sum() / ((got - want) ** 2).sum()), abs=0.01)
    assert search.chosen in search.curve


def test_one_needed_item_that_is_ranked_last_does_not_bring_all_the_others():
    assert sorted(fewest(range(200), lambda some: {*range(20), 199} <= set(some), 1)) == [*range(20), 199]


def test_a_decoder_is_searched_through_its_cache(tmp_path):
    onnx.save(decoder(), original := tmp_path / "original.onnx")
    quantization.quantize_dynamic(original, model := tmp_path / "q.onnx", reduce_range=True)
    np.savez(prompt := tmp_path / "prompt.npz", input_ids=np.int64([[3, 1, 4, 1, 5]]))
    budget = report_on(model, prompt, against=original).generation.kl_max / 3
    report = fixed(model, prompt, against=original, max_kl=budget)
    search = report.repair.search
    assert (report.verdict, 0 < search.chosen.kept_wide < 8, search.unseen.kl > 0) == ("pass", True, True)
    assert search.chosen.accuracy.kl == pytest.approx(report.generation.kl_max, rel=0.01)


def test_test_data_beside_the_model_serves_for_its_candidates_too(tmp_path):
    (data := tmp_path / "case" / "test_data_set_0").mkdir(parents=True)
    onnx.save(parse(FREE_POOL), data.with_name("model.onnx"))
    onnx.save_tensor(numpy_helper.from_array(noise(1, 2, 23), "x"), data / "input_0.pb")
    report = fixed(data.parent)
    assert (report.verdict, report.nodes[0].inputs[0].type) == ("pass", "float32[1, 2, 23]")


def test_weights_that_saturate_get_a_new_scale_and_stay_narrow(tmp_path):
    model, inputs, original = quantised_pair(tmp_path, "QDQ", outlier=0)
    proto = onnx.load(model)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    codes, scale = (numpy_helper.to_array(stored[name]) for name in ("u_quantized", "u_scale"))
    stored["u_quantized"].CopyFrom(numpy_helper.from_array((codes * 16.0).clip(-64, 64).astype("i1"), "u_quantized"))
    stored["u_scale"].CopyFrom(numpy_helper.from_array(scale / 16, "u_scale"))
    onnx.save(proto, model)
    report = fixed(model, inputs, against=original)
    assert (report.verdict, [edit.description[:15] for edit in report.repair.edits]) == ("pass", ["Quantised again"])
    assert report.outputs[0].against.snr_db > 25


@pytest.mark.parametrize("needed", [{0}, {39}, {3, 17, 30}, set(range(40))])
def test_the_search_keeps_just_what_is_needed(needed):
    assert sorted(fewest(range(40), lambda some: needed <= set(some), 200)) == sorted(needed)


@pytest.mark.parametrize(
    ("free", "fixed_size", "has_inputs"),
    [
        ("Flatten (p)", "Reshape (p, row)", True),
        ("Flatten (p)", "Reshape (p, row)", False),
        ("Mul (mean, third)", "Div (total, count)", True),  # It runs, and keeps its shape.
    ],
)
def test_an_originals_fixed_sizes_are_not_built_into_a_model_with_free_axes(tmp_path, free, fixed_size, has_inputs):
    constants = {"row": np.int64([1, 32]), "axes": np.int64([1]), "count": np.float32(24), "third": np.float16(1 / 3)}
    total = "total = ReduceSum <keepdims = 0> (p, axes)" * ("total" in fixed_size)
    text = f"(float[1, 8, 4] x) => (float[1, k] y) {{ p = Sigmoid (x)  {total}  y = {fixed_size} }}"
    onnx.save(parse(text, **constants), original := tmp_path / "original.onnx")
    mean = "mean = ReduceMean <keepdims = 0> (p, axes)" * ("mean" in free)
    body = f"h = Cast <to = 10> (x)  p = Sigmoid (h)  {mean}  q = {free}  y = Cast <to = 1> (q)"
    proto = parse(f"(float[n, t, 4] x) => (float[n, k] y) {{ {body} }}", **constants)
    model, inputs = write_case(tmp_path, proto, x=noise(1, 8, 4))
    report = fixed(model, *[inputs] * has_inputs, against=original, min_snr=90)
    assert (report.verdict, report.repair.written) == ("fail", [])


def test_the_regions_of_a_fixed_original_that_take_any_size_are_restored(tmp_path):
    model, inputs, original = quantised_pair(tmp_path, "dynamic")
    proto = onnx.load(original)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 256
    onnx.save(proto, original)
    report = fixed(model, inputs, against=original, min_snr=22)
    assert (report.verdict, "outputs keep their shapes" in report.repair.proofs[0]) == ("pass", True)
    assert deployed(tmp_path / "out.onnx", x=noise(3, 16)).shape == (3, 16)


@pytest.mark.parametrize("is_curable", [True, False])
def test_a_fault_that_only_other_sizes_show_is_repaired_or_fails(tmp_path, monkeypatch, is_curable):
    conv = 'Conv <strides = [4], auto_pad = "SAME_UPPER">'
    text = f"(float[1, 2, n] x) => (float[1, 2, m] y) {{ [first] t = {conv} (x, w)  [second] y = {conv} (t, w) }}"
    if not is_curable:
        offers = mending.offers_for
        monkeypatch.setattr(mending, "offers_for", lambda b, s, f: () if "second" in f.nodes else offers(b, s, f))
    report = fixed(*write_case(tmp_path, proto := parse(text, w=noise(2, 2, 1)), x=noise(1, 2, 20)))
    if is_curable:
        assert (report.verdict, [edit.nodes for edit in report.repair.edits]) == ("pass", [["first"], ["second"]])
        x = noise(1, 2, 64)
        np.testing.assert_allclose(deployed(tmp_path / "out.onnx", x=x), right(proto, x=x), atol=1e-5)
    else:
        assert (report.verdict, blamed(report)) == ("fail", [("kernel", ["second"])])


def test_a_generated_divisor_of_zero_rejects_no_edit(tmp_path):
    proto = parse(f"(int64[n] x, int64[n] k) => (int64[n] y) {{ {FUSION} }}", one=np.array(1))
    report = fixed(*write_case(tmp_path, proto, **(feeds := {"x": np.int64([2, 3, 1]), "k": INTEGERS["k"]})))
    assert (report.verdict, deployed(tmp_path / "out.onnx", **feeds).tolist()) == ("pass", [0, 0, 11])
