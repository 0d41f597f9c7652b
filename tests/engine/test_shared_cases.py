"""The recorded cases in ../shared, when that folder is there."""

import json

import numpy as np
import pytest

from engine.device import CPU
from engine.formats.model import load_model
from engine.request import Source
from engine.run import run_model
from engine.samples import read_samples
from tests.support.models import SHARED, assert_as_recorded, blamed, report_on

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no shared folder")

FAULTS = sorted(path.parent for path in SHARED.glob("faults/*/case.json"))
CNTK = sorted(path.parent for path in SHARED.glob("cntk/*/*/model.cntk"))


def saturates():
    """Without VNNI instructions, onnxruntime's 8-bit products saturate."""
    case = SHARED / "faults/kernel-matmulinteger-saturation"
    return report_on(case / "model.onnx", case / "inputs.npz", expected=case / "expected.npz").verdict == "fail"


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_no_node_is_blamed_wrongly_and_no_live_kernel_fault_passes(case):
    facts = json.loads((case / "case.json").read_text())
    report = report_on(case / "model.onnx", case / "inputs.npz")
    live = any(who.startswith("onnxruntime") for who in facts["wrong_in"]) and not facts["optimizer"]
    if facts["kind"] == "kernel" and live and ("saturation" not in case.name or saturates()):
        unchecked = [node.name for node in report.nodes if node.status == "unchecked"]
        assert blamed(report) == [("kernel", facts["culprits"])] or (
            not blamed(report) and unchecked == facts["culprits"]
        )
    elif facts["kind"] == "crash" and live:
        assert blamed(report) in ([("crash", facts["culprits"])], [("crash", [])])
    else:
        assert {kind for kind, _ in blamed(report)} <= {facts["kind"]} & {"precision"}


@pytest.mark.parametrize("case", CNTK, ids=lambda case: case.name)
def test_a_cntk_case_is_reproduced_and_proved(case):
    if "UserFunction" in json.loads((case / "case.json").read_text())["ops"]:
        report = report_on(case / "model.cntk", case / "inputs.npz")
        assert (report.verdict, "gen_model.Cube" in report.summary) == ("incomplete", True)
        return
    model = load_model(Source.local(case / "model.cntk"))
    (sample,) = read_samples(model, [Source.local(case / "inputs.npz")], [])
    # Where CNTK itself is known to be wrong, intended.npz holds the right values.
    right = [case / name for name in ("intended.npz", "nodes.npz", "expected.npz") if (case / name).exists()]
    assert_as_recorded(run_model(model, sample, CPU), next(path for path in right if path.name != "nodes.npz"))
    report = report_on(case / "model.cntk", case / "inputs.npz", expected=right[0])
    assert report.verdict == "pass", report.summary
    assert sum(entry.error is not None for entry in report.expected) == len(np.load(right[0]))
