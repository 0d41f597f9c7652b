"""Finding each faulty region of a pair, and not only the first.

A tensor with no agreeing partner is no fault by itself: fusions and folded weights leave many. But behind a real fault
nothing agrees any more, or only loosely. So a likely partner is pinned to the tensor in spite of its values. If the
tensors behind it then agree, the partner plays that tensor's part, and the difference is the fault.
"""

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.traits import (
    Trait,
    draws,
    is_product,
    is_quantised,
    only_copies,
    operator_of,
    passes_on,
    traits_of,
)
from nodewise.engine.pairs import layouts
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.matching import UNMEASURED, Matching
from nodewise.engine.pairs.missing import bypasses
from nodewise.engine.pairs.pair import Match, Pair
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.pairs.thresholds import (
    CLOSE_DB,
    GAIN_DB,
    HUGE,
    MAX_DEPTH,
    MAX_PINS,
    MAX_TRIALS,
    PLAINLY_SAME_DB,
    RECOVERY_DB,
    SAME_HALF_SCORES_DB,
    SAME_QUANTISED_SCORES_DB,
    TRIAL_NODES,
)
from nodewise.engine.pairs.twins import changed_attributes, same_operation

SATURATING = {"Softmax", "Sigmoid", "Tanh", "ArgMax", "ArgMin"}
CLAMPS = {"Relu", "Clip", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "MaxPool", "GlobalMaxPool"}
LINEAR_STEPS = {"Add", "Mul", "BatchNormalization"}


def match_pair(pair: Pair) -> Matching:
    matching = Matching(pair)
    for name, match in pair.inputs.items():
        matching.add(name, matching.as_read(name, match))
    matching.walk(pair.nodes)
    for name in pair.outputs.keys() - pair.original.producers.keys():  # An output that is an input or a weight.
        if (match := matching.output(name)).failure or name not in matching.matches:
            matching.add(name, match)
    tried: set[tuple[str, str]] = set()
    harmless: set[str] = set()
    doubtful = []
    for _ in range(MAX_PINS):
        if (found := _next_pin(matching, tried, harmless)) is None:
            break
        is_swallowed = any(_agrees(matching, later) for later in closing(matching, found[0]))
        if _is_a_mask(matching, found[0]) or (is_swallowed and not _overflows(*found)):
            doubtful.append(found[0])
        matching = found[1]
    for name in doubtful:  # A harmless difference on a side branch can have been blamed for a later fault.
        if not _explains(name, without := _unpinned(matching, name), matching):
            matching = without
    for name in [name for name, match in matching.matches.items() if match.failure is UNMEASURED]:
        matching.add(name, matching.output(name, measure=True))
    for name, match in matching.matches.items():
        if match.unreached:
            matching.matches[name] = replace(match, failure=match.unreached)
    return matching


def _is_a_mask(matching: Matching, name: str) -> bool:
    want = matching.replay.value(name)
    return bool(want and is_float(want.dtype) and numeric(want) and (want.data.astype(float) < -(HUGE**2)).any())


def _overflows(name: str, pinned: Matching) -> bool:
    """That is worth naming even on a side branch, which saves matching all behind it once more."""
    want, got, xp = pinned.replay.value(name), pinned.cut(name), pinned.pair.device.xp
    if not (want and got and is_float(want.dtype)):
        return False
    return bool(xp.isinf(got.data).any() and xp.isfinite(want.data).all())


def _rematched(
    matching: Matching, stale: Container[str], nodes: Sequence[Node], pin: dict[str, Match], on_trial: bool = False
) -> Matching:
    """A copy in which the stale tensors are matched afresh, as far as these nodes go. Pins stay."""
    pair = matching.pair
    kept = {n: m for n, m in matching.matches.items() if n not in stale or (m.failure and n not in pair.outputs)}
    fork = Matching(pair, kept | pin, dict(matching.depths), on_trial=on_trial)
    fork.walk(node for node in nodes if node in pair.node_set)
    return fork


def _pinned(matching: Matching, name: str, pin: Match, limit: int | None = None) -> Matching:
    region = _open_behind(matching, name)[:limit]
    return _rematched(
        matching, {later for node in region for later in node.writes}, region, {name: pin}, limit is not None
    )


