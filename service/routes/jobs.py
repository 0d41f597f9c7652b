"""Jobs and their reports."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from nodewise.engine.report.schema import Report, Verdict
from nodewise.service import html
from nodewise.service.backend import Backend, Submitted, UsesBackend
from nodewise.service.junit import junit_xml
from nodewise.service.markdown import markdown
from nodewise.workers.jobs import Job, JobView, State

router = APIRouter(prefix="/api/v1/jobs", tags=["jobs"])

Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the job's end before answering.")]


class JobPage(BaseModel):
    jobs: list[JobView]
    next: str | None


def _existing(job_id: str, backend: UsesBackend) -> Job:
    return backend.job(job_id)


TheJob = Annotated[Job, Depends(_existing)]


async def _accepted(request: Request, response: Response, backend: Backend, job: Job, wait: float) -> JobView:
    job = await backend.watcher.after_waiting(request, job, wait)
    response.status_code = 200 if wait and job.ended else 202
    response.headers["Location"] = str(request.url_for("get_job", job_id=job.id))
    return job.view(str(request.base_url))


@router.post("", status_code=202, responses={200: {"model": JobView, "description": "It ended within `wait`."}})
async def submit_job(
    request: Request,
    response: Response,
    backend: UsesBackend,
    form: Submitted,
    wait: Wait = 0,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> JobView:
    site = str(request.base_url)
    job = await run_in_threadpool(backend.submit, form, site, idempotency_key)
    await request.close()  # The form's temporary files are not to last as long as the wait.
    return await _accepted(request, response, backend, job, wait)


@router.post(
    "/{job_id}/fix", status_code=202, responses={200: {"model": JobView, "description": "It ended within `wait`."}}
)
async def fix_job(
    request: Request,
    response: Response,
    backend: UsesBackend,
    job_id: str,
    wait: Wait = 0,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> JobView:
    """Starts a job that repairs this job's model, with its files and options. Its report is on the repaired model."""
    job = await run_in_threadpool(backend.fix, job_id, str(request.base_url), idempotency_key)
    return await _accepted(request, response, backend, job, wait)


@router.get("")
def list_jobs(
    request: Request,
    backend: UsesBackend,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    before: Annotated[int | None, Query(ge=0, le=2**53, description="Set by the `next` link.")] = None,
    query: Annotated[str, Query(description="Words that must all be in the label or the model's name.")] = "",
    verdict: Annotated[Literal[Verdict, State] | None, Query(description="A verdict, or a state.")] = None,
    series: Annotated[str, Query(description="Only the jobs of this series.")] = "",
) -> JobPage:
    jobs = backend.store.history(limit + 1, before, query, verdict, series)
    link = str(request.url.include_query_params(before=jobs[limit - 1].number)) if len(jobs) > limit else None
    return JobPage(jobs=[job.view(str(request.base_url)) for job in jobs[:limit]], next=link)


@router.get("/{job_id}")
async def get_job(request: Request, backend: UsesBackend, job: TheJob, wait: Wait = 0) -> JobView:
    return (await backend.watcher.after_waiting(request, job, wait)).view(str(request.base_url))


@router.delete("/{job_id}", response_model=JobView, responses={204: {"description": "It had ended, and is deleted."}})
def delete_job(request: Request, backend: UsesBackend, job: TheJob) -> JobView | Response:
    """Cancels a job that is queued or running. Deletes one that has ended, with what no other job uses."""
    if job.ended:
        backend.delete(job)
        return Response(status_code=204)
    return cancel_job(request, backend, job.id)


@router.post("/{job_id}/cancel")
def cancel_job(request: Request, backend: UsesBackend, job_id: str) -> JobView:
    """Safe to repeat: a job that has ended stays as it is."""
    return backend.cancel(job_id).view(str(request.base_url))


@router.put("/{job_id}/pin")
def pin_job(request: Request, backend: UsesBackend, job_id: str) -> JobView:
    """Makes it the baseline of its series, in place of any other. Neither retention nor DELETE removes it then."""
    return backend.pin(job_id).view(str(request.base_url))


@router.delete("/{job_id}/pin")
def unpin_job(request: Request, backend: UsesBackend, job_id: str) -> JobView:
    return backend.unpin(job_id).view(str(request.base_url))


@router.get("/{job_id}/events", response_class=EventSourceResponse)
async def job_events(request: Request, backend: UsesBackend, job: TheJob) -> AsyncIterator[ServerSentEvent]:
    async with contextlib.aclosing(backend.watcher.changes(job)) as states:
        async for state in states:
            yield ServerSentEvent(event="ended" if state.ended else "progress", data=state.view(str(request.base_url)))


@router.get("/{job_id}/report", response_model=Report)
def get_report(job_id: str, backend: UsesBackend) -> Response:
    return Response(backend.report_json(job_id), media_type="application/json")


@router.get("/{job_id}/report.html", response_class=HTMLResponse)
def get_report_html(backend: UsesBackend, job: TheJob) -> Response:
    report, label = backend.report(job.id), job.order.label
    named = {"Content-Disposition": f"inline; filename*=utf-8''{quote(html.saved_name(report, label))}.html"}
    return HTMLResponse(html.standalone_report(report, label), headers=named)


@router.get("/{job_id}/report.md", response_class=Response)
def get_report_markdown(job_id: str, backend: UsesBackend) -> Response:
    return Response(markdown(backend.report(job_id)), media_type="text/markdown")


@router.get("/{job_id}/junit.xml", response_class=Response)
def get_report_junit(job_id: str, backend: UsesBackend) -> Response:
    return Response(junit_xml(backend.report(job_id)), media_type="application/xml")


@router.get("/{job_id}/model.onnx", response_class=FileResponse)
def get_converted_model(backend: UsesBackend, job: TheJob) -> FileResponse:
    if job.converted_sha256 is None or not (path := backend.files.path(job.converted_sha256)).exists():
        raise HTTPException(404, "The job has no converted model. Only a CNTK model that was checked has one.")
    return FileResponse(
        path, filename=f"{PurePath(job.order.model.name).stem}.onnx", media_type="application/octet-stream"
    )


@router.get("/{job_id}/fixed", response_class=FileResponse)
def get_fixed_model(backend: UsesBackend, job: TheJob) -> FileResponse:
    """An ONNX file, or a zip if the model has external data."""
    if job.fixed is None or not (path := backend.files.path(job.fixed.sha256)).exists():
        raise HTTPException(404, "The job has no repaired model. Only a repair that made one has.")
    return FileResponse(path, filename=job.fixed.name, media_type="application/octet-stream")


@router.get("/{job_id}/bundle.zip", response_class=FileResponse)
def get_bundle(backend: UsesBackend, job: TheJob) -> FileResponse:
    if job.bundle_sha256 is None or not (path := backend.files.path(job.bundle_sha256)).exists():
        raise HTTPException(404, "The job has no reproductions. Only a fault at some nodes gets one.")
    return FileResponse(path, filename="bundle.zip", media_type="application/zip")
