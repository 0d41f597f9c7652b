"""A broken installation is never the model's fault."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.check import check
from nodewise.engine.deployment import Deployment
from nodewise.engine.doctor import examination
from nodewise.engine.doctor.exercises import Exercises
from nodewise.engine.errors import InputError
from nodewise.engine.request import Options, Request, Source
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.onnxruntime.session import CUDA_PROVIDER, crashes
from nodewise.engine.runtimes.protocol import Crash
from nodewise.workers import child_main
from nodewise.workers.task import Task
from tests.support.devices import has_gpu
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import TINY, TINY_INPUTS, blamed, noise, parse, report_on, write_case

TINY_REQUEST = Request(Source.local(TINY), (Source.local(TINY_INPUTS),))
NO_CUDNN = "Non-zero status code returned while running Conv node. Status Message: Failed to load libcudnn.so.9"
NO_CODE = "CUDA error cudaErrorNoKernelImageForDevice: no kernel image is available for execution on the device"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(examination, "_passed", set())


def refusing(message, refuses):
    def rewrite(model, deployment):
        if any(map(refuses, model.graph.node)):
            raise Crash(message)

    return rewrite


@pytest.mark.parametrize("way", ["rewrite_as_written", "rewrite_as_deployed"])
@pytest.mark.parametrize(
    ("message", "refuses"), [(NO_CUDNN, lambda node: node.op_type == "Conv"), (NO_CODE, lambda node: True)]
)
def test_a_crash_that_known_good_models_share_gives_no_verdict(way, message, refuses):
    report = report_on(TINY, TINY_INPUTS, runtime=FaultyRuntime(**{way: refusing(message, refuses)}))
    assert (report.verdict, blamed(report)) == ("incomplete", [])
    assert "cannot run even a known-good model" in report.summary
    assert message in report.summary
    assert "as deployed" not in report.summary


def test_a_session_config_that_no_model_survives_is_a_wrong_option():
    deployment = Deployment(session_config={"session.qdq_matmulnbits_accuracy_level": "high"})
    with pytest.raises(InputError, match="qdq_matmulnbits_accuracy_level") as raised:
        check(replace(TINY_REQUEST, options=Options(deployment=deployment)))
    assert raised.value.code == "wrong_options"


def test_the_same_words_from_one_node_alone_are_its_crash():
    runtime = FaultyRuntime(rewrite_as_written=refusing(NO_CUDNN, lambda node: node.name == "pool"))
    assert blamed(report_on(TINY, TINY_INPUTS, runtime=runtime)) == [("crash", ["pool"])]


def test_a_full_gpu_is_no_crash():
    with pytest.raises(MemoryError), crashes(CUDA_PROVIDER):
        raise RuntimeError("CUBLAS failure 3: the resource allocation failed ; GPU=0")


def test_a_locale_that_the_machine_lacks_gives_no_verdict(tmp_path):
    text = '(string[1] x) => (string[1] y) { y = StringNormalizer <case_change_action = "UPPER", locale = "xx"> (x) }'
    report = report_on(*write_case(tmp_path, parse(text), x=np.array(["a"])))
    assert (report.verdict, "known-good StringNormalizer" in report.summary) == ("incomplete", True)


def test_a_family_that_fails_the_quick_part_leaves_only_its_models_unchecked(tmp_path):
    def with_wrong_pooling(model, deployment):
        for node in (node for node in model.graph.node if node.op_type == "MaxPool"):
            node.op_type = "AveragePool"

    runtime = FaultyRuntime(rewrite_as_written=with_wrong_pooling)
    distrusted = examination.quick_part(CPU, runtime)
    report = check(TINY_REQUEST, device=CPU, runtime=runtime, distrusted=distrusted).report
    assert (report.verdict, report.findings, "pooling" in report.nodes[0].reason) == ("incomplete", [], True)
    model, inputs = write_case(tmp_path, parse("(float[4] x) => (float[4] y) { y = Relu (x) }"), x=noise(4))
    other = Request(Source.local(model), (Source.local(inputs),))
    assert check(other, device=CPU, runtime=runtime, distrusted=distrusted).report.verdict == "pass"
    assert not (tmp_path / "cache").exists()


def test_a_pass_is_remembered_for_that_device_alone(monkeypatch):
    assert examination.quick_part(CPU, OnnxRuntime()) == []
    monkeypatch.setattr(examination, "_passed", set())
    broken = FaultyRuntime(rewrite_as_written=refusing(NO_CODE, lambda node: True))
    assert examination.quick_part(CPU, broken) == []
    assert NO_CODE in examination.quick_part(replace(CPU, description="another GPU"), broken)[0].reason


def test_the_doctor_tells_cupy_from_a_wrong_engine(cupy_device, monkeypatch):
    exercises = Exercises(cupy_device, OnnxRuntime())
    assert exercises.engines_agree().status == "ok"
    monkeypatch.setattr(cupy_device.xp, "tanh", cupy_device.xp.sin, raising=False)
    assert "elementwise arithmetic otherwise" in exercises.engines_agree().detail


@pytest.mark.skipif(has_gpu(), reason="a GPU")
def test_a_provider_that_does_not_load_beside_cupy_is_said_or_refused(monkeypatch):
    monkeypatch.setattr(examination, "choose_device", lambda choice: replace(CPU, buffers="cuda"))
    device, _ = examination.examined_device("auto")
    report = report_on(TINY, TINY_INPUTS, device=device, provider_options={"use_tf32": "0"})
    said = " ".join(limit.message for limit in report.coverage if limit.kind == "fallback")
    assert (report.verdict, "cannot load its CUDA provider" in said, "use_tf32" in said) == ("pass", True, True)
    with pytest.raises(InputError, match="cannot load its CUDA provider"):
        examination.examined_device("cuda")


def test_a_gpu_is_given_back_after_a_task_that_failed(monkeypatch):
    reclaimed = []
    gpu = replace(CPU, buffers="cuda", reclaim=lambda: reclaimed.append(True))
    monkeypatch.setattr(examination, "examined_device", lambda choice: (gpu, []))
    with pytest.raises(InputError):
        child_main._carry_out(Task(Request(Source.local(TINY_INPUTS), ())), lambda kind, content: None)
    assert reclaimed


def test_cupy_loads_for_a_user_with_no_home():
    pytest.importorskip("cupy")
    code = "from nodewise.engine.arrays import gpu; gpu._without_a_home(); import cupy.cuda.compiler"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HOME": "/dev/null"}, check=True)
