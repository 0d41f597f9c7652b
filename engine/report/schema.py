"""The report, as data. docs/report.md describes each field. Imports nothing heavy, since the front end reads it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from nodewise.engine.deployment import Deployment
from nodewise.engine.report.repair import Repair

Verdict = Literal["pass", "fail", "incomplete"]
Status = Literal["ok", "wrong", "ambiguous", "random", "unchecked"]
Format = Literal["onnx", "cntk-v2", "cntk-v1", "pytorch"]
Standing = Literal["new", "worse", "known"]
Kind = Literal[
    "kernel",
    "optimizer",
    "conversion",
    "crash",
    "model",
    "expected",
    "gradient",
    "precision",
    "quantization",
    "ambiguous",
]

# JSON has no infinity, and readers sort and compare these figures, so they stop at a limit and stay numbers.
UNBOUNDED = 1e300
SNR_LIMIT_DB = 400.0
TRACE = "trace"  # The runtime's name, where a file of tensors was judged in its place.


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
    against: Drift | None = None  # As written, from its partner in the original's float64 run.


@dataclass(frozen=True)
class OutputReport:
    name: str
    drift: Drift | None
    against: Distance | None = None
    deployed: Drift | None = None
    deployed_shape: list[int] | None = None  # Only where that is not the float64 run's.


@dataclass(frozen=True)
class RecordedReport:
    """One tensor of the user's `expected` file. Without `error`, it could not be judged."""

    name: str
    error: LocalError | None


@dataclass(frozen=True)
class Step:
    name: str
    op: str


@dataclass(frozen=True)
class Difference:
    """A faulty region on both sides, and how far apart they are in `tensor`, which is the original's."""

    tensor: str
    original: list[Step]
    derived: list[Step]
    max_abs: float
    shape: list[int]
    maps: list[HeatMap]


@dataclass(frozen=True)
class Place:
    """One of the places that a fault tells together."""

    nodes: list[str]
    headline: str
    explanation: str
    difference: Difference | None = None


@dataclass(frozen=True)
class RegionLoss:
    """A region that gives up precision on purpose. It is known by `node`."""

    tensor: str
    node: str
    nodes: list[str]
    snr_db: float
    gain_db: float | None = None
    block: int | None = None  # Of a transformer, as is the role: attention, MLP, embedding or head.
    role: str | None = None


@dataclass(frozen=True)
class Change:
    since: Literal[Standing, "better", "gone"]
    kind: Kind
    nodes: list[str]
    message: str


@dataclass(frozen=True)
class Baseline:
    name: str
    unfit: str | None  # Why it excuses nothing.
    changes: list[Change]


@dataclass(frozen=True)
class GradientReport:
    """One recorded gradient. The tolerances are the errors that would have shown, as shares of it, up to 1."""

    name: str
    status: Literal["ok", "wrong", "ambiguous", "negligible"]
    size_tolerance: float | None = None
    direction_tolerance: float | None = None


@dataclass(frozen=True)
class Finding:
    kind: Kind
    severity: Literal["error", "note"]
    nodes: list[str]
    message: str
    optimizers: list[str] = field(default_factory=list)
    waived: bool = False  # An error that the user has waived. Its severity is then `note`.
    source: CodeSource | None = None
    step: int | None = None  # Of decoding, if it arose in one.
    cure: dict[str, Any] | None = None  # The options of a job under which it was seen to go away.
    places: list[Place] = field(default_factory=list)
    since: Standing | None = None
    tensors: list[str] = field(default_factory=list)  # Recorded gradients, as their file calls them.
    latent: bool = False  # An overflow that this provider's wider arithmetic hides.


@dataclass(frozen=True)
class Prediction:
    """The best next token in one step: the model's, and the reference's. Without a tokenizer there is no text."""

    token: int
    reference_token: int
    text: str | None
    reference_text: str | None
    kl: float


@dataclass(frozen=True)
class Generation:
    """What a decoder writes, against its original, or else against one pass of its own. Step 0 is the prefill."""

    reference: str
    steps: int
    top1_agreement: float
    kl_mean: float
    kl_max: float
    first_divergence: int | None
    prompt: str | None
    text: str | None
    reference_text: str | None
    predictions: list[Prediction]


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
class RuntimeReport:
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@dataclass(frozen=True)
class Environment:
    engine: str
    provider: str
    onnxruntime: str  # Its version, or nothing if another runtime was judged.
    nodewise: str
    runtime: RuntimeReport | None = None

    @property
    def judged(self) -> str:
        runtime = self.runtime or RuntimeReport("onnxruntime", self.onnxruntime)
        return "a trace" if runtime.name == TRACE else f"{runtime} on {self.provider}"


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
    gradients: list[GradientReport] = field(default_factory=list)
    names: list[Name] = field(default_factory=list)
    generation: Generation | None = None
    losses: list[RegionLoss] = field(default_factory=list)
    inputs_sha256: str | None = None
    baseline: Baseline | None = None
    repair: Repair | None = None

    def to_json(self) -> str:
        return json.dumps(self, default=vars, allow_nan=False)
