"""Getting CuPy to work on the GPU, or saying why it cannot."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from nodewise.engine.arrays.subnormals import keep_subnormals

CUDA = 13  # The major version for which the gpu extra's CuPy and onnxruntime are built.
OLDEST_DRIVER = 580  # The first series to support it.


class NoGpu(Exception):
    """The message is the cause, with its remedy."""


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as 13020 for 13.2. None if there is no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int(0)))
    return version.value


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _without_a_home() -> None:
    """CuPy makes its kernel cache's folder as it is imported, and a service's user may have no home."""
    try:
        folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy/kernel_cache")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        os.environ |= {"CUPY_CACHE_IN_MEMORY": "1", "CUPY_CACHE_DIR": tempfile.gettempdir()}


def working_cupy(driver: int | None) -> Any:
    if driver is None:
        raise NoGpu(f"there is no NVIDIA driver. Install one of series {OLDEST_DRIVER} or newer.")
    _without_a_home()
    try:
        import cupy

        keep_subnormals()
        # CuPy imports without a GPU, and finds a missing device or compiler only at its first kernel.
        cupy.arange(2).sum().item()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise NoGpu("CuPy is not installed. The gpu extra brings it.") from error
        if 0 < driver < 1000 * CUDA:
            old = f"the driver supports CUDA {_dotted(driver)}, and the gpu extra needs {CUDA}"
            raise NoGpu(f"{old}. Install a driver of series {OLDEST_DRIVER} or newer.") from error
        raise NoGpu(f"CuPy cannot run a kernel. {type(error).__name__}: {' '.join(str(error).split())}") from error
    return cupy


def described(cupy: Any) -> str:
    runtime = cupy.cuda.runtime
    gpu = runtime.getDeviceProperties(runtime.getDevice())
    return (
        f"{gpu['name'].decode()}, compute capability {gpu['major']}.{gpu['minor']}, "
        f"a driver for CUDA {_dotted(runtime.driverGetVersion())}, CuPy {cupy.__version__}"
    )