def _unpinned(matching: Matching, name: str) -> Matching:
    behind = matching.pair.wiring.after([name])
    kept = {key: match for key, match in matching.matches.items() if key != name}
    others = Matching(matching.pair, kept, matching.depths)
    return _rematched(others, {later for node in behind for later in node.writes}, behind, {})


def _next_pin(matching: Matching, tried: set[tuple[str, str]], harmless: set[str]) -> tuple[str, Matching] | None:
    for name, target in _hypotheses(matching):
        if len(tried) >= MAX_TRIALS:
            break
        if name in harmless or (name, target) in tried:
            continue
        tried.add((name, target))
        if pin := next(_confirmed_pins(matching, name, target), None):
            if _explains(name, matching, pinned := _pinned(matching, name, pin)):
                return name, pinned
            if not pin.failure:
                harmless.add(name)
            if all(_agrees(matching, later) and _agrees(pinned, later) for later in closing(matching, name)):
                harmless.update([name], pinned.matches.keys() - matching.matches.keys())
    return None


def _hypotheses(matching: Matching) -> Iterator[tuple[str, str]]:
    """Unmatched tensors of the two graphs that lie between the same matched ones, and not far behind them."""
    pair = matching.pair
    for node in filter(pair.wiring.carries_values, pair.nodes):
        for name in node.writes:
            if name not in matching.matches and matching.depths.get(name, 0) <= MAX_DEPTH:
                yield from ((name, target) for target in _possible_partners(matching, name, node))


def _possible_partners(matching: Matching, name: str, node: Node) -> list[str]:
    derived, matches = matching.pair.derived, matching.matches
    between = {
        step for later in closing(matching, name) for step in derived.region(matches[later].target, matching.boundary)
    }
    cuts = [matches[read] for step in matching.replay.region(name) for read in step.reads if matching.is_cut(read)]
    starts = (n for cut in cuts for n in (*derived.with_sources(cut.target), cut.read_as) if n)
    behind = derived.wiring.after(starts, matching.taken.__contains__)
    free = [
        (target != name, step.op != node.op, not _same_operand(matching, node, step), target)
        for step in [step for step in behind if step in between and derived.wiring.carries_values(step)][:MAX_DEPTH]
        for target in step.writes
        if target not in matching.boundary and derived.shape(target) is not None
        if not only_copies(step) or step.op == node.op or target == name
        if draws(step) or not draws(node) or target == name
    ]
    ranked = sorted(free, key=lambda item: item[:2])
    # A node that is left out explains more than a partner with nothing in common with it but its place.
    twins = [target for is_renamed, *differs, target in ranked if not is_renamed or not any(differs)]
    sources = [bypass.target for bypass in bypasses(matching, name)] if _may_be_missing(matching, name, node) else []
    return list(dict.fromkeys([*twins, *sources, *(item[-1] for item in ranked)]))


def _may_be_missing(matching: Matching, name: str, node: Node) -> bool:
    """Only if something behind it fails. Folded nodes are missing from healthy models too."""
    fails = any(matching.matches[later].failure for later in closing(matching, name))
    return fails and matching.pair.is_export and not only_copies(node)


def _same_operand(matching: Matching, ours: Node, theirs: Node) -> bool:
    first = matching.matches.get(ours.inputs[0]) if ours.inputs else None
    return first is not None and bool({first.target, first.read_as}.intersection(theirs.inputs[:1]))


def _pins(matching: Matching, name: str, target: str, want: Tensor) -> Iterator[Match]:
    """The target in each layout that is worth a trial."""
    pair, theirs = matching.pair, matching.pair.derived.trace.arrays[target]
    if target in matching.boundary:
        for bypass in (bypass for bypass in bypasses(matching, name) if bypass.target == target):
            if (seen := pair.derived.seen(target, bypass.view)) and seen.data.shape == want.data.shape:
                yield bypass
        return
    views = list(itertools.islice(matching.views_of(target, want), 2))
    makers = pair.original.producers[name], pair.derived.graph.producers[target]
    if name == target or _same_operand(matching, *makers):  # The fault may be one that changes the shape.
        blocked = target in pair.derived.blocked
        views += [] if theirs.shape == want.data.shape else [next(layouts.views(theirs.shape, theirs.shape, blocked))]
    for view in views:
        yield Match(
            target, "name" if name == target else "structure", view, want.dtype if is_float(want.dtype) else None
        )


