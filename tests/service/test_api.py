"""The Python API, as a program uses it."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import torch

import nodewise
from nodewise.service.api import children
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, parse
from tests.support.service import Service

DIFFERENCE = parse("(float[n] a, float[n] b) => (float[n] y) { y = Sub (a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


def child_ids():
    living = (found for found in psutil.Process().children() if found.status() != psutil.STATUS_ZOMBIE)
    return {found.pid for found in living if "nodewise.workers.child_main" in found.cmdline()}


def test_importing_loads_nothing_and_the_functions_load_no_service_or_runtime():
    code = "import sys, nodewise; print(*sys.modules); nodewise.testing; print(*sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    heavy = {"torch", "numpy", "onnx", "onnxruntime", "fastapi", "celery", "redis", "pydantic"}
    assert [name for name in lines[0].split() if name.startswith("nodewise.")] == []
    assert heavy.isdisjoint(lines[1].split())


@pytest.mark.parametrize(
    "inputs",
    [
        {"b": B, "a": A},
        (A, B),
        ((A,), {"b": B}),
        [{"a": A}, {"b": B}],
        {"a": [5, 7], "b": [1.0, 2.0]},
        (torch.tensor(A, requires_grad=True), torch.tensor(B).bfloat16()),
    ],
)
def test_inputs_may_have_any_usual_form(inputs):
    assert nodewise.run(DIFFERENCE, inputs)["y"].tolist() == [4, 5]


def test_a_model_may_be_a_path_bytes_or_a_proto_and_is_not_changed(tmp_path, monkeypatch):
    proto = onnx.load(TINY)
    (tmp_path / "here.onnx").write_bytes(before := proto.SerializeToString())
    nodewise.check(TINY)
    monkeypatch.chdir(tmp_path)  # The warm child stays where it began.
    reports = [nodewise.check(model, str(TINY_INPUTS), against=proto) for model in ("here.onnx", before, proto)]
    assert ([report.verdict for report in reports], proto.SerializeToString()) == (["pass"] * 3, before)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nodewise.check(TINY, min_snrr=3), "min_snrr: There is no such option"),
        (lambda: nodewise.check(TINY, top_k=0), "top_k"),
        (lambda: nodewise.run(TINY, TINY_INPUTS, min_snr=3), "no such option"),
        (lambda: nodewise.check("absent.onnx"), "absent.onnx"),
        (lambda: nodewise.check(b"text"), "not an ONNX or CNTK model"),
        (lambda: nodewise.check(torch.nn.ReLU()), "goes in `against`"),
        (lambda: nodewise.check(DIFFERENCE, []), "empty list"),
        (lambda: nodewise.check(DIFFERENCE, {"a": A}), "b"),
        (lambda: nodewise.check(DIFFERENCE, {"a": A, "b": object()}), "neither numbers nor text"),
        (lambda: nodewise.check(TINY).save("report.pdf"), ".json"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(nodewise.InputError, match=re.escape(cause)):
        call()


def test_a_failing_report_is_false_prints_shows_and_saves(tmp_path):
    report = nodewise.check(DIFFERENCE, (A, B), expected={"<y>": A + B, "y": A})
    assert (bool(report), report.findings[0].kind, str(report)[:4]) == (False, "expected", "FAIL")
    assert "<y>" not in report._repr_html_()
    for suffix in ("json", "html", "md", "xml"):
        report.save(tmp_path / f"report.{suffix}")
    assert json.loads((tmp_path / "report.json").read_text())["summary"] == report.summary
    assert (tmp_path / "report.xml").read_text().startswith("<?xml")


def test_a_test_fails_with_the_findings_and_also_with_no_verdict():
    with pytest.raises(AssertionError, match=r"error \(kernel\)"):
        nodewise.testing.assert_verified(parse(FAULTY_SUM), FAULTY_SUM_INPUT)
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        nodewise.testing.assert_verified(DIFFERENCE, (A, B), top_k=5)
    assert nodewise.testing.assert_verified(parse(FAULTY_SUM), FAULTY_SUM_INPUT, waive="kernel").findings[0].waived


def test_calls_reuse_the_child_and_threads_get_their_own_answers():
    nodewise.check(TINY)
    before = child_ids()
    nodewise.check(TINY)
    assert child_ids() == before != set()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda n: nodewise.run(DIFFERENCE, (A + n, B))["y"][0], range(6)))
    assert results == [4, 5, 6, 7, 8, 9]


def test_a_child_that_has_died_between_calls_is_replaced():
    nodewise.check(TINY)
    for child in map(psutil.Process, child_ids()):
        child.kill()
        while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
            pass
    assert nodewise.check(TINY)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_of_the_program_leaves_its_parents_child_alone():
    nodewise.check(TINY)
    before = child_ids()
    if not (pid := os.fork()):
        children._stop_all()
        os._exit(0)
    os.waitpid(pid, 0)
    assert (nodewise.check(TINY).verdict, child_ids()) == ("pass", before)


def test_a_module_is_checked_on_a_server(tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5)).eval(), torch.randn(2, 3)
    with pytest.warns(DeprecationWarning):  # noqa: PT030
        torch.onnx.export(module, (x,), path := tmp_path / "m.onnx", dynamo=False)
    module[1].weight.data *= 1.01
    with Service(tmp_path / "data") as service:
        report = nodewise.check(path, x, against=module, server=service.url, label="nightly")
        assert service.get("/api/v1/jobs").json()["jobs"][0]["label"] == "nightly"
    assert [finding.source.module for finding in report.findings] == ["1"]
