"""Measures nodewise, beside Polygraphy where that does the same: python -m tests.benchmark MODELS [PART...].

MODELS is a folder of NAME.onnx and NAME.npz. docs/performance.md says what each part measures.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from tests.benchmark import models as made
from tests.benchmark.decoders import decoders, large_decoder
from tests.benchmark.history import history
from tests.benchmark.repairs import repairs
from tests.benchmark.timing import NODEWISE, PEER, POLYGRAPHY, check, medians, row, run, table
from tests.support.service import Service, compile_as_installed

UNHEALTHY = ("resnet50_saturating",)  # On some processors.
WARM_JOBS = 30


def healthy(models, scratch, repeats):
    table("Model", "nodewise", "Polygraphy", "Times faster")
    for model in (path for path in sorted(models.glob("*.onnx")) if path.stem not in UNHEALTHY):
        files = model, model.with_suffix(".npz")
        ours, theirs = medians(repeats, check(*files), partial(run, [*PEER, "compare", *files]))
        row(model.stem, ours, theirs, f"{theirs.seconds / ours.seconds:.1f}")


def _bisection(model, inputs, culprit, judge):
    shapes = [f"{name}:{list(array.shape)}".replace(" ", "") for name, array in np.load(inputs).items()]
    reduce = [POLYGRAPHY, "debug", "reduce", model, "-o", "reduced.onnx", "--model-input-shapes", *shapes]
    seconds = run([*reduce, *judge], cwd=model.parent).seconds
    left = [node.name for node in onnx.load(model.with_name("reduced.onnx")).graph.node]
    return seconds, f"{len(left)}{'' if culprit in left else ', without the culprit'}"


def faults(models, scratch, repeats):
    table("Fault", "nodewise", "Nodes named", "Bisection", "Nodes left", "Times faster", "Bisection by script")
    for kind in made.FAULTS:
        source, culprit = made.faulty(kind, models, model := scratch / "faulty.onnx")
        inputs, original, report = source.with_suffix(".npz"), kind == "conversion", scratch / "report.json"
        (ours,) = medians(
            repeats, check(model, inputs, *["--against", source][: 2 * original], "--json", report, status=1)
        )
        (finding,) = json.loads(report.read_text())["findings"]
        assert (finding["kind"], culprit in finding["nodes"]) == (kind, True), finding
        run([*NODEWISE, "run", source if original else model, inputs, "--all-nodes", "--output", scratch / "all.npz"])
        run([*PEER, "prepare", inputs, "all.npz"], cwd=scratch)
        usual = [POLYGRAPHY, "run", "polygraphy_debug.onnx", "--onnxrt", "--silent", "--rtol", "1e-3", "--atol", "1e-3"]
        usual += ["--load-inputs", "inputs.json", "--load-outputs", "outputs.json"]
        theirs, left = _bisection(model, inputs, culprit, ["--load-inputs", "inputs.json", "--check", *usual])
        scripted, _ = _bisection(model, inputs, culprit, ["--load-inputs", "given.json", "--check", *PEER, "judge"])
        cells = f"{ours.seconds:.1f} s", len(finding["nodes"]), f"{theirs:.0f} s", left, f"{theirs / ours.seconds:.1f}"
        row(f"{kind}, in {source.stem}", *cells, f"{scripted:.1f} s")


def latency(models, scratch, repeats):
    from tests.support.models import TINY, TINY_INPUTS

    table("Call", "Time")
    row("`nodewise --help`", f"{medians(5 * repeats, partial(run, [*NODEWISE, '--help']))[0].seconds:.2f} s")
    row("`nodewise check` on a small model", f"{medians(5 * repeats, check(TINY, TINY_INPUTS))[0].seconds:.2f} s")
    with Service(scratch / "data", log=subprocess.DEVNULL) as service:
        service.submit()
        times = []
        for _ in range(WARM_JOBS):
            began = time.perf_counter()
            assert service.get(f"/api/v1/jobs/{service.submit().json()['id']}/report").json()["verdict"] == "pass"
            times.append(time.perf_counter() - began)
    row(
        "The same from upload to report, on a warm service",
        f"{statistics.median(times):.3f} s; at most {max(times):.3f} s",
    )


def memory(models, scratch, repeats):
    table("Check", "Resident memory", "Time")
    batch = models / "resnet50.onnx", made.batch_of(models / "resnet50.npz", 32, scratch / "batch.npz")
    heavy = made.heavy(scratch / "heavy.onnx")
    for title, job in {
        "resnet50 at batch 32, `--memory 2GB`": check(*batch, "--memory", "2GB"),
        "The same with no budget": check(*batch),
        "4 GB of external weights, with no budget": check(heavy, heavy.with_suffix(".npz")),
    }.items():
        found = job()
        row(title, f"{found.gigabytes:.1f} GB", f"{found.seconds:.0f} s")


def scale(models, scratch, repeats):
    def batch(size):
        return check(models / "resnet50.onnx", made.batch_of(models / "resnet50.npz", size, scratch / f"{size}.npz"))

    def nodes(blocks):
        return check(model := made.deep(scratch / f"deep{blocks}.onnx", blocks), model.with_suffix(".npz"))

    def matching(blocks):
        original = made.deep(scratch / f"deep{blocks}.onnx", blocks)
        derived = made.scrambled_and_optimised(original, scratch / f"derived{blocks}.onnx")
        return check(derived, original.with_suffix(".npz"), "--against", original)

    table("What grows tenfold", "Before", "After", "Times slower")
    for title, job, size in (
        ("The batch of resnet50, from 3", batch, 3),
        ("The nodes, from 1,300", nodes, 100),
        ("The nodes, from 3,900", nodes, 300),
        ("The nodes, from 1,300, `--against` an optimised copy with every name changed", matching, 100),
    ):
        small, large = medians(repeats, job(size), job(10 * size))
        row(title, f"{small.seconds:.1f} s", f"{large.seconds:.1f} s", f"{large.seconds / small.seconds:.1f}")


def gpu(models, scratch, repeats):
    from nodewise.engine.arrays.device import choose_device
    from tests.benchmark import on_gpu

    device, model = choose_device("cuda"), models / "resnet50_seeded.onnx"
    small, large = (made.batch_of(model.with_suffix(".npz"), size, scratch / f"{size}.npz") for size in (4, 32))
    table("On the GPU", "Figure")
    row("Trace, local check and drift at batch 32", f"{1000 * on_gpu.observation_seconds(device, model, large):.0f} ms")
    kernel, copy = on_gpu.bandwidths(device.xp)
    row("The comparison kernel", f"{kernel / 1e12:.2f} TB/s, {kernel / copy:.0%} of a copy's")
    device.reclaim()
    ours, theirs = medians(
        repeats, check(model, small, device="cuda"), partial(run, [*PEER, "compare", model, small, "cuda"])
    )
    row("The whole process at batch 4", f"{ours.seconds:.1f} s, and Polygraphy {theirs.seconds:.0f} s")


def main():
    parts = {
        part.__name__: part
        for part in (healthy, faults, latency, history, memory, scale, decoders, large_decoder, repairs, gpu)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; by default all but the last")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]}")
    compile_as_installed()
    for name in given.parts or list(parts)[:-1]:
        with tempfile.TemporaryDirectory(prefix="nodewise-") as scratch:
            parts[name](given.models.resolve(), Path(scratch), given.repeats)


main()
