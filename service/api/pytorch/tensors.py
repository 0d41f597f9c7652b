"""The tensors inside what a module takes and gives."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nodewise.engine.errors import InputError

WIDE_ENOUGH = (torch.float16, torch.float32, torch.float64)  # The floats that NumPy has.
DEEPEST = 8


def is_plain(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_complex()
    return tensor.layout == torch.strided and not unusual


def as_array(name: str, tensor: torch.Tensor) -> Any:
    if not is_plain(tensor):
        raise InputError("not_tensors", f"{name} is a sparse, nested, quantised, complex or meta tensor.")
    narrow = tensor.is_floating_point() and tensor.dtype not in WIDE_ENOUGH
    return (tensor.float() if narrow else tensor).numpy(force=True)


def tensors_in(
    value: object, name: str | None = None, *, objects: bool = False, depth: int = 0
) -> Iterator[tuple[str | None, torch.Tensor]]:
    """In the order in which exporters list them, each with its key if it has one.

    With `objects`, the attributes of any object are searched too, as those of a key-value cache must be.
    """
    if isinstance(value, torch.Tensor):
        yield from [(name, value)] if is_plain(value) else []
        return
    members: Mapping[Any, object] = {}
    if isinstance(value, Mapping):
        members = value
    elif isinstance(value, tuple | list):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=False))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif objects and not isinstance(value, torch.nn.Module | type):
        members = dict(enumerate(getattr(value, "__dict__", {}).values()))
    for key, member in members.items() if depth < DEEPEST else ():
        yield from tensors_in(member, key if isinstance(key, str) else None, objects=objects, depth=depth + 1)
