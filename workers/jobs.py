"""The job record. It is stored as JSON, and every later release must still read what is defined here."""

from datetime import datetime
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel

from nodewise.engine.report.schema import Verdict
from nodewise.engine.request import COMPANIONS
from nodewise.workers.options import JobOptions

State = Literal["queued", "running", "done", "error", "cancelled"]


class Upload(BaseModel):
    name: str
    sha256: str


class Order(BaseModel):
    """What the user asked for."""

    model: Upload
    inputs: list[Upload] = []
    against: Upload | None = None
    expected: Upload | None = None
    tokenizer: Upload | None = None
    baseline: Upload | None = None
    gradients: Upload | None = None
    output_gradients: Upload | None = None
    trace: Upload | None = None
    options: JobOptions = JobOptions()
    label: str | None = None
    series: str | None = None
    repeats: str | None = None  # The id of the job that this one runs again.
    repairs: str | None = None  # The id of the job whose model this one is to repair. Its report is on the result.
    webhook_url: str | None = None

    @property
    def companions(self) -> dict[str, Upload]:
        return {role: upload for role in COMPANIONS if (upload := getattr(self, role))}

    @property
    def uploads(self) -> list[Upload]:
        return [self.model, *self.inputs, *self.companions.values()]

    @property
    def receiver(self) -> str:
        """The host and port that the webhook goes to."""
        try:
            return urlsplit(self.webhook_url or "").netloc.rpartition("@")[2].lower()
        except ValueError:  # requests takes some URLs that urlsplit does not.
            return ""


class Progress(BaseModel):
    done: int = 0
    total: int = 0


class Attempt(BaseModel):
    """One try at delivering a webhook."""

    time: datetime
    status: int | None = None  # The receiver's, if it answered.
    error: str | None = None


class Delivery(BaseModel):
    state: Literal["pending", "delivered", "failed"] = "pending"
    attempts: int = 0
    last_error: str | None = None
    log: list[Attempt] = []


class Job(BaseModel):
    format: Literal[1] = 1
    id: str
    number: int  # Counts up, and so orders the queue and the history.
    order: Order
    site: str  # Where the user reached the service. Links in the webhook lead there.
    request_sha256: str | None = None  # Of the message to the hook, if that started the job.
    created_at: datetime
    state: State = "queued"
    attempt: int = 0
    workers_lost: int = 0
    worker: str | None = None  # Of the last attempt, as is the next field.
    started_at: datetime | None = None
    lease_until: datetime | None = None
    progress: Progress = Progress()
    ended_at: datetime | None = None
    verdict: Verdict | None = None
    summary: str | None = None
    loss_db: float | None = None
    pinned_at: datetime | None = None  # While it is the baseline of its series.
    error: str | None = None
    error_code: str | None = None
    converted_sha256: str | None = None
    bundle_sha256: str | None = None
    fixed: Upload | None = None  # The repaired model, or a zip of it and its external data.
    delivery: Delivery | None = None
    deliver_at: datetime | None = None
    deleted: bool = False  # The record then stays only until its webhook is settled.

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def title(self) -> str:
        return self.order.label or self.order.model.name

    @property
    def attempt_id(self) -> str:
        return f"{self.id}/{self.attempt}"

    @property
    def files(self) -> set[str]:
        made = filter(None, (self.converted_sha256, self.bundle_sha256, self.fixed.sha256 if self.fixed else None))
        return {*(upload.sha256 for upload in self.order.uploads), *made}

    def totals(self) -> dict[str, float]:
        """What the job adds to the service's counters."""
        failed = self.delivery is not None and self.delivery.state == "failed"
        totals: dict[str, float] = {"workers_lost": self.workers_lost, "webhooks_failed": int(failed)}
        if self.ended_at:
            totals[self.verdict or self.state] = 1
        if self.ended_at and self.started_at:
            totals |= {"runs": 1, "seconds": (self.ended_at - self.started_at).total_seconds()}
        return totals

    @property
    def searched(self) -> str:
        return f"{self.order.label or ''} {self.order.model.name}".casefold()

    def matches(self, query: str, verdict: str | None) -> bool:
        """Each word must be in the label or the model's name. A state, such as `error`, may stand for the verdict."""
        return (not verdict or verdict in (self.verdict, self.state)) and all(
            word in self.searched for word in query.casefold().split()
        )

    def view(self, site: str | None = None) -> "JobView":
        site = (site or self.site).rstrip("/")
        return JobView(
            **self.model_dump(include=set(JobView.model_fields)),
            label=self.order.label,
            series=self.order.series,
            pinned=self.pinned_at is not None,
            model=self.order.model,
            webhook=self.delivery,
            page_url=f"{site}/jobs/{self.id}",
            report_url=f"{site}/api/v1/jobs/{self.id}/report" if self.state == "done" else None,
            fixed_url=f"{site}/api/v1/jobs/{self.id}/fixed" if self.fixed else None,
        )


class JobView(BaseModel):
    """A job as the routes and the webhook give it."""

    id: str
    state: State
    verdict: Verdict | None
    summary: str | None
    error: str | None
    error_code: str | None
    label: str | None
    series: str | None = None
    pinned: bool = False
    loss_db: float | None = None
    model: Upload
    progress: Progress
    created_at: datetime
    ended_at: datetime | None
    page_url: str
    report_url: str | None
    fixed_url: str | None = None
    webhook: Delivery | None
