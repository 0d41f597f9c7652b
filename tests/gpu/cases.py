"""The cases. Each gives what it saw, with a `failure` if that is not what is right."""

import fnmatch
import functools
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from nodewise.engine.arrays.device import choose_device
from nodewise.engine.request import Options, Request, Source
from nodewise.workers.child import Child
from nodewise.workers.examining import Examination, results_of
from nodewise.workers.task import Task, offer_of, run_task
from tests.benchmark.timing import NODEWISE
from tests.engine.test_conformance import EXPECTED_FAILURES
from tests.gpu.kernels import DATA, KERNELS
from tests.support import conformance
from tests.support.models import SHARED, TINY, TINY_INPUTS, blamed, report_on, write_case

device_of = functools.cache(choose_device)


def seen(report, verdicts=("pass",)):
    nodes = sorted(
        report.nodes, key=lambda node: (node.status in ("wrong", "unchecked"), node.local.ratio if node.local else 0)
    )
    return {
        "failure": None if report.verdict in verdicts else report.summary,
        "verdict": report.verdict,
        "findings": [[f.kind, f.severity, f.nodes[:4], f.message[:500]] for f in report.findings[:6]],
        "coverage": [
            [limit.kind, limit.message[:200]] for limit in report.coverage if limit.kind in ("unchecked", "fallback")
        ][:4],
        "worst": [
            [n.op, n.provider, n.status, n.local and n.local.ratio, n.reason and n.reason[:300]] for n in nodes[:-5:-1]
        ],
    }


def _kernel(device, kernel, dtype, data):
    model, inputs = kernel.build(dtype, data)
    with tempfile.TemporaryDirectory() as folder:
        return seen(report_on(*write_case(Path(folder), model, **inputs), device=device_of(device)))


def kernels(device):
    for data in DATA:
        for name, kernel in KERNELS.items():
            for dtype in ("float32",) if kernel.op == "Celu" else ("float32", "float16"):
                yield f"{name}/{dtype}/{data}", partial(_kernel, device, kernel, dtype, data)


def _conforms(device, case):
    conformance.run_case(case, device_of(device))
    return {}


def operators(device):
    """The engine alone, on the cases that ship with onnx."""
    for name, case in conformance.cases().items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in EXPECTED_FAILURES):
            yield name, partial(_conforms, device, case)


def checked(device, model, *inputs, verdicts=("pass",), **options):
    return seen(report_on(model, *inputs, device=device_of(device), **options), verdicts)


def cntk(device):
    for case in sorted(path.parent for path in SHARED.glob("cntk/*/*/model.cntk")):
        right = next(path for name in ("intended.npz", "expected.npz") if (path := case / name).exists())
        overflows = any(values.dtype.kind == "f" and np.isinf(values).any() for values in np.load(right).values())
        if "UserFunction" not in json.loads((case / "case.json").read_text())["ops"] and not overflows:
            yield case.name, partial(checked, device, case / "model.cntk", case / "inputs.npz", expected=right)


def _blames_nothing_else(device, case):
    """The faults are those of the CPU provider, so CUDA may well be right."""
    report = report_on(case / "model.onnx", case / "inputs.npz", device=device_of(device))
    culprits = set(json.loads((case / "case.json").read_text())["culprits"])
    is_right = all(culprits.intersection(nodes) for _, nodes in blamed(report))
    return seen(report, ("pass", "fail") if is_right else ())


def faults(device):
    for case in sorted(path.parent for path in SHARED.glob("faults/*/case.json")):
        yield case.name, partial(_blames_nothing_else, device, case)


def _ends_as_labelled(device, case):
    facts = json.loads((case / "case.json").read_text())
    command = [*NODEWISE, "check", *facts["arguments"], "--device", device]
    done = subprocess.run(command, cwd=case, capture_output=True, text=True, check=False)
    is_right = done.returncode in np.atleast_1d(facts["status"])
    return {"failure": None if is_right else f"Status {done.returncode}: {done.stdout[:1500]}{done.stderr[-2500:]}"}


def field(device):
    """Through the command and its child process."""
    for case in sorted(path.parent for path in SHARED.glob("field/*/case.json")):
        yield case.name, partial(_ends_as_labelled, device, case)


def _in_float16(device, model):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), half := Path(folder, "half.onnx"))
        return checked(device, half, model.with_suffix(".npz"), against=model)


def models(device, resnet):
    """The healthy models beside that one, NAME.onnx with NAME.npz. NAME_ANYTHING.onnx is also held to NAME.onnx."""
    yield f"{resnet.stem}/in float16", partial(_in_float16, device, resnet)
    for model in sorted({resnet, *resnet.parent.glob("*.onnx")}):
        check = partial(checked, device, model, model.with_suffix(".npz"))
        yield model.stem, check  # On CUDA, that is with TF32.
        if device == "cuda":
            yield f"{model.stem}/without TF32", partial(check, provider_options={"use_tf32": "0"})
        if "_" in model.stem and (original := model.with_stem(model.stem.rpartition("_")[0])).exists():
            yield f"{model.stem}/against", partial(check, against=original)


def _doctor(device):
    results = list(results_of(Examination(device)))
    failures = [f"{result.name}: {result.detail}" for result in results if result.status == "failed"]
    return {"failure": failures, "tests": list(map(vars, results))}


def _jobs_of_a_worker(device):
    """Two, since the child stays warm between them."""
    request = Request(Source.local(TINY), (Source.local(TINY_INPUTS),), options=Options(device=device))
    with Child(supervised=True) as child:
        offer, reports = offer_of(child), [run_task(child, Task(request)).report for _ in range(2)]
    engines = {report.environment.engine for report in reports}
    if device == "cuda" and (offer.device != "cuda" or offer.trouble or engines != {"cupy"}):
        return {"failure": f"It offers {offer}, and ran on {engines}. {offer.trouble}"}
    return next((found for found in map(seen, reports) if found["failure"]), {"offer": str(offer)})


def installation(device):
    yield "the doctor", partial(_doctor, device)
    yield "jobs in a worker's child", partial(_jobs_of_a_worker, device)


def is_sound(device):
    try:
        return device_of(device).xp.ones(1).item() == 1
    except Exception:
        return False
