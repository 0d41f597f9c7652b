"""One node, run by onnxruntime or by the engine, and judged."""

import numpy as np
import onnx
from onnx import helper

from engine.run import run_model
from engine.verify.local import check_node
from tests.support.models import model_of
from tests.support.planting import judge_planted, trace_of


def single_node(op, inputs, opset, outputs, attributes):
    """The model and its sample. An input that is None is left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    sample = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in sample.items()
    ]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], **attributes)
    graph = helper.make_graph([node], "test", ports, [onnx.ValueInfoProto(name=name) for name in node.output])
    return model_of(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)), sample


def traced(device, op, *inputs, opset=22, outputs=1, **attributes):
    model, sample = single_node(op, inputs, opset, outputs, attributes)
    return model.graph.nodes[0], trace_of(model, sample, device)


def judged(device, op, *inputs, **settings):
    return check_node(*traced(device, op, *inputs, **settings))


def computed(device, op, *inputs, opset=22, outputs=1, **attributes):
    model, sample = single_node(op, inputs, opset, outputs, attributes)
    results = run_model(model, sample, device)
    return [results[name] for name in model.graph.outputs]


def assert_tight(device, op, *inputs, allowed=("ok",), **settings):
    """onnxruntime's result passes, and fails once a small error is planted in it."""
    node, trace = traced(device, op, *inputs, **settings)
    honest = check_node(node, trace)
    assert honest.status in allowed, honest.reason
    share = 5e-2 if inputs[0].dtype == np.float16 else 1e-3
    assert judge_planted(node, trace, share).status == "wrong"
