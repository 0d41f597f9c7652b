import subprocess
import sys

import numpy as np
import pytest

from nodewise.engine.check import check
from nodewise.engine.request import Request, Source
from tests.support.models import ROOT, parse, write_case

# CuPy's own compiler and cache. Only the two steps that need a device are replaced.
COMPILED_BEFORE_AND_AFTER = """
from unittest import mock
from cupy.cuda import compiler
from nodewise.engine.arrays.subnormals import keep_subnormals

compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=compute_90", "ptx")
compiler.function = mock.Mock()
for prepare in (lambda: None, keep_subnormals):
    prepare()
    module = compiler._compile_module_with_cache("__global__ void widen(float* x, double* y) { *y = *x; }", arch="90")
    print(*(word for word in module.load.call_args.args[0].decode().split() if word.startswith("cvt.")))
"""


def test_cupy_widens_without_flushing_even_if_its_cache_has_the_kernel_that_flushes(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", COMPILED_BEFORE_AND_AFTER], cwd=ROOT, text=True)
    assert printed.split() == ["cvt.ftz.f64.f32", "cvt.f64.f32"]


def test_a_subnormal_input_raises_no_false_alarm(device, tmp_path):
    proto = parse("(float[3] x) => (float[3] y, float[3] z) { y = Sqrt (x)\n z = Sign (x) }")
    model, inputs = write_case(tmp_path, proto, x=np.float32([1e-44, 1e-40, 1]))
    assert check(Request(Source.local(model), (Source.local(inputs),)), device=device).report.verdict == "pass"
