"""One job and what can be done with it, and two side by side."""

import itertools
import json
from typing import Annotated

from fastapi import Form, HTTPException, Query, Response

from nodewise.engine.report.baseline import are_related
from nodewise.service import forms, report_page
from nodewise.service.backend import Backend, UsesBackend, parse_options
from nodewise.service.changes import changes, facts
from nodewise.service.routes.pages.visit import Visiting, page_router
from nodewise.workers.jobs import Job

router = page_router()

MOST_NAMESAKES = 25  # Each one's report has to be read.


def _previous(backend: Backend, job: Job) -> Job:
    """The job that it runs again, else the last of its series, else the last on this model under this name."""
    store, name, report = backend.store, job.order.model.name, backend.report(job.id)
    if (repeated := store.get(job.order.repeats or "")) and repeated.state == "done":
        return repeated
    if job.order.series and (found := store.history(1, job.number, verdict="done", series=job.order.series)):
        return found[0]
    namesakes = (other for other in store.matching(job.number, name, "done") if other.order.model.name == name)
    for other in itertools.islice(namesakes, MOST_NAMESAKES):
        if other.order.series in (None, job.order.series) and are_related(report, backend.report(other.id)):
            return other
    raise HTTPException(404, f"There is no earlier report on {name}. Choose any two jobs in the history instead.")


@router.get("/jobs/compare")
def compare(visit: Visiting, backend: UsesBackend, job: Annotated[list[str] | None, Query()] = None) -> Response:
    if not job or len(job) > 2:
        raise HTTPException(422, "Choose two jobs to compare.")
    chosen = [backend.job(job_id) for job_id in job]
    jobs = sorted(chosen, key=lambda each: each.number) if len(job) == 2 else [_previous(backend, chosen[0]), *chosen]
    before, after = (backend.report(each.id) for each in jobs)
    rows = facts((jobs[0].order, before), (jobs[1].order, after))
    return visit.page("compare.html", jobs=jobs, facts=rows, changes=changes(before, after))


@router.get("/jobs/{job_id}")
def job_page(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    job = backend.job(job_id)
    if job.state != "done":
        return visit.page("job.html", job=job)
    bundle, report = backend.files.path(job.bundle_sha256) if job.bundle_sha256 else None, backend.report(job_id)
    page = report_page.prepare(report, report_page.reproductions_in(bundle) if bundle and bundle.exists() else {})
    return visit.page("report.html", report=report, job=job, label=job.order.label, page=page, as_flags=forms.as_flags)


@router.post("/jobs/{job_id}/cancel")
def cancel(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    return visit.go_to(f"jobs/{backend.cancel(job_id).id}")


@router.post("/jobs/{job_id}/delete")
def delete(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    if job := backend.store.get(job_id):  # A second click finds it gone, which is what was wanted.
        backend.delete(job)
    return visit.go_to("#jobs")


@router.post("/jobs/{job_id}/cure")
def run_with_cure(
    job_id: str,
    visit: Visiting,
    backend: UsesBackend,
    finding: Annotated[int, Form(ge=0)],
    once: Annotated[str, Form()] = "",
) -> Response:
    job, findings = backend.job(job_id), backend.report(job_id).findings
    if finding >= len(findings) or not (cure := findings[finding].cure):
        raise HTTPException(422, "That finding has no cure.")
    options = parse_options(json.dumps(forms.chosen(job.order.options) | cure))
    return visit.go_to(f"jobs/{backend.run_again(job, options, visit.site, once).id}")


@router.post("/jobs/{job_id}/fix")
def fix(job_id: str, visit: Visiting, backend: UsesBackend, once: Annotated[str, Form()] = "") -> Response:
    return visit.go_to(f"jobs/{backend.fix(job_id, visit.site, click=once).id}")
