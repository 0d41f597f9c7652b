"""Which runtime the user runs the model in, and how. The defaults are the runtime's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["none", "basic", "extended", "layout", "all"]
FloatFormat = Literal["float32", "tf32", "float16", "bfloat16"]
DEFAULT_RUNTIME = "onnxruntime"


@dataclass(frozen=True)
class Target:
    runtime: str = DEFAULT_RUNTIME  # The name of a folder in engine/runtimes/.
    provider: str | None = None  # With none, the one that computes where the engine does.
    python: str | None = None  # The interpreter for which the runtime is installed, if not this one.


@dataclass(frozen=True)
class Deployment:
    level: Level = "all"
    disabled_optimizers: tuple[str, ...] = ()
    session_config: dict[str, str] = field(default_factory=dict)
    provider_options: dict[str, str] = field(default_factory=dict)
    memory_reuse: bool = True
    precision: FloatFormat | None = None  # What the runtime computes a float32 model in, if the user says.

    def disabling(self, optimizers: Sequence[str]) -> "Deployment":
        return replace(self, disabled_optimizers=(*self.disabled_optimizers, *optimizers))
