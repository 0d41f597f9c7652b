"""The `device` fixture: NumPy, and CuPy on a GPU or else its simulation."""

import functools
import shutil
from dataclasses import replace

import pytest

from nodewise.engine.arrays.device import CPU, Device, choose_device


@functools.cache
def has_gpu():
    return choose_device("auto").engine == "cupy"


@pytest.fixture(scope="session")
def cupy_device():
    if has_gpu():
        yield replace(choose_device("cuda"), buffers="cpu", adopt=None)  # These tests know the CPU provider's faults.
        return
    pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("the simulation compiles the CUDA kernels with g++")
    import cupyx.scipy
    import cupyx.scipy.special
    import scipy.special

    from tests.support.simulated_cupy import SimulatedModule, adopt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cupyx.scipy, "special", SimulatedModule(scipy.special, cupyx.scipy.special))
        yield Device("simulated cupy", SimulatedModule(), CPU.memory, "cpu", adopt)


@pytest.fixture(scope="session", params=["numpy", "cupy"])
def device(request):
    return CPU if request.param == "numpy" else request.getfixturevalue("cupy_device")
