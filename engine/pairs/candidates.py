"""The derived tensors that are worth comparing with one of the original's. They are few, however large the model."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Container, Iterable
from operator import itemgetter

from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Tensor
from nodewise.engine.pairs.derived import Derived, energy

# Where more than twice this many are left, those nearest in the graph are taken, and those with all but equal energy.
NEAREST, SAME_ENERGY = 12, 1e-4
NEIGHBOURHOOD = 128  # Nodes in the graph, or tensors in the order of their energy.
Kind = tuple[int, bool]  # The count of elements, and whether they are floats.


def _root(energy: float) -> float:
    return math.sqrt(energy) if math.isfinite(energy) else math.inf


class Candidates:
    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        self._kinds: dict[Kind, tuple[dict[str, float], list[tuple[float, str]]]] = {}
        # The tensors of one region ask in turn, and have the same starts.
        self._last_walk: tuple[tuple[str, ...], list[str]] = (), []

    def like(self, want: Tensor, likeness_db: float, taken: Container[str], starts: Iterable[str]) -> list[str]:
        """In graph order. `starts` are the derived tensors from which the partner should be computed.

        Two tensors that agree this well have nearly the same energy, in any layout.
        """
        derived, ours = self._derived, _root(energy(self._derived.trace, want))
        slack = ours * 10 ** (-likeness_db / 20) if ours < math.inf else 0.0
        size, floats = want.data.size, is_float(want.dtype)
        padded = [(other, floats) for other in derived.sizes_like(want.data.shape) if other != size]
        roots, _ = self._of_kind((size, floats))

        def fits(name: str) -> bool:
            if name in roots:
                return ours - slack <= roots[name] <= ours + slack and name not in taken
            # Its channels are padded, with any values.
            return name in derived.blocked and name not in taken and any(name in self._of_kind(k)[0] for k in padded)

        def near(reach: float, padded_reach: float) -> list[tuple[float, str]]:
            others = (item for kind in padded for item in self._around(kind, ours, padded_reach))
            return [*self._around((size, floats), ours, reach), *others]

        around = near(slack, math.inf)
        crowded = len(around) >= NEIGHBOURHOOD // 2
        found = [] if crowded else [name for _, name in around if fits(name)]
        if crowded or len(found) > 2 * NEAREST:
            if 0 < ours < math.inf:
                around = sorted(near(SAME_ENERGY * ours, SAME_ENERGY * ours), key=lambda item: abs(item[0] - ours))
            choices = (name for _, name in around), self._behind(tuple(starts))
            found = [name for names in choices for name in itertools.islice(filter(fits, names), NEAREST)]
        producers = derived.graph.producers
        return sorted(dict.fromkeys(found), key=lambda name: derived.wiring.places[producers[name]])

    def _of_kind(self, kind: Kind) -> tuple[dict[str, float], list[tuple[float, str]]]:
        """The root of each such tensor's energy: by its name, and in rising order."""
        if kind not in self._kinds:
            derived, (size, floats) = self._derived, kind
            names = (n for n in derived.by_size.get(size, ()) if is_float(derived.trace.arrays[n].dtype) == floats)
            roots = {name: _root(derived.energy(name)) for name in names}
            self._kinds[kind] = roots, sorted((root, name) for name, root in roots.items())
        return self._kinds[kind]

    def _around(self, kind: Kind, root: float, reach: float) -> list[tuple[float, str]]:
        (_, ranked), half, key = self._of_kind(kind), NEIGHBOURHOOD // 2, itemgetter(0)
        middle = bisect.bisect_left(ranked, root, key=key)
        low, high = (root - reach, root + reach) if reach < math.inf else (-math.inf, math.inf)
        first, last = bisect.bisect_left(ranked, low, key=key), bisect.bisect_right(ranked, high, key=key)
        return ranked[max(first, middle - half) : min(last, middle + half)]

    def _behind(self, starts: tuple[str, ...]) -> list[str]:
        """The nearest first."""
        if starts != self._last_walk[0]:
            pending, met, names = deque(starts), set[Node](), list[str]()
            while pending and len(met) < NEIGHBOURHOOD:
                for node in self._derived.wiring.readers.get(pending.popleft(), ()):
                    if node not in met:
                        met.add(node)
                        pending += (written := node.writes)
                        names += written
            self._last_walk = starts, names
        return self._last_walk[1]
