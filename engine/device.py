"""Where the engine computes: CuPy on a GPU, NumPy otherwise. Arrays cross to and from the host only here."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from engine.errors import InputError, Unsupported
from engine.graph import DType, HostArray
from engine.precision import is_float
from engine.request import DeviceChoice

# NumPy and CuPy share no static type.
Array: TypeAlias = Any
ArrayModule: TypeAlias = Any


@dataclass(frozen=True)
class Tensor:
    """An array on the device, and its type in the model. A float may be held in a wider type than that."""

    data: Array
    dtype: DType


@dataclass(frozen=True)
class Device:
    engine: str
    xp: ArrayModule
    provider: str

    def upload(self, array: HostArray) -> Tensor:
        return Tensor(self.xp.asarray(storable(array)), array.dtype)

    def download(self, tensor: Tensor) -> HostArray:
        """The tensor on the host, rounded to its type in the model."""
        array = tensor.data if self.xp is np else tensor.data.get()
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(tensor.dtype, copy=False)


def storable(array: HostArray) -> HostArray:
    """The same values in a type that both array modules compute with."""
    if is_float(array.dtype):
        return array if array.dtype.type in (np.float16, np.float32, np.float64) else array.astype(np.float32)
    if array.dtype.kind not in "biu":
        raise Unsupported(f"The engine has no tensors of {'strings' if array.dtype.kind in 'OUS' else array.dtype}.")
    return array


CPU = Device("numpy", np, "CPUExecutionProvider")


def choose_device(choice: DeviceChoice) -> Device:
    if choice == "cpu":
        return CPU
    try:
        import cupy

        # CuPy imports without a GPU, and finds a missing driver or compiler only at its first kernel.
        cupy.arange(2).sum().item()
    except Exception as error:
        if choice == "auto":
            return CPU
        cause = "CuPy is not installed (the gpu extra brings it)" if isinstance(error, ImportError) else error
        raise InputError("no_gpu", f"The device cuda was asked for, but no GPU is usable: {cause}") from error
    return Device("cupy", cupy, "CUDAExecutionProvider")
