"""Runs a model in onnxruntime, from 1.16 on. It needs only NumPy and onnxruntime."""

from __future__ import annotations

import ctypes
import os
import re
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()  # Older releases do not read the variable.

VERSION = onnxruntime.__version__
CPU_PROVIDER, FATAL_ONLY = "CPUExecutionProvider", 4
PLAIN_TYPE = re.compile(r"((seq|optional|tensor)\(|map\(\w+,)+(float|float16|double|bool|string|u?int(8|16|32|64))\)+")
# The types that NumPy lacks, with ONNX's number for each and its bits. They cross as (type, shape, bytes).
NARROW = {"bfloat16": (16, 16), "float8e4m3fn": (17, 8), "float8e4m3fnuz": (18, 8), "float8e5m2": (19, 8)}
NARROW.update({"float8e5m2fnuz": (20, 8), "uint4": (21, 4), "int4": (22, 4), "float4e2m1": (23, 4)})
NARROW.update({"float8e8m0": (24, 8), "uint2": (25, 2), "int2": (26, 2)})


def providers() -> list[str]:
    return list(onnxruntime.get_available_providers())


def opened(model: str | bytes, settings: dict[str, Any]) -> Any:
    options, provider = onnxruntime.SessionOptions(), settings["provider"]
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, settings["level"])
    options.enable_mem_reuse, options.log_severity_level = settings["memory_reuse"], FATAL_ONLY
    for name, value in settings.get("session_options", {}).items():
        setattr(options, name, value)
    for key, value in settings["session_config"].items():
        options.add_session_config_entry(key, value)
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    if provider.startswith(("CUDA", "Tensorrt")) and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    first = [(provider, settings["provider_options"])] if provider != CPU_PROVIDER else []
    session = onnxruntime.InferenceSession(
        model,
        options,
        providers=[*first, CPU_PROVIDER],
        disabled_optimizers=set(settings["disabled_optimizers"]),
        enable_fallback=0,
    )
    session.disable_fallback()
    if provider not in session.get_providers():  # onnxruntime itself only warns, and uses the CPU.
        raise ImportError(f"onnxruntime {VERSION} cannot load {provider} here, with the options that it was given.")
    return session


def _element(written: str) -> str:
    return written[len("tensor(") : -1].lower()


def _given(value: Any) -> Any:
    if not isinstance(value, tuple):
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.require(value, requirements="C"))
    try:
        given = onnxruntime.OrtValue.ortvalue_from_shape_and_type(value[1], NARROW[value[0]][0])
    except (TypeError, ValueError, RuntimeError):
        raise NotImplementedError(f"onnxruntime {VERSION} cannot be given {value[0]} from Python.") from None
    if value[2].size:
        ctypes.memmove(given.data_ptr(), value[2].ctypes.data, value[2].size)
    return given


def _taken(value: Any) -> Any:
    element = _element(value.data_type())
    if element not in NARROW:
        return np.asarray(value.numpy())
    if value.device_name().lower() != "cpu":
        raise ValueError("onnxruntime has left an output on the device")
    size = -(-int(np.prod(value.shape())) * NARROW[element][1] // 8)
    return element, value.shape(), np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", np.uint8)


def run_session(session: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    """Each output that can be handed over. No cast of onnxruntime's stands between a kernel and its check.

    Narrow tensors need an interface that takes only arrays of numbers, so with other inputs they are left out.
    """

    def run(method: Any, names: list[str], given: dict[str, Any]) -> dict[str, Any]:
        results = method(names, given) if names else []
        return {name: results[n] for n, name in enumerate(names)}

    types = {output.name: output.type for output in session.get_outputs()}
    narrow = [name for name in types if _element(types[name]) in NARROW]
    plain = [name for name in types if PLAIN_TYPE.fullmatch(types[name])]
    given = {name: _given(value) if isinstance(value, tuple) else value for name, value in feeds.items()}
    arrays = [value for value in feeds.values() if not isinstance(value, tuple)]
    if not narrow or not all(hasattr(value, "dtype") and value.dtype.kind not in "OUS" for value in arrays):
        return run(session.run, plain, given)
    tensors = [name for name in plain if types[name].startswith("tensor")]
    values = run(session.run_with_ort_values, narrow + tensors, {name: _given(feeds[name]) for name in feeds})
    taken = {name: _taken(value) for name, value in values.items()}
    if len(tensors) == len(plain):
        return taken
    # That interface gives no containers. A second run does, and they belong with the first if nothing was drawn anew.
    again = run(session.run, plain, given)
    repeated = all(np.array_equal(again[name], taken[name], again[name].dtype.kind == "f") for name in tensors)
    return {**again, **taken} if repeated else taken


class Session:
    def __init__(self, model: str | bytes, settings: dict[str, Any]) -> None:
        self.session = opened(model, settings)

    def describe(self) -> dict[str, Any]:
        session = self.session
        sides = {"inputs": session.get_inputs() + session.get_overridable_initializers()}
        sides["outputs"] = session.get_outputs()
        return {side: [[port.name, port.type, port.shape] for port in ports] for side, ports in sides.items()}

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return run_session(self.session, feeds)

    def profile(self) -> str:
        return str(self.session.end_profiling())
