"""A v1 file as it is stored: named nodes, what each reads, and the groups that tag them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.cntk.v1.fields import OLD_NAMES, PRECISIONS, READERS, Fields, Record
from nodewise.engine.cntk.v1.stream import Damage, Stream, encoded
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType

LAST_VERSION = 31
GROUPS = (
    *("FeatureNodes", "LabelNodes", "CriterionNodes", "CriteriaNodes"),
    *("NodesReqMultiSeqHandling", "EvalNodes", "OutputNodes", "PairNodes"),
)
OUTPUT_GROUPS = ("OutputNodes", "CriterionNodes", "CriteriaNodes", "EvalNodes")


@dataclass(frozen=True)
class StoredNode:
    name: str
    kind: str
    dtype: DType
    fields: Fields
    inputs: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return _title(self.name, self.kind)


@dataclass(frozen=True)
class Network:
    version: int
    nodes: Mapping[str, StoredNode]
    outputs: tuple[str, ...]


def _title(name: str, kind: str) -> str:
    """Damage can put anything in a text, and a message has to stay one short line."""
    name, kind = ("".join(c if c.isprintable() else "?" for c in text[:120]) for text in (name, kind))
    return f'node "{name}" ({kind})'


@contextmanager
def _within(title: str) -> Iterator[None]:
    try:
        yield
    except (Damage, Unsupported) as error:
        raise type(error)(f"in {title}, {error}") from error


def parse(data: bytes) -> Network:
    stream, version = Stream(data), 1
    stream.expect("BCN")
    if stream.skip("BVersion"):
        version = stream.number("Q")
        stream.expect("EVersion")
    if not 1 <= version <= LAST_VERSION:
        raise Unsupported(f"it has model version {version:,}, and CNTK wrote versions 1 to {LAST_VERSION}")
    count, untagged = stream.count("Q", 8), _first_matrix_type(data) if version < 7 else None
    stream.expect("BNodeList")
    nodes: dict[str, StoredNode] = {}
    for _ in range(count):
        node = _node(stream, version, untagged)
        if not node.name or nodes.setdefault(node.name, node) is not node:
            raise Damage(f"{node.title} has no name of its own")
    stream.expect("ENodeList")
    _connect(stream, nodes)
    outputs = _outputs(stream, nodes)
    stream.expect("ECN")
    return Network(version, nodes, outputs)


def _first_matrix_type(data: bytes) -> DType:
    """Before nodes stated their precision, only a matrix showed it."""
    mark = b"d" + encoded("BMAT")
    start = data.find(mark)
    return np.dtype("float64" if start >= 0 and data.startswith(b"\x08", start + len(mark)) else "float32")


def _node(stream: Stream, version: int, dtype: DType | None) -> StoredNode:
    if dtype is None:
        start, precision = stream.position, stream.text().partition(",")[0]  # A Cast has "to,from".
        if precision not in PRECISIONS:
            raise Damage(f"no node begins at byte {start:,}")
        dtype = np.dtype(PRECISIONS[precision])
    stored, name = stream.text(), stream.text()
    kind = OLD_NAMES.get(stored, stored)
    if kind not in READERS:
        raise Unsupported(f"{_title(name, kind)} is of an unknown type, and the file does not say where a node ends")
    with _within(_title(name, kind)):
        return StoredNode(name, kind, dtype, READERS[kind](Record(stream, version, dtype)))


def _require_known(names: tuple[str, ...], nodes: Mapping[str, StoredNode]) -> None:
    for name in names:
        if name not in nodes:
            raise Damage(f"it refers to {_title(name, 'which it does not hold')}")


def _connect(stream: Stream, nodes: dict[str, StoredNode]) -> None:
    stream.expect("BRelation")
    for _ in range(len(nodes)):
        name, inputs = stream.text(), stream.texts()
        _require_known((name, *inputs), nodes)
        nodes[name] = replace(nodes[name], inputs=inputs)
    stream.expect("ERelation")


def _outputs(stream: Stream, nodes: Mapping[str, StoredNode]) -> tuple[str, ...]:
    """The tagged outputs, and the results that nothing reads: a file saved from Python tags few or none."""
    stream.expect("BRootNodes")
    groups = {}
    for group in GROUPS:
        if stream.skip(f"B{group}"):
            groups[group] = stream.texts()
            stream.expect(f"E{group}")
    stream.expect("ERootNodes")
    tagged = tuple(name for group in OUTPUT_GROUPS for name in groups.get(group, ()))
    _require_known(tagged, nodes)
    read = {name for node in nodes.values() for name in node.inputs}
    outputs = (*tagged, *(name for name, node in nodes.items() if node.inputs and name not in read))
    if not outputs:
        raise Damage("it has no output")
    return tuple(dict.fromkeys(outputs))
