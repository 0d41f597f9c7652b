"""The GPU's comparison kernel, and what stays on the device."""

import itertools
import math
from dataclasses import astuple

import numpy as np
import pytest

from nodewise.engine.checks import observe as observing
from nodewise.engine.compare.reducer import C_TYPES, DeviceReducer, source_for
from nodewise.engine.compare.statistics import excess_of, gap_of
from nodewise.engine.models.subject import Subject
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.trace import Tracer
from tests.benchmark import on_gpu
from tests.support.devices import has_gpu
from tests.support.models import model_of, noise, parse, report_on, write_case

ODD = [0.0, -0.0, 1.0, math.inf, -math.inf, math.nan]
CONVOLUTIONS = """(float[2, 4, 8, 8] x) => (float[2, 4] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = BatchNormalization (a, v, v, v, v)  c = Relu (b)  d = Add (c, x)
    e = MaxPool <kernel_shape = [2, 2]> (d)  f = GlobalAveragePool (e)  g = Flatten (f)  y = Gemm (g, m, v)
}"""
WEIGHTS = {"w": noise(4, 4, 3, 3), "v": 1 + abs(noise(4)), "m": noise(4, 4)}


@pytest.fixture
def reducer(cupy_device):
    """With no GPU, the kernel's own threads, warps and barriers are run on the host."""
    if has_gpu():
        return DeviceReducer(cupy_device.xp)
    return DeviceReducer(type(cupy_device.xp)(faithful_kernels=True))


def assert_as_on_the_host(reducer, got, want, bound, floor=0.0):
    there = [reducer.xp.asarray(x) if isinstance(x, np.ndarray) else x for x in (got, want, bound)]
    excess, gap = reducer.excess(*there, floor), reducer.gap(*there[:2])
    assert astuple(excess())[:4] == astuple(excess_of(np, got, want, bound, floor))[:4]
    assert excess().irregular >= excess_of(np, got, want, bound, floor).irregular
    assert astuple(gap()) == pytest.approx(astuple(gap_of(np, got, want)), rel=1e-12)


@pytest.mark.parametrize("shape", [(), (31,), (3, 700), (5, 1000)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_kernel_gives_the_hosts_statistics(reducer, shape, dtype):
    want = np.asarray(noise(*shape, dtype="float64"))
    assert_as_on_the_host(
        reducer, np.asarray(want * (1 + 1e-9)).astype(dtype), want, np.asarray(abs(want) * 2e-8), 1e-30
    )


def test_the_kernel_takes_bounds_and_arrays_of_any_layout(reducer):
    want = noise(40, 30, dtype="float64").T
    for bound in (None, 1e-8, np.array(1e-8), abs(noise(30, 1)) * 1e-7):
        assert_as_on_the_host(reducer, want.astype("float32"), want, bound)


def test_of_equal_errors_the_kernel_names_the_first(reducer):
    got = np.zeros(3000, "float32")
    got[[2999, 1300, 1025, 1026]] = 1
    assert reducer.excess(reducer.xp.asarray(got), reducer.xp.zeros(3000), 0.5)().at == (1025,)


@pytest.mark.parametrize("bound", [None, 0.5, math.inf, math.nan])
def test_the_kernel_judges_what_is_not_finite_as_the_host_does(cupy_device, bound):
    for got, want in itertools.product(ODD, ODD):
        assert_as_on_the_host(DeviceReducer(cupy_device.xp), np.float32([2, got]), np.float64([2, want]), bound)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "uint64"])
def test_the_kernel_tells_integers_apart_by_their_last_bit(cupy_device, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for got, want in (([high, low], [high, low]), ([low, high], [low, high - 1]), ([low], [high]), ([high], [low])):
        assert_as_on_the_host(DeviceReducer(cupy_device.xp), np.array(got, dtype), np.array(want, dtype), None)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_for_a_gpu(architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    for got, want in [*((name, name) for name in C_TYPES), ("float32", "float64"), ("int64", "float64")]:
        program = nvrtc.createProgram(source_for(np.dtype(got), np.dtype(want)), "reducer.cu", [], [])
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
        assert all(name in nvrtc.getCUBIN(program) for name in (b".text.excess", b".text.gap"))
        nvrtc.destroyProgram(program)


def test_a_convolutional_network_is_judged_with_one_wait_for_the_device(cupy_device, monkeypatch):
    if has_gpu():
        pytest.skip("only the simulation can count the waits")
    from tests.support import simulated_cupy

    subject, waits = Subject.of(model_of(parse(CONVOLUTIONS, **WEIGHTS))), []
    monkeypatch.setattr(simulated_cupy, "on_wait", waits.append)
    tracer = Tracer(subject.proto, subject.graph, cupy_device, OnnxRuntime())
    seen, _ = observing.observe(
        subject, tracer, {"x": noise(2, 4, 8, 8)}, cupy_device, lambda: None, lambda: lambda _: None
    )
    assert {judgement.status for judgement in seen.judgements.values()} == {"ok"}
    assert not any(isinstance(seen.trace.arrays[name], np.ndarray) for name in [*subject.graph.producers, *WEIGHTS])
    assert waits == ["get"]


def test_a_full_device_costs_no_verdict(cupy_device, tmp_path, monkeypatch):
    budgets, begin = [], observing.LocalCheck.begin

    def full_at_first(local, *nodes):
        budgets.append(local.trace.device.memory)
        if budgets[-1] == cupy_device.memory:
            raise MemoryError
        begin(local, *nodes)

    monkeypatch.setattr(observing.LocalCheck, "begin", full_at_first)
    report = report_on(*write_case(tmp_path, parse(CONVOLUTIONS, **WEIGHTS), x=noise(2, 4, 8, 8)), device=cupy_device)
    assert (report.verdict, budgets[-1]) == ("pass", cupy_device.memory // 4)


def test_the_benchmarks_measurements_for_a_gpu_run(cupy_device, tmp_path):
    case = write_case(tmp_path, parse(CONVOLUTIONS, **WEIGHTS), x=noise(2, 4, 8, 8))
    assert min(on_gpu.observation_seconds(cupy_device, *case), *on_gpu.bandwidths(cupy_device.xp, 1000, 2)) > 0
