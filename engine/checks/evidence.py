"""What it takes to show a fault again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nodewise.engine.ir.graph import HostArray


@dataclass(frozen=True)
class Evidence:
    kind: str
    nodes: Sequence[str]
    feeds: Mapping[str, HostArray]
    as_deployed: bool = False
    # The original's values, for a part that computes something else. Otherwise the engine's own are right.
    right: Mapping[str, HostArray] = field(default_factory=dict)
