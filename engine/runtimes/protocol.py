"""What the checks ask of the runtime that they judge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import onnx

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.deployment import Deployment, FloatFormat
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Graph
from nodewise.engine.ir.values import Array

Feeds = Mapping[str, HostValue]
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
UNITS: dict[FloatFormat, float] = {"float32": 0.0, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8}


class Crash(Exception):
    """The runtime refused the model, or raised while running it."""

    def __init__(self, message: str, node: str | None = None, lacks_memory: bool = False, log: str = "") -> None:
        super().__init__(message)
        self.node, self.lacks_memory, self.log = node, lacks_memory, log


@dataclass(frozen=True)
class Arithmetic:
    """How a runtime may compute under one deployment."""

    # The unit roundoff of the type to which a product's operands are rounded, if that is narrower than their own.
    product_unit: float = 0.0
    repeatable: bool = True  # Two sessions give the same bits.
    as_written: bool = True  # A node that the optimiser leaves alone runs the same kernel as in the trace.
    only_products_differ: bool = True  # Where that is not so, it still holds for every node that is no product.
    # It has no graph to show. It may keep tensors to itself, and compute one from earlier ones than its node's inputs.
    compiles: bool = False
    precision: FloatFormat = "float32"  # The narrowest in which one that compiles may compute a float32 model.
    # It quantises the inputs of matrix products with compressed weights to 8 bits, in groups of this many. Or 0.
    quantised_group: int = 0
    is_dumped: bool = False  # The tensors are from a file, and not copies that a check has asked for.
    # The float32 tensors that such a file holds in a narrower type, if `precision` does not cover that.
    narrowed: Mapping[str, FloatFormat] = field(default_factory=dict, hash=False)

    @property
    def narrow_unit(self) -> float:
        """The unit roundoff of `precision`, or 0 for float32."""
        return UNITS[self.precision]


@dataclass(frozen=True)
class ValueInfo:
    name: str
    type: str  # As ONNX's schemas write it: `tensor(float)`.
    shape: Sequence[int | str | None]  # Empty if the rank is not known.


@dataclass(frozen=True)
class Saving:
    """Where the runtime is to write the graph that it really runs. The two files are in one folder."""

    model: Path
    weights: Path
    to_run: bool  # A session that is only opened for this need not pack its weights for their kernels.


@dataclass(frozen=True)
class Script:
    """How a reproduction runs a model."""

    runtime: str  # Whose driver it uses.
    settings: Mapping[str, Any]
    python: str | None = None


class Session(Protocol):
    @property
    def inputs(self) -> Sequence[ValueInfo]:
        """Those that have a default too."""

    @property
    def outputs(self) -> Sequence[ValueInfo]: ...

    def provider_of(self, node: str) -> str | None:
        """For a session that was opened as written, or by a runtime that compiles."""

    def shows(self, graph: Graph) -> set[str]:
        """The tensors that lie between compiled parts, so that exposing them leaves those as they are."""

    def run(self, feeds: Feeds, device: Device | None = None) -> dict[str, Array]:
        """The outputs that can be handed over. They stay on `device` where that spares a copy."""


class Runtime(Protocol):
    """Opening a session and running it raise Crash, or MemoryError if an accelerator is full."""

    @property
    def name(self) -> str:
        """As `--runtime` takes it."""

    @property
    def title(self) -> str:
        """As messages call it."""

    @property
    def is_live(self) -> bool:
        """False for a trace from a file, which has only the tensors of the user's model on the user's inputs."""

    @property
    def shortcomings(self) -> Sequence[str]:
        """What this version cannot do for a check, in sentences for the report."""

    @property
    def written_arithmetic(self) -> Arithmetic: ...

    @property
    def folding(self) -> Deployment | None:
        """As written, but with constants folded. None unless it compiles, and may need that to run a model."""

    @property
    def version(self) -> str: ...

    @property
    def provider(self) -> str: ...

    def arithmetic(self, deployment: Deployment) -> Arithmetic: ...

    def accepted(self, model: Model) -> Model:
        """The model marked with versions that the runtime accepts, if that leaves its meaning as it is."""

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        """With no optimiser. It computes in the model's own types, or else with the arithmetic of `deployment`."""

    def open_as_deployed(
        self, model: onnx.ModelProto, deployment: Deployment, saving: Saving | None = None
    ) -> Session: ...

    def output_sizes(self, model: onnx.ModelProto, feeds: Feeds) -> dict[str, int]:
        """The bytes that each node gives, by its name, from a run that keeps only what is still to be read."""

    def suspect_optimizers(self, model: onnx.ModelProto, deployment: Deployment) -> Iterator[list[str]]:
        """Ever larger sets of the passes and rules that may have changed the model, each in the order of its run."""

    def script(self, deployment: Deployment | None) -> Script:
        """With no deployment, for the model as written."""
