"""All that a runtime needs beside its driver, if it compiles whole models. A subclass says how to set it up."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import onnx

from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_saving import inferred_types
from nodewise.engine.runtimes.hosted.process import Host
from nodewise.engine.runtimes.hosted.session import HostedSession
from nodewise.engine.runtimes.protocol import Arithmetic, Feeds, Saving, Script, Session


def offered_provider(wanted: str, offered: list[str], title: str) -> str:
    """Case and onnxruntime's suffix may be left out: `tensorrt` is TensorrtExecutionProvider."""
    for provider in offered:
        if wanted.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError("no_provider", f"This {title} has no provider {wanted}. It has {', '.join(offered)}.")


def refuse_session_settings(deployment: Deployment, title: str) -> None:
    if replace(deployment, provider_options={}, precision=None) != Deployment():
        raise InputError(
            "wrong_options",
            f"Optimisation levels, optimisers, session entries and memory reuse are onnxruntime's. {title} has none.",
        )


@dataclass(frozen=True)
class HostedRuntime:
    title: ClassVar[str]
    is_live: ClassVar[bool] = True
    folding: ClassVar[None] = None
    shortcomings: ClassVar[tuple[str, ...]] = ()
    written_arithmetic: ClassVar[Arithmetic] = Arithmetic(compiles=True)

    host: Host
    provider: str

    @classmethod
    def chosen(cls, target: Target, deployment: Deployment, device: object = None) -> Self:
        """With no provider named, the driver's first."""
        refuse_session_settings(deployment, cls.title)
        offered = (host := Host(target.runtime, target.python)).about.providers
        return cls(host, offered_provider(target.provider or offered[0], offered, cls.title))

    @property
    def name(self) -> str:
        return self.host.runtime

    @property
    def version(self) -> str:
        return self.host.about.version

    def settings(self, deployment: Deployment | None) -> dict[str, Any]:
        """What the driver's session gets. With no deployment, it is to compute in the model's own types."""
        return {"provider": self.provider, "provider_options": deployment.provider_options if deployment else {}}

    def arithmetic(self, deployment: Deployment) -> Arithmetic:
        return Arithmetic(compiles=True, precision=deployment.precision or "float32")

    def accepted(self, model: Model) -> Model:
        return model

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        return HostedSession(self.host, model, self.settings(deployment))

    def open_as_deployed(self, model: onnx.ModelProto, deployment: Deployment, saving: Saving | None = None) -> Session:
        """With no optimiser, it is also to compute in the model's own types."""
        return self.open_as_written(model, None if deployment.level == "none" else deployment)

    def output_sizes(self, model: onnx.ModelProto, feeds: Feeds) -> dict[str, int]:
        """As far as shape inference tells."""
        model = copy.deepcopy(model)
        for port in (port for port in model.graph.input if hasattr(feeds.get(port.name), "shape")):
            port.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, feeds[port.name].shape)
            )
        sizes = {name: port.nbytes for name, port in inferred_types(model).items() if port.nbytes is not None}
        known = (node for node in model.graph.node if all(name in sizes for name in node.output if name))
        return {node.name: sum(sizes.get(name, 0) for name in node.output) for node in known}

    def suspect_optimizers(self, model: onnx.ModelProto, deployment: Deployment) -> Iterator[list[str]]:
        return iter(())

    def script(self, deployment: Deployment | None) -> Script:
        return Script(self.name, self.settings(deployment), self.host.python)
