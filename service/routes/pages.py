"""The pages: upload and history, one job, and signing in."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from service import access, html
from service.backend import Backend, Submitted, UsesBackend

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)

HISTORY_PAGE = 25


def _home(backend: Backend, before: int | None = None, **form: object) -> str:
    jobs = backend.store.history(HISTORY_PAGE + 1, before)
    older = jobs[HISTORY_PAGE - 1].number if len(jobs) > HISTORY_PAGE else None
    return html.render("home.html", **{"jobs": jobs[:HISTORY_PAGE], "older": older, "form": None, "error": None} | form)


@router.get("/")
def home(backend: UsesBackend, before: Annotated[int | None, Query(ge=0, le=2**53)] = None) -> str:
    return _home(backend, before)


@router.post("/jobs")
def submit(request: Request, backend: UsesBackend, form: Submitted) -> Response:
    try:
        job = backend.submit(form, str(request.base_url))
    except HTTPException as refusal:
        return HTMLResponse(_home(backend, form=form, error=refusal.detail), refusal.status_code)
    return RedirectResponse(f"/jobs/{job.id}", 303)


@router.get("/jobs/{job_id}")
def job_page(job_id: str, backend: UsesBackend) -> str:
    job = backend.job(job_id)
    if job.state == "done":
        return html.render("report.html", report=backend.report(job_id), job=job)
    return html.render("job.html", job=job)


@router.get(access.SIGN_IN)
def sign_in_page(then: str = "/") -> str:
    return html.render("sign_in.html", then=then, error=None)


@router.post(access.SIGN_IN, max_body_size=access.MAX_SIGN_IN_BYTES)
def sign_in(
    request: Request, backend: UsesBackend, token: Annotated[str, Form()] = "", then: Annotated[str, Form()] = "/"
) -> Response:
    if not access.is_token(token.strip(), backend.settings):
        return HTMLResponse(html.render("sign_in.html", then=then, error="That is not the service's token."), 401)
    response = RedirectResponse(then if then.startswith("/jobs/") else "/", 303)
    secure = request.url.scheme == "https"
    response.set_cookie(access.COOKIE, access.cookie_value(backend.settings), httponly=True, secure=secure)
    return response
