"""The upload form, the history and the workers."""

import io
from importlib import resources
from typing import Annotated, Any

from fastapi import Depends, Form, HTTPException, Query, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from nodewise.service import access, forms
from nodewise.service.backend import Backend, JobForm, UsesBackend
from nodewise.service.routes.pages.visit import Visit, Visiting, page_router
from nodewise.service.routes.workers import list_workers
from nodewise.workers.jobs import Job

router = page_router()

HISTORY_PAGE = 25
EXAMPLE = resources.files("nodewise.service") / "example" / "classifier.onnx"


def _history(
    backend: UsesBackend,
    before: Annotated[int | None, Query(ge=0, le=2**53)] = None,
    query: str = "",
    verdict: str = "",
) -> dict[str, Any]:
    jobs = backend.store.history(HISTORY_PAGE + 1, before, query, verdict or None)
    older = jobs[HISTORY_PAGE - 1].number if len(jobs) > HISTORY_PAGE else None
    return {"jobs": jobs[:HISTORY_PAGE], "before": before, "older": older, "query": query, "verdict": verdict}


History = Annotated[dict[str, Any], Depends(_history)]


def _form_page(
    visit: Visit, backend: Backend, earlier: Job | None, values: dict[str, str], status: int = 200, **rest: Any
) -> Response:
    """With an `earlier` job, the page that runs it again."""
    return visit.page(
        "home.html",
        status,
        forms=forms,
        earlier=earlier,
        kept=forms.uploads_of(earlier.order) if earlier else {},
        values=values,
        all_series=backend.store.series.names(),
        **{"error": None} | rest,
    )


@router.get("/")
def home_page(visit: Visiting, backend: UsesBackend, history: History) -> Response:
    return _form_page(visit, backend, None, {}, **history)


@router.get("/jobs")
def all_jobs(visit: Visiting) -> Response:
    query = visit.request.url.query
    return visit.go_to(f"?{query}#jobs" if query else "#jobs")


@router.get("/jobs/history")
def history_alone(visit: Visiting, history: History) -> Response:
    """An open home page asks for this again and again."""
    return visit.page("history.html", **history)


@router.get("/jobs/{job_id}/again")
def again_page(job_id: str, visit: Visiting, backend: UsesBackend) -> Response:
    job = backend.job(job_id)
    return _form_page(visit, backend, job, forms.values_of(job.order))


@router.post("/jobs")
async def submit(request: Request, visit: Visiting, backend: UsesBackend) -> Response:
    """The page's script asks for JSON, and so keeps the files that were chosen if it is refused."""
    async with request.form() as form:
        values = {name: value for name, value in form.items() if isinstance(value, str)}

        def start() -> Response:
            earlier = backend.store.get(values.get("from", ""))
            try:
                click, repeats = values.get("once"), earlier.id if earlier else None
                job = backend.submit(forms.job_form(form), visit.site, click=click, repeats=repeats)
            except HTTPException as refusal:
                if access.wants_json(request):
                    raise
                history = _history(backend)
                return _form_page(visit, backend, earlier, values, refusal.status_code, error=refusal.detail, **history)
            return JSONResponse({"id": job.id}, 202) if access.wants_json(request) else visit.go_to(f"jobs/{job.id}")

        return await run_in_threadpool(start)


@router.post("/jobs/example")
def submit_example(visit: Visiting, backend: UsesBackend, once: Annotated[str, Form()] = "") -> Response:
    model = UploadFile(io.BytesIO(EXAMPLE.read_bytes()), filename=EXAMPLE.name)
    return visit.go_to(f"jobs/{backend.submit(JobForm(model, label='example'), visit.site, click=once).id}")


@router.get("/workers")
def workers_page(visit: Visiting, backend: UsesBackend) -> Response:
    return visit.page("workers.html", workers=list_workers(backend).workers)
