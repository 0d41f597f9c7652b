"""What one deployed run comes to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.pairs.doubts import Unproven
from nodewise.engine.pairs.faults import Fault
from nodewise.engine.pairs.twins import same_values
from nodewise.engine.runtimes.protocol import Crash


@dataclass(frozen=True)
class Outcome:
    crash: Crash | None = None
    faults: list[Fault] = field(default_factory=list)
    unproven: list[Unproven] = field(default_factory=list)
    partly_open: list[str] = field(default_factory=list)  # Tensors.
    outputs_only: bool = False  # The outputs were compared with no inner tensor to go on from.
    outputs: Mapping[str, HostArray] = field(default_factory=dict)  # What the user gets.
    nodes: int = 0  # Of the optimised graph.
    # With no graph to go by, it is judged by regions. It then tells where each node ran, and has the exposed run.
    by_regions: bool = False
    providers: Mapping[str, str | None] = field(default_factory=dict)
    shown: Mapping[str, HostValue] = field(default_factory=dict)

    @property
    def healthy(self) -> bool:
        return self.crash is None and not self.faults


def identical(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return same_values(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(identical, a, b))
    return type(a) is type(b) and bool(a == b)
