"""The node conformance cases that ship with onnx, and a way to run one in the engine."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node

from nodewise.engine.arrays.device import storable
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.precision import is_float


@functools.cache
def cases():
    with warnings.catch_warnings():  # The cases' own generators overflow on purpose.
        warnings.simplefilter("ignore")
        return {case.name: case for case in node.collect_testcases()}


def _value(value):
    if value is None or isinstance(value, list):
        return value and [_value(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def model_of(proto):
    return Model("test.onnx", "onnx", "", read_graph(proto, "test.onnx"), proto)


def sample_of(model, inputs):
    return {port.name: _value(value) for port, value in zip(model.graph.inputs, inputs, strict=True)}


def _assert_close(got, want, case, name):
    assert isinstance(got, list) == isinstance(want, list), name
    if want is None or got is None:
        assert got is want, name
    elif isinstance(want, list):
        assert len(got) == len(want), name
        for pair in zip(got, want, strict=True):
            _assert_close(*pair, case, name)
    elif want.dtype.kind in "OUS":
        assert (got.dtype, got.shape, got.tolist()) == (object, want.shape, storable(want).tolist()), name
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if is_float(want.dtype):
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol  # As onnx's own runner does.
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol, err_msg=name)
        else:
            np.testing.assert_array_equal(storable(got), storable(want), err_msg=name)


def assert_outputs(results, model, outputs, case):
    for name, want in zip(model.graph.outputs, map(_value, outputs), strict=True):
        _assert_close(results[name], want, case, name)


def run_case(case, device):
    model = model_of(case.model)
    for inputs, outputs in case.data_sets:
        assert_outputs(run_model(model, sample_of(model, inputs), device), model, outputs, case)
