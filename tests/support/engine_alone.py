"""One node, computed by the engine with no onnxruntime, or judged on results that onnxruntime did not give."""

from dataclasses import replace

from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.registry import tensor_of
from tests.support.planting import check_both_ways


def computed(device, op, inputs, *, opset=22, outputs=1, **attributes):
    """The node's outputs on the host. An input that is left out is None."""
    names = tuple("" if x is None else f"x{index}" for index, x in enumerate(inputs))
    node = Node(op, op, names, tuple(f"y{index}" for index in range(outputs)), attributes, opset=opset)
    results = evaluate(device, node, [None if x is None else device.upload(x) for x in inputs])
    return [device.download(tensor_of(result)) for result in results]


def status_with(node, trace, **arrays):
    """The node's status, had onnxruntime given these tensors."""
    trace = trace.rounded or trace
    return check_both_ways(node, replace(trace, arrays={**trace.arrays, **arrays})).status
