"""Checking one small model against another."""

import numpy as np
import onnx

from tests.support.models import report_on, write_case


def report_on_pair(folder, original, derived, options=None, **inputs):
    onnx.save(original, folder / "original.onnx")
    return report_on(*write_case(folder, derived, **inputs), against=folder / "original.onnx", **options or {})


def report_on_recording(folder, model, recorded, options=None, **inputs):
    np.savez(folder / "recorded.npz", **recorded)
    return report_on(*write_case(folder, model, **inputs), expected=folder / "recorded.npz", **options or {})


def limits(report):
    return {limit.kind: limit.nodes for limit in report.coverage}
