"""One ONNX name for each CNTK uid."""

import copy

from nodewise.engine.cntk.v2.loops import functions_of
from nodewise.engine.ir.graph import Graph, lengths_key


class Names:
    """The user's own name wherever it is free. Inputs and outputs choose first, and a block before its insides."""

    def __init__(self, graph: Graph) -> None:
        blocks = [name for node in graph.nodes for f in functions_of(node) if f.op == "Block" for name in f.outputs]
        inner = [name for node in graph.nodes for name in node.outputs]
        ports = [port.name for port in graph.inputs if port.name in graph.dynamic_ranks]
        edges = list(dict.fromkeys([*ports, *graph.outputs]))
        uids = dict.fromkeys([*edges, *blocks, *inner, *graph.constants])
        sequences = {uid: lengths_key(uid) for uid in edges if uid in graph.lengths}
        # A tensor with no label keeps its uid, so no other tensor may take that.
        self._taken = {*uids, *sequences.values()}
        self.of: dict[str, str] = {}
        for uid in (uid for uid in uids if uid not in self.of):
            label = graph.labels.get(uid, uid)
            self.of[uid] = uid if label == uid else self.fresh(f"{label}_{uid}" if label in self._taken else label)
            if uid in sequences:
                key = lengths_key(self.of[uid])
                self.of[sequences[uid]] = key if label == uid else self.fresh(key)

    def copy(self) -> "Names":
        twin = copy.copy(self)
        twin._taken = set(self._taken)
        return twin

    def fresh(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name
