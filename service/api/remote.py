"""A check on a server: send the files that it lacks, start a job, follow it, and fetch what it made."""

import contextlib
import hashlib
import io
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import requests
from pydantic import TypeAdapter, ValidationError

from nodewise.engine import __version__
from nodewise.engine.errors import InputError, NodewiseError, error_from, writing
from nodewise.engine.report.schema import Report
from nodewise.engine.reproduce.placing import place
from nodewise.engine.request import TENSOR_FILES, Request, Source, preprocessor_beside
from nodewise.service.api.checked import Checked, reproduction_lines
from nodewise.service.api.connection import Connection
from nodewise.service.digest import printable
from nodewise.service.terminal import Show, stage_at
from nodewise.workers.files import NOT_HELD, chunks_of
from nodewise.workers.jobs import JobView
from nodewise.workers.options import JobOptions
from nodewise.workers.task import Result

WAIT_SECONDS = 1
CANCEL_SECONDS = 3
SEND_TRIES = 5

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Body:
    """A file that is sent piece by piece, and from its start whenever a request is repeated."""

    source: Source
    show: Show

    def __len__(self) -> int:
        return self.source.path.stat().st_size

    def __iter__(self) -> Iterator[bytes]:
        with self.source.open() as file:
            for chunk in chunks_of(file):
                self.show(f"Sending {self.source.name}", file.tell(), len(self))
                yield chunk


def _read(kind: type[Answer], response: requests.Response) -> Answer:
    try:
        return TypeAdapter(kind).validate_json(response.content)
    except ValidationError:
        message = f"{response.url} does not answer as a service of nodewise {__version__} does."
        raise NodewiseError("transfer", message) from None


def _sent(server: Connection, field: str, given: Source, show: Show) -> str:
    """See that the server holds the file, and give the form's name for it."""
    from nodewise.engine.models.packing import single_file

    show(f"Reading {given.name}", 0, 0)
    with tempfile.TemporaryDirectory(prefix="nodewise-") as scratch:
        source = single_file(given, Path(scratch))
        with source.open() as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        if server.call("HEAD", f"files/{sha256}", may_be_absent=True).status_code == 404:
            server.call("PUT", f"files/{sha256}", data=Body(source, show) or b"")
    # The server would take a tensor file that is merely called lr=0.1.npz for NAME=FILE.
    is_plain = given.key is None and field in TENSOR_FILES
    return f"sha256:{sha256}/{source.name.replace('=', '-') if is_plain else source.name}"


def _submit(server: Connection, request: Request, fields: Mapping[str, str | None], show: Show) -> JobView:
    sources = [("model", request.model), *request.companions.items()]
    sources += [("inputs", source) for source in request.inputs]
    if request.inputs and (beside := preprocessor_beside(request.model.path)) and not request.model.is_folder:
        sources.insert(1, ("inputs", Source.local(beside)))  # One that the user gave comes later, and counts.
    key, tries = {"Idempotency-Key": str(uuid.uuid4())}, 0
    while True:
        form = [*((field, _sent(server, field, source, show)) for field, source in sources), *fields.items()]
        parts = [(field, (None, text.encode(errors="backslashreplace"))) for field, text in form if text]
        try:
            return _read(JobView, server.call("POST", "jobs", files=parts, headers=key))
        except InputError as error:  # A file that it held a moment ago may have gone with a job that was deleted.
            if NOT_HELD not in str(error) or (tries := tries + 1) == SEND_TRIES:
                raise


def _cancel(server: Connection, job: JobView) -> None:
    with contextlib.suppress(OSError):
        server.once("POST", f"jobs/{job.id}/cancel", timeout=CANCEL_SECONDS)


def _followed(server: Connection, job: JobView, show: Show) -> JobView:
    """Short requests, since proxies buffer or cut off a stream of events."""
    try:
        if not sys.stderr.isatty():  # A log has no progress bar, and is all that is left of a build that timed out.
            print(printable(f"Following {server.url}/jobs/{job.id}"), file=sys.stderr, flush=True)
        while job.ended_at is None:
            done, total = job.progress.done, job.progress.total
            show("Waiting for a worker" if job.state == "queued" else stage_at(done, total), done, total)
            job = _read(JobView, server.call("GET", f"jobs/{job.id}", params={"wait": WAIT_SECONDS}))
    except (KeyboardInterrupt, SystemExit):
        _cancel(server, job)
        raise
    return job


def _reproductions(server: Connection, job: JobView, bundle: Path) -> list[Path]:
    response = server.call("GET", f"jobs/{job.id}/bundle.zip", may_be_absent=True)
    if response.status_code == 404:
        return []
    with (
        tempfile.TemporaryDirectory(prefix="nodewise-") as scratch,
        zipfile.ZipFile(io.BytesIO(response.content)) as packed,
    ):
        packed.extractall(scratch)
        return [place(folder, bundle / folder.name) for folder in sorted(Path(scratch).glob("test_*"))]


def check_on_server(
    url: str,
    request: Request,
    options: JobOptions,
    about: Mapping[str, str | None],
    bundle: Path | None,
    show: Show,
) -> Checked:
    chosen = TypeAdapter(JobOptions).dump_json(options, exclude_defaults=True).decode()
    fields = {"options": chosen, **about}
    server = Connection(url)
    job = _followed(server, _submit(server, request, fields, show), show)
    if job.state == "cancelled":
        raise NodewiseError("cancelled", "The job was cancelled on the server.")
    if job.state == "error":
        raise error_from(job.error_code or "internal", str(job.error))
    result = Result(_read(Report, server.call("GET", f"jobs/{job.id}/report")))
    if bundle:
        try:
            with writing(bundle):
                result = Result(result.report, _reproductions(server, job, bundle))
        except NodewiseError as error:
            result = result.without_reproductions(error)
    pointers = reproduction_lines(result.reproductions)
    pointers.append(f"report: {server.url}/jobs/{job.id}")
    return Checked(result.report, lambda form: server.call("GET", f"jobs/{job.id}/{form}").content, pointers)
