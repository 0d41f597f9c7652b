"""The incoming hook: a signed message that names a job's files by URL."""

import functools
import hashlib
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import unquote, urlsplit

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from standardwebhooks import Webhook, WebhookVerificationError

from nodewise.engine.request import COMPANIONS
from nodewise.service import access
from nodewise.service.backend import MAX_LABEL, MAX_NAME, Backend, UsesBackend
from nodewise.workers import outbound
from nodewise.workers.files import SHA256_PATTERN, WrongHash
from nodewise.workers.jobs import JobView, Order, Upload
from nodewise.workers.once import Once
from nodewise.workers.options import JobOptions, first_problem
from nodewise.workers.store.uses import Reservation

router = APIRouter(tags=["hooks"])

MAX_BODY_BYTES = 1 << 20
THREADS_FOR_A_HOST = 32
MESSAGE_ID_LIFE = timedelta(days=30)  # Senders retry for days, and people redeliver by hand later still.


class RemoteFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: str
    name: str | None = Field(default=None, max_length=MAX_NAME, description="By default, the end of the URL's path.")
    sha256: str | None = Field(default=None, pattern=SHA256_PATTERN)


def _as_object(given: object) -> object:
    return {"url": given} if isinstance(given, str) else given


Remote = Annotated[RemoteFile, BeforeValidator(_as_object, json_schema_input_type=str | RemoteFile)]


class HookMessage(BaseModel):
    """The fields of POST /api/v1/jobs, with a URL for each file."""

    model_config = ConfigDict(extra="forbid")

    model: Remote
    inputs: list[Remote] = []
    against: Remote | None = None
    expected: Remote | None = None
    tokenizer: Remote | None = None
    baseline: Remote | None = None
    gradients: Remote | None = None
    output_gradients: Remote | None = None
    trace: Remote | None = None
    options: JobOptions = JobOptions()
    label: str | None = Field(default=None, max_length=MAX_LABEL)
    series: str = Field(default="", max_length=MAX_LABEL)
    webhook_url: str | None = None


async def _signed(request: Request, backend: UsesBackend) -> Once:
    if (secret := backend.settings.webhook_secret) is None:
        raise HTTPException(403, "The hook is off, since the service has no NODEWISE_WEBHOOK_SECRET.")
    body = await request.body()
    try:
        Webhook(secret.get_secret_value()).verify(body, dict(request.headers), json_parse=False)
    except WebhookVerificationError as error:
        raise HTTPException(401, f"The message's signature does not hold: {error}.") from None
    return Once("webhook-id", request.headers["webhook-id"], MESSAGE_ID_LIFE, hashlib.sha256(body).hexdigest())


async def _message(request: Request, _: Annotated[Once, Depends(_signed)]) -> HookMessage:
    """Parsed here, since FastAPI would do it before the signature is checked."""
    try:
        return HookMessage.model_validate_json(await request.body())
    except ValidationError as error:
        place, problem = first_problem(error)
        raise HTTPException(422, f"{place or 'The message'}: {problem}.") from None


def _body_schema() -> dict[str, object]:
    here = f"#/paths/{access.HOOK.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = HookMessage.model_json_schema(ref_template=here + "/$defs/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


@functools.cache
def _threads_for(host: outbound.Target) -> CapacityLimiter:
    """Each listed host has its own, so that a slow one holds up neither the others nor any other route."""
    return CapacityLimiter(THREADS_FOR_A_HOST)


async def _fetch(backend: Backend, reservation: Reservation, field: str, file: RemoteFile) -> Upload:
    def held_or_fetched() -> str:
        if file.sha256:
            reservation.named(file.sha256)
            if backend.files.holds(file.sha256):
                return file.sha256
        keep = functools.partial(backend.files.add, announced=file.sha256, reserve=reservation.brought)
        return outbound.download(file.url, keep, backend.settings)

    try:
        target = outbound.vet_source(file.url, backend.settings)
        sha256 = await to_thread.run_sync(held_or_fetched, limiter=_threads_for(target))
    except (outbound.Refused, WrongHash) as error:
        raise HTTPException(422, f"{field}: {error}") from None
    except outbound.Unreachable as error:
        raise HTTPException(424, f"{field}: {error}") from None
    return Upload(name=file.name or PurePosixPath(unquote(urlsplit(file.url).path)).name or field, sha256=sha256)


@router.post(access.HOOK, status_code=202, max_body_size=MAX_BODY_BYTES, openapi_extra=_body_schema())
async def start_job_by_hook(
    request: Request,
    response: Response,
    backend: UsesBackend,
    once: Annotated[Once, Depends(_signed)],
    message: Annotated[HookMessage, Depends(_message)],
) -> JobView:
    """Signed as Standard Webhooks are. Answers once the files are fetched. A redelivery gets the first one's job."""
    site = str(request.base_url)
    if (job := await run_in_threadpool(backend.store.earlier, once)) is None:
        await run_in_threadpool(backend.admit, message.options, message.webhook_url, once)
        async with contextmanager_in_threadpool(backend.store.uses.reservation()) as reservation:
            fetch = functools.partial(_fetch, backend, reservation)
            order = Order(
                model=await fetch("model", message.model),
                inputs=[await fetch("inputs", file) for file in message.inputs],
                **{role: await fetch(role, file) for role in COMPANIONS if (file := getattr(message, role))},
                options=message.options,
                label=message.label or None,
                series=message.series.strip() or None,
                repeats=None,
                repairs=None,
                webhook_url=message.webhook_url or None,
            )
            job = await run_in_threadpool(backend.enqueue, order, site, once)
    elif job.request_sha256 != once.request_sha256:
        raise once.reused(job)
    response.headers["Location"] = str(request.url_for("get_job", job_id=job.id))
    return job.view(site)
