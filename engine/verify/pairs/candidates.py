"""The derived tensors that are worth comparing with one of the original's. They are few, however large the model."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Container, Iterable, Iterator

from engine.device import Tensor
from engine.graph import Node
from engine.precision import is_float
from engine.verify.pairs.derived import Derived, energy

# Where more than twice this many are left, those nearest in the graph are taken, and those with all but equal energy.
NEAREST, SAME_ENERGY = 12, 1e-4
NEIGHBOURHOOD = 128  # Nodes in the graph, or tensors in the order of their energy.


def _root(energy: float) -> float:
    return math.sqrt(energy) if math.isfinite(energy) else math.inf


class Candidates:
    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        self._ranked: dict[int, list[tuple[float, str]]] = {}
        # In a deep model each tensor is asked about hundreds of times.
        self._kinds: dict[str, tuple[int, bool] | None] = {}

    def like(self, want: Tensor, likeness_db: float, taken: Container[str], starts: Iterable[str]) -> list[str]:
        """In graph order. `starts` are the derived tensors from which the partner should be computed.

        Two tensors that agree this well have nearly the same energy, in any layout.
        """
        derived, ours = self._derived, _root(energy(self._derived.trace, want))
        slack = ours * 10 ** (-likeness_db / 20) if ours < math.inf else 0.0
        sizes = derived.sizes_like(want.data.shape)
        kind = want.data.size, is_float(want.dtype)

        def fits(name: str) -> bool:
            if name in taken or (theirs := self._kind(name)) is None:
                return False
            if theirs == kind:
                return ours - slack <= _root(derived.energy(name)) <= ours + slack
            # Its channels are padded, with any values.
            return theirs[1] == kind[1] and name in derived.blocked and theirs[0] in sizes

        reaches = ((size, slack if size == want.data.size else math.inf) for size in sizes)
        near = [name for size, reach in reaches for name in self._around(size, ours, reach)]
        found = list(filter(fits, near))
        if len(found) > 2 * NEAREST or len(near) >= NEIGHBOURHOOD // 2:
            gaps = {name: abs(_root(derived.energy(name)) / ours - 1) if 0 < ours < math.inf else 0.0 for name in found}
            same = sorted((name for name in found if gaps[name] <= SAME_ENERGY), key=gaps.__getitem__)
            found = [*same[:NEAREST], *itertools.islice(filter(fits, self._behind(starts)), NEAREST)]
        producers = derived.graph.producers
        return sorted(dict.fromkeys(found), key=lambda name: derived.wiring.places[producers[name]])

    def _kind(self, name: str) -> tuple[int, bool] | None:
        """The count of elements, and whether they are floats. None unless they are numbers."""
        if name not in self._kinds:
            shape, arrays = self._derived.shape(name), self._derived.trace.arrays
            self._kinds[name] = None if shape is None else (math.prod(shape), is_float(arrays[name].dtype))
        return self._kinds[name]

    def _around(self, size: int, root: float, reach: float) -> list[str]:
        if size not in self._ranked:
            derived = self._derived
            self._ranked[size] = sorted((_root(derived.energy(name)), name) for name in derived.by_size.get(size, ()))
        ranked, half = self._ranked[size], NEIGHBOURHOOD // 2
        middle = bisect.bisect_left(ranked, (root, ""))
        return [n for other, n in ranked[max(middle - half, 0) : middle + half] if not abs(other - root) > reach]

    def _behind(self, starts: Iterable[str]) -> Iterator[str]:
        """The nearest first."""
        pending, met = deque(starts), set[Node]()
        while pending and len(met) < NEIGHBOURHOOD:
            for node in self._derived.wiring.readers.get(pending.popleft(), ()):
                if node not in met:
                    met.add(node)
                    pending += (written := node.writes)
                    yield from written
