"""From `expose`, through a runtime that nodewise cannot run, to a verdict."""

import json
import os

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.command import nodewise
from tests.support.models import TINY, TINY_INPUTS
from tests.support.service import need_program
from tests.support.traces import NODE_PACKAGES, from_the_web


@pytest.fixture(scope="module")
def web_trace(tmp_path_factory):
    need_program("node")
    if not NODE_PACKAGES.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("onnxruntime-web is not installed")
    folder = tmp_path_factory.mktemp("web")
    assert "with 5 inner tensors" in nodewise("expose", TINY, folder / "exposed.onnx").stdout
    onnx.checker.check_model(folder / "exposed.onnx", full_check=True)
    (folder / "inputs.json").write_text(json.dumps({name: x.tolist() for name, x in np.load(TINY_INPUTS).items()}))
    return from_the_web(folder / "exposed.onnx", folder / "inputs.json", folder / "web.safetensors")


def test_a_trace_from_onnxruntime_web_passes(web_trace):
    done = nodewise("check", TINY, TINY_INPUTS, "--trace", web_trace)
    assert (done.returncode, "All 6 nodes are right in the trace." in done.stdout) == (0, True)


def test_an_uploaded_trace_is_judged_with_its_precision(web_trace, service, tmp_path):
    tensors = load_file(web_trace)
    save_file(tensors | {"probabilities": tensors["probabilities"] * np.float32(1.0005)}, trace := tmp_path / "t.st")
    exact, narrow = (
        service.submit(trace=trace, options=options).json() for options in ("", '{"precision": "float16"}')
    )
    assert (exact["verdict"], narrow["verdict"]) == ("fail", "pass")
    assert exact["summary"].startswith("The runtime behind t.st computes ")


def test_a_job_cannot_name_an_interpreter_or_a_providers_file(service):
    for options in ({"runtime_python": "/bin/sh"}, {"provider": "qnn", "provider_option": {"backend_path": "/x.so"}}):
        assert service.submit(options=json.dumps(options)).status_code == 422


def test_a_job_runs_on_openvino_if_a_worker_has_it(service):
    job = service.submit(options='{"runtime": "openvino", "runtime_version": "2026"}').json()
    assert (job["verdict"], service.get(job["report_url"]).json()["environment"]["provider"]) == ("pass", "CPU")
    refused = service.submit(options='{"runtime": "openvino", "runtime_version": "2020"}')
    assert (refused.status_code, "The runtime openvino 2020 was asked for" in refused.text) == (422, True)
