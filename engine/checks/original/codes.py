"""The real numbers that a quantised operator's codes stand for.

Between such operators (onnxruntime's QOperator format) there is no float tensor to match the original's with.
"""

from nodewise.engine.ir.graph import Graph
from nodewise.engine.ir.values import Array, is_numbers
from nodewise.engine.ops.traits import RESULT_SCALE, operator_of
from nodewise.engine.pairs.derived import Grid
from nodewise.engine.runtimes.trace import Trace


def _holds_codes(array: Array) -> bool:
    return is_numbers(array) and array.dtype.kind in "iu" and array.dtype.itemsize <= 2


def grids_of(graph: Graph, trace: Trace) -> dict[str, Grid]:
    """A QuantizeLinear's own result is left out, since it only copies a tensor that can be matched."""
    arrays, grids = trace.arrays, dict[str, Grid]()
    for node in graph.nodes:
        if (place := RESULT_SCALE.get(operator_of(node))) is not None:
            given = [arrays[name] for name in node.inputs[place : place + 2] if name in arrays]
            plain = given and all(array.size == 1 for array in given)
            grid = (given[0].item(), given[1].item() if given[1:] else 0) if plain else None
        else:  # An ordinary operator that gives codes has only moved or pooled them.
            grid = next((grids[name] for name in node.inputs if name in grids), None)
        if grid:
            grids |= {name: grid for name in node.writes if _holds_codes(arrays.get(name))}
    return {name: grid for name, grid in grids.items() if graph.producers[name].op != "QuantizeLinear"}
