"""The series, one series over time, and its baseline."""

from typing import Annotated
from urllib.parse import urlencode

from fastapi import HTTPException, Query, Response

from nodewise.service.backend import UsesBackend
from nodewise.service.routes.pages.visit import Visit, Visiting, page_router
from nodewise.service.trend import trend
from nodewise.workers.jobs import Job

router = page_router()

SERIES_PAGE = 40


@router.get("/series")
def series_page(
    visit: Visiting,
    backend: UsesBackend,
    name: str = "",
    before: Annotated[int | None, Query(ge=0, le=2**53)] = None,
) -> Response:
    store = backend.store
    if not name:
        rows = [(store.series.count(each), store.history(1, series=each)) for each in store.series.names()]
        return visit.page("all_series.html", rows=[(count, last[0]) for count, last in rows if last])
    if not (jobs := store.history(SERIES_PAGE + 1, before, series=name)):
        raise HTTPException(404, f"The series {name} has no {'older ' * (before is not None)}jobs.")
    older, jobs = jobs[SERIES_PAGE - 1].number if len(jobs) > SERIES_PAGE else None, jobs[:SERIES_PAGE]
    baseline = store.get(store.series.baseline_id(name) or "")
    plot = trend(jobs[::-1], baseline)
    return visit.page("series.html", name=name, jobs=jobs, older=older, baseline=baseline, trend=plot)


def _to_series(visit: Visit, job: Job) -> Response:
    return visit.go_to(f"series?{urlencode({'name': job.order.series or ''})}")


@router.post("/jobs/{job_id}/pin")
def pin(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    return _to_series(visit, backend.pin(job_id))


@router.post("/jobs/{job_id}/unpin")
def unpin(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    return _to_series(visit, backend.unpin(job_id))
