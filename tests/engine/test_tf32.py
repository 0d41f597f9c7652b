"""The deployed check under CUDA's habits, which a stand-in imitates on the CPU provider."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.deployed import run
from nodewise.engine.runtimes.onnxruntime import session
from nodewise.engine.runtimes.onnxruntime.io_binding import run_session
from tests.support.models import blamed, noise, parse, report_on, write_case

CUDA = replace(CPU, provider="CUDAExecutionProvider")
LAYERS = " ".join(
    f"m{i} = MatMul (t{i}, w)  a{i} = Add (m{i}, b)  r{i} = Relu (a{i})  t{i + 1} = LayerNormalization (r{i}, b)"
    for i in range(6)
)


@pytest.fixture
def case(tmp_path):
    proto = parse(f"(float[8, 24] t0) => (float[8, 24] t6) {{ {LAYERS} }}", w=noise(24, 24) / 5, b=1 + noise(24) / 5)
    return write_case(tmp_path, proto, t0=noise(8, 24))


def imitate(monkeypatch, error=2.0**-11, repeatable=True, heeds_the_option=True):
    """With TF32 on, a session's products see each weight off by up to that part of it."""
    open_session, seeds = session._open, itertools.count()

    def opened(proto, options, device, provider_options, disabled=()):
        exact = open_session(proto, options, CPU, {}, disabled)
        deployed = bool(options.optimized_model_filepath)
        if provider_options.get("use_tf32") == "0" and (heeds_the_option or not deployed):
            return exact
        options.optimized_model_filepath, rounded = "", copy.deepcopy(proto)
        for tensor in (tensor for tensor in rounded.graph.initializer if len(tensor.dims) == 2):
            random = np.random.default_rng(0 if repeatable else next(seeds))
            weight = numpy_helper.to_array(tensor) * (
                1 + random.uniform(-1, 1, tensor.dims) * (error if deployed else 2.0**-11)
            )
            tensor.CopyFrom(numpy_helper.from_array(weight.astype("float32"), tensor.name))
        return open_session(rounded, options, CPU, {}, disabled)

    monkeypatch.setattr(session, "_open", opened)
    monkeypatch.setattr("nodewise.engine.checks.deployed.findings.MAX_CURES", 0)


@pytest.mark.parametrize("repeatable", [True, False])
def test_tf32_raises_no_false_alarm_even_if_two_runs_differ(case, monkeypatch, repeatable):
    imitate(monkeypatch, repeatable=repeatable)
    report = report_on(*case, device=CUDA)
    assert (report.verdict, report.findings, report.remarks) == ("pass", [], [])
    assert report.outputs[0].drift.snr_db > 110  # The trace was in true float32.


def test_an_error_far_beyond_tf32_is_a_fault(case, monkeypatch):
    imitate(monkeypatch, error=0.1)
    assert [kind for kind, _ in blamed(report_on(*case, device=CUDA))] == ["optimizer"]


@pytest.mark.parametrize(("heeded", "verdict"), [(True, "pass"), (False, "fail")])
def test_with_tf32_turned_off_the_bounds_are_those_of_float32(case, monkeypatch, heeded, verdict):
    imitate(monkeypatch, heeds_the_option=heeded)
    assert report_on(*case, device=CUDA, provider_options={"use_tf32": "0"}).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(1e-7, "pass"), (1e-3, "fail")])
def test_outputs_that_differ_from_the_trace_are_judged_though_no_node_was_changed(
    tmp_path, monkeypatch, error, verdict
):
    imitate(monkeypatch)
    monkeypatch.setattr(run, "run_session", lambda *given: {"y": run_session(*given)["y"] * np.float32(1 + error)})
    proto = parse("(float[50] x) => (float[50] y) { a = Sin (x)  b = Exp (a)  y = Sqrt (b) }")
    report = report_on(*write_case(tmp_path, proto, x=noise(50)), device=CUDA)
    assert (report.verdict, report.remarks) == (verdict, [])
