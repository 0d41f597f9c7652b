"""A model of one node, run in onnxruntime or in the engine alone."""

from dataclasses import dataclass, replace

import numpy as np
from onnx import ValueInfoProto, helper

from engine.run import run_model
from engine.verify.local import check_node
from tests.support.models import model_of
from tests.support.planting import judge_planted, trace_of


def lone_model(op, inputs, opset, outputs, attributes):
    """An input that is None is left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    sample = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], name="node", **attributes)
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in sample.items()
    ]
    graph = helper.make_graph([node], "lone", ports, [ValueInfoProto(name=name) for name in node.output])
    opsets = [helper.make_opsetid(node.domain, opset)]
    return model_of(helper.make_model(graph, opset_imports=opsets, ir_version=10)), sample


def computed(device, op, *inputs, opset, outputs=1, **attributes):
    """The engine's own outputs."""
    model, sample = lone_model(op, inputs, opset, outputs, attributes)
    results = run_model(model, sample, device)
    return [results[name] for name in model.graph.outputs]


@dataclass
class Traced:
    node: object
    trace: object

    @property
    def outputs(self):
        return [self.trace.arrays[name].copy() for name in self.node.outputs]

    def judged(self, *outputs):
        """The judgement of onnxruntime's outputs, or of these in their place."""
        trace = self.trace.rounded or self.trace
        given = {
            name: np.asarray(y, trace.arrays[name].dtype) for name, y in zip(self.node.outputs, outputs, strict=False)
        }
        return check_node(self.node, replace(trace, arrays={**trace.arrays, **given}))

    def planted(self, share=1e-3):
        return judge_planted(self.node, self.trace, share)


def traced(device, op, *inputs, opset=21, outputs=1, **attributes):
    model, sample = lone_model(op, inputs, opset, outputs, attributes)
    return Traced(model.graph.nodes[0], trace_of(model, sample, device))
