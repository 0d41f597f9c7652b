"""Stands for a runtime that cannot be run from here. traced.npz holds what it gave, by the outputs' names.

To try it again, run model.onnx on the inputs in test_data_set_0, and save its outputs over that file.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

VERSION = ""


class Session:
    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        self.traced, self.outputs = np.load(Path(model).with_name("traced.npz")), settings["traced"]

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return {name: self.traced[name] for name in self.outputs}