def _confirmed_pins(matching: Matching, name: str, target: str) -> Iterator[Match]:
    derived, want = matching.pair.derived, matching.replay.value(name)
    if want is None or not numeric(want) or derived.shape(target) is None:
        return
    if is_float(want.dtype) != is_float(derived.trace.arrays[target].dtype):
        return
    for pin in _pins(matching, name, target, want):
        # The trial comes first, since it is quicker than to prove that the two tensors differ.
        trial = _pinned(matching, name, matching.as_read(name, replace(pin, failure=UNMEASURED)), TRIAL_NODES)
        if not _confirmed(name, matching, trial) or (pin := matching.judge(name, pin, want)).doubt:
            continue
        if pin.failure or not pin.is_missing:
            yield pin  # It may agree: open elements can hide a true partner from the search by value.


def _agrees(matching: Matching, name: str) -> bool:
    match = matching.matches.get(name)
    return match is not None and not match.failure and not match.doubt


def _confirmed(name: str, before: Matching, trial: Matching) -> bool:
    """Whether values agree only now. Shapes agree behind any pin, and so does what follows a tensor taken on trust."""
    pair = trial.pair

    def holds_values(key: str) -> bool:
        dtype = getattr(pair.derived.trace.arrays.get(trial.matches[key].target), "dtype", None)
        return dtype is not None and (is_float(dtype) or dtype.itemsize == 1)

    new = [key for key in trial.matches if key in pair.wiring.varying and not _agrees(before, key)]
    trusted = [key for key in new if key not in before.matches and trial.matches[key].doubt]
    if any(trial.replay.value(key) is None for key in trusted):
        return False
    behind = {key for node in pair.wiring.after(trusted) for key in node.writes}
    noisy = (key for key in closing(before, name) if _agrees(before, key) and before.matches[key].loss_db is not None)
    return any(
        _agrees(trial, key) and (holds_values(key) or not holds_values(name) or key in pair.outputs)
        for key in new
        if key not in behind
    ) or any(before.fit_db(key) < CLOSE_DB and _fits_better(key, before, trial) for key in noisy if pair.lossy)


def _open_behind(matching: Matching, name: str) -> list[Node]:
    """The nodes that this tensor's values reach before they meet matched tensors."""
    wiring = matching.pair.wiring
    behind = wiring.after([name], lambda later: later in matching.matches or later in wiring.sizes)
    return list(filter(wiring.carries_values, behind))


def closing(matching: Matching, name: str) -> list[str]:
    """The first matched tensors behind this one."""
    return [later for node in _open_behind(matching, name) for later in node.writes if later in matching.matches]


def _fits_better(later: str, unpinned: Matching, pinned: Matching) -> bool:
    return _agrees(pinned, later) and pinned.fit_db(later) > unpinned.fit_db(later) + GAIN_DB


def _is_no_farther(later: str, unpinned: Matching, pinned: Matching) -> bool:
    """A long region's tolerance can hide a second fault. The pin then shows that, and has spoilt nothing."""
    match, want = unpinned.matches[later], pinned.replay.value(later)
    if want is None or not numeric(want) or (before := unpinned.fit_db(later)) >= CLOSE_DB:
        return False
    return pinned.likeness(later, match.target, match.view, want) >= before - RECOVERY_DB


def _explains(name: str, unpinned: Matching, pinned: Matching) -> bool:
    """A difference is harmless if what follows agrees as well without the pin, and no pin may spoil an agreement."""
    ends = closing(unpinned, name)
    agreeing = [later for later in ends if _agrees(unpinned, later)]
    judged = all(
        later in pinned.matches and not pinned.matches[later].doubt for later in ends if unpinned.matches[later].failure
    )
    fails = any(unpinned.matches[later].failure for later in ends)
    kept = (_agrees(pinned, later) or (fails and _is_no_farther(later, unpinned, pinned)) for later in agreeing)
    if not judged or not all(kept):
        return False
    mended = (unpinned.matches[n].failure or (unpinned.matches[n].doubt and _agrees(pinned, n)) for n in ends)
    if any(mended) or _has_another_attribute(name, pinned) or _only_a_clamp_hides(name, pinned):
        return True
    return not _is_a_mask(unpinned, name) and any(
        _fits_better(later, unpinned, pinned) or _only_saturation_hides(name, later, unpinned, pinned)
        for later in agreeing
    )


