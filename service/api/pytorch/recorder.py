"""One eager run of a module: what each submodule took and gave, and which lines of code ran."""

import contextlib
import inspect
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nodewise.engine.formats.module_recording import Call, Line, Run
from nodewise.service.api.pytorch.state import as_deployed, cuda_devices
from nodewise.service.api.pytorch.tensors import tensors_in

NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
# These answer otherwise while a model is exported, and so do the helpers in which libraries wrap them.
ASKING = re.compile(r"_?is_\w*(tracing|scripting|compiling|export)\w*")
TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
DRAWS = {
    **dict.fromkeys(("randn", "randn_like"), "RandomNormal"),
    **dict.fromkeys(("rand", "rand_like"), "RandomUniform"),
    "bernoulli": "Bernoulli",
}


def _lines(frame: FrameType | None) -> Iterator[Line]:
    """Of the user's code, from the innermost to the root module's."""
    while frame and frame.f_code is not Recorder.run.__code__:
        code = frame.f_code
        if not code.co_filename.startswith(NOT_THE_USERS) and not ASKING.fullmatch(code.co_name):
            yield code.co_filename, frame.f_lineno
        frame = frame.f_back


def _line_of(module: torch.nn.Module) -> Line | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code and not code.co_filename.startswith(NOT_THE_USERS):
        return code.co_filename, code.co_firstlineno
    return next(_lines(inspect.currentframe()), None)


def _random_state(module: torch.nn.Module) -> list[bytes]:
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, cuda_devices(module))
    return [state.numpy().tobytes() for state in states]


class Recorder(TorchFunctionMode):
    """While such a mode is on, PyTorch takes no fused fast path, so every submodule is really called."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module, self._thread = module, threading.get_ident()
        self.tensors: dict[str, torch.Tensor] = {}  # Copies, since a later operation may work in place.
        self.executed: dict[str, set[int]] = defaultdict(set)
        self._keys = WeakIdKeyDictionary()
        self._run, self._active, self._is_copying = Run({}), list[int](), False

    def keep(self, tensor: torch.Tensor, maker: int | None = None) -> str:
        """The key of this tensor's present values."""
        self._is_copying = True
        try:
            version, key = self._keys.get(tensor, (None, ""))
            if version != (now := 0 if tensor.is_inference() else tensor._version):
                key = str(len(self.tensors))
                self.tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                self._keys[tensor] = now, key
                self._run.makers |= {} if maker is None else {key: maker}
            return str(key)
        finally:
            self._is_copying = False

    def run(self, run: Run, arguments: Callable[[], tuple[Sequence[Any], Mapping[str, Any]]]) -> None:
        """Fills `run` in. If the module raises, nothing of it is kept."""
        self._run, self._active, module, held = run, [], self._module, len(self.tensors)
        self._keys.clear()
        try:
            with as_deployed(module), self._watching():
                state, (args, kwargs) = _random_state(module), arguments()
                self._begin("", module, args, kwargs)
                with self:
                    result = module(*args, **kwargs)
                run.outputs = [(name, self.keep(tensor, 0)) for name, tensor in tensors_in(result, objects=True)]
                run.calls[0].outputs, run.is_random = [key for _, key in run.outputs], _random_state(module) != state
        except Exception:
            self.tensors = dict(list(self.tensors.items())[:held])
            raise

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, each in self._module.named_modules():
                if path and not isinstance(each, torch.jit.ScriptModule):  # That takes no hooks.
                    stack.enter_context(each.register_forward_pre_hook(partial(self._begin, path), with_kwargs=True))
                    stack.enter_context(each.register_forward_hook(self._end, always_call=True))
            if sys.getprofile() is None:  # A profiler of the user's could not be put back.
                stack.callback(sys.setprofile, None)
                sys.setprofile(self._on_python_call)
            yield

    def _begin(self, path: str, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if threading.get_ident() == self._thread:
            parent = self._active[-1] if self._active else None
            inputs = [self.keep(tensor, parent) for _, tensor in tensors_in((args, kwargs))]
            self._active.append(len(self._run.calls))
            self._run.calls.append(Call(path, type(module).__name__, parent, _line_of(module), inputs))

    def _end(self, module: torch.nn.Module, args: object, result: object) -> None:
        if threading.get_ident() == self._thread:
            number = self._active.pop()
            self._run.calls[number].outputs = [self.keep(tensor, number) for _, tensor in tensors_in(result)]

    def _on_python_call(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and self._active and ASKING.fullmatch(frame.f_code.co_name):
            caller = frame.f_back
            if caller and not caller.f_code.co_filename.startswith(NOT_THE_USERS):
                _add(self._run.calls[self._active[-1]].asks, next(_lines(caller), None))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_copying:
            return result
        lines = list(_lines(inspect.currentframe()))
        for file, line in lines:
            self.executed[file].add(line)
        name = getattr(func, "__name__", "")
        if name in DRAWS or (name == "dropout" and (kwargs or {}).get("training") and (kwargs or {}).get("p")):
            self._run.draws.append((DRAWS.get(name, "Dropout"), self.keep(result, self._active[-1])))
        if lines and name in TO_PYTHON:
            _add(self._run.calls[self._active[-1]].reads, lines[0])
        for _, tensor in tensors_in(result):
            for call in (self._run.calls[number] for number in self._active if tensor.is_floating_point()):
                if torch.finfo(tensor.dtype).eps > torch.finfo(getattr(torch, call.narrowest)).eps:
                    call.narrowest = str(tensor.dtype).removeprefix("torch.")
        return result


def _add(lines: list[Line], line: Line | None) -> None:
    if line and line not in lines:
        lines.append(line)
