"""One attempt at one job: fetch its files, watch the child, keep the lease, and record the end."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import redis

from nodewise.workers import outbound
from nodewise.workers.child import Child, ChildDied
from nodewise.workers.files import FileStore
from nodewise.workers.jobs import Job, Progress
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore

log = logging.getLogger("nodewise.worker")

# Far more often than the lease needs, since a renewal also reports progress and notices a cancellation.
RENEW_SECONDS = 0.3
WATCH_SECONDS = 0.05
TRANSFER_WAITS_SECONDS = (1, 3, 10)  # Long enough for a front end to start again.
# After one of these the child's memory or its GPU context may be in any state.
TAINTING = ("internal", "out_of_memory")
# No faulty kernel raises these, so there is no node to look for, and the check simply runs once more.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
BUDGET_SHARE = 2 / 3  # Of the memory limit, for tensors. The rest is for Python and onnxruntime themselves.

End = dict[str, Any]  # The fields that end a job.


class Abandoned(Exception):
    """The job is no longer this attempt's, or the worker is stopping."""


@dataclass
class Lease:
    progress: Progress = field(default_factory=Progress)
    lost: bool = False


def _failure(code: str, message: str) -> End:
    return {"state": "error", "error": message, "error_code": code}


def _transfer(move: Callable[[], None]) -> None:
    for seconds in TRANSFER_WAITS_SECONDS:
        with contextlib.suppress(outbound.Unreachable):
            return move()
        time.sleep(seconds)
    return move()


@dataclass
class Runner:
    settings: Settings
    store: JobStore
    files: FileStore
    child: Child
    _stop_at: float = math.inf

    def drain(self) -> None:
        """Give the running job a last while in which to end."""
        self._stop_at = min(self._stop_at, time.monotonic() + self.settings.drain_seconds)

    @property
    def draining(self) -> bool:
        return self._stop_at < math.inf

    def run(self, job: Job) -> None:
        log.info("job %s: attempt %d", job.id, job.attempt)
        with self._leased(job) as lease:
            try:
                end = self._attempt(job, lease)
            except Abandoned:
                self._record(partial(self.store.release, job))
                return
            except (outbound.Unreachable, outbound.Refused) as error:
                end = _failure("transfer", str(error))
            except OSError as error:
                end = _failure("storage", f"The worker cannot store the job's files: {error.strerror}.")
            except ChildDied as death:
                hint = " The machine may have run out of memory." * (death.status == -signal.SIGKILL)
                end = _failure("process_died", f"The process that ran the model {death}, so there is no verdict.{hint}")
            if self._record(partial(self.store.finish, job, progress=lease.progress, **end)):
                log.info("job %s: %s", job.id, end.get("verdict") or end["error_code"])

    def _record(self, write: Callable[[], bool]) -> bool:
        """A result waits out an outage of Redis, so that the work is not done again."""
        while True:
            try:
                return write()
            except redis.RedisError:
                if time.monotonic() > self._stop_at:
                    return False
                time.sleep(RENEW_SECONDS)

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

    def _attempt(self, job: Job, lease: Lease) -> End:
        for upload in job.order.uploads:
            if not self.files.holds(upload.sha256):
                _transfer(partial(outbound.fetch_upload, upload.sha256, self.files, self.settings))
        order = job.order.model_dump(mode="json", exclude={"webhook_url"})  # A URL may hold a secret.
        task: dict[str, Any] = {"order": order, "data": str(self.settings.data.resolve()), "after_death": None}
        task["memory"] = int(BUDGET_SHARE * self.settings.job_memory_bytes)
        deadline = time.monotonic() + self.settings.job_timeout_seconds
        try:
            end = self._watch(task, lease, deadline)
        except ChildDied as death:
            if death.status >= 0:
                raise
            log.warning("job %s: the model's process %s", job.id, death)
            cause = None if -death.status in FROM_OUTSIDE else str(death)
            end = self._watch(task | {"after_death": cause}, lease, deadline)
        for made in (end.get("converted_sha256"), end.get("bundle_sha256")):
            if made and self.settings.server_url:
                _transfer(partial(outbound.hand_in, self.files.path(made), self.settings))
        return end

    def _watch(self, task: dict[str, Any], lease: Lease, deadline: float) -> End:
        self.child.send(task)
        while not lease.lost and time.monotonic() < self._stop_at:
            message = self.child.receive(WATCH_SECONDS)
            if message and "progress" in message:
                lease.progress = Progress(**message["progress"])
            elif message:
                # Memory that a warm child holds on to must not count against the next job.
                bloated = self.child.memory_bytes() > self.settings.job_memory_bytes / 2
                if bloated or message.get("error_code") in TAINTING:
                    self.child.replace()
                return message
            if end := self._past_limit(deadline):
                self.child.replace()
                return end
        self.child.replace()
        raise Abandoned

    def _past_limit(self, deadline: float) -> End | None:
        if time.monotonic() > deadline:
            seconds = self.settings.job_timeout_seconds
            return _failure("timeout", f"The check reached its time limit of {seconds:g} seconds.")
        # An address-space limit would break CUDA, and make onnxruntime raise as if the model were at fault.
        if self.child.memory_bytes() > (limit := self.settings.job_memory_bytes):
            message = f"The check reached its memory limit of {limit / 2**20:,.0f} MiB. A smaller batch needs less."
            return _failure("out_of_memory", message)
        return None
