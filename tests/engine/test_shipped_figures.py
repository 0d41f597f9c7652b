"""The report's figures for the model that the user ships, and the cure as data."""

import numpy as np
import pytest
from pydantic import TypeAdapter

from nodewise.engine.check import check
from nodewise.engine.request import Request, Source
from nodewise.service.digest import output_lines
from nodewise.workers.options import JobOptions
from tests.support.models import FAULTY_FUSION, FAULTY_FUSION_INPUT, noise, parse, report_on, write_case
from tests.support.pairs import report_on_pair


def decibels(got, right):
    return 10 * np.log10(np.square(right).sum() / np.square(got - right).sum())


def test_an_optimiser_fault_shows_in_the_output_with_both_sides_and_a_cure_that_works(tmp_path):
    model, inputs = write_case(tmp_path, parse(FAULTY_FUSION), x=FAULTY_FUSION_INPUT)
    report = report_on(model, inputs, disabled_optimizers=("GeluFusionL1",))
    ((output,), (finding,)) = report.outputs, report.findings
    assert (output.deployed.max_abs, output.drift.max_abs) == (10, 0)
    assert output_lines(report) == ["y: as deployed against float64, -20.6 dB; as written against float64, identical"]
    difference = finding.places[0].difference
    assert [[step.op for step in side] for side in (difference.original, difference.derived)] == [
        ["Div", "Mul"],
        ["Div"],
    ]
    assert difference.maps[0].cells == [[0, 4, 10]]
    assert finding.cure == {"disable_optimizer": ["GeluFusionL1", "DivMulFusion"]}
    cured = TypeAdapter(JobOptions).validate_python(finding.cure).for_engine()
    assert check(Request(Source.local(model), (Source.local(inputs),), options=cured)).report.verdict == "pass"


def test_every_regions_loss_and_the_distance_along_the_graph_are_what_numpy_gives(tmp_path):
    x, steps = noise(16, 32), [0.03, 0.008, 0.01, 0.012, 0.014, 0.016, 0.018]
    plain = " ".join(f"[f{n}] t{n + 1} = Sin (t{n})" for n in range(7))
    coarse = " ".join(
        f"[f{n}] u{n} = Sin (t{n}) q{n} = QuantizeLinear (u{n}, s{n}, zero) "
        f"t{n + 1} = DequantizeLinear (q{n}, s{n}, zero)"
        for n in range(7)
    )
    head, scales = "(float[16, 32] t0) => (float[16, 32] t7)", {f"s{n}": np.float32(s) for n, s in enumerate(steps)}
    derived = parse(f"{head} {{ {coarse} }}", zero=np.int8(0), **scales)
    report = report_on_pair(tmp_path, parse(f"{head} {{ {plain} }}"), derived, t0=x)
    got, right, own, so_far = x.astype(float), x.astype(float), {}, {}
    for n, step in enumerate(steps):
        exact, right = np.sin(got), np.sin(right)
        got = np.round(exact / step) * step
        own[f"t{n + 1}"], so_far[f"t{n + 1}"] = decibels(got, exact), decibels(got, right)
    assert {loss.tensor: loss.snr_db for loss in report.losses} == pytest.approx(own, abs=0.1)
    assert {node.name: node.against.snr_db for node in report.nodes if node.name in so_far} == pytest.approx(
        so_far, abs=0.1
    )
