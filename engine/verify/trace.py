"""onnxruntime runs the model as written, and hands over every tensor."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx
import onnxruntime
from onnx import helper

from engine.device import CPU, Device, Tensor
from engine.errors import InputError, Unsupported
from engine.graph import Graph, HostArray

VERSION: str = onnxruntime.__version__
READABLE_TYPE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
NODE_IN_MESSAGE = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|Node:(\S+)|in node \((.+?)\)"
)
FATAL_ONLY = 4


class Crash(Exception):
    """onnxruntime refused the model, or raised while running it."""

    @property
    def node(self) -> str | None:
        found = NODE_IN_MESSAGE.search(str(self))
        return found[found.lastindex] if found and found.lastindex else None


@dataclass(frozen=True)
class Trace:
    device: Device
    arrays: Mapping[str, HostArray]  # Constants and inputs too.
    providers: Mapping[str, str | None]  # By node name.
    # A second run of a float16 model, in which each node read exactly the tensors that are shown. See _with_barriers.
    rounded: "Trace | None" = None

    def tensor(self, name: str) -> Tensor | None:
        try:
            return self.device.upload(self.arrays[name]) if name in self.arrays else None
        except Unsupported:
            return None


def _with_barriers(proto: onnx.ModelProto, narrow: Collection[str]) -> onnx.ModelProto:
    """Make every consumer of these tensors read them in their own type.

    The CPU provider computes chains of float16 nodes in float32, and hands over a rounded copy of what the next node
    really reads. It cannot skip the rounding across an Identity whose result is an output.
    """
    fenced = onnx.ModelProto()
    fenced.CopyFrom(proto)
    for node in list(fenced.graph.node):
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = before = f"{name} (before rounding)"
                fenced.graph.node.append(helper.make_node("Identity", [before], [name], name=before))
    return fenced


class Tracer:
    """Opens onnxruntime's sessions on first use, and keeps them for further samples."""

    def __init__(self, proto: onnx.ModelProto, graph: Graph, device: Device) -> None:
        self._proto, self._graph, self._device = proto, graph, device

    def trace(self, sample: Mapping[str, HostArray]) -> Trace:
        try:
            plain, *fenced = (self._run(session, sample) for session in self._sessions)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's exception types share no base but this.
            raise Crash(str(error).strip()) from error
        return replace(plain, rounded=fenced[0]) if fenced else plain

    def _run(self, session: Any, sample: Mapping[str, HostArray]) -> Trace:
        names = [output.name for output in session.get_outputs() if READABLE_TYPE.fullmatch(output.type)]
        traced = dict(zip(names, session.run(names, dict(sample)), strict=False))
        return Trace(self._device, {**self._graph.constants, **sample, **traced}, self._providers(session))

    @cached_property
    def _sessions(self) -> list[Any]:
        inner = [name for name in self._graph.producers if name not in self._graph.outputs]
        additions = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in inner]))
        # Serialised messages merge when they are joined, which spares a copy of the weights.
        sessions = [self._create(self._proto.SerializeToString() + additions.SerializeToString())]
        if narrow := {output.name for output in sessions[0].get_outputs() if output.type == "tensor(float16)"}:
            fenced = _with_barriers(self._proto, narrow)
            sessions.append(self._create(fenced.SerializeToString() + additions.SerializeToString()))
        return sessions

    def _create(self, model: bytes) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # Reuse makes some valid models raise.
        options.log_severity_level = FATAL_ONLY
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # The engine is computing at the same time, and idle threads that spin would take its cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
        provider = self._device.provider
        providers: list[Any] = [CPU.provider]
        if provider != CPU.provider:
            onnxruntime.preload_dlls()
            providers.insert(0, (provider, {"use_tf32": "0"}))  # The bounds are those of true float32.
        session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
        if provider not in session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
            raise InputError(
                "no_gpu",
                "There is a GPU, but onnxruntime cannot load its CUDA provider. "
                "Install the gpu extra, which brings CUDA and cuDNN, or choose the device cpu.",
            )
        return session

    def _providers(self, session: Any) -> dict[str, str | None]:
        assigned = {
            node.name: part.ep_name
            for part in session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        # A node that onnxruntime turned into a weight, or expanded into a function's body, is assigned to nobody.
        default = CPU.provider if self._device.provider == CPU.provider else None
        return {node.name: assigned.get(node.name, default) for node in self._graph.nodes}
