"""Shows a fault: python reproduce.py. It needs only numpy and onnxruntime.

Exits with 1 while the fault is there, and with 0 once onnxruntime gives the right values.
"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


def main(folder: Path) -> int:
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    data = np.load(folder / "tensors.npz")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, case["level"])
    options.enable_mem_reuse = case["memory_reuse"]
    for key, value in case["session_config"].items():
        options.add_session_config_entry(key, value)
    if case["provider"] == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    try:
        session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"),
            options,
            providers=[(case["provider"], case["provider_options"])],
            disabled_optimizers=case["disabled_optimizers"],
            enable_fallback=0,
        )
        results = session.run(case["outputs"], {name: data[f"input_{n}"] for n, name in enumerate(case["inputs"])})
    except Exception as error:
        print(f"RAISES: {error!a}")
        return 1
    wrong = 0
    for n, (name, got) in enumerate(zip(case["outputs"], results, strict=True)):
        if f"output_{n}" not in data:
            continue
        want = data[f"output_{n}"]
        if got.shape != want.shape:
            wrong += 1
            print(f"WRONG: {name!a} has the shape {got.shape}, where {want.shape} is right")
            continue
        off = got != want
        if want.dtype.kind == "f":
            off &= ~np.isclose(got, want, 0, data[f"tolerance_{n}"], equal_nan=True)
        if off.any():
            wrong += 1
            at = tuple(int(index) for index in np.argwhere(off)[0])
            print(f"WRONG: {off.sum()} of {off.size} values of {name!a}; at {at}, {got[at]} where {want[at]} is right")
    if not wrong:
        print(f"onnxruntime {onnxruntime.__version__} gives the right values.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
