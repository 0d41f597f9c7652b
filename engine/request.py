"""What a verification is asked to do. Imports nothing heavy, since the front end builds these too."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from engine.deployment import Deployment
from engine.errors import InputError

DeviceChoice = Literal["auto", "cpu", "cuda"]
# The opsets that a CNTK model converts to. onnx's own default is newer than onnxruntime accepts.
OPSET, OPSETS = 18, range(13, 29)


@dataclass(frozen=True)
class Source:
    """A user's file: where it lies, and what the user calls it."""

    path: Path
    name: str
    # A file on the user's disk may refer to files beside it. An upload lies among other people's, and may not.
    has_neighbours: bool = False

    @classmethod
    def local(cls, path: Path) -> "Source":
        return cls(path, path.name or str(path), has_neighbours=True)

    def open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except OSError as error:
            shown = self.path if self.has_neighbours else self.name
            raise InputError("unreadable", f"Cannot read {shown}: {error.strerror}.") from error


@dataclass(frozen=True)
class Budget:
    """How far the user lets the outputs be from the right ones. Without one, only faults fail a run."""

    rtol: float | None = None
    atol: float | None = None
    min_snr: float | None = None
    top_k: int | None = None

    def __bool__(self) -> bool:
        return self != Budget()


@dataclass(frozen=True)
class Options:
    device: DeviceChoice = "auto"
    budget: Budget = field(default_factory=Budget)
    deployment: Deployment = field(default_factory=Deployment)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    seed: int = 0
    outputs: tuple[str, ...] = ()  # With none, those of the file.
    opset: int = OPSET
    waive: tuple[str, ...] = ()  # Node names, and kinds of finding.


@dataclass(frozen=True)
class Request:
    model: Source
    inputs: tuple[Source, ...] = ()
    expected: Source | None = None
    options: Options = field(default_factory=Options)
    against: Source | None = None
