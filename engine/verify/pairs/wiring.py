"""Walking a graph in either direction."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from engine.graph import Graph, Node


class Wiring:
    def __init__(self, graph: Graph, feeds: Iterable[str]) -> None:
        self.graph = graph
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        # The tensors that depend on an input or on chance. The rest are weights, however they are written.
        self.varying = set(feeds)
        for node in graph.nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)
            if "Random" in node.op or not self.varying.isdisjoint(node.reads):
                self.varying.update(node.writes)

    def before(self, name: str, stop: Callable[[str], bool]) -> list[Node]:
        """The node that makes this tensor, and those that it depends on as far as `stop`, producers first."""
        found: dict[Node, None] = {}
        pending = [name]
        while pending:
            if (node := self.graph.producers.get(pending.pop())) is not None and node not in found:
                found[node] = None
                pending.extend(read for read in node.reads if not stop(read))
        return sorted(found, key=self._places.__getitem__)

    def after(self, names: Iterable[str], stop: Callable[[str], bool] = lambda name: False) -> list[Node]:
        """The nodes that read these tensors, and those that depend on them as far as `stop`, producers first."""
        found: dict[Node, None] = {}
        pending = list(names)
        while pending:
            for node in self.readers.get(pending.pop(), ()):
                if node not in found:
                    found[node] = None
                    pending.extend(name for name in node.writes if not stop(name))
        return sorted(found, key=self._places.__getitem__)
