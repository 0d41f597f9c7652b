"""Tree ensembles. The old operators and the new one are read into one table, and all trees descend together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import QUOTIENT
from nodewise.engine.ops.ml import ml_op
from nodewise.engine.ops.ml.scores import (
    Ints,
    Texts,
    both_sides,
    classified,
    labels_of,
    rows_of,
    strings_of,
    transformed,
)
from nodewise.engine.ops.quantising import FLOAT32
from nodewise.engine.ops.registry import Result

# Each list is in the order in which TreeEnsemble numbers its entries.
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MEMBER, LEAF = MODES.index("BRANCH_MEMBER"), MODES.index("LEAF")
# Whether each comparison holds for a value below, at and above the threshold.
HOLDS = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
# How many pairs of a row and a tree descend at once.
PAIRS = 1 << 18


@dataclass(frozen=True)
class Forest:
    """Nodes, by position. A branch to a leaf is the complement of that leaf's number, so it is negative."""

    roots: HostArray
    modes: HostArray
    features: HostArray
    thresholds: HostArray
    if_true: HostArray
    if_false: HostArray
    missing_is_true: HostArray
    # The sets of the BRANCH_MEMBER nodes, as node + value * 1j so that a pair can be looked up as one number.
    members: HostArray

    def leaves(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        at = np.tile(self.roots, len(x))
        moving = np.flatnonzero(at >= 0)
        for _ in range(len(self.modes) + 1):
            if not moving.size:
                return ~at.reshape(len(x), len(self.roots))
            node = at[moving]
            holds = self._holds(node, x[moving // len(self.roots), self.features[node]])
            at[moving] = np.where(holds, self.if_true[node], self.if_false[node])
            moving = moving[at[moving] >= 0]
        raise ValueError("a tree has a cycle")

    def _holds(self, node: Array, value: Array) -> Array:
        threshold, mode = self.thresholds[node], self.modes[node]
        holds = HOLDS[mode, (value >= threshold).astype(int) + (value > threshold)]
        if self.members.size:
            holds |= (mode == MEMBER) & np.isin(_pairs(node, value), self.members)
        return np.where(np.isnan(value), self.missing_is_true[node], holds)


@dataclass(frozen=True)
class Votes:
    leaves: HostArray
    targets: HostArray
    weights: HostArray

    def cast(self, forest: Forest, x: Array) -> Iterator[tuple[tuple[Array, Array], Array]]:
        """The row and target of each vote that is cast, and its weight, for some rows at a time."""
        order = np.argsort(self.leaves, kind="stable")
        leaves, batch = self.leaves[order], max(PAIRS // max(len(forest.roots), 1), 1)
        for start in range(0, len(x), batch):
            reached = forest.leaves(x[start : start + batch]).ravel()
            first, end = (np.searchsorted(leaves, reached, side) for side in ("left", "right"))
            counts = end - first
            pair = np.repeat(np.arange(reached.size), counts)
            vote = order[np.arange(pair.size) + (end - counts.cumsum())[pair]]
            yield (start + pair // len(forest.roots), self.targets[vote]), self.weights[vote]


def _pairs(node: Array, value: Array) -> Array:
    return np.stack([node, value], axis=-1).astype(np.float64).view(np.complex128)[:, 0]


def _scores(forest: Forest, votes: Votes, x: Array, targets: int, aggregate: str, base: Array) -> Result:
    if aggregate not in AGGREGATES:
        raise ValueError(f'there is no aggregate_function "{aggregate}"')
    x = rows_of(x)
    y, size, count = (np.zeros((len(x), targets)) for _ in range(3))
    chooser = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate)
    y += np.nan if chooser else 0.0
    for places, weights in votes.cast(forest, x):
        (chooser or np.add).at(y, places, weights)
        np.add.at(size, places, abs(weights))
        np.add.at(count, places, 1)
    if chooser:
        y = np.where(count > 0, y, 0.0)
        size, count = abs(y), np.zeros_like(y)
    elif aggregate == "AVERAGE":
        y, size = y / len(forest.roots), size / len(forest.roots)
    # As for any sum, no partial sum exceeds that of the votes of one sign.
    partial = (size + abs(y)) / 2
    return Result(y + base, lambda p: count * p.sum_unit * partial + QUOTIENT * p.unit * (abs(y) + abs(base)))


def _numbers(attributes: Mapping[str, Any], name: str) -> HostArray:
    """An attribute that is a list of floats, or a tensor where it needs doubles."""
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64).ravel()


def _flags(given: Ints, count: int) -> HostArray:
    flags = np.zeros(count, bool)
    flags[: len(given)] = given
    return flags


def _read_listed(attributes: Mapping[str, Any], voter: str) -> tuple[Forest, Votes]:
    """The old form, in which leaves are nodes too and each node is known by its tree's number and its own."""

    def ints(name: str) -> HostArray:
        if name not in attributes:
            raise ValueError(f"the attribute {name} is missing")
        return np.array(attributes[name], np.int64)

    trees = ints("nodes_treeids")
    keys = (trees << 32) + ints("nodes_nodeids")
    order = np.argsort(keys)
    names, kinds = np.unique(attributes.get("nodes_modes", ()), return_inverse=True)
    modes = np.array([MODES.index(name) for name in strings_of(names.tolist())], np.int64)[kinds]

    def position(tree: Array, node: Array, needed: Array = True) -> Array:
        wanted = (tree << 32) + node
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        if (needed & (keys[found] != wanted)).any():
            raise ValueError("a tree names a node that it does not have")
        return found

    def branch(places: Array) -> Array:
        return np.where(modes[places] == LEAF, ~places, places)

    children = [position(trees, ints(f"nodes_{side}nodeids"), modes != LEAF) for side in ("true", "false")]
    orphans = np.setdiff1d(np.arange(len(keys)), [child[modes != LEAF] for child in children])
    forest = Forest(
        roots=branch(orphans[np.unique(trees[orphans], return_index=True)[1]]),
        modes=modes,
        features=ints("nodes_featureids"),
        thresholds=_numbers(attributes, "nodes_values"),
        if_true=branch(children[0]),
        if_false=branch(children[1]),
        missing_is_true=_flags(attributes.get("nodes_missing_value_tracks_true", ()), len(keys)),
        members=np.zeros(0, complex),
    )
    leaves = position(ints(f"{voter}_treeids"), ints(f"{voter}_nodeids"))
    return forest, Votes(leaves, ints(f"{voter}_ids"), _numbers(attributes, f"{voter}_weights"))


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    xp: ArrayModule,
    x: Array,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Result:
    base = _numbers(attributes, "base_values")
    scores = _scores(*_read_listed(attributes, "target"), x, n_targets, aggregate_function, base if base.size else 0.0)
    return transformed(replace(scores, dtype=FLOAT32), post_transform)


@ml_op("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    xp: ArrayModule,
    x: Array,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Result, Result]:
    labels, base = labels_of(classlabels_int64s, classlabels_strings), _numbers(attributes, "base_values")
    forest, votes = _read_listed(attributes, "class")
    scores = replace(_scores(forest, votes, x, len(labels), "SUM", base if base.size else 0.0), dtype=FLOAT32)
    voted = np.unique(votes.targets)
    if len(labels) != 2 or len(voted) != 1:
        return classified(labels, scores, post_transform)
    # Exporters give a model of two classes one score, which speaks for the second class whatever its id.
    if base.size + voted[0] > 1:
        raise Unsupported("The specification does not say how these base_values meet one score for two classes.")
    score = kernels.rearranged(scores, lambda y: y[:, voted])
    is_probability = post_transform in ("NONE", "PROBIT") and (votes.weights >= 0).all()
    label, both = classified(labels, both_sides(score, int(is_probability), post_transform), post_transform)
    return label, transformed(scores, post_transform) if voted[0] else both


@ml_op("TreeEnsemble", since=5)
def tree_ensemble(
    xp: ArrayModule,
    x: Array,
    *,
    leaf_targetids: Ints,
    leaf_weights: HostArray,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: HostArray,
    nodes_splits: HostArray,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: HostArray | None = None,
    nodes_hitrates: HostArray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Result:
    values = np.zeros(0) if membership_values is None else membership_values.astype(np.float64)
    ends = np.isnan(values)
    forest = Forest(
        roots=np.array(tree_roots),
        modes=nodes_modes,
        features=np.array(nodes_featureids),
        thresholds=nodes_splits.astype(np.float64),
        if_true=np.where(nodes_trueleafs, np.invert(nodes_truenodeids), nodes_truenodeids),
        if_false=np.where(nodes_falseleafs, np.invert(nodes_falsenodeids), nodes_falsenodeids),
        missing_is_true=_flags(nodes_missing_value_tracks_true, len(nodes_modes)),
        members=_pairs(np.flatnonzero(nodes_modes == MEMBER)[ends.cumsum()[~ends]], values[~ends]),
    )
    votes = Votes(np.arange(len(leaf_targetids)), np.array(leaf_targetids), leaf_weights.astype(np.float64))
    scores = _scores(forest, votes, x, n_targets, AGGREGATES[aggregate_function], 0.0)
    return transformed(scores, TRANSFORMS[post_transform])
