"""Runs model.onnx on each test_data_set folder beside this script. Needs numpy, onnx and onnxruntime.

The exit status is 0 if every output is as stored. `onnx_test_runner <this folder>` reads the same files.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime


def tensors(folder: Path, role: str) -> dict[str, Any]:
    stored = (onnx.load_tensor(str(path)) for path in sorted(folder.glob(f"{role}_*.pb")))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}


def agrees(got: Any, want: Any) -> bool:
    """To a thousandth (in float16, a hundredth) of each value, or of the tensor's typical value."""
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    tolerance, finite = 1e-2 if want.dtype == np.float16 else 1e-3, np.abs(want[np.isfinite(want)].astype(float))
    return np.allclose(got, want, tolerance, tolerance * finite.sum() / max(finite.size, 1) + 1e-7, equal_nan=True)


def main(folder: Path) -> int:
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
    passed = []
    for data_set in sorted(folder.glob("test_data_set_*")):
        expected = tensors(data_set, "output")
        outputs = session.run(list(expected), tensors(data_set, "input"))
        differing = [name for name, got in zip(expected, outputs, strict=True) if not agrees(got, expected[name])]
        print(f"{data_set.name}: differs in {differing!a}" if differing else f"{data_set.name}: ok")
        passed.append(not differing)
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
