"""One backward pass of a PyTorch module, as an .npz. Its tensors have yet to be found in the exported model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

MARK = "nodewise-module-gradients"


@dataclass(frozen=True)
class Recorded:
    gradient: Any
    values: Any  # Of an inner tensor only some, as `some_of` picks them.
    uses: Any = 0  # Of a parameter: how many operations read it.


@dataclass(frozen=True)
class ModuleGradients:
    outputs: dict[str, Recorded] = field(default_factory=dict)  # Their gradients are the weights.
    inputs: dict[str, Recorded] = field(default_factory=dict)  # By the names of the model's inputs.
    parameters: dict[str, Recorded] = field(default_factory=dict)
    inner: dict[str, Recorded] = field(default_factory=dict)  # In the order in which they were made.

    def arrays(self) -> dict[str, Any]:
        return {
            f"{MARK}/{kind}/{part}/{name}": array
            for kind, tensors in vars(self).items()
            for name, recorded in tensors.items()
            for part, array in vars(recorded).items()
        }

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "ModuleGradients | None":
        """None if these are other tensors. Raises ValueError if they are incomplete."""
        if not arrays or not all(key.startswith(f"{MARK}/") for key in arrays):
            return None
        found: dict[str, dict[str, dict[str, Any]]] = {kind.name: defaultdict(dict) for kind in fields(cls)}
        try:
            for key, array in arrays.items():
                _, kind, part, name = key.split("/", 3)
                found[kind][name][part] = array
            return cls(**{kind: {n: Recorded(**parts) for n, parts in some.items()} for kind, some in found.items()})
        except (KeyError, TypeError) as error:
            raise ValueError(error) from error


def some_of(values: Any) -> Any:
    """About a thousand elements of an array or of a PyTorch tensor, by which it can be recognised."""
    flat = values.reshape(-1)
    return flat[:: len(flat) // 1024 | 1]
