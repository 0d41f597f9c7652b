"""Element types, containers, operators on the host, and the kinds of latitude."""

import ml_dtypes
import numpy as np
import pytest

from nodewise.engine.arrays.device import on_host
from nodewise.engine.compare.comparison import compare
from nodewise.engine.compare.judgement import judge
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.narrow import round_to, wrap_to
from nodewise.engine.ops.registry import OPERATORS, Latitude, Result, op

SMALL_FLOATS = [
    "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn",
]  # fmt: skip


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_rounding_agrees_with_ml_dtypes_on_every_float16(device, name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32) * np.float32(1.5)
    with np.errstate(all="ignore"):
        want = x.astype(name).astype(np.float64)
        got = on_host(round_to(device.xp, device.xp.asarray(x), np.dtype(name), saturate=False))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_narrow_integers_wrap_and_keep_their_type_when_moved(device, name):
    x = np.arange(-300, 300).reshape(2, -1)
    wrapped = Tensor(wrap_to(device.xp, device.xp.asarray(x), np.dtype(name)), np.dtype(name))
    (moved,) = evaluate(device, Node("n", "Transpose", ("x",), ("y",), opset=21), [wrapped])
    assert moved.dtype == getattr(ml_dtypes, name)
    np.testing.assert_array_equal(on_host(moved.value), x.T.astype(name).astype(int))


@pytest.mark.parametrize(
    ("value", "changed"),
    [
        (np.array(["a", "b"], object), np.array(["a", "c"], object)),
        ([np.ones(2), np.ones(1)], [np.ones(1), np.ones(2)]),
        ([np.ones(2), np.ones(1)], [np.ones(2), np.zeros(1)]),
        ([{"a": 0.5, "b": 0.25}], [{"b": 0.5, "a": 0.25}]),
        ([{1: 0.5}], [{2: 0.5}]),
        (None, []),
    ],
)
def test_strings_and_containers_cross_to_the_device_and_are_compared(device, value, changed):
    tensor = device.upload(value)
    np.testing.assert_equal(device.download(tensor), value)
    assert not compare(device.xp, tensor.data, device.upload(value).data).failed
    assert compare(device.xp, tensor.data, device.upload(changed).data).failed


@pytest.fixture
def judge_with(device):
    """Judges an answer for a host operator that gives [1, 2] with this latitude."""

    def judged(answer, **latitude):
        @op("Pair", domain="test", host=True)
        def pair(xp, x):
            return Result(np.sort(x), lambda p: p.unit * x, latitude=lambda: Latitude(x > 1, "Open.", **latitude))

        node = Node("n", "Pair", ("x",), ("y",), domain="test")
        results = evaluate(device, node, [device.upload(np.float32([1, 2]))])
        return judge(device, node, [device.upload(np.float32(answer))], results).status

    yield judged
    del OPERATORS["test", "Pair"]


@pytest.mark.parametrize(("answer", "status"), [([1, 2], "ok"), ([1, 3], "ok"), ([1, 4], "wrong"), ([3, 2], "wrong")])
def test_a_quiet_latitude_allows_its_other_answer_and_no_third(judge_with, answer, status):
    assert judge_with(answer, other=np.array([3.0, 3.0]), quiet=True) == status


@pytest.mark.parametrize(("answer", "status"), [([2, 1], "ambiguous"), ([2, 2], "wrong"), ([2, 1, 1], "wrong")])
def test_a_latitude_can_accept_an_order_as_a_whole(judge_with, answer, status):
    assert judge_with(answer, accept=lambda got: np.array([2.0, 1.0] if got[0][0] > 1.5 else [1.0, 2.0])) == status
