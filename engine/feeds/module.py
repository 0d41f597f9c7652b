"""A PyTorch module as the original. Its recording brings the samples too."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import fit
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.module_recording import ModuleRecording, Run, weight_key
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import HostArray, Sample
from nodewise.engine.report.schema import ModelReport


@dataclass(frozen=True)
class RecordedModule:
    recording: ModuleRecording
    tensor: Callable[[str], HostArray]

    @property
    def described(self) -> ModelReport:
        """It has no file, so its hash is that of what was recorded of its weights."""
        digest = hashlib.sha256()
        for name in self.recording.weights:
            digest.update(self.tensor(weight_key(name)).tobytes())
        return ModelReport(self.recording.name, "pytorch", digest.hexdigest())

    def sample(self, model: Model, run: Run) -> Sample:
        if lacking := [port.name for port in required_inputs(model.graph) if port.name not in run.feeds]:
            raise InputError("missing_input", f'The recording of {self.recording.name} lacks "{lacking[0]}".')
        ports = (port for port in model.graph.inputs if port.name in run.feeds)
        return {port.name: fit(model, port, Stored(self.tensor(run.feeds[port.name]), "inputs")) for port in ports}
