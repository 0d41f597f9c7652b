"""The deployed check under CUDA's habits, which a stand-in imitates on the CPU provider."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.onnxruntime.session import CUDA_PROVIDER
from tests.support.faulty_runtime import FaultyRuntime, delivering
from tests.support.models import blamed, noise, parse, report_on, write_case

WEIGHT = noise(24, 24) / 5
LAYERS = " ".join(
    f"m{i} = MatMul (t{i}, w)  a{i} = Add (m{i}, b)  r{i} = Relu (a{i})  t{i + 1} = LayerNormalization (r{i}, b)"
    for i in range(6)
)


@pytest.fixture
def case(tmp_path):
    proto = parse(f"(float[8, 24] t0, float[24, 24] w) => (float[8, 24] t6) {{ {LAYERS} }}", b=1 + noise(24) / 5)
    return write_case(tmp_path, proto, t0=noise(8, 24), w=WEIGHT)


def like_cuda(error=2.0**-11, repeatable=True, heeds_the_option=True):
    """With TF32 on, the products of the optimised graph see each weight off by up to that part of it."""
    seeds = itertools.count()

    def rounded(session, feeds, device):
        random = np.random.default_rng(0 if repeatable else next(seeds))
        return session.run(feeds | {"w": WEIGHT * np.float32(1 + random.uniform(-error, error, WEIGHT.shape))})

    class Imitation(FaultyRuntime):
        def open_as_written(self, model, deployment=None):
            return self._for(deployment).open_as_written(model, deployment)

        def open_as_deployed(self, model, deployment, saving=None):
            return self._for(deployment).open_as_deployed(model, deployment, saving)

        def _for(self, deployment):
            exact = deployment is None or (heeds_the_option and deployment.provider_options.get("use_tf32") == "0")
            runs = {} if exact else {"run_as_written": rounded, "run_as_deployed": rounded}
            return FaultyRuntime(claims=CUDA_PROVIDER, **runs)

    return Imitation(admits=OnnxRuntime(CUDA_PROVIDER).arithmetic)


@pytest.mark.parametrize("repeatable", [True, False])
def test_tf32_raises_no_false_alarm_even_if_two_runs_differ(case, repeatable):
    report = report_on(*case, runtime=like_cuda(repeatable=repeatable))
    assert (report.verdict, report.findings, report.remarks) == ("pass", [], [])
    assert report.outputs[0].drift.snr_db > 110  # The trace was in true float32.


def test_an_error_far_beyond_tf32_is_a_fault(case):
    assert {kind for kind, _ in blamed(report_on(*case, runtime=like_cuda(error=0.1)))} == {"optimizer"}


@pytest.mark.parametrize(("heeded", "verdict"), [(True, "pass"), (False, "fail")])
def test_with_tf32_turned_off_the_bounds_are_those_of_float32(case, heeded, verdict):
    runtime = like_cuda(heeds_the_option=heeded)
    assert report_on(*case, runtime=runtime, provider_options={"use_tf32": "0"}).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(1e-7, "pass"), (1e-3, "fail")])
def test_outputs_that_differ_from_the_trace_are_judged_though_no_node_was_changed(tmp_path, error, verdict):
    runtime = replace(delivering(lambda y: y * np.float32(1 + error)), admits=OnnxRuntime(CUDA_PROVIDER).arithmetic)
    proto = parse("(float[50] x) => (float[50] y) { a = Sin (x)  b = Exp (a)  y = Sqrt (b) }")
    report = report_on(*write_case(tmp_path, proto, x=noise(50)), runtime=runtime)
    assert (report.verdict, report.remarks) == (verdict, [])
