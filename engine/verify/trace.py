"""onnxruntime runs the model as written, and hands over every tensor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from engine.device import CPU, Device, Tensor
from engine.errors import InputError, Unsupported
from engine.graph import DType, Graph, HostArray

VERSION: str = onnxruntime.__version__
# The CPU provider computes chains of these types in float32. Exposing such a tensor gives a rounded copy of what
# the next node really reads, whereas exposing only a cast of it to float32 gives the unrounded value.
NARROW_TYPES: dict[str, DType] = {
    "tensor(float16)": np.dtype(np.float16),
    "tensor(bfloat16)": np.dtype(ml_dtypes.bfloat16),
}
READABLE_TYPE = re.compile(r"tensor\((float|double|bool|u?int(8|16|32|64))\)")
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
    narrow: Mapping[str, DType]  # The true types of the arrays that were handed over as float32.
    providers: Mapping[str, str | None]  # By node name.

    def tensor(self, name: str) -> Tensor | None:
        try:
            return self.device.upload(self.arrays[name], self.narrow.get(name)) if name in self.arrays else None
        except Unsupported:
            return None


class Tracer:
    """One onnxruntime session, opened on first use."""

    def __init__(self, proto: onnx.ModelProto, graph: Graph, device: Device) -> None:
        self._proto, self._graph, self._device = proto, graph, device
        self._session: Any = None
        self._narrow: dict[str, DType] = {}
        self._exposed: dict[str, str] = {}  # A session output, and the tensor that it shows.

    def trace(self, sample: Mapping[str, HostArray]) -> Trace:
        try:
            if self._session is None:
                self._open()
            arrays = self._session.run(list(self._exposed), dict(sample))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's exception types share no base but this.
            raise Crash(str(error).strip()) from error
        traced = dict(zip(self._exposed.values(), arrays, strict=False))
        return Trace(self._device, {**self._graph.constants, **sample, **traced}, self._narrow, self._providers())

    def _open(self) -> None:
        inner = [name for name in self._graph.producers if name not in self._graph.outputs]
        additions = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in inner]))
        # Serialised messages merge when they are joined, which spares a copy of the weights.
        self._session = self._create(self._proto.SerializeToString() + additions.SerializeToString())
        types = {output.name: output.type for output in self._session.get_outputs()}
        self._exposed = {name: name for name in self._graph.producers if READABLE_TYPE.fullmatch(types[name])}
        self._narrow = {
            name: NARROW_TYPES[types[name]] for name in self._graph.producers if types[name] in NARROW_TYPES
        }
        if self._narrow:
            self._session = self._create(self._with_casts(types).SerializeToString())

    def _with_casts(self, types: Mapping[str, str]) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in types if name not in self._narrow)
        for name in self._narrow:
            shown = f"{name} (as float32, for nodewise)"
            proto.graph.node.append(helper.make_node("Cast", [name], [shown], name=shown, to=onnx.TensorProto.FLOAT))
            proto.graph.output.add(name=shown)
            self._exposed[shown] = name
        return proto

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

    def _providers(self) -> dict[str, str | None]:
        assigned = {
            node.name: part.ep_name
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        # A node that onnxruntime turned into a weight, or expanded into a function's body, is assigned to nobody.
        default = CPU.provider if self._device.provider == CPU.provider else None
        return {node.name: assigned.get(node.name, default) for node in self._graph.nodes}
