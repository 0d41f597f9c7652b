"""An original and a model derived from it, and what is known of one tensor that they share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nodewise.engine.arrays.device import Device
from nodewise.engine.compare.comparison import Comparison
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import DType, Graph, HostArray, Node
from nodewise.engine.ir.values import Tensor, is_numbers
from nodewise.engine.ops.traits import is_quantised
from nodewise.engine.pairs.candidates import Candidates
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.layouts import AS_IT_IS, View

# Why an agreement proves nothing.
Doubt = Literal[
    "unsupported",  # The engine cannot compute the original's region.
    "wrong",  # It holds a node that the runtime miscomputes.
    "open",  # Every element depends on a draw or an open answer.
    "not_finite",  # Every element is NaN.
    "tolerance",  # The tolerance is wider than the values.
    "weights",  # Its weights differ, and the inputs do not reach them.
    "threshold",  # It cuts at another constant, and the inputs do not lie between the two.
    "attribute",  # One of its nodes has another attribute, which happens not to matter for these inputs.
    "input",  # It does not read an input that the original's reads, and whose values here are too plain to show that.
    "branch",  # A branch or a loop that did not run differs, and could not be compared.
]


@dataclass(frozen=True)
class Match:
    target: str
    how: Literal["name", "structure", "value"]
    view: View = AS_IT_IS
    dtype: DType | None = None  # The original's float type, in which it goes on from here.
    # The quantised copy that the derived model reads in the target's place, if any, and the codes of that.
    copies: tuple[str, ...] = ()
    failure: Comparison | None = None
    unreached: Comparison | None = None  # A fault in a weight or a branch, which its values do not show.
    doubt: Doubt | None = None
    open_elements: int = 0
    loss_db: float | None = None  # Its signal to noise, if its region loses precision on purpose.
    is_missing: bool = False  # The derived model lacks its region, and the target is where that would begin.

    @property
    def read_as(self) -> str:
        return self.copies[0] if self.copies else ""


@dataclass(frozen=True)
class Pair:
    device: Device
    original: Graph
    feeds: Mapping[str, HostArray]
    derived: Derived
    inputs: Mapping[str, Match]
    outputs: Mapping[str, str]
    # The user's own pair: its maker may narrow and quantise, and what no input reaches is compared too.
    is_export: bool = False
    product_unit: float = 0.0  # The roundoff to which the runtime may round the operands of a derived product.
    wrong: frozenset[str] = frozenset()  # The nodes of the user's model that the runtime miscomputes as written.
    as_written: Callable[[str], Tensor | None] = lambda name: None  # The runtime's own values for the original.

    @cached_property
    def lossy(self) -> bool:
        counts = [sum(map(is_quantised, graph.nodes)) for graph in (self.original, self.derived.graph)]
        return self.is_export and counts[1] > counts[0]

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.original, self.feeds)

    @cached_property
    def plain_inputs(self) -> frozenset[str]:
        """Flags, and masks or token types that hold one value throughout. Other tensors can equal them by chance."""
        fed = {name: self.feeds[name] for name in self.inputs if is_numbers(self.feeds.get(name))}
        return frozenset(name for name, array in fed.items() if array.size and (array == array.flat[0]).all())

    @cached_property
    def candidates(self) -> Candidates:
        return Candidates(self.derived)

    @cached_property
    def node_set(self) -> set[Node]:
        return set(self.nodes)

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that are worth matching. Weights are compared where they are used."""
        needed = self.original.upstream(self.outputs)
        return [
            n
            for n in needed
            if not self.wiring.varying.isdisjoint(n.writes) or not self.outputs.keys().isdisjoint(n.writes)
        ]
