"""What a verification is asked to do. Imports nothing heavy, since the front end builds these too."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError

DeviceChoice = Literal["auto", "cpu", "cuda"]
# The opsets that a CNTK model converts to. onnx's own default is newer than onnxruntime accepts.
OPSET, OPSETS = 18, range(13, 29)
STEPS = 16  # Of decoding, after the prefill.
# The files that may come with a model and its inputs, one of each. A request, a job and a form have a field for each.
COMPANIONS = ("against", "expected", "tokenizer", "baseline", "gradients", "output_gradients", "trace")
TENSOR_FILES = ("inputs", "expected", "gradients", "output_gradients", "trace")  # These may be given as NAME=FILE.
PREPROCESSOR, EXPORTS = "preprocessor_config.json", "onnx"  # On Hugging Face, the first lies above the second.


def preprocessor_beside(model: Path) -> Path | None:
    folder = model.absolute().parent
    paths = (place / PREPROCESSOR for place in (folder, *[folder.parent] * (folder.name == EXPORTS)))
    return next(filter(os.path.isfile, paths), None)


@dataclass(frozen=True)
class Source:
    """A user's file or folder: where it lies, and what the user calls it. `NAME=x.npy` names the tensor in it."""

    path: Path
    name: str
    # A file on the user's disk may refer to files beside it. An upload lies among other people's, and may not.
    has_neighbours: bool = False
    key_in_doubt: bool = False  # An upload has only a name, and may simply be called lr=0.1.npy.

    @classmethod
    def local(cls, path: Path) -> "Source":
        key, _, rest = str(path).partition("=")
        file = os.path.expanduser(rest)  # noqa: PTH111 - Path's methods raise for a name that cannot be looked up.
        if key and os.path.exists(file) and not os.path.exists(path):  # noqa: PTH110
            return cls(Path(file), f"{key}={Path(file).name}", has_neighbours=True)
        return cls(path, path.name or path.resolve().name or str(path), has_neighbours=True)

    @property
    def key(self) -> str | None:
        """The NAME of `NAME=x.npy`, unless that is simply what the file on the user's disk is called."""
        key, equals, _ = self.name.partition("=")
        return key if key and equals and self.name != self.path.name else None

    @property
    def is_folder(self) -> bool:
        return self.has_neighbours and os.path.isdir(self.path)  # noqa: PTH112

    def open(self) -> BinaryIO:
        shown = self.path if self.has_neighbours else self.name
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise InputError("unreadable", f"Cannot read {shown}: {error.strerror}.") from error
        if not file.seekable():
            file.close()
            raise InputError("unreadable", f"Cannot read {shown}: it is a pipe. Save it as a file first.")
        return file


@dataclass(frozen=True)
class Budget:
    """How far the user lets the outputs be from the right ones. Without one, only faults fail a run."""

    rtol: float | None = None
    atol: float | None = None
    min_snr: float | None = None
    top_k: int | None = None
    judged: tuple[str, ...] = ()  # The outputs that it is for. With none, all that it suits.
    max_kl: float | None = None

    def __bool__(self) -> bool:
        return self != Budget(judged=self.judged)


@dataclass(frozen=True)
class Decoding:
    """What the user asks of a model with a cache or a state."""

    prompt: str | None = None
    steps: int | None = None
    states: dict[str, str] = field(default_factory=dict)  # From an input to the output that it takes back.

    def __bool__(self) -> bool:
        return self != Decoding()


@dataclass(frozen=True)
class ImageOptions:
    """A pixel becomes (pixel * scale - mean) / std, with the channels in the order that the model takes."""

    scale: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    channel_order: Literal["rgb", "bgr"] | None = None


@dataclass(frozen=True)
class Options:
    device: DeviceChoice = "auto"
    budget: Budget = field(default_factory=Budget)
    deployment: Deployment = field(default_factory=Deployment)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    images: ImageOptions = field(default_factory=ImageOptions)
    seed: int = 0
    outputs: tuple[str, ...] = ()  # With none, those of the file.
    opset: int = OPSET
    no_time_axis: bool = False
    waive: tuple[str, ...] = ()  # Node names, and kinds of finding.
    memory: int | None = None  # Bytes. With none, a share of what the machine or its GPU has.
    decoding: Decoding = field(default_factory=Decoding)
    target: Target = field(default_factory=Target)


@dataclass(frozen=True)
class Request:
    model: Source
    inputs: tuple[Source, ...] = ()
    expected: Source | None = None
    options: Options = field(default_factory=Options)
    against: Source | None = None
    tokenizer: Source | None = None
    baseline: Source | None = None  # An earlier report. workers/task.py holds the finished report to it.
    gradients: Source | None = None
    output_gradients: Source | None = None
    trace: Source | None = None

    @property
    def companions(self) -> dict[str, Source]:
        return {role: source for role in COMPANIONS if (source := getattr(self, role))}
