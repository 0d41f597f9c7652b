"""The whole examination, and the quick part that a GPU passes before it judges anything."""

import contextlib
import hashlib
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from nodewise.engine import __version__
from nodewise.engine.arrays.device import CPU, Device, choose_device
from nodewise.engine.deployment import DEFAULT_RUNTIME, Deployment, Target
from nodewise.engine.doctor.exercises import NETWORK, Exercises
from nodewise.engine.errors import NodewiseError, explained
from nodewise.engine.report.health import Distrust, Result
from nodewise.engine.request import DeviceChoice
from nodewise.engine.runtimes.choosing import runtime_for
from nodewise.engine.runtimes.known_good import FAMILIES
from nodewise.engine.runtimes.onnxruntime.installation import builds
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.protocol import Crash, Runtime

_passed: set[str] = set()  # For a process that can write no cache.


def _outcome(name: str, exercise: Callable[[], Result]) -> Result:
    try:
        return exercise()
    except Exception as error:
        return Result(name, "failed", str(explained(error)))


def _with_its_provider(choice: DeviceChoice) -> Device:
    """CuPy can work where onnxruntime's CUDA provider does not load."""
    device = choose_device(choice)
    if device.buffers == "cpu" or _has_passed(device, OnnxRuntime.beside(device)):
        return device
    try:
        with contextlib.suppress(Crash, MemoryError):  # The exercises tell of those.
            OnnxRuntime.beside(device).open_as_written(FAMILIES[0].case()[0])
    except NodewiseError as error:
        if choice != "auto":
            raise
        return replace(CPU, fallback=str(error))
    return device


def _record(device: Device, runtime: Runtime) -> Path:
    """The file whose presence says that the quick part has passed on this device, with these versions."""
    versions = f"{device.description} {runtime.provider} {runtime.version} {__version__} {onnx.__file__}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 It cannot raise.
    return cache / "nodewise" / f"passed-{hashlib.sha256(versions.encode()).hexdigest()[:16]}"


def _has_passed(device: Device, runtime: Runtime) -> bool:
    return (record := _record(device, runtime)).name in _passed or os.access(record, os.F_OK)


def quick_part(device: Device, runtime: Runtime) -> list[Distrust]:
    """Only a pass is remembered, since a failure may be that of a GPU which is full for the moment."""
    if _has_passed(device, runtime):
        return []
    exercises, found = Exercises(device, runtime), []
    for family in FAMILIES:
        if (result := _outcome(family.name, partial(exercises.passes, family))).status != "ok":
            reason = f"This installation fails `nodewise doctor`, which says nothing of the model. {result.detail}"
            found.append(Distrust(family.operators, reason))
    if not found:
        _passed.add((record := _record(device, runtime)).name)
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return found


def examined_device(choice: DeviceChoice) -> tuple[Device, list[Distrust]]:
    """The device for a check, and what it must not judge."""
    device = _with_its_provider(choice)
    return device, [] if device.buffers == "cpu" else quick_part(device, OnnxRuntime.beside(device))


def exercised(device: Device, runtime: Runtime) -> Iterator[Result]:
    exercises = Exercises(device, runtime)
    if device.engine != CPU.engine:
        yield _outcome("the engine", exercises.engines_agree)
    for dtype in ("float32", "float16"):
        yield from (_outcome(family.name, partial(exercises.passes, family, dtype)) for family in (*FAMILIES, NETWORK))
    yield _outcome("a planted fault", exercises.names_a_planted_fault)
    if runtime.name == DEFAULT_RUNTIME:
        yield _outcome("the locale", exercises.has_the_locale)


def examine(choice: DeviceChoice, target: Target | None = None) -> Iterator[Result]:
    runtimes = ", ".join(" ".join(build) for build in builds().items()) or f"onnxruntime {OnnxRuntime().version}"
    versions = f"nodewise {__version__}, {runtimes}, onnx {onnx.__version__}, Python {platform.python_version()}"
    yield Result("versions", "ok", versions)
    try:
        device = _with_its_provider(choice)
    except NodewiseError as error:
        yield Result("device", "failed", str(error))
        return
    if device.fallback:
        yield Result("device", "limited", f"Checks run on the CPU. {device.fallback}")
    else:
        yield Result("device", "ok", device.description)
    runtime: Runtime = OnnxRuntime.beside(device)
    if target and target != Target():
        try:
            runtime = runtime_for(target, Deployment(), device)
        except NodewiseError as error:
            yield Result("runtime", "failed", str(error))
            return
        yield Result("runtime", "ok", f"{runtime.title} {runtime.version} on {runtime.provider}")
    is_sound = True
    for result in exercised(device, runtime):
        is_sound &= result.status != "failed"
        yield result
    if not is_sound:  # The next check is to look again.
        with contextlib.suppress(OSError):
            _record(device, runtime).unlink()
