"""Which of a module's arguments each input of its export stands for."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nodewise.engine.errors import InputError
from nodewise.engine.report.wording import listed
from nodewise.service.api.pytorch.state import as_deployed
from nodewise.service.api.pytorch.tensors import WIDE_ENOUGH, tensors_in


@dataclass(frozen=True)
class Input:
    """As the ONNX model declares it. A text in `shape` is a free axis."""

    name: str
    dtype: str
    shape: Sequence[int | str] | None
    has_default: bool
    argument: str | None  # The exporter's note of what it stands for.

    def takes(self, tensor: torch.Tensor) -> bool:
        declared = self.shape is None or (
            len(self.shape) == tensor.ndim
            and all(isinstance(a, str) or a == b for a, b in zip(self.shape[1:], tensor.shape[1:], strict=True))
        )
        return declared and ("float" in self.dtype) == tensor.is_floating_point()


@dataclass(frozen=True)
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    bound: dict[str, torch.Tensor]  # By ONNX input: a tensor among the arguments, or one made of a Python number.
    feeds: dict[str, torch.Tensor]  # Their values in this sample.

    def with_feeds(self, feeds: dict[str, torch.Tensor]) -> "Sample":
        return replace(self, feeds=feeds)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, which the module may change."""
        copies = {
            id(tensor): tensor.detach().clone() for _, tensor in tensors_in((self.args, self.kwargs), objects=True)
        }
        copies |= {id(self.bound[name]): tensor.detach().clone() for name, tensor in self.feeds.items()}
        return copy.deepcopy((self.args, self.kwargs), copies)


