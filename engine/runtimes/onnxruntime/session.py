"""One onnxruntime session, in this process or in a host, and what its errors mean."""

import contextlib
import copy
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Endless, InputError, Unsupported
from nodewise.engine.formats.onnx_loops import GUARD, with_loop_limits
from nodewise.engine.formats.onnx_weights import mapped_extent, mapped_files
from nodewise.engine.ir.bodies import NOT_ENDED
from nodewise.engine.ir.graph import Graph
from nodewise.engine.ir.values import Array
from nodewise.engine.runtimes.hosted.process import Host
from nodewise.engine.runtimes.hosted.session import HostedSession, packed, unpacked
from nodewise.engine.runtimes.onnxruntime import driver
from nodewise.engine.runtimes.onnxruntime.io_binding import run_on_device
from nodewise.engine.runtimes.protocol import CPU_PROVIDER, CUDA_PROVIDER, Crash, Feeds, ValueInfo

Settings = dict[str, Any]  # As the driver takes them.

NODE_IN_MESSAGE = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|Node:(\S+)|in node \((.+?)\)"
)
NO_MEMORY = re.compile(
    r"Failed to allocate memory|out of memory|alloc(ation)?[_ ]failed|bad_alloc|Available memory of", re.IGNORECASE
)
PLACEMENT = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] +(?:(All nodes|Node\(s\)) placed on \[(\w+)|\S+ \((.*)\))")
VERBOSE, INFORMATION = 0, 1


@contextlib.contextmanager
def crashes(provider: str) -> Iterator[None]:
    """Turn whatever onnxruntime raises into a Crash. Its exception types share no base but Exception.

    A full GPU says nothing of the model. On the host, an allocation is refused only when its size is absurd.
    """
    try:
        yield
    except (InputError, Unsupported, MemoryError, OSError, ImportError):
        raise
    except Exception as error:
        message = str(error).strip()
        named = NODE_IN_MESSAGE.search(message)
        if re.search(f"running Reshape node. Name:'[^']*{GUARD}", message):
            loop = "".join(re.findall(r"running Loop node. Name:'(.*?)' Status", message)[-1:])
            raise Endless(f'In onnxruntime, the Loop "{loop}" {NOT_ENDED}') from error
        node, lacks_memory = named[named.lastindex or 0] if named else None, bool(NO_MEMORY.search(message))
        crash = Crash(message, node, lacks_memory, getattr(error, "log", ""))
        raise MemoryError(crash) if crash.lacks_memory and provider != CPU_PROVIDER else crash from error


def amended(settings: Settings, config: Mapping[str, str] | None = None, **session_options: object) -> Settings:
    """With more session entries, and more attributes of SessionOptions."""
    return settings | {
        "session_config": {**settings["session_config"], **(config or {})},
        "session_options": settings.get("session_options", {}) | session_options,
    }


def _serialised(proto: onnx.ModelProto, settings: Settings) -> tuple[bytes, Settings]:
    """onnxruntime takes the files of large weights only by their paths below one folder."""
    if files := mapped_files(proto):
        folder = os.path.commonpath([file.parent for file in files])
        settings = amended(settings, {"session.model_external_initializers_file_folder_path": folder})
        proto = copy.deepcopy(proto)
        for location in (tensor.external_data[0] for tensor in filter(mapped_extent, proto.graph.initializer)):
            location.value = Path(location.value).relative_to(folder).as_posix()
    return bytes(proto.SerializeToString()), settings


def _cuda_remedy() -> str:
    if CUDA_PROVIDER not in driver.providers():
        return "This build has none: uninstall it, and install onnxruntime-gpu[cuda,cudnn] in its place."
    return "Install the gpu extra, which brings the CUDA and cuDNN that it needs, or choose the device cpu."


class OnnxSession:
    """In this process, on the CPU or the CUDA provider."""

    def __init__(self, model: onnx.ModelProto, settings: Settings, limited: bool = True) -> None:
        self._provider = settings["provider"]
        try:
            with crashes(self._provider):
                data, settings = _serialised(model, settings)
                self._driven = driver.Session(with_loop_limits(data) if limited else data, settings)
        except ImportError as error:
            raise InputError("no_gpu", f"onnxruntime cannot load its CUDA provider. {_cuda_remedy()}") from error

    @staticmethod
    def log_of(model: onnx.ModelProto, settings: Settings) -> str:
        """onnxruntime writes its log straight to the standard error descriptor."""
        with tempfile.TemporaryFile() as log:
            standard_error = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                with contextlib.suppress(Crash):  # The log up to a crash is still of use.
                    OnnxSession(model, settings)
            finally:
                os.dup2(standard_error, 2)
                os.close(standard_error)
            log.seek(0)
            return log.read().decode(errors="replace")

    @cached_property
    def inputs(self) -> list[ValueInfo]:
        return [ValueInfo(*port) for port in self._driven.describe()["inputs"]]

    @cached_property
    def outputs(self) -> list[ValueInfo]:
        return [ValueInfo(*port) for port in self._driven.describe()["outputs"]]

    @cached_property
    def _assigned(self) -> dict[str, str]:
        parts = self._driven.session.get_provider_graph_assignment_info()
        return {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    def provider_of(self, node: str) -> str | None:
        # A node that onnxruntime turned into a weight, or expanded into a function's body, is assigned to nobody.
        return CPU_PROVIDER if self._provider == CPU_PROVIDER else self._assigned.get(node)

    def shows(self, graph: Graph) -> set[str]:
        return set()

    def run(self, feeds: Feeds, device: Device | None = None) -> dict[str, Array]:
        with crashes(self._provider):
            beside = device and (device.buffers == "cuda") == (self._provider == CUDA_PROVIDER)
            if device and beside and (results := run_on_device(self._driven.session, feeds, device)) is not None:
                return results
            return unpacked(self._driven.run(packed(feeds)))

    def profile(self) -> str:
        return self._driven.profile()


class HostedOnnxSession(HostedSession):
    """Where each node runs is read from the log, in which every version tells it."""

    def __init__(self, host: Host, model: onnx.ModelProto, settings: Settings, limited: bool = True) -> None:
        if settings["provider"] != CPU_PROVIDER:
            settings = amended(settings, log_severity_level=VERBOSE)
        with crashes(settings["provider"]):
            super().__init__(host, model, settings, with_loop_limits if limited else bytes)
        self._placed: dict[str, str] = {}
        provider = self._others = self._provider  # A compiled node has another name than those that it stands for.
        for scope, named, node in PLACEMENT.findall(self.log):
            provider = named or provider
            if scope == "All nodes":
                self._others = provider
            elif not scope:
                self._placed[node] = provider

    def provider_of(self, node: str) -> str | None:
        return self._placed.get(node, self._others)

    def shows(self, graph: Graph) -> set[str]:
        """The tensors that pass from one provider to another."""
        crossing = ((name, node) for node in graph.nodes for name in node.reads if name in graph.producers)
        placed = self.provider_of
        return {name for name, node in crossing if placed(node.name) != placed(graph.producers[name].name)}

    def call(self, method: str, *arguments: object) -> Any:
        with crashes(self._provider):
            return super().call(method, *arguments)

    def profile(self) -> str:
        return str(self.call("profile"))
