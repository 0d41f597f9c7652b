"""Where the engine computes: CuPy on a GPU, NumPy otherwise. Arrays cross to and from the host only here."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nodewise.engine.arrays.gpu import NoGpu, described, driver_version, working_cupy
from nodewise.engine.arrays.mapped import count_read
from nodewise.engine.errors import InputError
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import (
    NOTHING,
    STRING,
    Array,
    ArrayModule,
    Container,
    Tensor,
    arrays_in,
    each_array,
    holds_numbers,
    is_numbers,
    map_of,
    sequence_of,
)
from nodewise.engine.request import DeviceChoice

# A value as onnxruntime's interface has it: an array, a list for a sequence, a dict for a map, or None for nothing.
HostValue: TypeAlias = Any

MEMORY_SHARE = 0.75  # With no budget from the user.


@dataclass(frozen=True)
class Device:
    engine: str
    xp: ArrayModule
    memory: int  # The bytes that a check may fill with tensors.
    # Where onnxruntime is to leave its results, in its own words, and how one of them becomes an array with no copy.
    buffers: str = "cpu"
    adopt: Callable[[Any, DType, object], Array] | None = None
    reclaim: Callable[[], None] = lambda: None  # Gives back what the array module has freed but still holds.
    strict: bool = False  # The user set `memory`, so no size may be guessed.
    description: str = "the CPU"  # Of a GPU: its name, compute capability, driver and CuPy.
    fallback: str = ""  # Why this is the CPU, on a machine that has an NVIDIA driver.

    def within(self, memory: int | None) -> "Device":
        return replace(self, memory=min(self.memory, memory), strict=True) if memory else self

    def upload(self, array: HostValue) -> Tensor:
        """An array that lies on the device already is taken as it is."""
        if isinstance(array, np.ndarray):
            count_read(array)
        elif is_numbers(array) and not isinstance(array, np.generic):
            return Tensor(array, array.dtype)
        value = _contained(array)
        # An empty container does not show its elements' type, and nothing depends on it.
        dtype = next((a.dtype if holds_numbers(a) else STRING for a in arrays_in(value)), np.dtype(np.float32))
        return Tensor(self.place(each_array(value, storable)), dtype)

    def download(self, tensor: Tensor) -> HostValue:
        """The tensor on the host, rounded to its type in the model."""
        with np.errstate(over="ignore", invalid="ignore"):
            return _plain(each_array(on_host(tensor.data), lambda array: array.astype(tensor.dtype, copy=False)))

    def place(self, value: Array) -> Array:
        """An array or container on this device, wherever it was. Strings stay on the host."""
        if isinstance(value, Container):
            return each_array(value, self.place)
        if isinstance(value, str) or (isinstance(value, np.ndarray) and not holds_numbers(value)):
            return storable(np.asarray(value))
        return self.xp.asarray(value)


def on_host(value: Array) -> Array:
    return each_array(value, lambda array: array.get() if hasattr(array, "get") else np.asarray(array))


def _contained(value: HostValue) -> Array:
    if isinstance(value, list):
        return sequence_of(map(_contained, value))
    if isinstance(value, dict):
        keys, values = np.array(list(value)), np.array(list(value.values()))
        # Python's floats do not show their type, and the maps that onnxruntime makes are of float32.
        return map_of(storable(keys), values.astype(np.float32) if values.dtype.kind == "f" else values)
    return NOTHING if value is None else np.asarray(value)


def _plain(value: Array) -> HostValue:
    if not isinstance(value, Container):
        return value
    if value.keys is not None:
        return dict(zip(value.keys.tolist(), value.items[0].tolist(), strict=True))
    return None if value.kind == "nothing" else [_plain(item) for item in value.items]


def storage_type(dtype: DType) -> DType:
    """The type in which the engine holds elements of this type: for numbers, one that both array modules have."""
    if dtype.kind in "OUS":
        return STRING
    if dtype.isbuiltin != 2:  # 2 marks the types that ml_dtypes adds to NumPy.
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.uint8 if dtype.name.startswith("u") else np.int8)


def storable(array: HostArray) -> HostArray:
    """The same values in their storage type."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    return array.astype(storage_type(array.dtype), copy=False)


def _host_bytes() -> int:
    """The machine's memory, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


CPU = Device("numpy", np, int(MEMORY_SHARE * _host_bytes()))


def _cupy_array(value: Any, dtype: DType, owner: object) -> Array:
    """A view of an OrtValue on the GPU. It keeps `owner` alive."""
    import cupy

    if not (size := value.tensor_size_in_bytes()):
        return cupy.empty(value.shape(), dtype)
    memory = cupy.cuda.UnownedMemory(value.data_ptr(), size, owner, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tuple(value.shape()), dtype, cupy.cuda.MemoryPointer(memory, 0))


def choose_device(choice: DeviceChoice) -> Device:
    if choice == "cpu":
        return CPU
    if (driver := driver_version()) is None and choice == "auto":
        return CPU
    try:
        cupy = working_cupy(driver)
    except NoGpu as error:
        if choice == "auto":
            return replace(CPU, fallback=f"There is an NVIDIA driver, but no GPU is usable: {error}")
        raise InputError("no_gpu", f"The device cuda was asked for, but no GPU is usable: {error}") from error

    def reclaim() -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    reclaim()
    memory = int(MEMORY_SHARE * cupy.cuda.runtime.memGetInfo()[0])
    return Device("cupy", cupy, memory, "cuda", _cupy_array, reclaim, description=described(cupy))
