"""The workers, and what each offers."""

from fastapi import APIRouter
from pydantic import BaseModel

from nodewise.service.backend import UsesBackend
from nodewise.workers.store.roster import Worker

router = APIRouter(tags=["service"])


class WorkerView(Worker):
    job: str | None  # The one that it runs.


class WorkerList(BaseModel):
    workers: list[WorkerView]


@router.get("/api/v1/workers")
def list_workers(backend: UsesBackend) -> WorkerList:
    jobs = {job.worker: job.id for job in backend.store.running()}
    return WorkerList(workers=[WorkerView(**vars(w), job=jobs.get(w.name)) for w in backend.store.roster.workers()])
