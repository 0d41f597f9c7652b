"""How the user runs the model in onnxruntime. The defaults are onnxruntime's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["none", "basic", "extended", "layout", "all"]


@dataclass(frozen=True)
class Deployment:
    level: Level = "all"
    disabled_optimizers: tuple[str, ...] = ()
    session_config: dict[str, str] = field(default_factory=dict)
    provider_options: dict[str, str] = field(default_factory=dict)
    memory_reuse: bool = True

    def disabling(self, optimizers: Sequence[str]) -> "Deployment":
        return replace(self, disabled_optimizers=(*self.disabled_optimizers, *optimizers))
