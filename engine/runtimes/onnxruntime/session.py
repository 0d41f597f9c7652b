"""One onnxruntime session, and what its errors mean."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from nodewise.engine.arrays.device import Device
from nodewise.engine.deployment import Level
from nodewise.engine.errors import Endless, InputError, Unsupported
from nodewise.engine.formats.onnx_loops import GUARD, with_loop_limits
from nodewise.engine.formats.onnx_weights import mapped_extent, mapped_files
from nodewise.engine.ir.bodies import NOT_ENDED
from nodewise.engine.ir.values import Array
from nodewise.engine.runtimes.onnxruntime.io_binding import run_on_device, run_session
from nodewise.engine.runtimes.protocol import Crash, Feeds, ValueInfo

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
NODE_IN_MESSAGE = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|Node:(\S+)|in node \((.+?)\)"
)
NO_MEMORY = re.compile(
    r"Failed to allocate memory|out of memory|alloc(ation)?[_ ]failed|bad_alloc|Available memory of", re.IGNORECASE
)
INFORMATION, FATAL_ONLY = 1, 4
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}


@contextlib.contextmanager
def crashes(provider: str) -> Iterator[None]:
    """Turn whatever onnxruntime raises into a Crash. Its exception types share no base but Exception.

    A full GPU says nothing of the model. On the host, an allocation is refused only when its size is absurd.
    """
    try:
        yield
    except (InputError, Unsupported, MemoryError, OSError):
        raise
    except Exception as error:
        message = str(error).strip()
        named = NODE_IN_MESSAGE.search(message)
        if re.search(f"running Reshape node. Name:'[^']*{GUARD}", message):
            loop = "".join(re.findall(r"running Loop node. Name:'(.*?)' Status", message)[-1:])
            raise Endless(f'In onnxruntime, the Loop "{loop}" {NOT_ENDED}') from error
        crash = Crash(message, named[named.lastindex or 0] if named else None, bool(NO_MEMORY.search(message)))
        raise MemoryError(crash) if crash.lacks_memory and provider != CPU_PROVIDER else crash from error


def session_options(level: Level, config: Mapping[str, str]) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[level])
    options.log_severity_level = FATAL_ONLY
    # The engine is computing at the same time, and idle threads that spin would take its cores.
    for key, value in {"session.intra_op.allow_spinning": "0", **config}.items():
        options.add_session_config_entry(key, value)
    return options


def _serialised(proto: onnx.ModelProto, options: Any) -> bytes:
    """onnxruntime takes the files of large weights only by their paths below one folder."""
    if files := mapped_files(proto):
        folder = os.path.commonpath([file.parent for file in files])
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        proto = copy.deepcopy(proto)
        for location in (tensor.external_data[0] for tensor in filter(mapped_extent, proto.graph.initializer)):
            location.value = Path(location.value).relative_to(folder).as_posix()
    return bytes(proto.SerializeToString())


@cache
def _load_cuda_libraries() -> None:
    onnxruntime.preload_dlls()


def _cuda_remedy() -> str:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "This build has none: uninstall it, and install onnxruntime-gpu[cuda,cudnn] in its place."
    return "Install the gpu extra, which brings the CUDA and cuDNN that it needs, or choose the device cpu."


class OnnxSession:
    def __init__(
        self,
        model: onnx.ModelProto,
        options: Any,
        provider: str,
        provider_options: Mapping[str, str],
        disabled: Sequence[str] = (),
    ) -> None:
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
        providers: list[Any] = [CPU_PROVIDER]
        if provider != CPU_PROVIDER:
            _load_cuda_libraries()
            providers.insert(0, (provider, dict(provider_options)))
        self._provider = provider
        settings = {"providers": providers, "enable_fallback": 0, "disabled_optimizers": list(disabled)}
        with crashes(provider):
            limited = with_loop_limits(data := _serialised(model, options))
            if limited is not data and options.optimized_model_filepath:  # The graph is saved without the limits.
                onnxruntime.InferenceSession(data, options, **settings)
                options.optimized_model_filepath = ""
            self._session = onnxruntime.InferenceSession(limited, options, **settings)
        if provider not in self._session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
            raise InputError("no_gpu", f"onnxruntime cannot load its CUDA provider. {_cuda_remedy()}")

    @cached_property
    def inputs(self) -> list[ValueInfo]:
        values = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        return [ValueInfo(value.name, value.type, value.shape) for value in values]

    @cached_property
    def outputs(self) -> list[ValueInfo]:
        return [ValueInfo(value.name, value.type, value.shape) for value in self._session.get_outputs()]

    @cached_property
    def _assigned(self) -> dict[str, str]:
        parts = self._session.get_provider_graph_assignment_info()
        return {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    def provider_of(self, node: str) -> str | None:
        # A node that onnxruntime turned into a weight, or expanded into a function's body, is assigned to nobody.
        return self._assigned.get(node, CPU_PROVIDER if self._provider == CPU_PROVIDER else None)

    def run(self, feeds: Feeds, device: Device | None = None) -> dict[str, Array]:
        with crashes(self._provider):
            if device and (device.buffers == "cuda") == (self._provider == CUDA_PROVIDER):
                return run_on_device(self._session, feeds, device)
            return run_session(self._session, feeds)

    def profile(self) -> str:
        return Path(self._session.end_profiling()).read_text(errors="replace")
