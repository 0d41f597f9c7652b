"""Tensors that were recorded elsewhere."""

from dataclasses import dataclass, field

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.ir.graph import HostArray


@dataclass(frozen=True)
class Recording:
    file: str
    tensors: dict[str, HostValue]  # By the names of the user's model, in graph order.
    # Tensors under names that the model lacks, and what to say if their values do not tell which they are either.
    unmatched: dict[str, HostArray] = field(default_factory=dict)
    complaint: str = ""
    guessed: frozenset[str] = frozenset()  # Inner tensors that were matched by value.
    keys: dict[str, str] = field(default_factory=dict)  # What the user calls the tensors that were placed.
    unplaced: tuple[str, ...] = ()
