"""Writing a Scan along the time axis."""

from collections.abc import Sequence

from onnx import helper

from nodewise.engine.cntk.convert.builder import Region, Value


class Scan:
    """Nodes emitted into `body` run once for each step, where a sequence has only its batch axis."""

    def __init__(self, region: Region, backwards: bool = False) -> None:
        self.body = Region(region.source, region.context, region.names)
        self._region, self._backwards = region, backwards
        self._states: list[tuple[Value, Value]] = []  # Each as it is outside, and inside.
        self._sequences: list[tuple[Value, Value]] = []

    def state(self, initial: Value) -> Value:
        self._states.append((initial, initial.become(self.body.fresh("state"))))
        return self._states[-1][1]

    def step_of(self, x: Value) -> Value:
        self._sequences.append((x, Value(self.body.fresh("step"), 1, x.shape, x.dtype)))
        return self._sequences[-1][1]

    def adopt(self, inner: Region) -> None:
        self.body.nodes += inner.nodes
        self.body.initializers += inner.initializers
        self.body.costs += inner.costs

    def close(self, states: Sequence[Value], collected: Sequence[Value] = ()) -> tuple[list[Value], list[Value]]:
        """Given what one step leaves for the next and what it yields: the last states, and the sequences."""
        region, body = self._region, self.body
        outer, inner = zip(*self._states, *self._sequences, strict=True)
        # A body's outputs must be its own, and differ from each other.
        results = [x.become(body.emit("Identity", x)).declared() for x in (*states, *collected)]
        graph = helper.make_graph(body.nodes, region.fresh("body"), [x.declared() for x in inner], results)
        settings = {}
        for side, count in (("input", len(self._sequences)), ("output", len(collected))):
            if count:
                settings[f"scan_{side}_axes"] = [1] * count
                settings[f"scan_{side}_directions"] = [int(self._backwards)] * count
        count = len(self._sequences)
        names = region.emit_all("Scan", len(results), *outer, body=graph, num_scan_inputs=count, **settings)
        region.initializers += body.initializers
        region.costs += body.costs
        sequences = [Value(name, 2, x.shape, x.dtype) for name, x in zip(names[len(states) :], collected, strict=True)]
        return [x.become(name) for name, x in zip(names, states, strict=False)], sequences
