"""A reproduction of each fault: the smallest model found that shows it, with real inputs."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.recorded.spread import measure_tolerances
from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_weights import gather_weights
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Diagnosis, FaultCase
from nodewise.engine.reproduce.placing import place
from nodewise.engine.runtimes.excerpt import declared, ever_larger, excerpt
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER, LEVELS
from nodewise.engine.runtimes.protocol import Crash, Runtime
from nodewise.engine.runtimes.trace import Trace, Tracer

SCRIPT = Path(__file__).with_name("script.py")
SCRIPT_NAME = "reproduce.py"
AS_WRITTEN = Deployment(level="none", provider_options={"use_tf32": "0"}, memory_reuse=False)
MAX_REPRODUCTIONS = 10
SCRIPT_SECONDS = 600


@dataclass(frozen=True)
class Bundle:
    subject: Subject
    device: Device
    runtime: Runtime
    deployment: Deployment
    faults: Sequence[Diagnosis]  # Each has a case.

    def write(self, folder: Path) -> list[Path]:
        """One folder for each fault whose script was run and showed it. Node names never become paths."""
        written, graph = [], self.subject.graph
        for number, fault in enumerate(self.faults[:MAX_REPRODUCTIONS], 1):
            assert fault.case is not None
            values = self._values(fault.case)
            for nodes in (*ever_larger(graph, fault.case.feeds, fault.nodes), graph.nodes):
                with tempfile.TemporaryDirectory(prefix="nodewise-") as draft:
                    if self._draft(Path(draft), nodes, values, fault.nodes, fault.case) and _shows(
                        Path(draft), fault.kind
                    ):
                        written.append(place(Path(draft), folder / f"test_{number}_{fault.kind}"))
                        break
        return written

    def _values(self, shown: FaultCase) -> Mapping[str, Array]:
        """What the nodes really read: onnxruntime's tensors, or the engine's where onnxruntime has none."""
        subject = self.subject
        with contextlib.suppress(Crash):
            trace = Tracer(subject.proto, subject.graph, self.device, self.runtime).trace(shown.feeds)
            return (trace.rounded or trace).arrays
        with contextlib.suppress(InputError, Unsupported):
            model = replace(subject.model, graph=subject.graph)
            return {**shown.feeds, **run_model(model, dict(shown.feeds), self.device, all_nodes=True)}
        return shown.feeds

    def _draft(
        self, folder: Path, nodes: Sequence[Node], values: Mapping[str, Array], blamed: Sequence[str], shown: FaultCase
    ) -> bool:
        part = excerpt(self.subject.proto, self.subject.graph, nodes, values, shown.right)
        if part is None or not gather_weights(part.proto):
            return False
        proto, inputs, outputs = part.proto, part.inputs, part.outputs
        right, tolerances = self._right_values(proto, inputs, outputs)
        if shown.right:
            right = {name: array for name, array in shown.right.items() if name in outputs}
        for value in proto.graph.output:
            if value.name in right:
                value.CopyFrom(declared(value.name, right[value.name], [None] * right[value.name].ndim))
        _save(folder, proto, inputs, right, tolerances)
        settings = self.deployment if shown.as_deployed else AS_WRITTEN
        case = asdict(settings) | {"level": LEVELS[settings.level], "provider": self.runtime.provider}
        case |= {"provider_options": {}} if self.runtime.provider == CPU_PROVIDER else {}
        case |= {"nodes": list(blamed), "inputs": list(inputs), "outputs": outputs}
        (folder / "case.json").write_text(json.dumps(case, indent=1), encoding="utf-8")
        return True

    def _right_values(
        self, proto: onnx.ModelProto, inputs: dict[str, HostArray], outputs: list[str]
    ) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        device = self.device
        try:
            model = Model("the reproduction", "onnx", "", read_graph(proto, "the reproduction"), proto)
            right = {
                n: a
                for n, a in run_model(model, inputs, device).items()
                if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"
            }
        except (InputError, Unsupported):
            return {}, {}
        spreads = measure_tolerances(model.graph, inputs, Trace(device, {}, {}), outputs)
        wide = np.dtype(np.float64)
        return right, {
            # The right values are themselves rounded to the model's type.
            name: device.download(Tensor(spreads[name], wide)) + np.nan_to_num(2 * np.abs(np.spacing(array)), posinf=0)
            for name, array in right.items()
            if array.dtype.kind == "f" and name in spreads
        }


def _save(
    folder: Path,
    proto: onnx.ModelProto,
    inputs: Mapping[str, HostArray],
    right: Mapping[str, HostArray],
    tolerances: Mapping[str, HostArray],
) -> None:
    """The tensors are there twice: as onnx_test_runner reads them, and as NumPy does."""
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    (data := folder / "test_data_set_0").mkdir()
    outputs = [value.name for value in proto.graph.output]
    named = {f"input_{n}": (name, array) for n, (name, array) in enumerate(inputs.items())}
    named |= {f"output_{n}": (name, right[name]) for n, name in enumerate(outputs) if name in right}
    for key, (name, array) in named.items():
        (data / f"{key}.pb").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    arrays = {key: array.astype(str) if array.dtype.kind == "O" else array for key, (_, array) in named.items()}
    arrays |= {f"tolerance_{n}": tolerances.get(name, np.zeros(())) for n, name in enumerate(outputs)}
    save_tensors(folder / "tensors.npz", arrays)
    shutil.copyfile(SCRIPT, folder / SCRIPT_NAME)


def _shows(folder: Path, kind: str) -> bool:
    command = [sys.executable, "-P", str(folder / SCRIPT_NAME)]
    printed = subprocess.run(command, capture_output=True, timeout=SCRIPT_SECONDS).stdout
    return printed.startswith(b"RAISES" if kind == "crash" else b"WRONG")
