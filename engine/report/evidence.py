"""What a check gives. It never reaches a verdict itself: the ledger does that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from nodewise.engine.report.schema import (
    CodeSource,
    Difference,
    Drift,
    Generation,
    GradientReport,
    Kind,
    Limit,
    LocalError,
    Name,
    NodeReport,
    OutputReport,
    RecordedReport,
    RegionLoss,
    Status,
)

Stage = Literal["kernel", "conversion", "deployed", "original", "recorded", "budget", "decoding", "gradient"]
MILDEST_FIRST: tuple[Status, ...] = ("ok", "random", "ambiguous", "unchecked", "wrong")


def gravity(status: Status, error: LocalError | None) -> tuple[int, float]:
    return MILDEST_FIRST.index(status), error.ratio if error else 0.0


@dataclass(frozen=True)
class Requirement:
    """One thing that has to be compared, in one trial, before a pass."""

    stage: Stage
    name: str  # Of a node, a tensor or a file.
    nodes: tuple[str, ...] = field(default=(), compare=False)  # They are `unchecked` until then.


@dataclass(frozen=True)
class Claim:
    """That it was compared, or why it could not be. A fault that the comparison found comes as a Diagnosis."""

    about: Requirement
    obstacle: str | None = None


@dataclass(frozen=True)
class FaultCase:
    """What it takes to show a fault again."""

    feeds: Mapping[str, Any]
    as_deployed: bool = False
    # The original's values, for a part that computes something else. Otherwise the engine's own are right.
    right: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """A finding about one place in the model."""

    kind: Kind
    severity: Literal["error", "note"]
    nodes: tuple[str, ...]
    headline: str  # One sentence with no full stop, which a summary can quote.
    explanation: str = ""
    optimizers: tuple[str, ...] = ()
    # Places with one cause share this, and are told in one finding.
    cause: str | None = None
    case: FaultCase | None = None
    waived: bool = False
    shown_at: tuple[str, ...] = ()  # Nodes that only show the fault. A waiver may name them too.
    source: CodeSource | None = None  # If it is not that of the first node.
    step: int | None = None  # Of decoding. 0 is the prefill.
    cure: dict[str, Any] | None = None
    difference: Difference | None = None
    tensors: tuple[str, ...] = ()
    latent: bool = False


@dataclass(frozen=True)
class FromOriginal:
    """How far a node's result is from its partner, when each model has run from the inputs on."""

    node: str
    drift: Drift


@dataclass(frozen=True)
class OptimisedGraph:
    nodes: int


Row: TypeAlias = NodeReport | OutputReport | RecordedReport | GradientReport | Name | RegionLoss | FromOriginal
Evidence: TypeAlias = Claim | Diagnosis | Limit | Row | OptimisedGraph | Generation
