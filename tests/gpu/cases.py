"""The cases. Each gives what it saw, with a `failure` if that is not what is right."""

import fnmatch
import functools
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from nodewise.engine.arrays.device import choose_device
from tests.benchmark.timing import NODEWISE
from tests.engine.test_conformance import EXPECTED_FAILURES
from tests.gpu.kernels import DATA, KERNELS
from tests.support import conformance
from tests.support.models import SHARED, report_on, write_case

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


def models(device, folder):
    """Healthy models, NAME.onnx with NAME.npz. NAME_ANYTHING.onnx is also held to NAME.onnx."""
    for model in sorted(folder.glob("*.onnx")):
        check = partial(checked, device, model, model.with_suffix(".npz"))
        yield model.stem, check
        if device == "cuda":
            yield f"{model.stem}/without TF32", partial(check, provider_options={"use_tf32": "0"})
        if "_" in model.stem and (original := model.with_stem(model.stem.rpartition("_")[0])).exists():
            yield f"{model.stem}/against", partial(check, against=original)


def is_sound(device):
    try:
        return device_of(device).xp.ones(1).item() == 1
    except Exception:
        return False
