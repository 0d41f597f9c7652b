"""What the report says of each node for its panel: tensors, attributes, and how a wrong node's error is spread."""

import json
from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.compare.profile import MAP_SIDE, profile_of
from nodewise.engine.report.schema import UNBOUNDED, Bin, TensorReport
from tests.support.models import (
    FAULTY_SUM,
    FAULTY_SUM_INPUT,
    TINY,
    TINY_INPUTS,
    model_of,
    noise,
    parse,
    report_on,
    write_case,
)
from tests.support.planting import trace_of


def spoilt_profile(text, device, spoil, output="y", **inputs):
    model = model_of(parse(text))
    trace, node = trace_of(model, inputs, device), model.graph.nodes[-1]
    trace = replace(trace, arrays={**trace.arrays, output: spoil(trace.arrays[output].copy())})
    judgement = check_node(node, trace)
    assert judgement.status == "wrong"
    return profile_of(node, trace, judgement)


def adding(place, amount):
    def spoil(values):
        values[place] += amount
        return values

    return spoil


def test_a_healthy_node_has_its_tensors_and_attributes_and_no_profile():
    conv = report_on(TINY, TINY_INPUTS).nodes[0]
    assert conv.inputs[:2] == [
        TensorReport("image", "float32[2, 3, 16, 16]"),
        TensorReport("filters", "float32[8, 3, 3, 3]"),
    ]
    assert conv.outputs == [TensorReport("convolved", "float32[2, 8, 16, 16]")]
    assert (conv.attributes, conv.profile) == ({"pads": "[1, 1, 1, 1]"}, None)


def test_a_fault_in_the_last_column_of_one_channel_shows_on_both_maps(device):
    text = "(float[1, 3, 5, 100] x) => (float[1, 3, 5, 100] y) { y = Exp (x) }"
    profile = spoilt_profile(text, device, adding(np.s_[:, 1, :, -1], 0.5), x=noise(1, 3, 5, 100))
    image, channels = profile.maps
    assert (image.axes, image.steps, channels.axes, channels.cells) == ([2, 3], [1, 4], [1], [[0, 0.5, 0]])
    assert image.cells == [[0] * 24 + [0.5]] * 5
    assert [(element.at[1], element.at[3]) for element in profile.worst] == [(1, 99)] * 5
    assert all(0 < element.bound < 1e-4 for element in profile.worst)
    assert profile.histogram[-1] == Bin(1.0, 0, 5)
    assert sum(each.within for each in profile.histogram) == 1495


def test_a_profile_stays_small_and_finite_for_a_large_tensor_of_nan(device):
    text = "(float[N, M] x) => (float[N, M] y) { y = Exp (x) }"
    profile = spoilt_profile(text, device, adding(..., np.nan), x=noise(333, 501))
    assert max(np.shape(profile.maps[0].cells)) <= MAP_SIDE
    assert profile.histogram == [Bin(UNBOUNDED, 0, 333 * 501)]
    assert profile.worst[0].got == "nan"
    assert len(json.dumps(profile, default=vars, allow_nan=False)) < 12_000


def test_the_profile_is_of_the_output_that_is_wrong(device):
    text = "(float[4] x) => (float[2] y, float[2] z) { y, z = Split <num_outputs = 2> (x) }"
    profile = spoilt_profile(text, device, adding(1, 2.0), "z", x=np.arange(4, dtype="float32"))
    assert (profile.tensor, profile.worst[0].got, profile.worst[0].right) == ("z", "5", "3")


def test_a_scalar_has_no_map(device):
    text = "(float x) => (float y) { y = Exp (x) }"
    profile = spoilt_profile(text, device, adding(..., 1.0), x=np.zeros((), "float32"))
    assert (profile.maps, profile.worst[0].at, profile.worst[0].error) == ([], [], pytest.approx(1))


def test_a_wrong_shape_has_no_profile(device):
    assert spoilt_profile("(float[4] x) => (float[4] y) { y = Exp (x) }", device, lambda y: y[:3], x=noise(4)) is None


def test_large_integers_keep_every_digit(tmp_path):
    report = report_on(*write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT))
    (worst,) = json.loads(report.to_json())["nodes"][2]["profile"]["worst"]
    assert (worst["right"], worst["error"], worst["bound"]) == (str(-(2**60) - 9), 9, 0)
