"""The CI examples and the guides, taken from their pages and run as they stand."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from junitparser import JUnitXml
from onnxruntime.quantization import quantize_dynamic
from standardwebhooks import Webhook

from tests.support.command import DIRECT
from tests.support.models import CNTK, FAULTY_SUM, FAULTY_SUM_INPUT, ROOT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import NODEWISE, SECRET


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


GITLAB_STEP = yaml.safe_load(blocks((ROOT / "docs/ci.md").read_text(), "yaml")[1])["nodewise"]["script"][-1]
GUIDES = {part.partition("\n")[0]: part for part in (ROOT / "docs/guides.md").read_text().split("\n## ")[1:]}


def shell(script, folder, **variables):
    commands = f'nodewise() {{ {shlex.join(NODEWISE)} "$@"; }}; python() {{ {shlex.quote(sys.executable)} "$@"; }}'
    environment = os.environ | DIRECT | variables
    return subprocess.run(
        ["bash", "-ec", f"{commands}\n{script}"], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_a_build_goes_red_on_the_server_is_announced_and_goes_green_with_a_baseline(service, receiver, tmp_path):
    write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    variables = {"NODEWISE_SERVER_URL": service.url, "CI_COMMIT_SHA": "red"}
    red = shell(f"{GITLAB_STEP} --webhook-url {receiver.url} --json old.json", tmp_path, **variables)
    assert (red.returncode, JUnitXml.fromfile(str(tmp_path / "junit.xml")).failures) == (1, 2), red.stderr
    job = Webhook(SECRET).verify(*receiver.next())["data"]
    assert (job["label"], job["verdict"], job["page_url"] in red.stdout) == ("red", "fail", True)
    green = shell(f"{GITLAB_STEP} --baseline old.json --markdown report.md", tmp_path, **variables)
    assert (green.returncode, "known (kernel)" in (tmp_path / "report.md").read_text()) == (0, True)


@pytest.fixture
def users_files(tmp_path):
    originals = {"model.onnx": TINY, "inputs.npz": TINY_INPUTS, "trained.model": CNTK / "convnet/model.cntk"}
    originals |= {"features.npz": CNTK / "convnet/inputs.npz", "recorded.npz": CNTK / "convnet/expected.npz"}
    for name, path in originals.items():
        shutil.copy(path, tmp_path / name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "simplified.onnx")
    session = onnxruntime.InferenceSession(TINY, options, ["CPUExecutionProvider"])
    np.savez(tmp_path / "expected.npz", probabilities=session.run(None, dict(np.load(TINY_INPUTS)))[0])
    quantize_dynamic(onnx.load(TINY), tmp_path / "model.int8.onnx", reduce_range=True)  # 7 bits cannot saturate.
    return tmp_path


@pytest.mark.parametrize("title", GUIDES)
def test_every_command_of_a_guide_passes_on_healthy_models(users_files, title):
    # Nothing is downloaded, so the candidate runtime is the installed one.
    script = re.sub(r"(?m)^.*pip install .*", "", "".join(blocks(GUIDES[title], "sh")))
    done = shell(
        re.sub(r"--runtime-python \w+", f"--runtime-python {shlex.quote(sys.executable)}", script), users_files
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"(?m)^PASS \S+: ", done.stdout)) == script.count("nodewise check") > 0
