"""A reproduction of each fault: the smallest model found that shows it, with real inputs."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.recorded.spread import measure_tolerances
from nodewise.engine.checks.regions.holding import Regions
from nodewise.engine.deployment import Deployment
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_weights import gather_weights
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Diagnosis, FaultCase
from nodewise.engine.report.wording import listed
from nodewise.engine.reproduce.placing import place
from nodewise.engine.runtimes import drivers
from nodewise.engine.runtimes.excerpt import declared, ever_larger, excerpt
from nodewise.engine.runtimes.hosted.launch import interpreter
from nodewise.engine.runtimes.protocol import Crash, Runtime
from nodewise.engine.runtimes.trace import Trace, Tracer

SCRIPT, TRACED_DRIVER = (Path(__file__).with_name(name) for name in ("script.py", "traced_driver.py"))
SCRIPT_NAME = "reproduce.py"
MAX_REPRODUCTIONS = 10
SCRIPT_SECONDS = 600


@dataclass(frozen=True)
class Bundle:
    subject: Subject
    device: Device
    runtime: Runtime
    deployment: Deployment
    faults: Sequence[Diagnosis]  # Each has a case.
    others: Sequence[str] = ()  # The kinds of the errors that have none.

    def write(self, folder: Path) -> list[Path]:
        """One folder for each fault whose script was run and showed it. Node names never become paths."""
        written, graph = [], self.subject.graph
        for number, fault in enumerate(self.faults[:MAX_REPRODUCTIONS], 1):
            assert fault.case is not None
            values = self._values(fault.case)
            for nodes in (*ever_larger(graph, fault.case.feeds, fault.nodes), graph.nodes):
                with tempfile.TemporaryDirectory(prefix="nodewise-") as draft:
                    is_drafted = self._draft(Path(draft), nodes, values, fault.nodes, fault.case)
                    if is_drafted and _shows(Path(draft), fault.kind, self.runtime.script(None).python):
                        written.append(place(Path(draft), folder / f"test_{number}_{fault.kind}"))
                        break
        return written

    def shortfall(self, written: Sequence[Path]) -> str | None:
        """What to tell the user if `write` gave fewer folders than there are faults."""
        tried = self.faults[:MAX_REPRODUCTIONS]
        numbers = {int(folder.name.split("_")[1]) for folder in written}
        lacking = [fault for number, fault in enumerate(tried, 1) if number not in numbers]
        places = [fault.nodes[-1] if fault.nodes else "the model" for fault in lacking]
        said = [f"No reproduction was written for {listed(places)}: no script showed that fault again."] * bool(places)
        said += [f"Only the first {len(tried)} faults get a reproduction."] * (len(tried) < len(self.faults))
        if kinds := list(dict.fromkeys(self.others)):
            said.append(f"No reproduction was written for the {listed(kinds)} errors that only the whole check shows.")
        return " ".join(said) or None

    def _values(self, shown: FaultCase) -> Mapping[str, Array]:
        """What the nodes really read: onnxruntime's tensors, or the engine's where onnxruntime has none."""
        subject = self.subject
        with contextlib.suppress(Crash):
            trace = Tracer(subject.proto, subject.graph, self.device, self.runtime).trace(shown.feeds)
            if not trace.arithmetic.compiles:
                return (trace.rounded or trace).arrays
            return {**_filled_in(subject.graph, trace), **trace.arrays}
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
        right, tolerances = self._right_values(proto, inputs, outputs, shown)
        if shown.right:
            right = {name: array for name, array in shown.right.items() if name in outputs}
        for value in proto.graph.output:
            if value.name in right:
                value.CopyFrom(declared(value.name, right[value.name], [None] * right[value.name].ndim))
        _save(folder, proto, inputs, right, tolerances)
        script = self.runtime.script(self.deployment if shown.as_deployed else None)
        case = {"runtime": script.runtime, **script.settings, "nodes": list(blamed)}
        case |= {"inputs": list(inputs), "outputs": outputs}
        if not self.runtime.is_live:
            traced = self.runtime.open_as_written(proto).run(shown.feeds)
            case["traced"] = names = [name for name in right if name in traced]
            save_tensors(folder / "traced.npz", {name: traced[name] for name in names})
        shutil.copyfile(drivers().get(script.runtime, TRACED_DRIVER), folder / "driver.py")
        (folder / "case.json").write_text(json.dumps(case, indent=1), encoding="utf-8")
        return True

    def _right_values(
        self, proto: onnx.ModelProto, inputs: dict[str, HostArray], outputs: list[str], shown: FaultCase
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
        runtime, wide = self.runtime, np.dtype(np.float64)
        arithmetic = runtime.arithmetic(self.deployment) if shown.as_deployed else runtime.written_arithmetic
        if arithmetic.narrow_unit:
            regions = Regions(
                model.graph, Trace(device, {**model.graph.constants, **inputs}, {}, arithmetic=arithmetic)
            )
            spreads = {name: spread for name in spreads if (spread := regions.tolerance(name)) is not None}
        return right, {
            # The right values are themselves rounded to the model's type.
            name: device.download(Tensor(spreads[name], wide)) + np.nan_to_num(2 * np.abs(np.spacing(array)), posinf=0)
            for name, array in right.items()
            if array.dtype.kind == "f" and name in spreads
        }


def _filled_in(graph: Graph, trace: Trace) -> dict[str, Array]:
    """The tensors that a trace lacks, computed from those that it has."""
    hidden = replace(graph, nodes=tuple(n for n in graph.nodes if not all(name in trace.arrays for name in n.writes)))
    steps = ideal_run(trace.device, hidden, trace.arrays, trace.tensor)
    return {name: trace.device.download(tensor) for _, made in steps for name, tensor in made.items()}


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


def _shows(folder: Path, kind: str, python: str | None) -> bool:
    command = [*interpreter(python), str(folder / SCRIPT_NAME)]
    printed = subprocess.run(command, capture_output=True, timeout=SCRIPT_SECONDS).stdout
    return printed.startswith(b"RAISES" if kind == "crash" else b"WRONG")
