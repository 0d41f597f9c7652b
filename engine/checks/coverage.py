"""What the inputs did not reach, over all trials. A pass does not speak for it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from nodewise.engine.checks.observe import Observation
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import Graph, Node, Sample
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import is_numbers
from nodewise.engine.ops.traits import Trait, bodies_of, nodes_inside, operator_of, traits_of
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import listed


@dataclass
class Coverage:
    graph: Graph
    _shapes: dict[str, dict[str, None]] = field(default_factory=dict)  # Those tried, for each input with a free axis.
    _ran: set[Body] = field(default_factory=set)
    _live: set[str] = field(default_factory=set)  # The tensors that held a finite value other than 0.
    _not_finite: set[str] = field(default_factory=set)
    _wiring: Wiring | None = None
    _floats: set[str] = field(default_factory=set)

    def add_shapes(self, *samples: Sample) -> None:
        for port, feeds in itertools.product(self.graph.inputs, samples):
            is_free = port.shape is None or any(isinstance(size, str) for size in port.shape)
            if is_free and isinstance(feeds.get(port.name), np.ndarray):
                self._shapes.setdefault(port.name, {})[str(list(np.shape(feeds[port.name])))] = None

    def add(self, seen: Observation, feeds: Sample) -> None:
        self._wiring = self._wiring or Wiring(self.graph, feeds)
        self.add_shapes(feeds)
        self._ran.update(body for judgement in seen.judgements.values() for body in judgement.bodies)
        for name, departure in seen.departures.items():
            array = seen.trace.arrays[name]
            if not is_numbers(array) or not is_float(array.dtype) or not array.size:
                continue
            self._floats.add(name)
            if not departure.blank or departure.drift.max_abs:
                self._live.add(name)
            elif (array != 0).any():
                self._not_finite.add(name)

    def limits(self) -> Iterator[Limit]:
        if (wiring := self._wiring) is None:
            return
        if self._shapes:
            tried = "; ".join(f'"{name}" {listed(list(shapes))}' for name, shapes in list(self._shapes.items())[:3])
            more = f"; and {len(self._shapes) - 3} more inputs" * (len(self._shapes) > 3)
            yield Limit("shapes", [], f"The model takes other shapes than were tried: {tried}{more}.")
        working = list(filter(wiring.carries_values, self.graph.nodes))
        if idle := [node.name for node in working if self._has_idle_body(node)]:
            yield Limit("branch", idle, "A branch or a loop body did not run, so onnxruntime was not checked there.")
        lookups = (node for node in working if Trait.LOOKUP in traits_of(node))
        if tables := [node.name for node in lookups if any(self._is_table(name, wiring) for name in node.reads)]:
            yield Limit("rows", tables, "onnxruntime read only the rows of the table that the inputs select.")
        blank = {node: set(node.writes) & self._floats - self._live for node in working}
        if nodes := [node.name for node, names in blank.items() if names & self._not_finite]:
            yield Limit("not_finite", nodes, "The result held no finite value but 0, which proves little.")
        if nodes := [node.name for node, names in blank.items() if names - self._not_finite]:
            yield Limit("all_zero", nodes, "The result was 0 everywhere, which proves little.")

    def _has_idle_body(self, node: Node) -> bool:
        flow = (inner for inner in (node, *nodes_inside(node)) if operator_of(inner))
        return any(body not in self._ran for inner in flow for body in bodies_of(inner))

    def _is_table(self, name: str, wiring: Wiring) -> bool:
        stored = self.graph.constants.get(name)
        return name not in wiring.varying and (stored.ndim > 1 if stored is not None else name in self._floats)
