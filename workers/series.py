"""What a worker does for a job's series."""

from dataclasses import replace
from pathlib import Path

from nodewise.engine.report.schema import Drift, Report
from nodewise.engine.request import Request, Source
from nodewise.workers.jobs import Order
from nodewise.workers.store import JobStore


def with_pinned_baseline(request: Request, order: Order, store: JobStore, scratch: Path) -> Request:
    """The baseline that is pinned as the job starts, unless the job brings its own."""
    job_id = store.series.baseline_id(order.series) if order.series and not request.baseline else None
    pinned, report = (store.get(job_id), store.report(job_id)) if job_id else (None, None)
    if pinned is None or report is None:
        return request
    (path := scratch / "baseline.json").write_text(report, "utf-8")
    return replace(request, baseline=Source(path, f"job {pinned.number} ({pinned.title})"))


def loss_db(report: Report) -> float | None:
    """The worst output as deployed: against the original or the recording, and else against the float64 run."""
    distances: list[Drift] = [output.against for output in report.outputs if output.against]
    drifts = distances or [output.deployed for output in report.outputs if output.deployed]
    return min((drift.snr_db for drift in drifts), default=None)
