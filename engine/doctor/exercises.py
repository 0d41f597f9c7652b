"""The doctor's tests. Each is a real check of a model whose verdict is known."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nodewise.engine.arrays.device import CPU, Device
from nodewise.engine.check import check
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.interpret.run import run_model
from nodewise.engine.report.health import Result
from nodewise.engine.report.schema import Report
from nodewise.engine.request import Options, Request, Source
from nodewise.engine.runtimes.known_good import FAMILIES, IMAGE, Case, Family, locale_case
from nodewise.engine.runtimes.protocol import Crash, Runtime, Session

NETWORK = Family(
    "a small classifier",
    IMAGE,
    """a = Conv <pads = [1, 1, 1, 1]> (x, w, k)  b = BatchNormalization (a, k, k, k, k)  c = Add (b, x)
    leak = LeakyRelu <alpha = 0.1> (c)  d = GlobalAveragePool (leak)  e = Flatten (d)  f = Gemm (e, v)
    y = Softmax (f)""",
    {"w": (32, 32, 3, 3), "k": (32,), "v": (32, 10)},
)
PLANTED, PLANTED_SLOPE = "leak", 0.101
# Both engines compute in float64, so their results in float32 differ by one rounding at most.
SAME_RESULT = 2.0**-22
ON_A_GPU = (
    "See that the GPU has free memory, that it has compute capability 7.5 or more, and that this onnxruntime has code "
    "for it. Install the gpu extra in a fresh environment, for the CUDA and cuDNN that belong to it."
)
ON_THE_CPU = "Install nodewise in a fresh environment. If that does not help, try another version of the runtime."


@dataclass(frozen=True)
class _WithPlantedFault:
    sound: Runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sound, name)

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        model = copy.deepcopy(model)
        for node in (node for node in model.graph.node if node.op_type == "LeakyRelu"):
            node.attribute[0].f = PLANTED_SLOPE
        return self.sound.open_as_written(model, deployment)


@dataclass(frozen=True)
class Exercises:
    device: Device
    runtime: Runtime

    def _report(self, case: Case, runtime: Runtime) -> Report:
        with tempfile.TemporaryDirectory(prefix="nodewise-") as folder:
            onnx.save(case[0], model := Path(folder, "known-good.onnx"))
            np.savez(inputs := Path(folder, "inputs.npz"), x=case[1]["x"])
            request = Request(Source.local(model), (Source.local(inputs),), None, Options(), None)
            return check(request, device=self.device, runtime=runtime).report

    def _failed(self, name: str, seen: str) -> Result:
        return Result(name, "failed", f"{seen} {ON_THE_CPU if self.device.buffers == 'cpu' else ON_A_GPU}")

    def passes(self, family: Family, dtype: str = "float32") -> Result:
        """Each node is within its bound, as written and as deployed."""
        name, (proto, feeds) = f"{family.name} in {dtype}", (case := family.case(dtype))
        try:
            self.runtime.open_as_written(proto).run(feeds)
            report = self._report(case, self.runtime)
        except (Crash, MemoryError) as error:
            return self._failed(name, f"{self.runtime.title} cannot run a known-good model of {family.name}: {error}.")
        if report.verdict != "pass":
            errors = (finding.message for finding in report.findings if finding.severity == "error")
            return self._failed(
                name, f"A known-good model of {family.name} does not pass. {next(errors, report.summary)}"
            )
        worst = max((node.local.ratio for node in report.nodes if node.local), default=0.0)
        return Result(name, "ok", f"The worst error is {worst:.2f} of its bound.")

    def names_a_planted_fault(self) -> Result:
        name, runtime = "a planted fault", _WithPlantedFault(self.runtime)
        report = self._report(NETWORK.case(), runtime)
        if [node.name for node in report.nodes if node.status == "wrong"] != [PLANTED]:
            return self._failed(name, f"A wrong LeakyRelu was not named alone. {report.summary}")
        return Result(name, "ok", "A slope that is off by 1% is named, and nothing else.")

    def engines_agree(self) -> Result:
        name = f"the engine on {self.device.engine}"
        for family in FAMILIES:
            proto, feeds = family.case()
            model = Model(family.name, "onnx", "", read_graph(proto, family.name), proto)
            got, right = (run_model(model, feeds, device)["y"] for device in (self.device, CPU))
            if not np.allclose(got, right, SAME_RESULT, SAME_RESULT * abs(right).max()):
                return self._failed(name, f"It computes {family.name} otherwise than on NumPy.")
        return Result(name, "ok", "It gives NumPy's results.")

    def has_the_locale(self) -> Result:
        name, (proto, feeds) = "the locale en_US.UTF-8", locale_case()
        try:
            self.runtime.open_as_written(proto).run(feeds)
        except Crash:
            remedy = "On Debian, install `locales` and run `localedef -i en_US -f UTF-8 en_US.UTF-8`."
            return Result(name, "limited", f"It is missing, so a model with StringNormalizer gets no verdict. {remedy}")
        return Result(name, "ok")
