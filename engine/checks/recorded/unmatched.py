"""Recorded tensors whose names the model does not have, as in a dump from PyTorch. Their values tell which they are."""

import math
from dataclasses import replace

from nodewise.engine.arrays.device import on_host
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.modules import module_results
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.recording import Recording
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.pairs.agreement import closest_layout
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.thresholds import PLAINLY_SAME_DB
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import listed

# Well above chance, yet low enough for a tensor that a fault has spoilt.
LIKENESS_DB = 6.0


def _likeness(derived: Derived, array: HostArray, target: str) -> tuple[float, HostArray]:
    """The best agreement over all layouts, and the recorded values in that layout."""
    device, got = derived.trace.device, derived.tensor(target)
    assert got is not None
    best = closest_layout(device, device.upload(array).data, got.data)
    assert best is not None
    return best[0], on_host(best[1])


def with_unmatched_placed(recording: Recording, seen: Observation) -> Recording:
    """An output that no name claims is held to the most similar tensor of its shape, so that a wrong one fails."""
    derived, graph = Derived(seen.graph, seen.trace, seen.sample), seen.graph
    scores = [
        (*_likeness(derived, array, target), key, target)
        for key, array in recording.unmatched.items()
        for target in derived.by_size.get(array.size, ())
        if target not in recording.tensors
    ]
    placed: dict[str, tuple[str, HostArray]] = {}
    modules = module_results(graph, recording.unmatched)
    # Values that plainly agree have the first word. Behind a fault none do, and the modules' names count for more.
    scores.sort(key=lambda s: (s[0] < PLAINLY_SAME_DB, modules.get(s[2]) != s[3], -s[0], s[3] not in graph.outputs))
    for likeness, array, key, target in scores:
        shaped = target in graph.outputs and array.shape == recording.unmatched[key].shape and likeness > -math.inf
        if (
            target not in placed
            and all(key != taken for taken, _ in placed.values())
            and (likeness >= LIKENESS_DB or shaped or modules.get(key) == target)
        ):
            placed[target] = key, array
    if not placed and not recording.tensors:
        raise InputError("unknown_tensor", recording.complaint)
    if placed:
        pairs = [f"{key} as {target}" for target, (key, _) in placed.items()]
        remark(f"Recorded tensors matched by value or by module: {listed(pairs)}.")
    if left := [key for key in recording.unmatched if all(key != taken for taken, _ in placed.values())]:
        remark(f"Not compared, since no tensor of the model has their name or their values: {listed(left)}.")
    tensors = {**recording.tensors, **{target: array for target, (_, array) in placed.items()}}
    keys = {target: key for target, (key, _) in placed.items()}
    order = [*(name for name in tensors if name not in graph.producers), *graph.producers]
    ordered = {name: tensors[name] for name in order if name in tensors}
    return replace(
        recording, tensors=ordered, guessed=frozenset(placed.keys() - graph.outputs), unplaced=tuple(left), keys=keys
    )
