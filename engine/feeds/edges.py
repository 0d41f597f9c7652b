"""Which inputs and outputs of the two models belong together."""

import re
from collections.abc import Iterator, Mapping, Sequence

import onnx

from nodewise.engine.ir.graph import Graph, lengths_key

# CNTK's exporter lists its uids and their ONNX names in the graph's doc string.
EXPORTED_PAIR = re.compile(r"<<<(\w+), (.*?)>>>")


def _spellings(graph: Graph, name: str, exported: Mapping[str, str]) -> Iterator[str]:
    """What an exporter may have called a tensor, the likeliest first. It may name a block after its inside."""
    while True:
        label = graph.labels.get(name)
        yield from filter(None, (exported.get(name), name, label, label and f"{label}_Output"))
        maker = graph.producers.get(name)
        if maker is None or maker.op != "Block":
            return
        name = maker.inputs[maker.outputs.index(name)]


def pair_by_name(graph: Graph, ours: Sequence[str], theirs: Sequence[str], proto: onnx.ModelProto) -> dict[str, str]:
    exported = dict(EXPORTED_PAIR.findall(proto.graph.doc_string))
    spellings = {name: list(_spellings(graph, name, exported)) for name in ours}
    pairs: dict[str, str] = {}
    free = list(theirs)
    for suffixed in (False, True):
        for rank in range(max(map(len, spellings.values()), default=0)):
            for name in (name for name in ours if name not in pairs and rank < len(spellings[name])):
                wish = spellings[name][rank]
                if found := next((n for n in free if n == wish or (suffixed and n.startswith(f"{wish}_"))), None):
                    pairs[name] = found
                    free.remove(found)
    for name, target in list(pairs.items()):
        if name in graph.lengths and lengths_key(target) in theirs:
            pairs[lengths_key(name)] = lengths_key(target)
    return pairs


def unpaired(names: Sequence[str], pairs: Mapping[str, str]) -> list[str]:
    return [name for name in names if name not in pairs.values()]
