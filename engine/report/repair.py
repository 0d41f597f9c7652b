"""What `nodewise fix` adds to a report. docs/fix.md describes each field."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cost:
    bytes: int
    milliseconds: float | None  # Of one run as deployed. None if the runtime does not get through it.


@dataclass(frozen=True)
class Edit:
    description: str
    nodes: list[str]
    before: Cost
    after: Cost


@dataclass(frozen=True)
class Accuracy:
    """That of the worst output, as the runtime gives it."""

    snr_db: float
    meets_budget: bool
    kl: float | None = None  # Of a decoder's worst step.


@dataclass(frozen=True)
class CurvePoint:
    kept_wide: int  # Regions, or nodes where there is no original.
    bytes: int
    accuracy: Accuracy


@dataclass(frozen=True)
class BudgetSearch:
    candidates: int
    chosen: CurvePoint
    curve: list[CurvePoint]
    unseen: Accuracy | None  # On inputs that the search did not use.
    unseen_inputs: str


@dataclass(frozen=True)
class Repair:
    source: str  # The name of the model that was given.
    written: list[str]  # The names of the files, the model's first. Empty if no edit helped.
    edits: list[Edit] = field(default_factory=list)
    proofs: list[str] = field(default_factory=list)
    search: BudgetSearch | None = None
