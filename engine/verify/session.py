"""Opening onnxruntime's sessions."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from engine.deployment import Deployment, Level
from engine.device import CPU, Device
from engine.errors import InputError

VERSION: str = onnxruntime.__version__
NODE_IN_MESSAGE = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|Node:(\S+)|in node \((.+?)\)"
)
PASS_IN_LOG = re.compile(r"GraphTransformer (\S+) modified: (\d) with status: (\w+)")
INFORMATION, FATAL_ONLY = 1, 4
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}


class Crash(Exception):
    """onnxruntime refused the model, or raised while running it."""

    @property
    def node(self) -> str | None:
        found = NODE_IN_MESSAGE.search(str(self))
        return found[found.lastindex] if found and found.lastindex else None


@contextlib.contextmanager
def crashes() -> Iterator[None]:
    """Turn whatever onnxruntime raises into a Crash. Its exception types share no base but Exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise Crash(str(error).strip()) from error


def open_as_written(model: bytes, device: Device) -> Any:
    options = _options("none", {"session.record_ep_graph_assignment_info": "1"})
    options.enable_mem_reuse = False  # Reuse makes some valid models raise.
    return _open(model, options, device, {"use_tf32": "0"})  # The bounds are those of true float32.


def open_as_deployed(model: bytes, device: Device, deployment: Deployment, save_to: Path | None = None) -> Any:
    """With `save_to`, onnxruntime writes the graph that it really runs to that file."""
    options = _options(deployment.level, deployment.session_config)
    options.enable_mem_reuse = deployment.memory_reuse
    if save_to:
        options.optimized_model_filepath = str(save_to)
    return _open(model, options, device, deployment.provider_options, deployment.disabled_optimizers)


def passes_run(model: bytes, device: Device, deployment: Deployment) -> dict[str, bool]:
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
                _open(model, options, device, deployment.provider_options, deployment.disabled_optimizers)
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


def _open(
    model: bytes, options: Any, device: Device, provider_options: Mapping[str, str], disabled: Sequence[str] = ()
) -> Any:
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    providers: list[Any] = [CPU.provider]
    if device.provider != CPU.provider:
        onnxruntime.preload_dlls()
        providers.insert(0, (device.provider, dict(provider_options)))
    session = onnxruntime.InferenceSession(
        model, options, providers=providers, enable_fallback=0, disabled_optimizers=list(disabled)
    )
    if device.provider not in session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
        raise InputError(
            "no_gpu",
            "There is a GPU, but onnxruntime cannot load its CUDA provider. "
            "Install the gpu extra, which brings CUDA and cuDNN, or choose the device cpu.",
        )
    return session
