"""The pages: upload and history, one job, two side by side, the workers, and signing in."""

import io
import re
from importlib import resources
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Query, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, RedirectResponse

from nodewise.service import access, html
from nodewise.service.address import way_home
from nodewise.service.backend import Backend, JobForm, Submitted, UsesBackend
from nodewise.service.changes import changes
from nodewise.service.report_page import reproductions_in
from nodewise.service.routes.workers import list_workers
from nodewise.workers.jobs import Job

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)

HISTORY_PAGE = 25
EXAMPLE = resources.files("nodewise.service") / "example" / "classifier.onnx"


async def _way_home(request: Request) -> str:
    return way_home(request.scope)


Home = Annotated[str, Depends(_way_home)]


def _home(
    backend: Backend, home: str, before: int | None = None, query: str = "", verdict: str = "", **form: object
) -> str:
    jobs = backend.store.history(HISTORY_PAGE + 1, before, query, verdict or None)
    older = jobs[HISTORY_PAGE - 1].number if len(jobs) > HISTORY_PAGE else None
    history = {"jobs": jobs[:HISTORY_PAGE], "older": older, "query": query, "verdict": verdict}
    return html.render("home.html", home=home, **history | {"form": None, "error": None} | form)


@router.get("/")
def home_page(
    backend: UsesBackend,
    home: Home,
    before: Annotated[int | None, Query(ge=0, le=2**53)] = None,
    query: str = "",
    verdict: str = "",
) -> str:
    return _home(backend, home, before, query, verdict)


@router.post("/jobs")
def submit(request: Request, backend: UsesBackend, home: Home, form: Submitted) -> Response:
    """Without scripts, the form posts here."""
    try:
        job = backend.submit(form, str(request.base_url))
    except HTTPException as refusal:
        return HTMLResponse(_home(backend, home, form=form, error=refusal.detail), refusal.status_code)
    return RedirectResponse(f"{home}jobs/{job.id}", 303)


@router.post("/jobs/example")
def submit_example(request: Request, backend: UsesBackend, home: Home) -> Response:
    model = UploadFile(io.BytesIO(EXAMPLE.read_bytes()), filename=EXAMPLE.name)
    job = backend.submit(JobForm(model, label="example"), str(request.base_url))
    return RedirectResponse(f"{home}jobs/{job.id}", 303)


def _previous(backend: Backend, job: Job) -> Job:
    name = job.order.model.name
    earlier = backend.store.matching(job.number, name, "done")
    if (found := next((other for other in earlier if other.order.model.name == name), None)) is None:
        raise HTTPException(404, f"There is no earlier report on {name}. Choose any two jobs in the history instead.")
    return found


@router.get("/jobs/compare")
def compare(backend: UsesBackend, home: Home, job: Annotated[list[str] | None, Query()] = None) -> str:
    """Two jobs side by side. One job alone is set beside the previous report on a model of its name."""
    if not job or len(job) > 2:
        raise HTTPException(422, "Choose two jobs to compare.")
    chosen = [backend.job(job_id) for job_id in job]
    jobs = sorted(chosen, key=lambda each: each.number) if len(job) == 2 else [_previous(backend, chosen[0]), *chosen]
    return html.render(
        "compare.html", home=home, jobs=jobs, changes=changes(*(backend.report(each.id) for each in jobs))
    )


@router.get("/jobs/{job_id}")
def job_page(job_id: str, backend: UsesBackend, home: Home) -> str:
    job = backend.job(job_id)
    if job.state != "done":
        return html.render("job.html", home=home, job=job)
    bundle = backend.files.path(job.bundle_sha256) if job.bundle_sha256 else None
    reproductions = reproductions_in(bundle) if bundle and bundle.exists() else {}
    return html.report_of_job(backend.report(job_id), job, reproductions, home)


@router.post("/jobs/{job_id}/cancel")
def cancel(job_id: str, backend: UsesBackend, home: Home) -> Response:
    return RedirectResponse(f"{home}jobs/{backend.cancel(job_id).id}", 303)


@router.get("/workers")
def workers_page(backend: UsesBackend, home: Home) -> str:
    return html.render("workers.html", home=home, workers=list_workers(backend).workers)


@router.get(access.SIGN_IN)
def sign_in_page(home: Home, then: str = "/") -> str:
    return html.render("sign_in.html", home=home, then=then, error=None)


@router.post(access.SIGN_IN, max_body_size=access.MAX_SIGN_IN_BYTES)
def sign_in(
    request: Request,
    backend: UsesBackend,
    home: Home,
    token: Annotated[str, Form()] = "",
    then: Annotated[str, Form()] = "/",
) -> Response:
    if not access.is_token(token.strip(), backend.settings):
        return HTMLResponse(
            html.render("sign_in.html", home=home, then=then, error="That is not the service's token."), 401
        )
    response = RedirectResponse(home + then[1:] if re.fullmatch(r"/jobs/\w+|/workers", then) else home, 303)
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    # With no path, the browser keeps it for the folder of this page, which is the prefix.
    response.set_cookie(access.COOKIE, access.cookie_value(backend.settings), path=None, httponly=True, secure=secure)
    return response
