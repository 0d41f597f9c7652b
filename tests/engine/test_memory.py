"""Traces beyond the memory budget, and weights that lie in files."""

import gc
import mmap
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from nodewise.engine.arrays import mapped
from nodewise.engine.arrays.device import CPU
from nodewise.engine.check import check
from nodewise.engine.checks import verification
from nodewise.engine.errors import InputError, NoRoom
from nodewise.engine.formats import onnx_weights
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Request, Source
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import (
    FAULTY_SUM,
    ROOT,
    blamed,
    model_of,
    noise,
    outcome_of,
    parse,
    report_on,
    write_case,
)
from tests.support.planting import trace_of

CHAIN = """(float[N, 64] x) => (float[N, 64] y) {
    k = Constant <value_float = 0.5> ()  a = MatMul (x, w)  b = Mul (a, k)  c = Tanh (b)  d = MatMul (c, w)
    e = Add (d, x)  f = Mul (e, k)  y = Softmax (f)
}"""
ODD_VALUES = {
    "sequence": """(float[N, 64] x) => (float[N, 64] y) {
        s = SplitToSequence (x)  a = Exp (x)  b = Neg (a)  c = ConcatFromSequence <axis = 0> (s)  y = Add (b, c) }""",
    "float16": """(float[N, 64] x) => (float[N, 64] y) {
        h = Cast <to = 10> (x)  a = Exp (h)  b = Add (a, h)  c = Mul (b, b)  d = Sub (c, a)  y = Cast <to = 1> (d) }""",
    "bfloat16": """(float[N, 64] x) => (float[N, 64] y) {
        h = Cast <to = 16> (x)  a = Exp (x)  b = Neg (a)  c = Cast <to = 1> (h)  y = Add (b, c) }""",
    "random": """(float[N, 64] x) => (float[N, 64] y) {
        r = RandomNormalLike (x)  a = Exp (x)  b = Add (r, a)  c = Tanh (b)  y = Mul (c, r) }""",
    "ranks": """(float[N, 64] x) => (float[N, 64] y) { c = Constant <value = bool {1}> ()
        a = If (c) <then_branch = p () => (t) { t = Abs (x) }, else_branch = q () => (f) { f = Unsqueeze (x, last) }>
        y = If (c) <then_branch = r () => (u) { u = Neg (a) }, else_branch = s () => (g) { g = Squeeze (a, last) }>
    }""",
    "branches": """(float[N, 64] x) => (float[N, 64] y) {
        a = Exp (x)  b = Neg (a)  c = Constant <value = bool {1}> ()
        y = If (c) <then_branch = p () => (t) { t = Add (a, b) }, else_branch = q () => (f) { f = Abs (x) }> }""",
}
SMALL = 60_000  # A third of it holds one tensor of 64 x 64.


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def weights_are_large(monkeypatch):
    monkeypatch.setattr(onnx_weights, "WORTH_A_FILE_ELEMENTS", 0)


def chain():
    return parse(CHAIN, w=noise(64, 64) / 8)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


def test_a_trace_beyond_the_budget_is_taken_in_segments_and_lies_in_files(device, scratch):
    model, sample = model_of(chain()), {"x": noise(64, 64)}
    whole, cut = (trace_of(model, sample, each) for each in (device, device.within(SMALL)))
    assert (whole.segments, cut.segments >= 6) == (1, True)
    for name in "abcdefy":
        assert is_mapped(cut.arrays[name])
        np.testing.assert_array_equal(cut.arrays[name], whole.on_host(name))
    del cut
    assert not list(scratch.iterdir())


def test_nodes_that_onnxruntime_replaces_by_their_bodies_count_too():
    steps = " ".join(f"t{i + 1} = HardSwish (t{i})" for i in range(6))
    model = model_of(parse(f"(float[N, 64] t0) => (float[N, 64] t6) {{ {steps} }}"))
    assert trace_of(model, {"t0": noise(64, 64)}, CPU.within(SMALL)).segments == 6


def test_sizes_that_only_the_data_tell_count_too():
    text = "(float[1] x, int64[1] n) => (float[1] y) { a = Expand (x, n)  b = Sin (a)  c = Cos (b)  y = ReduceMax (c) }"
    sample = {"x": np.ones(1, "float32"), "n": np.array([5000])}
    assert trace_of(model_of(parse(text)), sample, CPU.within(SMALL)).segments > 2


@pytest.mark.parametrize("text", [CHAIN, *ODD_VALUES.values()], ids=["plain", *ODD_VALUES])
def test_the_budget_changes_no_judgement(device, tmp_path, text):
    model, small = write_case(tmp_path, parse(text, w=noise(64, 64) / 8, last=np.array([2])), x=noise(1, 64))
    np.savez(large := tmp_path / "large.npz", x=noise(64, 64))
    reports = [report_on(model, small, large, small, device=device, memory=memory) for memory in (None, SMALL)]
    whole, cut = ([(node.name, node.status, node.provider, node.outputs) for node in r.nodes] for r in reports)
    assert ([report.verdict for report in reports], reports[0].remarks) == (["pass", "pass"], reports[1].remarks)
    assert [node[:3] for node in cut] == [node[:3] for node in whole]


