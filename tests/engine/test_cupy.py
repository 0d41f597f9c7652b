"""The engine's independence, and the checks that hold it to CuPy where there is no GPU."""

import ast
import subprocess
import sys

import numpy as np
import pytest

from nodewise.engine.arrays.device import choose_device
from nodewise.engine.errors import InputError
from tests.support.devices import has_gpu
from tests.support.models import ROOT
from tests.support.single_node import computed

cupy = pytest.importorskip("cupy")

from tests.support.simulated_cupy import NotOnDevice, SimulatedModule  # noqa: E402

TREES = {path: ast.parse(path.read_text()) for path in (ROOT / "engine").rglob("*.py")}


def test_every_name_taken_from_the_array_module_exists_in_cupy():
    """This reaches the branches that no test runs."""
    names = {
        node.attr
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] == "xp"
    }
    assert "matmul" in names
    assert {name for name in names if not hasattr(cupy, name)} == set()


def test_the_engine_never_uses_onnx_reference():
    for path, tree in TREES.items():
        mentions = [
            ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom | ast.Attribute)
        ]
        assert not [
            text for text in mentions if text.startswith(("onnx", "import onnx", "from onnx")) and "reference" in text
        ], path


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, x: x + np.ones(2),
        lambda xp, x: np.ones(2) * x,
        lambda xp, x: np.asarray(x),
        lambda xp, x: np.sum(x),
        lambda xp, x: xp.concatenate([x, np.ones(2)]),
        lambda xp, x: xp.add(x, [1, 2]),
        lambda xp, x: xp.errstate,
        lambda xp, x: xp.max(x, initial=0),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: xp.asarray(np.array(["text"])),
    ],
)
def test_the_simulation_refuses_what_cupy_would(mistake):
    xp = SimulatedModule()
    with pytest.raises(NotOnDevice):
        mistake(xp, xp.ones(2))


@pytest.mark.parametrize(
    ("compute", "answer"),
    [
        (lambda xp: xp.fmod(xp.asarray([2**60 + 1]), 2), [0]),
        (lambda xp: xp.asarray([1.0]) // 0.1, [10.0]),
        (lambda xp: xp.asarray([1.0]) % 0.1, [0.0]),
        (lambda xp: xp.asarray([-1.0, np.inf]).astype(np.uint32), [0, 2**32 - 1]),
        (lambda xp: xp.arange(6).reshape(2, 3)[..., xp.asarray([4])], [[1], [4]]),
        (lambda xp: xp.take(xp.arange(3), xp.asarray([4])), [1]),
    ],
)
def test_the_simulation_answers_as_cupy_does_where_numpy_differs(compute, answer):
    assert compute(SimulatedModule()).tolist() == answer


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_remainder_of_large_integers_is_exact(device, dtype):
    limits = np.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    pairs = [(a, b) for a in ends for b in (-7, -1, 2, 7, *ends) if b and b >= limits.min]
    operands = list(np.array(pairs, dtype).T)
    assert computed(device, "Mod", operands)[0].tolist() == [a % b for a, b in pairs]
    truncated = [abs(a) % abs(b) * (-1 if a < 0 else 1) for a, b in pairs]
    assert computed(device, "Mod", operands, fmod=1)[0].tolist() == truncated


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error_and_auto_is_numpy():
    assert choose_device("auto").engine == "numpy"
    with pytest.raises(InputError, match="no GPU is usable"):
        choose_device("cuda")


def test_a_check_starts_without_the_packages_that_only_some_models_and_files_need():
    probe = "import sys, nodewise.engine.check; print(*{'PIL', 'safetensors', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", probe], cwd=ROOT, text=True).split() == []
