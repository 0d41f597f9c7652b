"""The node conformance cases that ship with onnx, and a way to run one in the engine."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node

from engine.precision import is_float
from engine.run import run_model
from tests.support.models import model_of


@functools.cache
def cases():
    with warnings.catch_warnings():  # The cases' own generators overflow on purpose.
        warnings.simplefilter("ignore")
        return {case.name: case for case in node.collect_testcases()}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def sample_of(model, inputs):
    return {port.name: _array(value) for port, value in zip(model.graph.inputs, inputs, strict=True)}


def run_case(case, device):
    model = model_of(case.model)
    for inputs, outputs in case.data_sets:
        results = run_model(model, sample_of(model, inputs), device)
        for name, want in zip(model.graph.outputs, map(_array, outputs), strict=True):
            got = results[name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            if is_float(want.dtype):
                np.testing.assert_allclose(got.astype(float), want.astype(float), case.rtol, case.atol, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