def test_faults_are_named_under_a_budget(tmp_path):
    rows = np.full((2000, 3), 2**60 + 1)
    kernel = write_case(tmp_path, parse(FAULTY_SUM.replace("[2", "[N")), x=rows)
    assert blamed(report_on(*kernel, memory=SMALL)) == [("kernel", ["total"])]
    text = """(int64[N] a, int64[N] b) => (int64[N] y) {
        p = Abs (a)  [div] q = Div (one, p)  [mul] r = Mul (q, b)  s = Neg (r)  y = Abs (s) }"""
    optimizer = write_case(tmp_path, parse(text, one=np.array(1)), a=np.full(4000, 2), b=np.full(4000, 6))
    assert blamed(report_on(*optimizer, memory=SMALL)) == [("optimizer", ["div", "mul"])]


def test_a_segment_for_which_onnxruntime_has_no_memory_is_halved():
    def cramped(session, *given):
        if len(session.outputs) > 2:
            raise MemoryError
        return session.run(*given)

    model, sample = model_of(chain()), {"x": noise(4, 64)}
    whole, cut = trace_of(model, sample, CPU), trace_of(model, sample, CPU, FaultyRuntime(run_as_written=cramped))
    assert cut.segments == 4
    np.testing.assert_array_equal(cut.arrays["y"], whole.arrays["y"])


def test_a_model_with_heavy_weights_is_checked_in_segments(tmp_path, monkeypatch, weights_are_large):
    for module in ("runtimes.segments", "runtimes.trace", "checks.deployed.run"):
        monkeypatch.setattr(f"nodewise.engine.{module}.HEAVY_BYTES", 10_000)
    case = write_case(tmp_path, chain(), x=noise(4, 64))
    assert trace_of(load_model(Source.local(case[0])), {"x": noise(4, 64)}, CPU).segments > 1
    assert report_on(*case).verdict == "pass"


def test_a_full_disk_is_no_fault_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
    with pytest.raises(NoRoom, match="Set TMPDIR"):
        report_on(*write_case(tmp_path, chain(), x=noise(4, 64)))


@pytest.mark.parametrize("form", ["inside", "beside", "linked", "zip"])
def test_large_weights_are_mapped_and_give_the_same_report(tmp_path, scratch, monkeypatch, form):
    plain, inputs = write_case(tmp_path, chain(), x=noise(4, 64))
    before = report_on(plain, inputs)
    monkeypatch.setattr(onnx_weights, "WORTH_A_FILE_ELEMENTS", 0)
    (folder := tmp_path / "saved").mkdir()
    onnx.save(chain(), path := folder / "m.onnx", save_as_external_data=form != "inside", location="m.data")
    if form == "linked":  # As in Hugging Face's cache.
        (links := tmp_path / "snapshot").mkdir()
        for file in folder.iterdir():
            (links / file.name).symlink_to(file)
        path = links / "m.onnx"
    if form == "zip":
        path = tmp_path / shutil.make_archive(tmp_path / "m", "zip", folder)
    model = load_model(Source.local(path))
    assert (is_mapped(model.graph.constants["w"]), model.proto.ByteSize() < 2000) == (True, True)
    assert len(list(scratch.iterdir())) == (form in ("inside", "zip"))  # External data is used where it lies.
    assert report_on(path, inputs).nodes == before.nodes
    del model
    assert not list(scratch.iterdir())


READERS = """(float[2, 8, 12, 12] x, float[5, 64] v, int64[3] i) => (c, d, m, g, rows, columns) {
    c0 = Conv (x, filters)  c = BatchNormalization (c0, k, k, k, k)  d = Conv <group = 64> (c, depthwise)
    m = MatMul (v, w)  g = Gemm <transB = 1> (v, w)  rows = Gather (table, i)  columns = Gather <axis = -1> (table, i)
}"""


@pytest.mark.parametrize("shift", range(4))
def test_weights_at_any_offset_in_the_models_file_give_the_same_report(tmp_path, scratch, monkeypatch, shift):
    large = {"filters": (64, 8, 3, 3), "depthwise": (64, 1, 8, 8), "w": (64, 64), "table": (70, 64)}
    proto = parse(READERS, k=abs(noise(64)), **{name: noise(*shape) for name, shape in large.items()})
    proto.doc_string = "." * (1 + shift)
    case = write_case(tmp_path, proto, x=noise(2, 8, 12, 12), v=noise(5, 64), i=np.array([3, -1, 0]))
    before = report_on(*case)
    monkeypatch.setattr(onnx_weights, "WORTH_A_FILE_ELEMENTS", 0)
    model = load_model(Source.local(case[0]))
    assert all(is_mapped(array) and array.flags.aligned for array in map(model.graph.constants.get, large))
    assert (before.verdict, report_on(*case)) == ("pass", before)