def _parameters(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (ValueError, TypeError):  # A scripted module may have no signature.
        return {}


def _for_module(value: Any, module: torch.nn.Module, inputs: Sequence[Input]) -> Any:
    """An array becomes a tensor where the module's weights lie, and a float takes their type."""
    if isinstance(value, tuple | list) and type(value) in (tuple, list):
        return type(value)(_for_module(item, module, inputs) for item in value)
    if isinstance(value, Mapping) and any(isinstance(item, np.ndarray) for item in value.values()):
        return {key: _for_module(item, module, inputs) for key, item in value.items()}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind in "OUS":
        raise InputError("wrong_type", "A module takes no text, and one of the inputs holds some.")
    tensor = torch.from_numpy(np.array(value, np.float32 if value.dtype.kind == "V" else None))
    weight = next((p for p in module.parameters() if p.is_floating_point()), None)
    if weight is None:
        declared = next((getattr(torch, i.dtype) for i in inputs if getattr(torch, i.dtype, None) in WIDE_ENOUGH), None)
        return tensor.to(declared) if declared and tensor.is_floating_point() else tensor
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


def _call(given: Any, module: torch.nn.Module, inputs: Sequence[Input]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The module's positional and keyword arguments."""
    parameters = _parameters(module)
    if isinstance(given, Mapping):
        named = {name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        order = [each.name for each in inputs if each.name in given and each.name not in named]
        # Those with names of the export's own fill the parameters that are left, in order.
        left = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD and name not in given]
        is_open = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        if is_open and named & given.keys() and all(parameters[n].default is not parameters[n].empty for n in left):
            return (), dict(given)
        others = {name: value for name, value in given.items() if name not in order}
        if len(order) > len(left):
            return tuple(given[name] for name in order), others
        return (), others | {parameter: given[name] for parameter, name in zip(left, order, strict=False)}
    args = given if isinstance(given, tuple) else (given,)
    # The exporters take a dict at the end for keyword arguments.
    if args and isinstance(args[-1], Mapping) and set(args[-1]) <= set(list(parameters)[len(args) - 1 :]):
        return args[:-1], dict(args[-1])
    return args, {}


def _apart(value: Any, seen: set[int]) -> Any:
    """A tensor that is given twice becomes two, so that they can be given other values."""
    if isinstance(value, torch.Tensor):
        is_repeated = id(value) in seen
        seen.add(id(value))
        return value.detach().clone() if is_repeated else value
    if type(value) in (tuple, list):
        return type(value)(_apart(item, seen) for item in value)
    return {key: _apart(item, seen) for key, item in value.items()} if type(value) is dict else value


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            self.ids.update(id(tensor) for _, tensor in tensors_in((args, kwargs)))
        return func(*args, **(kwargs or {}))


def _used(module: torch.nn.Module, sample: Sample, tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Which of these arguments the module reads. If it raises, the run that is recorded will say so."""
    args, kwargs = sample.arguments()
    pairs = zip(
        *(tensors_in(call, objects=True) for call in ((sample.args, sample.kwargs), (args, kwargs))), strict=True
    )
    copies = {id(own): copy for (_, own), (_, copy) in pairs}
    uses = _Uses()
    with contextlib.suppress(Exception), as_deployed(module), uses:
        result = module(*args, **kwargs)
        uses.ids.update(id(tensor) for _, tensor in tensors_in(result))
    return [id(copies[id(tensor)]) in uses.ids for tensor in tensors]


def bind(given: Any, module: torch.nn.Module, inputs: Sequence[Input]) -> Sample:
    """By name where the names agree, and else in order. An exporter drops an argument that the module does not use."""
    given = _for_module(dict(given) if isinstance(given, Mapping) else given, module, inputs)
    args, kwargs = _call(given := _apart(given, set()), module, inputs)
    names = [*_parameters(module), *[""] * len(args)]
    arguments = [
        *zip(names, args, strict=False),
        *sorted(kwargs.items(), key=lambda item: [*names, item[0]].index(item[0])),
    ]
    leaves = [leaf for name, value in arguments for leaf in tensors_in(value, name, objects=True)]
    keyed = dict(tensors_in(given)) if isinstance(given, Mapping) else {}
    by_name = {each.name: keyed[each.name] for each in inputs if each.name in keyed}
    if kwargs:  # The default exporter lists those in the caller's order.
        by_name |= {e.name: t for e in inputs for name, t in leaves if name == e.argument and e.name not in by_name}
    required = [each for each in inputs if not each.has_default and each.name not in by_name]
    rest = [(name, tensor) for name, tensor in leaves if not any(tensor is taken for taken in by_name.values())]
    # The names in an export are the user's choice, so those of positional arguments count only if the order cannot.
    if isinstance(given, Mapping) or kwargs or len(rest) != len(required):
        by_name |= {each.name: tensor for each in required for name, tensor in rest if name == each.name}
        rest = [(name, tensor) for name, tensor in rest if not any(tensor is taken for taken in by_name.values())]
        required = [each for each in required if each.name not in by_name]
    if len(rest) > len(required) > 0:
        is_used = _used(module, Sample(args, kwargs, {}, {}), [tensor for _, tensor in rest])
        rest = list(itertools.compress(rest, is_used)) if sum(is_used) >= len(required) else rest
    # The older exporter makes an input of a Python number, even of a parameter's default.
    values = {name: parameter.default for name, parameter in _parameters(module).items()} | dict(arguments)
    numbers = {name: value for name, value in values.items() if isinstance(value, bool | int | float)}
    for each in required:
        # One that does not suit is taken all the same if there is no other, so that the user hears how it differs.
        last_resort = 0 if rest and each.shape != [] else None
        at = next((at for at, (_, tensor) in enumerate(rest) if each.takes(tensor)), last_resort)
        if at is not None:
            by_name[each.name], rest = rest[at][1], rest[at + 1 :]
        elif not each.shape and (fitting := [n for n, v in numbers.items() if type(v).__name__ in each.dtype]):
            number = numbers.pop(each.name if each.name in fitting else fitting[0])
            by_name[each.name] = torch.tensor(number, dtype=getattr(torch, each.dtype, None))
        else:
            wanted = listed([each.name for each in inputs if not each.has_default])
            raise InputError("missing_input", f'`inputs` has no tensor for "{each.name}". The model takes {wanted}.')
    return Sample(args, kwargs, by_name, by_name)
