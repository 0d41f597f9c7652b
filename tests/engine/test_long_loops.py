"""Loops that never end, and loops that build a sequence."""

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import Endless
from nodewise.engine.formats import onnx_loops
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ops.onnx import control
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from tests.support.models import model_of, parse, report_on, write_case

HUGE = 2**63 - 1
COUNT = """[spin] y = Loop (TRIPS, yes, x) <body = each (int64 i, bool on, float v) => (bool more, float w) {
    one = Constant <value = float {1}> ()  w = Add (v, one)  more = Less (w, end)
}>"""
SIGNATURE = "(float x, float end, int64 n, bool yes) => (float y)"
PLACES = {
    "no trip count": "{" + COUNT.replace("TRIPS", '""') + "}",
    "a huge trip count": f"{{ {COUNT.replace('TRIPS', 'n')} }}",
    "in a branch": f"""{{ z = Neg (x)  y = If (yes) <else_branch = no () => (float u) {{ u = Neg (z) }},
        then_branch = so () => (float t) {{ {COUNT.replace("TRIPS", "n").replace("] y", "] t")} }}> }}""",
    "in a function": f"""{{ y = local.Count (x, end, yes) }}
        <domain: "local", opset_import: ["" : 18]> Count (x, end, yes) => (y) {{ {COUNT.replace("TRIPS", '""')} }}""",
}


def sample(x=0, end=np.inf, n=HUGE):
    return {"x": np.array(x, np.float32), "end": np.array(end, np.float32), "n": np.array(n), "yes": np.array(True)}


def counting(place="a huge trip count"):
    proto = parse(f"{SIGNATURE} {PLACES[place]}")
    proto.opset_import.add(domain="local", version=1)
    return proto


@pytest.fixture
def low_limit(monkeypatch):
    for module in (control, onnx_loops):
        monkeypatch.setattr(module, "MOST_ITERATIONS", 20)


@pytest.mark.parametrize("place", PLACES)
def test_a_loop_that_never_ends_in_onnxruntime_is_refused_by_name(tmp_path, low_limit, place):
    """At 2**24, adding 1 changes no float32. The engine's float64 run ends."""
    with pytest.raises(Endless, match=r'Loop "\w*spin" has not ended within the limit of 100,000') as refusal:
        report_on(*write_case(tmp_path, counting(place), **sample(2**24, 2**24 + 2)))
    assert refusal.value.code == "over_limit"


def test_the_limit_spares_a_loop_that_just_ends_and_one_with_a_trip_count(low_limit):
    session = OnnxRuntime().open_as_deployed(counting(), Deployment())
    assert session.run(sample(end=20))["y"] == 20
    assert session.run(sample(n=21))["y"] == 21
    with pytest.raises(Endless):
        session.run(sample(end=21))


def test_the_engine_has_the_same_limit(low_limit):
    model = model_of(counting("in a branch"))
    assert run_model(model, sample(end=20), CPU)["y"] == 20
    assert run_model(model, sample(n=21), CPU)["y"] == 21
    with pytest.raises(Endless, match=r'"spin" \(Loop\): It has not ended'):
        run_model(model, sample(end=21), CPU)


def test_a_condition_that_cannot_change_is_refused_at_once():
    def run(condition):
        text = f"{SIGNATURE} {PLACES['no trip count']}".replace("Less (w, end)", condition)
        return run_model(model_of(parse(text)), sample(), CPU)["y"]

    assert run("Not (on)") == 1
    assert run("Less (v, one)") == 2
    for condition in ("Identity (on)", "Less (x, end)"):
        with pytest.raises(Endless, match="its condition stays true"):
            run(condition)


@pytest.mark.parametrize(
    ("step", "items", "longest"),
    [
        ("t = SequenceInsert (s, i)", [7, 8, 0, 1, 2, 3], 1),
        ("a = SequenceInsert (s, i)  b = SequenceInsert (a, n)  t = Identity (b)", [7, 8, 0, 4, 1, 4, 2, 4, 3, 4], 2),
        ("t = SequenceInsert (s, i, zero)", [3, 2, 1, 0, 7, 8], 5),
        ("k = SequenceLength (s)  t = SequenceInsert (s, k)", [7, 8, 2, 3, 4, 5], 5),
        ("k = SequenceAt (s, zero)  t = SequenceInsert (s, k)", [7, 8, 7, 7, 7, 7], 5),
        ("t = SequenceInsert (start, i)  unused = SequenceInsert (s, i)", [7, 8, 3], 3),
    ],
)
def test_a_body_that_only_appends_is_not_given_the_whole_sequence(tmp_path, step, items, longest):
    proto = parse(
        f"""(int64 n, int64 zero, int64[2] x) => (int64[m] y) {{
            start = SplitToSequence <keepdims = 0> (x)
            end = Loop (n, "", start) <body = each (int64 i, bool on, seq(int64) s) => (bool more, seq(int64) t) {{
                more = Identity (on)  {step}
            }}>
            y = ConcatFromSequence <axis = 0, new_axis = 1> (end)
        }}"""
    )
    given = {"n": np.array(4), "zero": np.array(0), "x": np.array([7, 8])}
    model, lengths = model_of(proto), []
    assert run_model(model, given, CPU)["y"].tolist() == items
    assert report_on(*write_case(tmp_path, proto, **given)).verdict == "pass"

    def watch(node, inputs):
        if node.op == "SequenceInsert":
            lengths.append(len(inputs[0].data.items))
        return inputs

    loop, values = model.graph.nodes[1], given | {"start": list(given["x"])}
    evaluate(CPU, loop, [CPU.upload(values[name]) if name else None for name in loop.inputs], intercept=watch)
    assert max(lengths) == longest


def test_generated_values_that_keep_a_loop_going_give_way_to_others(tmp_path, low_limit):
    model = parse("""(float[64] x) => (float[64] y) { yes = Constant <value = bool {1}> ()
        y = Loop ("", yes, x) <body = each (int64 i, bool on, float[64] v) => (bool more, float[64] w) {
            w = Identity (v)  least = ReduceMin <keepdims = 0> (w)  zero = Constant <value = float {0}> ()
            more = Less (least, zero) }> }""")
    assert report_on(write_case(tmp_path, model)[0]).verdict == "pass"
