"""The graph's weights against the module's, of which the recording has two figures for each row."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from nodewise.engine.feeds.module import RecordedModule
from nodewise.engine.formats.module_recording import rows_in, weight_key
from nodewise.engine.ir.graph import Graph, HostArray, Node, Shape
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ops.traits import only_copies

SUMMING = 2e-5  # What float32 may lose in the sum of a row, as a share of its norm.
ROUNDINGS = 4  # Of each weight, either side may have kept fewer digits. Their errors add up at random.
SAME_ROWS = 0.05  # In bfloat16, one row in a hundred may agree by chance.
BLOCK = 1 << 20


def stored_behind(graph: Graph, name: str) -> HostArray | None:
    while graph.stored(name) is None and name in graph.producers and only_copies(graph.producers[name]):
        name = graph.producers[name].inputs[0]
    weight = graph.stored(name)
    return weight if weight is not None and is_float(weight.dtype) and weight.size else None


def _rows(weight: HostArray) -> HostArray:
    rows = weight.reshape(rows_in(weight.shape), -1)
    signs, step = 1 - 2 * (np.arange(rows.shape[1], dtype=np.float32) % 2), BLOCK // rows.shape[1] + 1
    blocks = (rows[start : start + step].astype(np.float32, copy=False) for start in range(0, len(rows), step))
    return np.concatenate([np.stack([np.sqrt(np.einsum("ij,ij->i", b, b)), b @ signs], axis=1) for b in blocks])


def _differing_rows(weight: HostArray, rows: HostArray, unit: float, ours: HostArray | None = None) -> HostArray:
    own = precision_of(weight.dtype)
    allowed = (SUMMING + ROUNDINGS * max(unit, own.unit)) * rows[:, :1] + own.floor * weight.size / len(rows)
    return np.asarray((abs((_rows(weight) if ours is None else ours) - rows) > allowed).any(axis=1))


def own_weights(module: RecordedModule, path: str, called: set[str]) -> list[str]:
    """With those of the submodules that are never called, whose weights it uses itself."""

    def user(name: str) -> str:
        while (name := name.rpartition(".")[0]) and module.recording.modules.get(name) not in called:
            pass
        return module.recording.modules.get(name, "")

    return [name for name in module.recording.weights if name.startswith(path) and user(name) == path]


def stale(
    module: RecordedModule, names: Sequence[str], graph: Graph, region: Sequence[Node], unit: float
) -> Iterator[tuple[str, Node, float]]:
    """The weights for which the region has others of their shape, each with its reader and the ratio of the norms."""
    held = [
        (node, weight) for node in region for name in node.reads if (weight := stored_behind(graph, name)) is not None
    ]
    for name in names:
        shape, rows = module.recording.weights[name], module.tensor(weight_key(name))
        alike = [(node, w) for node, weight in held for w in (weight, weight.T) if w.shape == shape]
        if alike and all(_differing_rows(weight, rows, unit).any() for _, weight in alike):
            norm = float(np.linalg.norm(rows[:, 0]))
            ratios = [(float(np.linalg.norm(_rows(w)[:, 0])) / norm if norm else math.inf, node) for node, w in alike]
            ratio, node = min(ratios, key=lambda found: abs(found[0] - 1))
            yield name, node, ratio


def stale_rows(module: RecordedModule, graph: Graph, unit: float) -> Iterator[tuple[str, Node, int]]:
    """Weights of which some rows differ, reached or not, each with its reader and their count.

    The equal rows show which weight it is. If none is, it may have been folded, which only values can judge.
    """
    by_shape: dict[Shape, dict[str, HostArray]] = defaultdict(dict)
    for name, shape in module.recording.weights.items():
        by_shape[shape][name] = module.tensor(weight_key(name))
    readers = {name: node for node in reversed(graph.nodes) for name in node.reads}
    for stored, node in readers.items():
        if (weight := graph.stored(stored)) is None or not is_float(weight.dtype) or rows_in(weight.shape) < 2:
            continue
        counts = {}
        for laid in (laid for laid in (weight, *[weight.T] * (weight.ndim == 2)) if laid.shape in by_shape):
            ours = _rows(laid)
            for name, rows in by_shape[laid.shape].items():
                differing = _differing_rows(laid, rows, unit, ours)
                if not differing.any() or (~differing & (rows[:, 0] > 0)).sum() >= max(2, SAME_ROWS * len(rows)):
                    counts[name] = int(differing.sum())
            if 0 in counts.values():
                break
        if counts and counts[name := min(counts, key=counts.__getitem__)]:
            yield name, node, counts[name]
