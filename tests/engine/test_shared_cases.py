"""The recorded cases in ../shared, when that folder is there."""

import json

import numpy as np
import onnxruntime
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER
from tests.support.models import SHARED, assert_as_recorded, blamed, report_on

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no shared folder")

FAULTS = sorted(path.parent for path in SHARED.glob("faults/*/case.json"))
CNTK = sorted(path.parent for path in SHARED.glob("cntk/*/*/model.cntk"))
EXPORTS = [case for case in CNTK if (case / "export.onnx").exists()]
EXPORT_FINDINGS = {
    "agrees": set(),
    "differs": {"conversion", "kernel"},
    "rejected": {"crash", "conversion"},
    "runtime": {"crash", "optimizer"},
}


def shows_here(case):
    """Two faults depend on the processor: 8-bit saturation needs x86 without VNNI, and the blocked layout x86."""
    session = onnxruntime.InferenceSession(case / "model.onnx", providers=[CPU_PROVIDER])
    right = np.load(case / "expected.npz")
    results = zip(session.run(list(right), dict(np.load(case / "inputs.npz"))), right.values(), strict=True)
    return any(got.shape != want.shape or not np.allclose(got, want, 1e-3, 1e-3) for got, want in results)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_a_fault_case_gets_its_kind_its_culprit_and_its_cure(case):
    facts = json.loads((case / "case.json").read_text())
    kind, culprits = facts["kind"], set(facts["culprits"])
    report = report_on(case / "model.onnx", case / "inputs.npz")
    live = kind in ("kernel", "optimizer", "crash") and any(who.startswith("onnxruntime") for who in facts["wrong_in"])
    if ("saturation" in case.name or "nchwc" in case.name) and not shows_here(case):
        live = False
    if kind in ("precision", "ambiguous"):
        assert [(finding.kind, set(finding.nodes)) for finding in report.findings] == [(kind, culprits)]
        assert report.verdict == "pass" or "NaN or infinite" in report.summary
    elif live:
        ((found, nodes),) = blamed(report)
        assert (found, set(report.findings[0].optimizers)) == (kind, set(facts["optimizer"]))
        assert set(nodes) == culprits if kind == "kernel" else set(nodes) & culprits
    else:
        assert report.verdict == "pass", report.summary


@pytest.mark.parametrize("case", EXPORTS, ids=lambda case: case.name)
def test_cntks_own_export_is_judged_as_labelled(case):
    wanted = EXPORT_FINDINGS[json.loads((case / "case.json").read_text())["export"]]
    if case.name == "norm-mvn":  # Its label allows 1e-3. The export drops epsilon, which moves the result by 1e-5.
        wanted = {"conversion"}
    report = report_on(case / "export.onnx", case / "inputs.npz", against=case / "model.cntk")
    assert wanted & {kind for kind, _ in blamed(report)} if wanted else report.verdict == "pass", report.summary


@pytest.mark.parametrize("case", CNTK, ids=lambda case: case.name)
def test_a_cntk_case_is_reproduced_and_proved(case):
    if "UserFunction" in json.loads((case / "case.json").read_text())["ops"]:
        report = report_on(case / "model.cntk", case / "inputs.npz")
        assert (report.verdict, "gen_model.Cube" in report.summary) == ("incomplete", True)
        return
    model = load_model(Source.local(case / "model.cntk"))
    (sample,) = read_samples(model, [Source.local(case / "inputs.npz")])
    # Where CNTK itself is known to be wrong, intended.npz holds the right values.
    right = [case / name for name in ("intended.npz", "nodes.npz", "expected.npz") if (case / name).exists()]
    assert_as_recorded(run_model(model, sample, CPU), next(path for path in right if path.name != "nodes.npz"))
    report = report_on(case / "model.cntk", case / "inputs.npz", expected=right[0])
    assert report.verdict == "pass", report.summary
    assert sum(entry.error is not None for entry in report.expected) == len(np.load(right[0]))
