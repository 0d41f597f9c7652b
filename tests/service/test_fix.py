"""A repair by the command and in Python. tests/service/test_teamwork.py has the route and the button."""

import json
import os
import signal

import onnx
import pytest

import nodewise as api
from nodewise.engine.request import Request, Source
from nodewise.workers.child import Child
from nodewise.workers.repairing import run_repair
from nodewise.workers.task import Task
from tests.support.command import nodewise
from tests.support.models import FAULTY_FUSION, FAULTY_FUSION_INPUT, noise, parse, report_on, write_case


def test_the_command_writes_a_model_that_passes_and_says_what_it_cost(tmp_path):
    model, inputs = write_case(tmp_path, parse(FAULTY_FUSION), x=FAULTY_FUSION_INPUT)
    done = nodewise("fix", model, inputs, "--output", tmp_path / "out.onnx", "--json", tmp_path / "report.json")
    (edit,) = json.loads((tmp_path / "report.json").read_text())["repair"]["edits"]
    assert (done.returncode, report_on(tmp_path / "out.onnx", inputs).verdict) == (0, "pass")
    assert edit["after"]["bytes"] == (tmp_path / "out.onnx").stat().st_size
    assert f"edit: {edit['description']} Cost: +" in done.stdout


def test_the_command_ends_with_1_if_it_cannot_repair(tmp_path):
    files = write_case(tmp_path, parse("(float[4] x) => (float[4] y) { y = Exp (x) }"), x=abs(noise(4)) * 1000)
    done = nodewise("fix", *files, "--output", tmp_path / "out.onnx")
    assert (done.returncode, "nothing was written" in done.stdout, (tmp_path / "out.onnx").exists()) == (1, True, False)


def test_python_repairs_a_model_in_memory(tmp_path):
    report = api.fix(parse(FAULTY_FUSION), {"x": FAULTY_FUSION_INPUT}, output=tmp_path / "out.onnx")
    assert (report.passed, len(report.repair.edits), "Wrote out.onnx" in str(report)) == (True, 1, True)
    assert api.check(tmp_path / "out.onnx", {"x": FAULTY_FUSION_INPUT})


def test_a_repair_outlasts_a_step_that_brings_the_child_down(tmp_path):
    model, inputs = map(Source.local, write_case(tmp_path, parse(FAULTY_FUSION), x=FAULTY_FUSION_INPUT))
    killed = []

    def watch(status):
        if status.stage == "repairing" and not killed:
            killed.append(child._process.pid)
            os.kill(killed[0], signal.SIGSEGV)

    with Child() as child:
        report = run_repair(child, Task(Request(model, (inputs,))), tmp_path / "out.onnx", watch).report
        assert (report.verdict, child._process.pid != killed[0]) == ("pass", True)


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("check", {"--json": "weights.bin"}, "already uses"),
        ("fix", {"--output": "out.onnx", "--html": "link.html"}, "already uses"),
        ("fix", {"--output": "out.onnx", "--json": "out.onnx.data"}, "already uses"),
        ("fix", {"--output": "out.ort"}, "its own format"),
    ],
)
def test_a_name_that_would_spoil_a_model_is_refused_before_anything_is_written(tmp_path, command, options, cause):
    proto = parse("(float[512] x) => (float[512] y) { y = Add (x, w) }", w=noise(512))
    model, inputs = write_case(tmp_path, proto, x=noise(512))
    onnx.save(proto, model, save_as_external_data=True, location="weights.bin")
    (tmp_path / "link.html").hardlink_to(tmp_path / "weights.bin")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = nodewise(command, model, inputs, *(f"{flag}={tmp_path / name}" for flag, name in options.items()))
    assert (done.returncode, cause in " ".join(done.stderr.split())) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
