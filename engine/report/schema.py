"""The report, as data. docs/report.md describes each field. Imports nothing heavy, since the front end reads it."""

import json
from dataclasses import dataclass, field
from typing import Literal

from nodewise.engine.deployment import Deployment

Verdict = Literal["pass", "fail", "incomplete"]
Status = Literal["ok", "wrong", "ambiguous", "random", "unchecked"]
Format = Literal["onnx", "cntk-v2", "cntk-v1", "pytorch"]
Kind = Literal[
    "kernel", "optimizer", "conversion", "crash", "model", "expected", "precision", "quantization", "ambiguous"
]

# JSON has no infinity, and readers sort and compare these figures, so they stop at a limit and stay numbers.
UNBOUNDED = 1e300
SNR_LIMIT_DB = 400.0


@dataclass(frozen=True)
class LocalError:
    """How far a result is from the one recomputed from the same inputs."""

    ratio: float
    max_abs: float
    at: list[int]


@dataclass(frozen=True)
class Drift:
    """How far a tensor is from the same tensor in the engine's own float64 run."""

    max_abs: float
    snr_db: float


@dataclass(frozen=True)
class Distance(Drift):
    """How far an output, as deployed, is from the same output of an original or in a recording."""

    reference: str  # The name of that file.


@dataclass(frozen=True)
class Limit:
    """Something that a pass does not speak for."""

    kind: Literal["unchecked", "shapes", "branch", "rows", "not_finite", "all_zero", "open", "fallback", "outputs"]
    nodes: list[str]
    message: str


@dataclass(frozen=True)
class TensorReport:
    name: str
    type: str | None  # As it ran: `float32[2, 3]`.


@dataclass(frozen=True)
class Element:
    """The two values are text, since JSON holds neither NaN nor every int64."""

    at: list[int]
    got: str
    right: str
    error: float
    bound: float


@dataclass(frozen=True)
class Bin:
    """The elements whose error is above the previous bin's `up_to`, counted by which side of their bound they are."""

    up_to: float
    within: int
    beyond: int


@dataclass(frozen=True)
class HeatMap:
    """Each cell has the largest error beyond its bound among `steps` elements along `axes`, and all along the rest."""

    axes: list[int]
    steps: list[int]
    cells: list[list[float]]


@dataclass(frozen=True)
class ErrorProfile:
    """How the error of a wrong tensor is spread."""

    tensor: str
    shape: list[int]
    worst: list[Element]
    histogram: list[Bin]
    maps: list[HeatMap]


@dataclass(frozen=True)
class CodeSource:
    """Where something comes from in the PyTorch code that was exported."""

    module: str | None = None  # Its path, as in `named_modules()`. The root's is empty.
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class NodeReport:
    name: str
    op: str
    status: Status
    reason: str | None = None
    provider: str | None = None
    local: LocalError | None = None
    drift: Drift | None = None
    inputs: list[TensorReport] = field(default_factory=list)
    outputs: list[TensorReport] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    profile: ErrorProfile | None = None
    source: CodeSource | None = None


@dataclass(frozen=True)
class OutputReport:
    name: str
    drift: Drift | None
    against: Distance | None = None


@dataclass(frozen=True)
class RecordedReport:
    """One tensor of the user's `expected` file. Without `error`, it could not be judged."""

    name: str
    error: LocalError | None


@dataclass(frozen=True)
class Finding:
    kind: Kind
    severity: Literal["error", "note"]
    nodes: list[str]
    message: str
    optimizers: list[str] = field(default_factory=list)
    waived: bool = False  # An error that the user has waived. Its severity is then `note`.
    source: CodeSource | None = None


@dataclass(frozen=True)
class Name:
    source: str
    label: str | None
    target: str | None
    how: Literal["converter", "name", "structure", "value"] = "converter"


@dataclass(frozen=True)
class ModelReport:
    name: str
    format: Format
    sha256: str


@dataclass(frozen=True)
class Environment:
    engine: str
    provider: str
    onnxruntime: str
    nodewise: str


@dataclass(frozen=True)
class DeploymentReport(Deployment):
    nodes: int | None = None  # In the graph that onnxruntime really ran.


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = 1
    verdict: Verdict
    summary: str
    model: ModelReport
    against: ModelReport | None = None
    environment: Environment
    deployment: DeploymentReport | None = None
    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    coverage: list[Limit] = field(default_factory=list)
    nodes: list[NodeReport] = field(default_factory=list)
    outputs: list[OutputReport] = field(default_factory=list)
    expected: list[RecordedReport] = field(default_factory=list)
    names: list[Name] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(self, default=vars, allow_nan=False)
