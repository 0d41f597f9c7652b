"""One graph type for every model format. Tensors are known by name: in CNTK, by uid."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Sample: TypeAlias = dict[str, HostArray]  # By input. One that is a sequence has a list, and an empty optional None.
Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["tensor", "sequence", "map"]

CNTK_DOMAIN = "cntk"
# The attributes in which a Constant can hold numbers with no tensor around them.
PLAIN_VALUES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]  # An optional input or output that is left out has the name "".
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 1
    captures: tuple[str, ...] = ()  # Outer tensors that the node's subgraphs read.
    # CNTK only: how many leading axes of each input are dynamic (batch, then time), and the type of the result.
    dynamic_ranks: tuple[int, ...] = ()
    result_type: DType | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in (*self.inputs, *self.captures) if name)

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)


@dataclass(frozen=True)
class Port:
    """A graph input. A text in `shape` is a size that the user chooses; `shape` is None when the rank is too."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    kind: Kind = "tensor"  # A sequence has the `dtype` of its items, and no `shape`.
    optional: bool = False


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # Producers come before consumers. A CNTK loop is one node.
    inputs: tuple[Port, ...]  # An input that is also among `constants` has that value as its default.
    outputs: tuple[str, ...]
    constants: Mapping[str, HostArray]
    # CNTK only: the user's name for a uid, its count of dynamic axes, and the tensor that holds a sequence's lengths.
    labels: Mapping[str, str] = field(default_factory=dict)
    dynamic_ranks: Mapping[str, int] = field(default_factory=dict)
    lengths: Mapping[str, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # What the reader has to tell the user about the file.

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    def stored(self, name: str) -> HostArray | None:
        """The values of an initializer, or of a Constant node's tensor."""
        if name in self.constants or (maker := self.producers.get(name)) is None or maker.op != "Constant":
            return self.constants.get(name)
        plain = (np.array(value, PLAIN_VALUES[key]) for key, value in maker.attributes.items() if key in PLAIN_VALUES)
        return next(plain, maker.attributes.get("value"))

    def upstream(self, names: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in graph order."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending.extend(node.reads)
        return [node for node in self.nodes if node in found]


def producers_first(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Order nodes for evaluation. An order that is already right is kept, and a cycle is cut where it closes."""
    producers = {name: node for node in nodes for name in node.writes}
    ordered: list[Node] = []
    seen: set[Node] = set()
    for root in nodes:
        if root in seen:
            continue
        seen.add(root)
        path = [(root, iter(root.reads))]
        while path:
            node, unread = path[-1]
            earlier = next((producers[n] for n in unread if n in producers and producers[n] not in seen), None)
            if earlier is None:
                ordered.append(node)
                path.pop()
            else:
                seen.add(earlier)
                path.append((earlier, iter(earlier.reads)))
    return tuple(ordered)


def lengths_key(name: str) -> str:
    return f"{name}.lengths"


def describe(dtype: DType, shape: Sequence[int | str]) -> str:
    """A tensor's type as messages give it: `float32[batch, 3]`."""
    return f"{'string' if dtype.kind in 'OUS' else dtype.name}[{', '.join(map(str, shape))}]"
