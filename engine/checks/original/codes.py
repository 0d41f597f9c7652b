"""The real numbers that a quantised operator's codes stand for.

Between such operators (onnxruntime's QOperator format) there is no float tensor to match the original's with.
"""

from dataclasses import replace

import numpy as np

from nodewise.engine.ir.graph import Graph, HostArray
from nodewise.engine.ir.values import Array, is_numbers
from nodewise.engine.runtimes.trace import Trace

# The input that holds the result's scale. Its zero point comes next.
SCALE_INPUT = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
}


def _holds_codes(array: Array) -> bool:
    return is_numbers(array) and array.dtype.kind in "iu" and array.dtype.itemsize <= 2


def with_real_values(graph: Graph, trace: Trace) -> Trace:
    """A QuantizeLinear's own result stays as it is, since it only copies a tensor that can be matched."""
    arrays, grids = dict(trace.arrays), dict[str, list[HostArray]]()
    for node in graph.nodes:
        place = SCALE_INPUT.get(node.op)
        if place is not None:
            grid = [arrays[name] for name in node.inputs[place : place + 2] if name in arrays]
        else:  # An ordinary operator that gives codes has only moved or pooled them.
            grid = next((grids[name] for name in node.inputs if name in grids), [])
        if not grid or any(array.size != 1 for array in grid):
            continue
        for name in (name for name in node.writes if _holds_codes(arrays.get(name))):
            grids[name] = grid
            if node.op != "QuantizeLinear":
                zero = grid[1].item() if len(grid) > 1 else 0
                with np.errstate(all="ignore"):  # A quantised attention mask can have an infinite scale.
                    arrays[name] = np.asarray((trace.on_host(name).astype(np.float32) - zero) * grid[0].item())
    return replace(trace, arrays=arrays)
