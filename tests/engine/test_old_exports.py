"""Models that CNTK exported in 2018, with their published test data, when ../shared is there."""

import numpy as np
import onnx
import pytest

from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from tests.support.models import SHARED

EXPORTS = SHARED / "cntk/wild-onnx"
# This file was published with labels and no scores. The later one has the same weights.
SCORED_BY = {"mnist-opset1": "mnist-opset8"}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in EXPORTS.glob("*/model.onnx")))
def test_the_published_test_data_are_reproduced(device, name):
    model = load_model(Source.local(EXPORTS / name / "model.onnx"))
    (port,) = (port for port in model.graph.inputs if port.name not in model.graph.constants)
    folders = sorted((EXPORTS / SCORED_BY.get(name, name)).glob("test_data_set_*"))
    assert folders
    for folder in folders:
        x, want = (
            onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"{side}_0.pb")) for side in ("input", "output")
        )
        got = run_model(model, {port.name: x}, device)[model.graph.outputs[0]]
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * abs(want).max())
