"""One backward pass of a module, with random weights for its outputs. No `.grad` of the user's is touched."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nodewise.engine.errors import InputError
from nodewise.engine.formats.module_gradients import ModuleGradients, Recorded, some_of
from nodewise.engine.formats.npz import write_npz
from nodewise.engine.request import Source
from nodewise.service.api.arguments import Files
from nodewise.service.api.pytorch.binding import Sample
from nodewise.service.api.pytorch.state import as_deployed
from nodewise.service.api.pytorch.tensors import as_array, is_plain, tensors_in


def _copied(tensor: torch.Tensor) -> Any:
    return np.array(as_array("A gradient", tensor.to_dense() if tensor.is_sparse else tensor))


class _Operands(TorchFunctionMode):
    """Watches each tensor that an operation reads. That includes those on both sides of a custom Function."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[tuple[object, int], Any] = {}
        self._gradients: dict[tuple[object, int], Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in tensors_in((args, kwargs)):
            self.watch(tensor)
        if func is torch.nn.functional.embedding:  # These two are rules of training, and no gradient of the model.
            kwargs = {**(kwargs or {}), "padding_idx": None, "scale_grad_by_freq": False}
        return func(*args, **(kwargs or {}))

    def watch(self, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is not None and (key := (tensor.grad_fn, tensor.output_nr)) not in self._values:
            self._values[key] = _copied(some_of(tensor.detach()))

            def keep(gradient: torch.Tensor | None) -> None:
                self._gradients |= {} if gradient is None else {key: _copied(gradient)}

            tensor.register_hook(keep)

    def recorded(self) -> dict[str, Recorded]:
        reached = (key for key in self._values if key in self._gradients)
        return {str(n): Recorded(self._gradients[key], self._values[key]) for n, key in enumerate(reached)}


def _uses(outputs: Sequence[torch.Tensor]) -> Counter[int]:
    """For the id of each leaf, how many operations read it."""
    uses, seen = Counter[int](), {output.grad_fn for output in outputs}
    pending = list(seen)
    while pending:
        for earlier, _ in getattr(pending.pop(), "next_functions", ()):
            uses[id(getattr(earlier, "variable", None))] += 1
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return uses


def _arguments(sample: Sample) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """With the float inputs as leaves, by name. The module gets copies of those, which it may change in place."""
    fresh, shared = sample.arguments(), Counter(map(id, sample.bound.values()))
    pairs = zip(*(tensors_in(each, objects=True) for each in ((sample.args, sample.kwargs), fresh)), strict=True)
    copies = {id(given): made for (_, given), (_, made) in pairs if made.is_floating_point()}
    # A tensor that fills two inputs has one gradient, where the model has two.
    own = {name: copies[id(t)] for name, t in sample.bound.items() if id(t) in copies and shared[id(t)] == 1}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in own.items()}
    args, kwargs = copy.deepcopy(fresh, {id(own[name]): leaf.clone() for name, leaf in leaves.items()})
    return args, kwargs, leaves


def _backward(module: torch.nn.Module, sample: Sample) -> ModuleGradients:
    args, kwargs, inputs = _arguments(sample)
    with _Operands() as operands:
        result = module(*args, **kwargs)
    outputs = list({id(y): y for _, y in tensors_in(result, objects=True) if y.requires_grad}.values())
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad and is_plain(p)}
    if not outputs or not (leaves := [*inputs.values(), *parameters.values()]):
        raise ValueError("none of its outputs has a gradient")
    random = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=random).to(y) * y.isfinite() for y in outputs]
    for output in outputs:
        operands.watch(output)
    uses, found = _uses(outputs), torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    recorded = {
        id(leaf): Recorded(
            _copied(torch.zeros_like(leaf) if g is None else g), as_array("A tensor", leaf), uses[id(leaf)]
        )
        for leaf, g in zip(leaves, found, strict=True)
    }
    return ModuleGradients(
        {str(n): Recorded(_copied(w), _copied(y)) for n, (y, w) in enumerate(zip(outputs, weights, strict=True))},
        {name: recorded[id(leaf)] for name, leaf in inputs.items() if uses[id(leaf)]},
        {name: recorded[id(leaf)] for name, leaf in parameters.items() if uses[id(leaf)]},
        operands.recorded(),
    )


def recorded_gradients(files: Files, module: torch.nn.Module, sample: Sample) -> Source:
    name = type(module).__name__
    try:
        with as_deployed(module), torch.enable_grad():
            gradients = _backward(module, sample)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError("wrong_input", f"Cannot record the gradients of {name}: {cause}.") from error
    source = replace(files.new("gradients.npz"), name=f"{name}'s backward pass")
    write_npz(source.path, {key: np.asarray(array) for key, array in gradients.arrays().items()})
    return source
