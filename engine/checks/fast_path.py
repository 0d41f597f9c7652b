"""The quick form of the local check, which settles a node that is plainly right and no other.

It works block by block, and never waits for the device. The figures are those that the full check would give.
"""

from collections.abc import Callable, Iterable

import numpy as np

from nodewise.engine.arrays.blocks import Box
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.compare.reducer import Reducer
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.blockwise import Blockwise
from nodewise.engine.interpret.evaluate import evaluate, has_body
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, holds_numbers
from nodewise.engine.ops.registry import Latitude, Result, WhereNotFinite
from nodewise.engine.report.schema import LocalError
from nodewise.engine.runtimes.trace import Trace

FastJudgement = Callable[[], Judgement | None]


class _Unclear(Exception):
    """The node needs the full check."""


def fast_check(node: Node, trace: Trace, reducer: Reducer) -> FastJudgement:
    try:
        readings = _readings(node, trace.rounded or trace, reducer)
    except (_Unclear, Unsupported, Misfit):
        return lambda: None

    def judgement() -> Judgement | None:
        try:
            errors = [_error([read() for read in blocks]) for blocks in readings if blocks]
        except _Unclear:
            return None
        return Judgement("ok", None, max(errors, key=lambda error: error.ratio, default=None))

    return judgement


def _readings(node: Node, trace: Trace, reducer: Reducer) -> list[list[Callable[[], LocalError]]]:
    """For each output, one for each of its blocks."""
    inputs, outputs = ([trace.tensor(name) for name in names] for names in (node.inputs, node.outputs))
    if any(name not in trace.arrays for name in node.reads):
        raise _Unclear
    if has_body(node) or any(
        n and not (t and holds_numbers(t.data)) for n, t in zip(node.outputs, outputs, strict=True)
    ):
        raise _Unclear
    cut = Blockwise.of(trace.device, node, inputs)
    blocks: Iterable[tuple[Box, list[Result]]] = cut.results() if cut else [((), evaluate(trace.device, node, inputs))]
    readings: list[list[Callable[[], LocalError]]] = [[] for _ in outputs]
    for box, results in blocks:
        for own, got, result in zip(readings, outputs, results, strict=False):
            if got is None:
                continue
            shape = cut.shape_of(result.value) if cut else result.value.shape
            if result.support is not None or not holds_numbers(result.value) or got.data.shape != shape:
                raise _Unclear
            own.append(_reading(reducer, got.data[box] if box else got.data, result, box))
    return readings


def _reading(reducer: Reducer, got: Array, result: Result, box: Box) -> Callable[[], LocalError]:
    assert result.dtype is not None
    has_latitude, bound, floor = result.latitude is not None, None, 0.0
    with np.errstate(all="ignore"):
        found = [] if result.latitude is None or isinstance(result.latitude, WhereNotFinite) else result.latitude()
        left_open = [reducer.anywhere(each.where) for each in ([found] if isinstance(found, Latitude) else found)]
        if result.bound is not None and is_float(result.dtype):
            precision = precision_of(result.dtype)
            bound, floor = result.bound(precision), precision.floor
    measured = reducer.excess(got, result.value, bound, floor)
    corner = [part.start for part in box] + [0] * got.ndim

    def read() -> LocalError:
        excess = measured()
        if excess.off or (excess.irregular and has_latitude) or any(anywhere() for anywhere in left_open):
            raise _Unclear
        return LocalError(excess.ratio, excess.max_abs, [a + b for a, b in zip(excess.at, corner, strict=False)])

    return read


def _error(blocks: list[LocalError]) -> LocalError:
    worst = max(blocks, key=lambda error: error.ratio)
    return LocalError(worst.ratio, max(error.max_abs for error in blocks), worst.at)
