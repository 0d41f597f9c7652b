import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.command import nodewise
from tests.support.devices import has_gpu
from tests.support.models import (
    CNTK,
    FAULTY_SUM,
    FAULTY_SUM_INPUT,
    TINY,
    TINY_INPUTS,
    assert_as_recorded,
    noise,
    parse,
    write_case,
)


def test_a_pass_exits_0_and_writes_its_reports(tmp_path):
    done = nodewise("check", TINY, TINY_INPUTS, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        0,
        "PASS tiny.onnx: All 6 nodes are right, as written and as deployed.",
    )
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "pass"
    assert "All 6 nodes" in (tmp_path / "r.html").read_text()


def test_a_failure_exits_1_and_a_nodes_name_cannot_steer_the_terminal(tmp_path):
    proto = parse(FAULTY_SUM)
    proto.graph.node[2].name = "größe\x1b[2J\nPASS"
    done = nodewise("check", *write_case(tmp_path, proto, x=FAULTY_SUM_INPUT), PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, "")
    assert r"computes gr\xf6\xdfe\x1b[2J\nPASS (ReduceSum) wrongly" in done.stdout


def test_no_verdict_exits_3(tmp_path):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.SampleOp (x) }")
    case = write_case(tmp_path, proto, x=noise(2, 2))
    checked, ran = nodewise("check", *case), nodewise("run", *case, "--output", tmp_path / "out.npz")
    assert (checked.returncode, ran.returncode, (tmp_path / "out.npz").exists()) == (3, 3, False)
    assert "no com.microsoft.SampleOp operator" in checked.stdout
    assert "no com.microsoft.SampleOp operator" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", TINY_INPUTS], "tiny.npz is not an ONNX or CNTK model"),
        (["check", "absent.onnx"], "absent.onnx: No such file"),
        (["check", TINY, CNTK / "convnet/inputs.npz"], 'needs the input "image"'),
        (["check", TINY, "--shape", "image=1x3x8x8"], "the shape is wrong"),
        (["check", TINY, "--shape", "image=1,3"], "NAME=2x3"),
        (["check", TINY, "--json", "absent/r.json"], "there is no folder absent"),
        (["check", TINY, "--bundle", TINY_INPUTS], "it is no folder"),
        (["check", TINY, "--session-config", "mlas.x"], "--session-config mlas.x is not of the form K=V"),
        (["check", TINY, "--top-k", "0"], "--top-k: Input should be greater than 0"),
        (["check", TINY, "--memory", "much"], "--memory: "),
        (["check", TINY, "--memory", "2"], "at least 16MB"),
        (["check", TINY, "--label", "a"], "Add --server URL"),
        (["check", TINY, "--server", "localhost:8000"], "not of the form http://"),
        (["convert", TINY, "out.onnx"], "already an ONNX model"),
        (["worker"], "Set NODEWISE_REDIS_URL"),
        (["serve", "--host", "0.0.0.0", "--port", "0"], "Set NODEWISE_TOKEN"),
        pytest.param(
            ["check", TINY, "--device", "cuda"], "no GPU is usable", marks=pytest.mark.skipif(has_gpu(), reason="a GPU")
        ),
    ],
)
def test_a_wrong_call_exits_2_with_one_message(arguments, cause):
    done = nodewise(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr


def test_a_wrong_secret_is_named_but_not_shown():
    done = nodewise("serve", NODEWISE_WEBHOOK_SECRET="hunter2")
    assert (done.returncode, "NODEWISE_WEBHOOK_SECRET" in done.stderr, "hunter2" in done.stderr) == (2, True, False)


def test_an_input_is_never_written_over(tmp_path):
    inputs = shutil.copy(TINY_INPUTS, tmp_path)
    assert nodewise("run", TINY, inputs, "--output", inputs).returncode == 2
    assert list(np.load(inputs)) == ["image"]


def test_run_writes_the_outputs_or_every_tensor_in_the_models_types(tmp_path):
    case = CNTK / "sequence"
    nodewise("run", case / "model.cntk", case / "inputs.npz", "--output", tmp_path / "out.npz")
    assert set(np.load(tmp_path / "out.npz")) == set(np.load(case / "expected.npz"))
    assert_as_recorded(np.load(tmp_path / "out.npz"), case / "expected.npz")
    nodewise("run", TINY, TINY_INPUTS, "--output", tmp_path / "all.npz", "--all-nodes")
    assert [array.dtype for array in np.load(tmp_path / "all.npz").values()] == [np.float32] * 6


def test_convert_writes_the_model_and_its_names(tmp_path):
    done = nodewise("convert", CNTK / "convnet/model.cntk", tmp_path / "m.onnx", "--names", tmp_path / "names.json")
    first = json.loads((tmp_path / "names.json").read_text())[0]
    assert (done.returncode, first) == (
        0,
        {"source": first["source"], "label": "image", "target": "image", "how": "converter"},
    )
    assert [value.name for value in onnx.load(tmp_path / "m.onnx").graph.input] == ["image"]


def test_convert_writes_test_data_whose_script_passes_and_can_fail(tmp_path):
    case, folder = CNTK / "cells", tmp_path / "data"
    options = ["--outputs", "lstm", "rnn", "--opset", "17", "--test-data", folder]
    done = nodewise("convert", case / "model.cntk", tmp_path / "m.onnx", case / "inputs.npz", *options)
    proto = onnx.load(folder / "model.onnx")
    assert (done.returncode, proto.opset_import[0].version) == (0, 17)
    assert [value.name for value in proto.graph.input] == ["x", "x.lengths"]
    assert subprocess.run([sys.executable, folder / "run.py"]).returncode == 0
    path = folder / "test_data_set_0/output_0.pb"
    stored = onnx.load_tensor(path)
    assert stored.name == "lstm"
    onnx.save_tensor(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(stored) * 1.01, stored.name), path)
    assert subprocess.run([sys.executable, folder / "run.py"]).returncode == 1


def test_help_loads_nothing_heavy():
    def loaded(*words):
        lines = nodewise(*words, "--help", PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert loaded("check") & {"typer", "numpy", "onnx", "fastapi", "requests", "rich", "jinja2"} == {"typer"}
    assert "pydantic" not in loaded()  # typer itself imports it, but only to parse a command.
