"""How a wrong node's error is spread: its worst elements, a histogram, and maps of where in the tensor it lies.

The node is computed once more for this, so a healthy one costs nothing. Only statistics reach the host.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.compare.comparison import told_apart
from nodewise.engine.compare.judgement import Judgement, nearest_allowed
from nodewise.engine.compare.statistics import distance_of, overflowed
from nodewise.engine.interpret.evaluate import evaluate, has_body
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, holds_numbers, layout
from nodewise.engine.ops.bounds import on_cuda
from nodewise.engine.ops.registry import Result
from nodewise.engine.report.schema import UNBOUNDED, Bin, Element, ErrorProfile, HeatMap
from nodewise.engine.runtimes.trace import Trace

MAX_PROFILES = 20  # In one sample.
WORST_ELEMENTS, DECADES, MAP_SIDE = 6, 10, 32


@dataclass(frozen=True)
class _Errors:
    """One entry for each element. `distance` and `ratio` are finite, and 0 where an element is not judged."""

    got: Array
    right: Array
    bound: Array
    distance: Array
    ratio: Array


def profile_of(node: Node, trace: Trace, judgement: Judgement) -> ErrorProfile | None:
    """None unless the fault is in the numbers of one of the node's own outputs: not in a shape, a draw or a body."""
    if has_body(node) or judgement.error is None:
        return None
    trace = trace.rounded or trace
    xp = trace.device.xp
    results = evaluate(trace.device, node, [trace.tensor(name) for name in node.inputs])
    results = list(map(on_cuda, results)) if trace.ran_on(node, "CUDA") else results
    outputs = [None if tensor is None else tensor.data for tensor in map(trace.tensor, node.outputs)]
    made = [(n, got, r) for n, got, r in zip(node.outputs, outputs, results, strict=False) if got is not None]
    if any(layout(got) != layout(result.value) for _, got, result in made):
        return None
    for name, got, result in made:
        if holds_numbers(got) and holds_numbers(result.value) and got.size and result.support is None:
            with np.errstate(all="ignore"):
                errors = _errors(xp, got, result, outputs)
                if math.isclose(errors.ratio.max().item(), judgement.error.ratio):  # The output that the reason names.
                    maps = heat_maps(xp, xp.where(errors.ratio > 1, errors.distance, 0.0))
                    return ErrorProfile(name, list(got.shape), _worst(errors), _histogram(xp, errors), maps)
    return None


def _errors(xp: ArrayModule, got: Array, result: Result, outputs: Sequence[Array | None]) -> _Errors:
    assert result.dtype is not None
    right, excused = nearest_allowed(xp, got, result.value, result.latitudes(), outputs)
    bound, fine = 0.0, xp.zeros(got.shape, bool) | (False if excused is None else excused)
    if result.bound is not None and is_float(result.dtype):
        precision = precision_of(result.dtype)
        bound = result.bound(precision) + precision.floor
        fine = fine | overflowed(xp, got, right, bound, precision)
    fine = fine | (got == right) | (xp.isnan(got) & xp.isnan(right))
    distance = distance_of(xp, got, right)
    distance, ratio = (xp.where(fine, 0.0, xp.fmin(values, UNBOUNDED)) for values in (distance, distance / bound))
    return _Errors(
        got, right, xp.broadcast_to(xp.fmin(xp.asarray(bound, xp.float64), UNBOUNDED), got.shape), distance, ratio
    )


def _worst(errors: _Errors) -> list[Element]:
    left, worst = errors.ratio.flatten(), list[Element]()
    while len(worst) < WORST_ELEMENTS and left[place := left.argmax().item()].item() > 1:
        left[place] = 0
        at = tuple(int(index) for index in np.unravel_index(place, errors.got.shape))
        got, right = told_apart(errors.got[at].item(), errors.right[at].item())
        worst.append(Element(list(at), got, right, errors.distance[at].item(), errors.bound[at].item()))
    return worst


def _histogram(xp: ArrayModule, errors: _Errors) -> list[Bin]:
    """A bin for no error, one for each power of ten below the largest, and one for the infinite."""
    distance, beyond = errors.distance, errors.ratio > 1
    top = math.ceil(math.log10(xp.where(distance < UNBOUNDED, distance, 0.0).max().item() or 1))
    bins, within_so_far, beyond_so_far = [], 0, 0
    for edge in sorted({0.0, *(10.0**power for power in range(top - DECADES + 1, top + 1)), UNBOUNDED}):
        below = distance <= edge
        good, bad = (below & ~beyond).sum().item(), (below & beyond).sum().item()
        bins.append(Bin(edge, good - within_so_far, bad - beyond_so_far))
        within_so_far, beyond_so_far = good, bad
    return [each for each in bins if each.within or each.beyond]


def heat_maps(xp: ArrayModule, excess: Array) -> list[HeatMap]:
    """The axes that have more than one element, in pairs from the last: an image's rows and columns come first."""
    long = [axis for axis, size in enumerate(excess.shape) if size > 1]
    return [_map(xp, excess, axes) for axes in (long[-2:], long[-4:-2]) if axes]


def _map(xp: ArrayModule, excess: Array, axes: list[int]) -> HeatMap:
    others = tuple(axis for axis in range(excess.ndim) if axis not in axes)
    plane = (excess.max(axis=others) if others else excess).reshape(-1, excess.shape[axes[-1]])
    steps = [math.ceil(size / MAP_SIDE) for size in plane.shape]
    plane = xp.pad(plane, [(0, -size % step) for size, step in zip(plane.shape, steps, strict=True)])
    cells = plane.reshape(plane.shape[0] // steps[0], steps[0], -1, steps[1]).max(axis=(1, 3))
    rounded = [[float(f"{cell:.3g}") for cell in row] for row in on_host(cells).tolist()]
    return HeatMap(axes, steps[-len(axes) :], rounded)
