"""The `device` fixture: NumPy, and CuPy on a GPU or else its simulation."""

import functools

import pytest

from engine.device import CPU, Device, choose_device


@functools.cache
def has_gpu():
    return choose_device("auto").engine == "cupy"


@pytest.fixture(scope="session")
def cupy_device():
    if has_gpu():
        yield choose_device("cuda")
        return
    pytest.importorskip("cupy")
    import cupyx.scipy
    import cupyx.scipy.special
    import scipy.special

    from tests.support.simulated_cupy import SimulatedModule

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cupyx.scipy, "special", SimulatedModule(scipy.special, cupyx.scipy.special))
        yield Device("simulated cupy", SimulatedModule(), CPU.provider)


@pytest.fixture(scope="session", params=["numpy", "cupy"])
def device(request):
    return CPU if request.param == "numpy" else request.getfixturevalue("cupy_device")