@pytest.mark.parametrize("changed", ["model", "original"])
def test_external_weights_that_change_during_a_check_give_no_verdict(tmp_path, weights_are_large, changed):
    for name in ("model", "original"):
        onnx.save(chain(), tmp_path / name, "protobuf", save_as_external_data=True, location=f"{name}.data")
    changed += ".data"

    def export_again(done, total):
        if done == 1:
            with (tmp_path / changed).open("r+b") as file:
                file.seek(8000)
                file.write(bytes(64))

    os.utime(tmp_path / changed, (0, 0))  # The file system's clock may not tick before the change.
    request = Request(Source.local(tmp_path / "model"), against=Source.local(tmp_path / "original"))
    with pytest.raises(InputError, match=f"^{changed} was changed while"):
        check(request, export_again, CPU)


@pytest.mark.skipif(sys.platform != "linux", reason="open files are counted in /proc, and a name can be any bytes")
@pytest.mark.parametrize(("count", "name"), [(200, "plain"), (2, os.fsdecode(b"caf\xe9"))], ids=["many", "latin-1"])
def test_weights_in_many_files_or_under_any_path_load(tmp_path, weights_are_large, count, name):
    steps = " ".join(f"t{i + 1} = Add (t{i}, w{i})" for i in range(count))
    weights = {f"w{i}": noise(64, 64, seed=i) for i in range(count)}
    proto = parse(f"(float[64, 64] t0) => (float[64, 64] t{count}) {{ {steps} }}", **weights)
    (folder := tmp_path / "saved").mkdir()
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    folder, opened = folder.rename(tmp_path / name), Path("/proc/self/fd")
    before, model = len(list(opened.iterdir())), load_model(Source.local(folder / "m.onnx"))
    assert len(list(opened.iterdir())) < before + 10
    np.testing.assert_array_equal(model.graph.constants["w1"], weights["w1"])
    assert report_on(folder / "m.onnx").verdict == "pass"


def test_a_mapped_weight_that_is_cut_short_is_refused(tmp_path, weights_are_large):
    proto = chain()
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[:-4]
    with pytest.raises(InputError, match="is not a valid ONNX model"):
        load_model(Source.local(write_case(tmp_path, proto)[0]))


def test_a_reproduction_holds_its_own_weights(tmp_path, weights_are_large):
    text = """(float[1, 1, 70, 70] x) => (float[1, 1, 70, 70] y) {
        [pool] p = MaxPool <kernel_shape = [3, 3], dilations = [2, 2], auto_pad = "SAME_UPPER"> (w)
        q = GlobalMaxPool (p)  y = Add (x, q) }"""
    case = write_case(tmp_path, parse(text, w=noise(1, 1, 70, 70)), x=noise(1, 1, 70, 70))
    (folder,) = outcome_of(*case).bundle.write(tmp_path / "bundle")
    gc.collect()
    assert subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True).stdout.startswith(b"WRONG")


def test_with_one_sample_no_session_outlives_its_run(tmp_path, monkeypatch):
    alive, runtime = [], FaultyRuntime()
    monkeypatch.setattr(verification, "precision_findings", lambda *_: alive.extend(runtime.alive()) or [])
    assert report_on(*write_case(tmp_path, chain(), x=noise(4, 64)), runtime=runtime).verdict == "pass"
    assert alive == [False] * 3


def test_with_much_weight_for_each_node_the_trace_begins_once_the_deployed_session_is_gone(tmp_path):
    alive = []
    runtime = FaultyRuntime(run_as_written=lambda session, *given: alive.append(runtime.alive()) or session.run(*given))
    proto = parse("(float[4, 512] x) => (float[4, 512] y) { y = MatMul (x, w) }", w=noise(512, 512))
    assert report_on(*write_case(tmp_path, proto, x=noise(4, 512)), runtime=runtime).verdict == "pass"
    assert alive[0][:2] == [True, False]  # As written, and as deployed.


def test_several_samples_share_their_sessions_and_draw_alike(tmp_path):
    onnx.save(parse(ODD_VALUES["random"]), tmp_path / "model.onnx")
    for seed in range(3):
        (folder := tmp_path / "data" / f"test_data_set_{seed}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(noise(4, 64, seed=seed), "x"), folder / "input_0.pb")
    report = report_on(tmp_path / "model.onnx", tmp_path / "data", runtime=(runtime := FaultyRuntime()))
    assert (report.verdict, len(runtime.opened)) == ("pass", 3)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or len(os.sched_getaffinity(0)) < 2, reason="needs glibc and a second core"
)
def test_memory_that_is_touched_ahead_is_limited_and_then_reused():
    probe = """if True:
        import sys, threading
        from nodewise.workers.tuning import prepare_for_checks
        def resident():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
        prepare_for_checks(int(sys.argv[1]))
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        before = resident()
        arrays = [b"x" * (8 << 20) for _ in range(16)]
        print(before, resident() - before)"""
    (plain, grown), (touched, regrown) = (
        map(int, subprocess.check_output([sys.executable, "-c", probe, str(size)], cwd=ROOT).split())
        for size in (0, 1 << 40)
    )
    assert 224 < touched - plain < 352
    assert regrown < 32 < grown
