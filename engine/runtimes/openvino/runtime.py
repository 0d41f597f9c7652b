"""OpenVINO, on one of its devices. `--provider` names the device, and the provider's options are its properties."""

from dataclasses import dataclass, field
from typing import Any, Self

import onnx

from nodewise.engine.deployment import Deployment, FloatFormat, Target
from nodewise.engine.errors import InputError
from nodewise.engine.formats.onnx_saving import inferred_types
from nodewise.engine.runtimes.hosted.runtime import HostedRuntime
from nodewise.engine.runtimes.hosted.session import HostedSession
from nodewise.engine.runtimes.known_good import FAMILIES
from nodewise.engine.runtimes.protocol import Arithmetic, Crash, Session

HINT = "INFERENCE_PRECISION_HINT"
HINTS: dict[FloatFormat, str] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# This mode also keeps it from quantising the inputs of products with compressed weights.
EXACT = {HINT: "f32", "EXECUTION_MODE_HINT": "ACCURACY"}


@dataclass(frozen=True)
class OpenVino(HostedRuntime):
    title = "OpenVINO"
    _asked: dict[str, Arithmetic] = field(default_factory=dict, compare=False)

    @classmethod
    def chosen(cls, target: Target, deployment: Deployment, device: object = None) -> Self:
        if deployment.precision not in (None, *HINTS):
            raise InputError("wrong_options", f"OpenVINO computes in {', '.join(HINTS)}, and not in TF32.")
        runtime = super().chosen(target, deployment)
        try:
            runtime.arithmetic(deployment)
        except Crash as crash:
            if deployment.provider_options:
                raise InputError("wrong_options", f"OpenVINO does not take those options: {crash}") from crash
            raise InputError("no_provider", f"OpenVINO cannot use its device {runtime.provider}: {crash}") from crash
        return runtime

    def settings(self, deployment: Deployment | None) -> dict[str, Any]:
        hint = {HINT: HINTS[deployment.precision]} if deployment and deployment.precision else {}
        return {
            "provider": self.provider,
            "provider_options": deployment.provider_options | hint if deployment else EXACT,
        }

    def arithmetic(self, deployment: Deployment) -> Arithmetic:
        """The precision depends on the processor, even if one is asked for. So a compiled model is asked."""
        if (key := repr(settings := self.settings(deployment))) not in self._asked:
            facts = HostedSession(self.host, FAMILIES[0].case()[0], settings).facts
            precision: FloatFormat = next((name for name in HINTS if HINTS[name] == facts["precision"]), "float32")
            self._asked[key] = Arithmetic(compiles=True, precision=precision, quantised_group=facts["group"])
        return self._asked[key]

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        """It has sequences inside a model only. Those that were exposed stay hidden."""
        exposed = {value.name for value in model.graph.output if not value.HasField("type")}
        if hidden := {name for name, found in inferred_types(model).items() if found.dtype is None} & exposed:
            kept = [value for value in model.graph.output if value.name not in hidden]
            model = onnx.ModelProto.FromString(model.SerializeToString())
            del model.graph.output[:]
            model.graph.output.extend(kept)
        return super().open_as_written(model, deployment)


chosen = OpenVino.chosen
