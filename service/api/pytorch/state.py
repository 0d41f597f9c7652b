"""Running a module as it is deployed, and leaving it and the process as they were."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def cuda_devices(module: torch.nn.Module) -> list[int]:
    return sorted({tensor.device.index for tensor in (*module.parameters(), *module.buffers()) if tensor.is_cuda})


def _keep(stack: contextlib.ExitStack, module: torch.nn.Module) -> None:
    """Its attributes, what its lists and dicts hold, and the values of its buffers."""
    attributes = vars(module)
    for holder in (attributes, *(value for value in attributes.values() if isinstance(value, dict | list))):
        stack.callback(_refill, holder, holder.copy())
    changeable = [*module.buffers(recurse=False), *(v for v in attributes.values() if isinstance(v, torch.Tensor))]
    if getattr(module, "max_norm", None) is not None:  # An Embedding then shortens the rows that it reads.
        changeable += module.parameters(recurse=False)
    for tensor in changeable:
        stack.callback(_restore, tensor, tensor.detach().clone())


def _refill(holder: dict[str, object] | list[object], before: dict[str, object] | list[object]) -> None:
    if isinstance(holder, list):
        holder[:] = before
    else:
        for added in holder.keys() - before:
            del holder[added]
        holder.update(before)  # type: ignore[arg-type]


def _restore(tensor: torch.Tensor, before: torch.Tensor) -> None:
    """Through `data`, so that a backward pass which is still to come finds the version that it saved."""
    if tensor.layout == torch.strided and not tensor.is_meta and not torch.equal(tensor, before):
        tensor.data = tensor.data.copy_(before) if tensor.shape == before.shape else before


@contextlib.contextmanager
def as_deployed(module: torch.nn.Module) -> Iterator[None]:
    """In evaluation mode, with no gradients, and in true float32."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # Only then does a tensor count its changes.
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Even torch.cond would compile.
        stack.enter_context(torch.random.fork_rng(cuda_devices(module)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        backends: Any = torch.backends
        for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        for each in module.modules():
            _keep(stack, each)
            stack.callback(setattr, each, "training", each.training)  # A scripted module keeps it elsewhere.
            each.training = False  # A class may do more in its `eval()`, which could not be undone.
        yield
