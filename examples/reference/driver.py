"""onnx's own reference implementation, as the smallest example of a runtime. See docs/runtimes.md."""

import onnx
from onnx.reference import ReferenceEvaluator

VERSION = onnx.__version__


def providers():
    return ["Python"]


class Session:
    def __init__(self, path, settings):
        self.evaluator, self.settings = ReferenceEvaluator(onnx.load(path)), settings

    def describe(self):
        """Each input's and output's name, type and shape. The last two may be left open."""
        return {side: [[name, "", []] for name in self.settings[side]] for side in ("inputs", "outputs")}

    def run(self, feeds):
        names = self.settings["outputs"]
        return dict(zip(names, self.evaluator.run(names, feeds), strict=True))
