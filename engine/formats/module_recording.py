"""What a PyTorch module did on some samples: a safetensors file, with the calls as JSON in its header.

The caller's process writes it, so this module imports little.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nodewise.engine.errors import InputError
from nodewise.engine.request import Source

HEADER_KEY, VERSION = "nodewise.module", 1

Line = tuple[str, int]  # A file, and a line in it.


@dataclass
class Call:
    """One call of one module. A tensor is given as its key in the file."""

    module: str  # Its path, as in `named_modules()`.
    kind: str  # Its class's name.
    parent: int | None  # The call that made this one.
    line: Line | None  # Its `forward`. For a module of PyTorch's own, the line that calls it.
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    narrowest: str = "float64"  # Of the float types in which it, or a call below it, computed.
    asks: list[Line] = field(default_factory=list)  # Where its own code asks whether it is being exported.
    reads: list[Line] = field(default_factory=list)  # Where its own code turns a tensor into a Python value.


@dataclass
class Run:
    feeds: dict[str, str]  # By the ONNX model's names.
    calls: list[Call] = field(default_factory=list)  # In the order in which they began. The first is the root's.
    makers: dict[str, int] = field(default_factory=dict)  # The call that made each tensor, in their order.
    outputs: list[tuple[str | None, str]] = field(default_factory=list)  # Each with its name, if it has one.
    is_random: bool = False  # The module drew random numbers.
    draws: list[tuple[str, str]] = field(default_factory=list)  # Those that ONNX has an operator for, with their keys.
    change: str = ""  # How a sample of our making differs from the user's, as words that follow "with".
    resized: dict[str, tuple[int, int]] = field(default_factory=dict)  # The free axes that were changed: from, to.


@dataclass
class ModuleRecording:
    name: str
    runs: list[Run] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)  # Each path, with the first path of the same module.
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Their shapes. See `weight_key`.
    executed: dict[str, list[int]] = field(default_factory=dict)  # By file, the lines that led to a tensor operation.
    training: bool = False  # It was in training mode when it was given. It ran in evaluation mode all the same.
    remarks: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # Why some sizes were not tried.
    refused: list[Run] = field(default_factory=list)  # At another batch size. The module raised in these.
    version: int = VERSION

    def header(self) -> dict[str, str]:
        return {HEADER_KEY: json.dumps(self, default=vars)}


def rows_in(shape: Sequence[int]) -> int:
    """Those of a weight lie along its first axis that is longer than 1, unless that is its last."""
    return next((size for size in shape[:-1] if size > 1), 1)


def weight_key(name: str) -> str:
    """Under it, each row of the weight has two figures: its norm, and its sum with alternating signs."""
    return f"weight:{name}"


def _line(pair: Any) -> Line:
    file, line = pair
    return str(file), int(line)


def _parsed(fields: Mapping[str, Any]) -> ModuleRecording:
    recording = ModuleRecording(**fields)
    recording.runs, recording.refused = ([Run(**run) for run in fields[key]] for key in ("runs", "refused"))
    recording.weights = {name: tuple(map(int, shape)) for name, shape in recording.weights.items()}
    for run, given in zip([*recording.runs, *recording.refused], [*fields["runs"], *fields["refused"]], strict=True):
        run.calls = [Call(**call) for call in given["calls"]]
        for call in run.calls:
            call.line = call.line and _line(call.line)
            call.asks, call.reads = list(map(_line, call.asks)), list(map(_line, call.reads))
    return recording


def read_recording(source: Source) -> tuple[ModuleRecording, Callable[[str], Any]] | None:
    """The recording, and what reads a tensor of it. None if the source is something else."""
    if source.is_folder:
        return None
    with source.open() as file:
        if not file.read(64)[8:].startswith(b'{"__metadata__":{"%b"' % HEADER_KEY.encode()):
            return None
    import ml_dtypes  # noqa: F401 - It gives NumPy the name bfloat16.
    import safetensors

    try:
        tensors: Any = safetensors.safe_open(source.path, "numpy")
        if (fields := json.loads(tensors.metadata()[HEADER_KEY]))["version"] != VERSION:
            raise ValueError("another release of nodewise wrote it")
        recording = _parsed(fields)
        used = {
            key
            for run in (*recording.runs, *recording.refused)
            for key in (*run.feeds.values(), *run.makers, *(key for _, key in run.draws))
        }
        if not recording.runs or not used.union(map(weight_key, recording.weights)) <= set(tensors.keys()):
            raise ValueError("it lacks some tensors")
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError("unreadable", f"Cannot read {source.name} as the recording of a module: {error}.") from error
    return recording, tensors.get_tensor
