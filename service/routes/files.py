"""Uploads by their hash."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from nodewise.service.backend import UsesBackend
from nodewise.workers.files import SHA256_PATTERN, Incoming, WrongHash

router = APIRouter(prefix="/api/v1/files", tags=["files"])

Sha256 = Annotated[str, Path(pattern=SHA256_PATTERN)]


@router.head("/{sha256}", response_class=FileResponse, operation_id="has_file")
@router.get("/{sha256}", response_class=FileResponse)
def get_file(sha256: Sha256, backend: UsesBackend) -> FileResponse:
    if not backend.files.holds(sha256):
        raise HTTPException(404, "There is no file with this hash.")
    return FileResponse(backend.files.path(sha256), media_type="application/octet-stream")


@router.put("/{sha256}", status_code=201, response_class=Response)
async def put_file(sha256: Sha256, request: Request, backend: UsesBackend) -> None:
    # A thread is taken for each write, and none while the client is awaited.
    with await run_in_threadpool(Incoming, backend.files) as incoming:
        async for chunk in request.stream():
            await run_in_threadpool(incoming.write, chunk)
        try:
            await run_in_threadpool(incoming.keep, sha256)
        except WrongHash as error:
            raise HTTPException(422, str(error)) from error
