"""A faulty region as the report shows it: its nodes on both sides, and where in its result the two differ."""

import numpy as np

from nodewise.engine.compare.profile import heat_maps
from nodewise.engine.compare.statistics import distance_of
from nodewise.engine.ir.graph import Node
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.report.schema import UNBOUNDED, Difference, HeatMap, Step

MOST_STEPS = 24  # Of each side, counted back from the region's end.


def difference_at(matching: Matching, name: str, ours: list[Node], theirs: list[Node], mapped: bool) -> Difference:
    """`name` is the original's tensor, and `ours` and `theirs` are the original's region and the derived one."""
    failure = matching.matches[name].failure
    assert failure is not None
    original, derived = ([Step(node.name, node.op) for node in nodes[-MOST_STEPS:]] for nodes in (ours, theirs))
    shape, maps = _maps(matching, name) if mapped and failure.error.at else ([], [])
    return Difference(name, original, derived, failure.error.max_abs, shape, maps)


def _maps(matching: Matching, name: str) -> tuple[list[int], list[HeatMap]]:
    match, xp = matching.matches[name], matching.pair.device.xp
    got, want = matching.pair.derived.seen(match.target, match.view), matching.replay.value(name)
    if not (got and want and numeric(got) and numeric(want)) or got.data.shape != want.data.shape or not got.data.size:
        return [], []
    values, right = matching.without_gaps(name, got.data, want.data), want.data
    with np.errstate(all="ignore"):
        same = (values == right) | ((values != values) & (right != right))
        distance = xp.where(same, 0.0, xp.fmin(distance_of(xp, values, right), UNBOUNDED))
    return list(right.shape), heat_maps(xp, distance) if distance.any() else []
