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


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error_and_auto_is_numpy():
    assert choose_device("auto").engine == "numpy"
    with pytest.raises(InputError, match="no GPU is usable"):
        choose_device("cuda")


def test_a_check_starts_without_the_packages_that_only_some_models_and_files_need():
    probe = "import sys, nodewise.engine.check; print(*{'PIL', 'safetensors', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", probe], cwd=ROOT, text=True).split() == []
