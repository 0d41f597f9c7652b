"""One attempt at one job: fetch its files, watch the child, keep the lease, and record the end."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import redis

from workers import outbound
from workers.child import Child, ChildDied
from workers.files import FileStore
from workers.jobs import Job, Progress
from workers.settings import Settings
from workers.store import JobStore

log = logging.getLogger("nodewise.worker")

# Far more often than the lease needs, since a renewal also reports progress and notices a cancellation.
RENEW_SECONDS = 0.3
# After one of these the child's memory or its GPU context may be in any state.
TAINTING = ("internal", "out_of_memory")


@dataclass
class Lease:
    progress: Progress = field(default_factory=Progress)
    lost: bool = False


def _failure(code: str, message: str) -> dict[str, Any]:
    return {"state": "error", "error": message, "error_code": code}


@dataclass(frozen=True)
class Runner:
    settings: Settings
    store: JobStore
    files: FileStore
    child: Child

    def run(self, job: Job) -> None:
        log.info("job %s: attempt %d", job.id, job.attempt)
        with self._leased(job) as lease:
            try:
                end = self._attempt(job, lease)
            except outbound.Unreachable as error:
                end = _failure("transfer", str(error))
            except OSError as error:
                end = _failure("storage", f"The worker cannot store the job's files: {error.strerror}.")
            except ChildDied as death:
                end = _failure("process_died", f"The process that ran the model {death}, so there is no verdict.")
            if end is not None and self.store.finish(job, progress=lease.progress, **end):
                log.info("job %s: %s", job.id, end.get("verdict") or end["error_code"])

    @contextlib.contextmanager
    def _leased(self, job: Job) -> Iterator[Lease]:
        lease, over = Lease(), threading.Event()

        def keep() -> None:
            while not lease.lost and not over.wait(RENEW_SECONDS):
                with contextlib.suppress(redis.RedisError):  # Redis may be back before the lease runs out.
                    lease.lost = not self.store.renew(job, lease.progress)

        threading.Thread(target=keep, daemon=True).start()
        try:
            yield lease
        finally:
            over.set()

    def _attempt(self, job: Job, lease: Lease) -> dict[str, Any] | None:
        """The fields that end the job, or None if it is no longer ours."""
        for upload in job.order.uploads:
            if not self.files.path(upload.sha256).exists():
                outbound.fetch_upload(upload.sha256, self.files, self.settings)
        self.child.send({"order": job.order.model_dump(mode="json"), "data": str(self.settings.data.resolve())})
        limit = self.settings.job_timeout_seconds
        deadline = time.monotonic() + limit
        while not lease.lost and time.monotonic() < deadline:
            message = self.child.receive(RENEW_SECONDS)
            if message and "progress" in message:
                lease.progress = Progress(**message["progress"])
            elif message:
                if message.get("error_code") in TAINTING:
                    self.child.replace()
                for made in (message.get("converted_sha256"), message.get("bundle_sha256")):
                    if made and self.settings.server_url:
                        outbound.hand_in(self.files.path(made), self.settings)
                return message
        self.child.replace()
        return None if lease.lost else _failure("timeout", f"The check reached its time limit of {limit:g} seconds.")
