"""One node of any domain whose later inputs are weights, as a quantiser or an exporter would write it."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.interpret.run import run_model
from tests.support.models import model_of
from tests.support.planting import judge_planted, trace_of

STANDARD, MICROSOFT, ML = ("", 23), ("com.microsoft", 1), ("ai.onnx.ml", 3)


def weighted_node(opset, op, /, *inputs, outputs=1, **attributes):
    """The model and its sample, which is the first input. An input that is None is left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    first = np.asarray(inputs[0])
    port = helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(first.dtype), first.shape)
    weights = [numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, inputs, strict=True) if name][1:]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], domain=opset[0], **attributes)
    graph = helper.make_graph([node], "test", [port], [onnx.ValueInfoProto(name=name) for name in node.output], weights)
    opsets = [helper.make_opsetid(*pair) for pair in dict([STANDARD, opset]).items()]
    return model_of(helper.make_model(graph, opset_imports=opsets, ir_version=11)), {"x0": first}


def traced(device, *node, **settings):
    model, sample = weighted_node(*node, **settings)
    return model.graph.nodes[0], trace_of(model, sample, device)


def computed(device, *node, **settings):
    model, sample = weighted_node(*node, **settings)
    results = run_model(model, sample, device)
    return [results[name] for name in model.graph.outputs]


def status_with(node, trace, values, output=0):
    """The node's status, had onnxruntime given these values."""
    trace = trace.rounded or trace
    return check_node(node, replace(trace, arrays={**trace.arrays, node.outputs[output]: values})).status


def assert_tight(device, *node, allowed=("ok",), share=1e-3, **settings):
    """onnxruntime's result passes. It fails with one code a step off, or one float off by that share of the largest."""
    node, trace = traced(device, *node, **settings)
    honest = check_node(node, trace)
    assert honest.status in allowed, honest.reason
    y = trace.arrays[node.outputs[0]]
    if y.dtype.kind == "f":
        assert judge_planted(node, trace, 5e-2 if y.dtype == np.float16 else share).status == "wrong"
    elif y.dtype.kind in "iu":
        moved = y.copy()
        moved.reshape(-1)[y.size // 3] ^= 1
        assert status_with(node, trace, moved) == "wrong"


def codes(dtype, *shape, seed=0, bits=None):
    """Integers over the whole range of a type, or of that many bits."""
    bits = bits or 8 * np.dtype(dtype).itemsize
    low = 0 if np.dtype(dtype).name.startswith("u") else -(2 ** (bits - 1))
    return np.asarray(np.random.default_rng(seed).integers(low, low + 2**bits, shape)).astype(dtype)


def scales(*shape, size=0.02, seed=0, dtype="float32"):
    return np.asarray(size * np.random.default_rng(seed).uniform(0.5, 1.5, shape), dtype)
