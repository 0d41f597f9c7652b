"""Opening onnxruntime's sessions."""

import contextlib
import copy
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from nodewise.engine.arrays.device import CPU, Device
from nodewise.engine.deployment import Deployment, Level
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.onnx_weights import LARGE_ELEMENTS, mapped_extent, mapped_files

VERSION: str = onnxruntime.__version__
NODE_IN_MESSAGE = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|Node:(\S+)|in node \((.+?)\)"
)
NO_MEMORY = re.compile(r"Failed to allocate memory|out of memory|ALLOC(ATION)?_FAILED|bad_alloc|Available memory of")
PASS_IN_LOG = re.compile(r"GraphTransformer (\S+) modified: (\d) with status: (\w+)")
SIZE_IN_PROFILE = re.compile(r'"name" ?: ?"(.*?)_kernel_time".*?"output_size" ?: ?"(\d+)"')
TRUE_FLOAT32 = {"use_tf32": "0"}  # The bounds are those of true float32.
UNPACKED = {"session.disable_prepacking": "1"}
INFORMATION, FATAL_ONLY = 1, 4
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}


@dataclass(frozen=True)
class Saving:
    """Where onnxruntime is to write the graph that it really runs. The two files are in one folder."""

    model: Path
    weights: Path
    to_run: bool  # A session that is only opened for this need not pack its weights for their kernels.


class Crash(Exception):
    """onnxruntime refused the model, or raised while running it."""

    @property
    def node(self) -> str | None:
        found = NODE_IN_MESSAGE.search(str(self))
        return found[found.lastindex] if found and found.lastindex else None

    @property
    def lacks_memory(self) -> bool:
        return bool(NO_MEMORY.search(str(self)))


@contextlib.contextmanager
def crashes(device: Device = CPU) -> Iterator[None]:
    """Turn whatever onnxruntime raises into a Crash. Its exception types share no base but Exception.

    A full GPU says nothing of the model. On the host, an allocation is refused only when its size is absurd.
    """
    try:
        yield
    except (InputError, Unsupported, MemoryError, OSError):
        raise
    except Exception as error:
        crash = Crash(str(error).strip())
        raise MemoryError(crash) if crash.lacks_memory and device.provider != CPU.provider else crash from error


def _as_written(config: Mapping[str, str]) -> Any:
    options = _options("none", config)
    options.enable_mem_reuse = False  # Reuse makes some valid models raise.
    options.enable_cpu_mem_arena = False  # An arena is given back only with the last of its tensors.
    return options


def open_as_written(proto: onnx.ModelProto, device: Device, provider_options: Mapping[str, str] = TRUE_FLOAT32) -> Any:
    options = _as_written({"session.record_ep_graph_assignment_info": "1"})
    return _open(proto, options, device, provider_options)


def output_sizes(proto: onnx.ModelProto, device: Device, run: Callable[[Any], object]) -> dict[str, int]:
    """The bytes that each node gives, by its name, from onnxruntime's profile of one run."""
    options = _as_written(UNPACKED)
    with tempfile.TemporaryDirectory(prefix="nodewise-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        run(session := _open(proto, options, device, TRUE_FLOAT32))
        profile = Path(session.end_profiling()).read_text(errors="replace")
    # It is meant to be JSON, but names are written into it as they are.
    return {name: int(size) for name, size in SIZE_IN_PROFILE.findall(profile)}


def open_as_deployed(
    proto: onnx.ModelProto, device: Device, deployment: Deployment, saving: Saving | None = None
) -> Any:
    options = _options(deployment.level, deployment.session_config)
    options.enable_mem_reuse = deployment.memory_reuse
    if saving:
        options.optimized_model_filepath = str(saving.model)
        prefix = "session.optimized_model_external_initializers"
        entries = {f"{prefix}_file_name": saving.weights.name, f"{prefix}_min_size_in_bytes": str(LARGE_ELEMENTS)}
        for key, value in (entries | ({} if saving.to_run else UNPACKED)).items():
            options.add_session_config_entry(key, value)
    return _open(proto, options, device, deployment.provider_options, deployment.disabled_optimizers)


def passes_run(proto: onnx.ModelProto, device: Device, deployment: Deployment) -> dict[str, bool]:
    """The optimiser passes in the order of their first run, and whether each changed the graph.

    onnxruntime tells this only in its log, which it writes straight to the standard error descriptor.
    """
    options = _options(deployment.level, deployment.session_config)
    options.log_severity_level = INFORMATION
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with contextlib.suppress(Crash), crashes():  # The log up to a crash is still of use.
                _open(proto, options, device, deployment.provider_options, deployment.disabled_optimizers)
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        lines = PASS_IN_LOG.findall(log.read().decode(errors="replace"))
    passes: dict[str, bool] = {}
    for name, modified, status in lines:
        passes[name] = passes.get(name, False) or modified == "1" or status != "OK"
    return passes


def _options(level: Level, config: Mapping[str, str]) -> Any:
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


def _open(
    proto: onnx.ModelProto,
    options: Any,
    device: Device,
    provider_options: Mapping[str, str],
    disabled: Sequence[str] = (),
) -> Any:
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    providers: list[Any] = [CPU.provider]
    if device.provider != CPU.provider:
        onnxruntime.preload_dlls()
        providers.insert(0, (device.provider, dict(provider_options)))
    session = onnxruntime.InferenceSession(
        _serialised(proto, options), options, providers=providers, enable_fallback=0, disabled_optimizers=list(disabled)
    )
    if device.provider not in session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
        raise InputError(
            "no_gpu",
            "There is a GPU, but onnxruntime cannot load its CUDA provider. "
            "Install the gpu extra, which brings CUDA and cuDNN, or choose the device cpu.",
        )
    return session
