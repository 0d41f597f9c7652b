"""Shows a fault: python reproduce.py. It needs only NumPy and the runtime that driver.py, beside it, runs.

Exits with 1 while the fault is there, and with 0 once the runtime gives the right values.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np


def main(folder: Path) -> int:
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    data, driver = np.load(folder / "tensors.npz"), runpy.run_path(str(folder / "driver.py"))
    try:
        session = driver["Session"](str(folder / "model.onnx"), case)
        results = session.run({name: data[f"input_{n}"] for n, name in enumerate(case["inputs"])})
    except Exception as error:
        print(f"RAISES: {error!a}")
        return 1
    wrong = 0
    for n, name in enumerate(case["outputs"]):
        if f"output_{n}" not in data or not isinstance(results.get(name), np.ndarray):
            continue
        got, want = results[name], data[f"output_{n}"]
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
        print(" ".join(filter(None, [case["runtime"], driver["VERSION"], "gives the right values."])))
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
