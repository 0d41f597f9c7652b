"""What the routes and the pages share: the stores, and the steps from a form to a queued job."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import PureWindowsPath
from typing import Annotated

from fastapi import Depends, File, Form, HTTPException, Request, UploadFile
from pydantic import TypeAdapter, ValidationError

from nodewise.engine.report.schema import Report
from nodewise.engine.request import COMPANIONS, TENSOR_FILES
from nodewise.service.waiting import Watcher
from nodewise.workers import outbound, retention
from nodewise.workers.files import NOT_HELD, FileStore, chunks_of
from nodewise.workers.jobs import Job, Order, Upload
from nodewise.workers.once import Once
from nodewise.workers.options import JobOptions, first_problem
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore
from nodewise.workers.store.connection import require_writable
from nodewise.workers.store.roster import refusal
from nodewise.workers.store.uses import Reservation

REPORT = TypeAdapter(Report)
MAX_LABEL, MAX_NAME = 200, 4096
IDEMPOTENCY_KEY_LIFE = timedelta(days=1)
CLICK_LIFE = timedelta(minutes=1)
HELD = re.compile(rf"sha256:(?P<sha256>[0-9a-f]{{64}})/(?P<name>.{{1,{MAX_NAME}}})", re.DOTALL)
HELD_FORM = "the text sha256:<hex>/<file name> for a file that the service holds"

Given = UploadFile | str


@dataclass
class JobForm:
    model: Annotated[Given, File(description=f"A CNTK or ONNX model. Any file field also takes {HELD_FORM}.")]
    inputs: Annotated[list[Given] | None, File(description="Tensor files. With none, inputs are generated.")] = None
    against: Annotated[Given | None, File(description="The model that `model` was derived from.")] = None
    expected: Annotated[Given | None, File(description="Tensors recorded elsewhere.")] = None
    tokenizer: Annotated[Given | None, File(description="The model's tokenizer.json, for a prompt.")] = None
    baseline: Annotated[Given | None, File(description="An earlier report. Only what is new or worse fails.")] = None
    gradients: Annotated[Given | None, File(description="Recorded gradients, keyed `<name>.grad`.")] = None
    output_gradients: Annotated[Given | None, File(description="The outputs' weights in those gradients.")] = None
    trace: Annotated[Given | None, File(description="Tensors that another runtime computed, to be judged.")] = None
    options: Annotated[str, Form(description="A JSON object of the options of `nodewise check`.")] = ""
    label: Annotated[str, Form(max_length=MAX_LABEL)] = ""
    series: Annotated[str, Form(max_length=MAX_LABEL, description="The model's line of versions.")] = ""
    webhook_url: Annotated[str, Form(max_length=2000)] = ""


def parse_options(text: str) -> JobOptions:
    try:
        return TypeAdapter(JobOptions).validate_json(text.strip() or "{}")
    except ValidationError as error:
        place, problem = first_problem(error)
        raise HTTPException(422, f"{f'options.{place}' if place else 'options'}: {problem}.") from error


def _same_key(key: str | None) -> Once | None:
    return Once("Idempotency-Key", key, IDEMPOTENCY_KEY_LIFE) if key else None


def _same_click(click: str | None, order: Order) -> Once | None:
    """Each page has a `click` of its own. A double click sends it twice with one order, and gets one job."""
    digest = hashlib.sha256(repr(order).encode()).hexdigest()
    return Once("click", f"{click} {digest}", CLICK_LIFE) if click else None


@dataclass(frozen=True)
class Backend:
    settings: Settings
    store: JobStore
    files: FileStore
    watcher: Watcher
    on_queued: list[Callable[[], None]] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Settings) -> "Backend":
        assert settings.redis_url is not None
        store = JobStore(settings.redis_url, settings.lease_seconds, settings.max_queued_jobs)
        return cls(settings, store, FileStore(settings.data), Watcher(store))

    def job(self, job_id: str) -> Job:
        if (job := self.store.get(job_id)) is None:
            raise HTTPException(404, "There is no such job.")
        return job

    def report_json(self, job_id: str) -> str:
        job = self.job(job_id)
        if (report := self.store.report(job_id)) is None:
            raise HTTPException(
                409, f"The job has no report, since its state is {job.state}. {job.error or ''}".strip()
            )
        return report

    def report(self, job_id: str) -> Report:
        return REPORT.validate_json(self.report_json(job_id))

    def submit(
        self,
        form: JobForm,
        site: str,
        idempotency_key: str | None = None,
        *,
        click: str | None = None,
        repeats: str | None = None,
    ) -> Job:
        options = parse_options(form.options)
        once = _same_key(idempotency_key)
        self.admit(options, form.webhook_url, once)
        with self.store.uses.reservation() as reservation:
            keep = partial(self._keep, reservation)
            if (model := keep("model", form.model)) is None:
                raise HTTPException(422, "model: No file was chosen.")
            order = Order(
                model=model,
                inputs=[upload for file in form.inputs or () if (upload := keep("inputs", file))],
                **{role: keep(role, getattr(form, role)) for role in COMPANIONS},
                options=options,
                label=form.label or None,
                series=form.series.strip() or None,
                repeats=repeats,
                repairs=None,
                webhook_url=form.webhook_url or None,
            )
            return self.enqueue(order, site, once or _same_click(click, order))

    def run_again(self, job: Job, options: JobOptions, site: str, click: str) -> Job:
        """On the same files. Whoever waited for the webhook has had it."""
        order = job.order.model_copy(update={"options": options, "repeats": job.id, "webhook_url": None})
        return self._on_held_files(order, site, _same_click(click, order))

    def fix(self, job_id: str, site: str, idempotency_key: str | None = None, click: str | None = None) -> Job:
        """A repair is no version of the model, so it joins no series."""
        job, report = self.job(job_id), self.report(job_id)
        if report.model.format != "onnx":
            raise HTTPException(
                409, "Only ONNX can be edited. Check the converted model against this one, and fix that."
            )
        order = job.order.model_copy(update={"repairs": job.id, "repeats": job.id, "series": None, "webhook_url": None})
        return self._on_held_files(order, site, _same_key(idempotency_key) or _same_click(click, order))

    def _on_held_files(self, order: Order, site: str, once: Once | None) -> Job:
        self.admit(order.options, None, once)
        with self.store.uses.reservation() as reservation:
            for upload in order.uploads:
                reservation.named(upload.sha256)
            return self.enqueue(order, site, once)

    def admit(self, options: JobOptions, webhook_url: str | None, once: Once | None) -> None:
        """Refuse what can be refused before any file is stored."""
        if webhook_url:
            self._vet_webhook(webhook_url)
        if self.store.earlier(once) is None:
            if error := refusal(options.need, self.store.roster.workers()):
                option = "device" if error.code == "no_gpu" else "runtime_version"
                raise HTTPException(422, f"options.{option}: {error}")
            self.files.require_room()
            require_writable(self.store.redis)
            self.store.require_place()

    def enqueue(self, order: Order, site: str, once: Once | None) -> Job:
        if not all(self.files.holds(upload.sha256) for upload in order.uploads):
            raise HTTPException(409, "Retention removed one file while the others arrived. Send the request again.")
        job = self.store.submit(order, site, once)
        for tell in self.on_queued:
            tell()
        return job

    def cancel(self, job_id: str) -> Job:
        """If it has ended, or ends by itself just now, it stays as it is."""
        return self.store.cancel(job_id) or self.job(job_id)

    def delete(self, job: Job) -> None:
        if not job.ended:
            raise HTTPException(409, "The job has not ended. Cancel it first.")
        if not self.store.delete(job.id) and self.store.get(job.id):
            raise HTTPException(409, f"The job is the baseline of {job.order.series}. Unpin it first.")
        retention.remove_released(self.store, self.files, job.files)

    def pin(self, job_id: str) -> Job:
        if not (job := self.job(job_id)).order.series or job.state != "done":
            raise HTTPException(409, "Only a job that has a series and a report can be a baseline.")
        return self.store.series.pin(job) or self.job(job_id)

    def unpin(self, job_id: str) -> Job:
        return self.store.series.unpin(job_id) or self.job(job_id)

    def _vet_webhook(self, url: str) -> None:
        if self.settings.webhook_secret is None:
            raise HTTPException(
                422, "webhook_url: Webhooks are signed, and the service has no NODEWISE_WEBHOOK_SECRET."
            )
        try:
            outbound.vet(url, self.settings)
        except outbound.Refused as error:
            raise HTTPException(422, f"webhook_url: {error}") from error

    def _keep(self, reservation: Reservation, field: str, file: Given | None) -> Upload | None:
        if isinstance(file, str):
            return self._held(reservation, field, file) if file else None
        if file is None or not (file.filename or file.size):  # What a browser sends for a field that was left empty.
            return None
        name = file.filename or ""
        # In NAME=file.npy, a slash is part of the tensor's name. Elsewhere either kind of slash ends a folder's.
        if field not in TENSOR_FILES or "=" not in name:
            name = PureWindowsPath(name).name or "upload"
        return Upload(name=name, sha256=self.files.add(chunks_of(file.file), reserve=reservation.brought))

    def _held(self, reservation: Reservation, field: str, text: str) -> Upload:
        if not (match := HELD.fullmatch(text)):
            raise HTTPException(422, f"{field}: It must be a file, or {HELD_FORM}.")
        reservation.named(match["sha256"])
        if not self.files.holds(match["sha256"]):
            raise HTTPException(422, f"{field}: {NOT_HELD} {match['sha256']}.")
        return Upload(**match.groupdict())


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _whole_form(request: Request, form: Annotated[JobForm, Depends()]) -> JobForm:
    """A misspelt or repeated field is refused: dropping it would check less than the user believes."""
    fields = await request.form()
    for name in fields:
        if name not in JobForm.__dataclass_fields__:
            raise HTTPException(422, f"{name}: There is no such field. Use {', '.join(JobForm.__dataclass_fields__)}.")
        if name != "inputs" and len(fields.getlist(name)) > 1:
            raise HTTPException(422, f"{name}: It was given more than once.")
    return form


UsesBackend = Annotated[Backend, Depends(_backend)]
Submitted = Annotated[JobForm, Depends(_whole_form)]
