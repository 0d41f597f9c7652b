"""One node of any domain, run in onnxruntime and judged both ways."""

import numpy as np
from onnx import helper

from nodewise.engine.interpret.run import run_model
from tests.support.models import model_of
from tests.support.planting import check_both_ways, judge_planted, trace_of


def _single_node(op, inputs, *, opset=21, outputs=1, output_type=0, **attributes):
    """A model and its sample. `op` may start with a domain, and an input that is left out is None."""
    domain, _, name = op.rpartition(".")
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    sample = {key: np.asarray(x) for key, x in zip(names, inputs, strict=True) if key}
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in sample.items()
        ],
        [
            helper.make_tensor_value_info(result, output_type, None)
            if output_type
            else helper.make_empty_tensor_value_info(result)
            for result in results
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return model_of(helper.make_model(graph, ir_version=10, opset_imports=imports)), sample


def computed(device, op, inputs, **settings):
    """The engine's own outputs."""
    return list(run_model(*_single_node(op, inputs, **settings), device).values())


def traced(device, op, inputs, **settings):
    model, sample = _single_node(op, inputs, **settings)
    return model.graph.nodes[0], trace_of(model, sample, device)


def verdict(device, op, inputs, **settings):
    return check_both_ways(*traced(device, op, inputs, **settings))


def assert_bound_holds(device, op, inputs, *, plant=True, status="ok", **settings):
    """onnxruntime's result passes, and with an error planted in it, it does not."""
    node, trace = traced(device, op, inputs, **settings)
    honest = check_both_ways(node, trace)
    assert honest.status == status, honest.reason
    if plant:
        share = 5e-2 if trace.arrays["y0"].dtype == np.float16 else 1e-3
        # The error may land on an element that the operator leaves undefined.
        seeds = range(1 if status == "ok" else 5)
        assert any(judge_planted(node, trace, share, seed).status == "wrong" for seed in seeds)
