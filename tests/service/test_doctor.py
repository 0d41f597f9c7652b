"""`doctor` and `check` on installations that are broken in the ways that can be staged without a GPU."""

import json
import shutil
import subprocess

import pytest

from tests.support.command import nodewise
from tests.support.devices import has_gpu
from tests.support.models import TINY, TINY_INPUTS


def test_this_installation_is_sound(tmp_path):
    done = nodewise("doctor", "--json", tmp_path / "doctor.json")
    written = json.loads((tmp_path / "doctor.json").read_text())
    assert (done.returncode, written["trusted"], "can be trusted" in done.stdout) == (0, True, True), done.stdout
    passed = {test["name"] for test in written["tests"] if test["status"] == "ok"}
    assert {"convolutions in float16", "a small classifier in float32", "a planted fault"} < passed


def staged(folder, code, *builds):
    (folder / "onnxruntime").mkdir()
    (folder / "onnxruntime/__init__.py").write_text(code)
    for build in builds:
        (folder / f"{build}.dist-info").mkdir()
        (folder / f"{build}.dist-info/RECORD").write_text("onnxruntime/__init__.py,sha256=,1\n")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("code", "builds", "words"),
    [
        ("", ["onnxruntime-1.30.0", "onnxruntime_gpu-1.32.0"], "pip uninstall onnxruntime onnxruntime-gpu"),
        ("__version__ = '1.23.2'", ["onnxruntime-1.23.2"], "1.23.2 is too old"),
        ("", ["onnxruntime_gpu-1.32.0"], "--force-reinstall --no-deps onnxruntime-gpu"),
        ("import os; os.kill(os.getpid(), 4)", [], "SIGILL"),
    ],
)
def test_a_broken_runtime_is_named_and_gives_no_verdict(tmp_path, code, builds, words):
    environment = staged(tmp_path, code, *builds)
    for done in (nodewise("doctor", **environment), nodewise("check", TINY, TINY_INPUTS, **environment)):
        assert (done.returncode, words in done.stdout + done.stderr) == (3, True), done


@pytest.mark.skipif(has_gpu() or not shutil.which("g++"), reason="it stands a driver in, built with g++")
def test_an_old_driver_is_named_even_for_a_user_with_no_home(tmp_path):
    pytest.importorskip("cupy")
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }'
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "HOME": "/dev/null"}
    done = nodewise("check", TINY, TINY_INPUTS, **environment)
    assert (done.returncode, "supports CUDA 12.4" in done.stdout) == (0, True), done
    done = nodewise("doctor", "--device", "cuda", **environment)
    assert (done.returncode, "series 580" in done.stdout) == (3, True), done
