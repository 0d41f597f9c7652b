"""Measures the check on real models: python -m tests.measure [--plant] NAME.onnx..., each with NAME.npz beside it.

With --plant, it also moves one element of each float32 node's result by 1/1000 of the result's largest value, and
counts the nodes at which the local check notices.
"""

import sys
from pathlib import Path

import numpy as np

from nodewise.engine.arrays.device import CPU
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from tests.support.models import report_on
from tests.support.planting import judge_planted, trace_of


def planted(path):
    model = load_model(Source.local(path))
    trace = trace_of(model, dict(np.load(path.with_suffix(".npz"))), CPU)
    results = {node: trace.arrays[node.outputs[0]] for node in model.graph.nodes}
    nodes = [node for node, y in results.items() if y.dtype == np.float32 and y.any()]
    missed = [node.name for seed, node in enumerate(nodes) if judge_planted(node, trace, 1e-3, seed).status != "wrong"]
    return f"caught {len(nodes) - len(missed)} of {len(nodes)} planted errors {missed or ''}"


if __name__ == "__main__":
    for model_path in (Path(argument) for argument in sys.argv[1:] if argument != "--plant"):
        report = report_on(model_path, model_path.with_suffix(".npz"))
        worst = max((node for node in report.nodes if node.status == "ok"), key=lambda node: node.local.ratio)
        print(f"{model_path.stem}: {report.verdict}. {report.summary}")
        print(f"  worst ratio {worst.local.ratio:.2f} ({worst.op}); first output {report.outputs[0].drift}")
        if "--plant" in sys.argv:
            print(f"  {planted(model_path)}")
