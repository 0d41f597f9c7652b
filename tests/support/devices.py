"""The `device` fixture: NumPy, and CuPy on a GPU or else its simulation."""

import functools
import shutil

import pytest

from nodewise.engine.arrays.device import CPU, Device, choose_device


@functools.cache
def has_gpu():
    return choose_device("auto").engine == "cupy"


@pytest.fixture(scope="session")
def cupy_device():
    if has_gpu():
        yield choose_device("cuda")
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
        yield Device("simulated cupy", SimulatedModule(), CPU.provider, CPU.memory, "cpu", adopt)


@pytest.fixture(scope="session", params=["numpy", "cupy"])
def device(request):
    return CPU if request.param == "numpy" else request.getfixturevalue("cupy_device")
