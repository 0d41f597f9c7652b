"""Small models for tests, and the places where recorded ones lie."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from nodewise.engine.arrays.device import CPU
from nodewise.engine.check import check
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.request import COMPANIONS, Budget, Decoding, Options, Request, Source

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
CNTK = ROOT / "tests/fixtures/cntk"
TINY, TINY_INPUTS = ROOT / "examples/tiny.onnx", ROOT / "examples/tiny.npz"

# onnxruntime sums int64 in floating point, so `total` loses its low bits.
FAULTY_SUM = """(int64[2, 3] x) => (int64[2] y) {
    [before] negated = Neg (x)
    [axes] axes = Constant <value_ints = [1]> ()
    [total] total = ReduceSum <keepdims = 0> (negated, axes)
    [after] y = Neg (total)
}"""
FAULTY_SUM_INPUT = np.array([[2**60 + 1, 3, 5], [1, 2, 3]])
# onnxruntime makes y / x of (1 / x) * y, which for integers is something else.
FAULTY_FUSION = """(int32[3] x) => (int32[3] y) <int32 one = {1}> {
    [square] squares = Mul (x, x)
    [divide] inverse = Div (one, x)
    [multiply] product = Mul (inverse, squares)
    [after] y = Neg (product)
}"""
FAULTY_FUSION_INPUT = np.array([1, 4, 10], "int32")


def parse(text, opset=18, **initializers):
    """A model from the graph's signature and body, in ONNX's text form."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1]> test {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in initializers.items())
    return proto


def model_of(proto):
    return Model("test.onnx", "onnx", "", read_graph(proto, "test.onnx"), proto)


def write_case(folder, proto, **inputs):
    """Save a model and its inputs, and give the two paths."""
    onnx.save(proto, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    return folder / "model.onnx", folder / "inputs.npz"


def outcome_of(model, *inputs, device=CPU, runtime=None, **options):
    """The companion files, and the fields of the budget, the deployment and decoding, are given among the options."""
    budget, deployment, decoding = (
        kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
        for kind in (Budget, Deployment, Decoding)
    )
    companions = {role: Source.local(path) for role in COMPANIONS if (path := options.pop(role, None))}
    chosen = Options(budget=budget, deployment=deployment, decoding=decoding, **options)
    return check(
        Request(Source.local(model), tuple(map(Source.local, inputs)), options=chosen, **companions),
        device=device,
        runtime=runtime,
    )


def report_on(*files, **options):
    return outcome_of(*files, **options).report


def blamed(report):
    return [(finding.kind, finding.nodes) for finding in report.findings if finding.severity == "error"]


def noise(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_as_recorded(got, recording):
    """The recording came from float32 kernels, so it is good to a few roundings of the tensor's typical value."""
    for key, want in np.load(recording).items():
        assert got[key].shape == want.shape, key
        typical = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
        tolerance = 1e-2 if np.float16 in (got[key].dtype, want.dtype) else 1e-4
        np.testing.assert_allclose(got[key], want, tolerance, tolerance * typical + 1e-7, err_msg=key)
