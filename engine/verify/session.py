"""Opening onnxruntime's sessions. No other module calls onnxruntime."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import onnxruntime

from engine.device import CPU, Device
from engine.errors import InputError

VERSION: str = onnxruntime.__version__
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
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # Reuse makes some valid models raise.
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # The engine is computing at the same time, and idle threads that spin would take its cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    providers: list[Any] = [CPU.provider]
    if device.provider != CPU.provider:
        onnxruntime.preload_dlls()
        providers.insert(0, (device.provider, {"use_tf32": "0"}))  # The bounds are those of true float32.
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
    if device.provider not in session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
        raise InputError(
            "no_gpu",
            "There is a GPU, but onnxruntime cannot load its CUDA provider. "
            "Install the gpu extra, which brings CUDA and cuDNN, or choose the device cpu.",
        )
    return session