def _has_another_attribute(name: str, pinned: Matching) -> bool:
    """No tool changes one and leaves the rest as it is, so that is a fault whatever swallows its effect here."""
    if (pin := pinned.matches.get(name)) is None or pin.is_missing:
        return False
    pair = pinned.pair
    makers = pair.original.producers[name], pair.derived.graph.producers[pin.target]
    is_alike = makers[0].op == makers[1].op and not only_copies(makers[0]) and _same_operand(pinned, *makers)
    changes = changed_attributes(*makers).values() if pair.is_export and pin.failure and is_alike else ()
    return any(isinstance(was, float) and isinstance(now, float) for was, now in changes)


def _only_a_clamp_hides(name: str, pinned: Matching) -> bool:
    """A product has other weights, and what follows neither undoes that nor is blind to it for every input.

    A scale that was moved into later weights does not get here, since those would then disagree behind the pin.
    """
    pair, pin, ours = pinned.pair, pinned.matches.get(name), pinned.pair.original.producers[name]
    if not (pair.is_export and pin and pin.failure and not pin.is_missing and is_product(ours)):
        return False
    theirs = pair.derived.wiring.origin(pin.target)
    if theirs is None or not same_operation(ours, theirs):
        return False
    if any(map(is_quantised, pair.derived.region(pin.target, pinned.boundary))):
        return False
    behind = pair.wiring.after([name], lambda later: pair.original.producers[later].op in CLAMPS)
    steps = (node for node in behind if pair.wiring.carries_values(node) and not only_copies(node))
    return all(node.op in CLAMPS | LINEAR_STEPS and not node.attributes.get("training_mode") for node in steps)


def _only_saturation_hides(name: str, later: str, unpinned: Matching, pinned: Matching) -> bool:
    """A confident classifier gives the same answer for quite other scores, so the scores are compared.

    A shift that Softmax ignores, a deeper mask, or a function that keeps the order before an ArgMax stays harmless.
    """
    pair = pinned.pair
    node, xp = pair.original.producers[later], pair.device.xp
    while passes_on(node) and node.inputs[0] in pair.original.producers:
        node = pair.original.producers[node.inputs[0]]
    differs = pair.is_export and name in pinned.matches and pinned.matches[name].failure
    if (
        not differs
        or operator_of(node) not in SATURATING
        or Trait.PIECEWISE in traits_of(pair.original.producers[name])
    ):
        return False
    is_exact = unpinned.matches[later].loss_db is None
    same_db = PLAINLY_SAME_DB if is_exact else SAME_QUANTISED_SCORES_DB if pair.lossy else SAME_HALF_SCORES_DB
    ours, theirs = (side.replay.operand(node.inputs[0]) for side in (unpinned, pinned))
    if not (ours and theirs and is_float(ours.dtype) and ours.data.shape == theirs.data.shape and ours.data.size):
        return False
    live = [xp.isfinite(tensor.data) & (tensor.data > -HUGE / 2) for tensor in (ours, theirs)]
    a, b = (xp.where(live[0] & live[1], tensor.data.astype(xp.float64), 0.0) for tensor in (ours, theirs))
    if node.op.startswith("Arg"):
        order = xp.argsort(a, axis=(axis := node.attributes.get("axis", 0)))
        steps = xp.diff(xp.take_along_axis(b, order, axis), axis=axis)
        return bool((steps < -abs(b).max() * 10 ** (-min(same_db, CLOSE_DB) / 20)).any())
    change = b - a
    if node.op == "Softmax":
        axis, counted = node.attributes.get("axis", -1 if node.opset >= 13 else 1), live[0] & live[1]
        shift = change.sum(axis, keepdims=True) / xp.maximum(counted.sum(axis, keepdims=True), 1)
        change = xp.where(counted, change - shift, 0.0)
    return all(snr_db(pair.device, scores + change, scores) < same_db for scores in (a, b))
