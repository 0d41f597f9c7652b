"""Every Python example in the manual runs, given the names that its page leaves to the reader."""

import importlib.resources
import json
import re
import subprocess
from datetime import UTC, datetime

import numpy as np
import pytest
import requests
import torch

import nodewise
from nodewise.engine.ops.onnx import activations
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, ROOT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import PATIENCE_SECONDS, SECRET, need_program

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = {"README.md", "python.md", "gradients.md", "fix.md", "service.md", "clients.md", "architecture.md"}


def examples_in(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def run(page, swapping=("", ""), **names):
        for block in examples_in(ROOT / page):
            exec(block.replace(*swapping), names)
        return names

    return run


def test_no_page_with_an_example_is_left_out():
    assert {path.name for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) if examples_in(path)} == PAGES


def test_the_readme(run):
    assert run("README.md")["report"].verdict == "pass"


def test_the_api(run):
    names = run("docs/python.md")
    names["test_the_export"]()
    assert names["report"].verdict == "fail"


def test_gradients(run):
    module, inputs = torch.nn.Linear(3, 4).eval(), (torch.randn(2, 3),)
    torch.onnx.export(module, inputs, "linear.onnx", dynamo=False)
    report = run("docs/gradients.md", nodewise=nodewise, exported="linear.onnx", inputs=inputs, module=module)["report"]
    assert (report.verdict, len(report.gradients)) == ("pass", 3)


def test_a_repair(run, tmp_path):
    write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)[0].rename("model.onnx")
    assert run("docs/fix.md", nodewise=nodewise, x=FAULTY_SUM_INPUT)["report"].repair.edits


def test_the_hooks(run, service, receiver):
    service.submit(webhook_url=receiver.url)
    body, headers = receiver.next()
    receiver.offer("/batch.npz", TINY_INPUTS)
    artifacts = receiver.offer("/net.onnx", TINY).removesuffix("/net.onnx")
    given = {"secret": SECRET, "body": body, "headers": headers, "artifacts": artifacts, "service": service.url}
    job = run("docs/service.md", json=json, datetime=datetime, UTC=UTC, requests=requests, **given)["job"]
    assert service.job(job["id"], wait=PATIENCE_SECONDS)["verdict"] == "pass"


def test_a_generated_client(run, service, tmp_path, monkeypatch, capsys):
    generator = importlib.resources.files("openapi_generator_cli") / "openapi-generator.jar"
    (tmp_path / "openapi.json").write_bytes(service.get("/openapi.json").content)
    java = need_program("java"), "-XX:TieredStopAtLevel=1", "-jar", generator
    subprocess.run([*java, "generate", "-i", "openapi.json", "-g", "python", "-o", "client"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "client")
    (tmp_path / "model.onnx").symlink_to(TINY)
    (tmp_path / "inputs.npz").symlink_to(TINY_INPUTS)
    run("docs/clients.md", ("http://127.0.0.1:8000", service.url), token=None)
    assert capsys.readouterr().out.splitlines()[-1] == "pass"


def test_an_operator(run):
    unregistered = vars(activations) | {"op": lambda name: lambda function: function}
    assert run("docs/architecture.md", **unregistered)["leaky_relu"](np, np.array([-1.0, 2])).value.tolist() == [
        -0.01,
        2,
    ]
