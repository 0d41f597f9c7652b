"""The node at which two runs over the same tokens part."""

from dataclasses import dataclass

import numpy as np

from nodewise.engine.checks.decoding.exact import ExactRun
from nodewise.engine.checks.modules.ties import likeness_db
from nodewise.engine.ir.graph import HostArray, Node
from nodewise.engine.ops.traits import Trait, is_product, traits_of
from nodewise.engine.pairs.thresholds import HUGE

SAME_DB = 100.0  # Two float64 runs differ only in the order of their sums.
MOST_NAMED = 8
IMPOSSIBLE_NATS = 80.0  # Below the best logit. That is a probability of 10^-35.


@dataclass(frozen=True)
class Window:
    """A run, and which of its tokens are compared: among its new ones, and among all that it attends to."""

    run: ExactRun
    new: int
    total: int
    queries: slice
    keys: slice
    row: int | None = None  # Of a batch of two.


def _cut(a: Window, b: Window, name: str) -> tuple[HostArray, HostArray] | None:
    """The parts of a tensor that stand for the same tokens. None if its shapes do not show them."""
    x, y = a.run.tensors.get(name), b.run.tensors.get(name)
    if x is None or y is None or x.ndim != y.ndim or x.dtype.kind not in "biuf":
        return None
    boxes = []
    for sizes in zip(x.shape, y.shape, strict=True):
        if sizes == (a.new, b.new):
            boxes.append((a.queries, b.queries))
        elif sizes == (a.total, b.total):
            boxes.append((a.keys, b.keys))
        elif not boxes and a.row is not None and sizes[0] == sizes[1] and not sizes[0] % 2:
            boxes.append((slice(a.row * sizes[0] // 2, (a.row + 1) * sizes[0] // 2),) * 2)
        elif sizes[0] == sizes[1]:
            boxes.append((slice(None), slice(None)))
        else:
            return None
    return x[tuple(box[0] for box in boxes)], y[tuple(box[1] for box in boxes)]


def possible(got: HostArray, want: HostArray) -> HostArray:
    """The tokens that either could choose. A suppressed token's logit would drown the differences of all others."""
    with np.errstate(all="ignore"):
        ours, theirs = (x < x.max(axis=-1, keepdims=True) - IMPOSSIBLE_NATS for x in (got, want))
    return np.asarray(~(ours & theirs))


def agreement_db(a: Window, b: Window, name: str, is_logits: bool = False) -> float | None:
    """What both have masked does not count, nor does the mask's depth."""
    if (parts := _cut(a, b, name)) is None or not parts[0].size:
        return None
    got, want = (np.clip(np.nan_to_num(part.astype(np.float64)), -HUGE, HUGE) for part in parts)
    counted = possible(got, want) if is_logits else np.maximum(got, want) > -HUGE / 2
    return likeness_db((got * counted).ravel(), (want * counted).ravel())


def parting(a: Window, b: Window, logits: str) -> list[Node]:
    """The first node on the way to the logits whose inputs agree and whose result does not, and those that follow it.

    It is sought from the logits backwards, since tensors that count tokens differ rightly, and then agree again.
    """
    run, found = a.run, dict[str, str | None]()

    def differing(name: str) -> str | None:
        """This tensor if it differs. If it cannot be compared, the nearest one before it that does."""
        if name not in found:
            found[name], maker, values = None, run.makers.get(name), run.tensors.get(name)
            is_a_size = values is not None and values.dtype.kind in "iu" and values.ndim < 2 and not _counts(maker)
            if maker and not is_a_size and Trait.READS_SHAPE not in traits_of(maker):
                level = agreement_db(a, b, name)
                found[name] = earliest(name) if level is None else name if level < SAME_DB else None
        return found[name]

    def earliest(name: str) -> str | None:
        reads = [run.aliases[name]] if name in run.aliases else run.makers[name].reads
        return min(filter(None, map(differing, reads)), key=order.__getitem__, default=None)

    order, path = {name: place for place, name in enumerate(run.makers)}, [logits]
    while (earlier := earliest(path[-1])) is not None:
        path.append(earlier)
    nodes = [run.makers[name] for name in reversed(path) if name not in run.aliases]
    end = next((place for place, node in enumerate(nodes) if is_product(node)), len(nodes))
    return list(dict.fromkeys(nodes[: max(min(end, MOST_NAMED), 1)]))


def _counts(node: Node | None) -> bool:
    return node is not None and node.op in ("Range", "CumSum")
