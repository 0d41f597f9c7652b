"""Walking a graph in either direction."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.traits import Trait, draws, only_copies, traits_of


class Wiring:
    def __init__(self, graph: Graph, feeds: Iterable[str]) -> None:
        self.graph = graph
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        # The tensors that depend on an input or on chance. The rest are weights, however they are written.
        self.varying = set(feeds)
        self.sizes: set[str] = set()  # Those of them that depend only on an input's shape.
        self._made_only_of: dict[frozenset[str], dict[str, set[str]]] = {}
        for node in graph.nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)
            if draws(node) or not self.varying.isdisjoint(node.reads):
                live = self.varying.intersection(node.reads)
                if not draws(node) and (Trait.READS_SHAPE in traits_of(node) or live <= self.sizes):
                    self.sizes.update(node.writes)
                self.varying.update(node.writes)

    def carries_values(self, node: Node) -> bool:
        """Whether the node works on the data, and does not merely make weights or shapes."""
        return any(name in self.varying and name not in self.sizes for name in node.writes)

    def origin(self, name: str) -> Node | None:
        """The node that computes this tensor's values, however they have been moved or cast since."""
        maker = self.graph.producers.get(name)
        while maker and only_copies(maker):
            maker = self.graph.producers.get(maker.inputs[0])
        return maker

    def made_only_of(self, inputs: frozenset[str]) -> dict[str, set[str]]:
        """The tensors whose values depend on some of these inputs and on no other, each with those inputs."""
        if inputs not in self._made_only_of:
            found = self._made_only_of[inputs] = {name: {name} for name in inputs}
            for node in filter(self.carries_values, self.graph.nodes):
                data = [name for name in node.reads if name in self.varying and name not in self.sizes]
                if not draws(node) and all(name in found for name in data):
                    found |= dict.fromkeys(node.writes, set().union(*(found[name] for name in data)))
        return self._made_only_of[inputs]

    def before(self, name: str, stop: Callable[[str], bool]) -> list[Node]:
        """The node that makes this tensor, and those that it depends on as far as `stop`, producers first."""
        found: dict[Node, None] = {}
        pending = [name]
        while pending:
            if (node := self.graph.producers.get(pending.pop())) is not None and node not in found:
                found[node] = None
                pending.extend(read for read in node.reads if not stop(read))
        return sorted(found, key=self.places.__getitem__)

    def after(self, names: Iterable[str], stop: Callable[[str], bool] = lambda name: False) -> list[Node]:
        """The nodes that read these tensors, and those that depend on them as far as `stop`, producers first."""
        found: dict[Node, None] = {}
        pending = list(names)
        while pending:
            for node in self.readers.get(pending.pop(), ()):
                if node not in found:
                    found[node] = None
                    pending.extend(name for name in node.writes if not stop(name))
        return sorted(found, key=self.places.__getitem__)
