"""One attempt at one job: fetch its files, watch the child, keep the lease, and record the end."""

import contextlib
import logging
import math
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import redis

from nodewise.engine.errors import NodewiseError, NoRoom, explained
from nodewise.engine.request import TENSOR_FILES, Request, Source
from nodewise.workers import outbound
from nodewise.workers.child import Child
from nodewise.workers.files import FileStore, chunks_of
from nodewise.workers.jobs import Job, Order, Progress, Upload
from nodewise.workers.offers import Interpreters
from nodewise.workers.repairing import run_repair
from nodewise.workers.series import loss_db, with_pinned_baseline
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore
from nodewise.workers.store.uses import Reservation
from nodewise.workers.task import Status, Task, run_task

log = logging.getLogger("nodewise.worker")

# Far more often than the lease needs, since a renewal also reports progress and notices a cancellation.
RENEW_SECONDS = 0.3
TRANSFER_WAITS_SECONDS = (1, 3, 10)  # Long enough for a front end to start again.
BUDGET_SHARE = 2 / 3  # Of the memory limit, for tensors. The rest is for Python and onnxruntime themselves.

End = dict[str, Any]  # The fields that end a job.
Answer = TypeVar("Answer")


class Abandoned(Exception):
    """The job is no longer this attempt's, or the worker is stopping."""


@dataclass
class Lease:
    progress: Progress = field(default_factory=Progress)
    lost: bool = False


def _storable(text: str) -> str:
    """A name in a user's file may hold half a surrogate pair, which a job's record cannot."""
    return text.encode(errors="replace").decode()


def _fixed_name(name: str) -> str:
    """It becomes a path, and the model names its external data by it. So only plain characters of the user's stay."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name.rpartition(".")[0] or name)[:100] + "_fixed.onnx"


def _transfer(move: Callable[[], None]) -> None:
    try:
        for seconds in TRANSFER_WAITS_SECONDS:
            with contextlib.suppress(outbound.Unreachable):
                return move()
            time.sleep(seconds)
        return move()
    except (outbound.Unreachable, outbound.Refused) as error:
        raise NodewiseError("transfer", str(error)) from error


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoom(f"The worker cannot store the job's files: {error.strerror}.") from error


@dataclass
class Runner:
    settings: Settings
    store: JobStore
    files: FileStore
    child: Child
    interpreters: Interpreters = field(default_factory=Interpreters)
    _stop_at: float = math.inf

    def drain(self) -> None:
        """Give the running job a last while in which to end."""
        self._stop_at = min(self._stop_at, time.monotonic() + self.settings.drain_seconds)

    @property
    def draining(self) -> bool:
        return self._stop_at < math.inf

    def run(self, job: Job) -> None:
        log.info("job %s: attempt %d", job.id, job.attempt)
        with self._leased(job) as lease, self.store.uses.reservation(job.attempt_id) as reservation:
            try:
                with _storing(), tempfile.TemporaryDirectory(prefix="nodewise-") as scratch:
                    end = self._attempt(job.order, lease, reservation, Path(scratch))
            except Abandoned:
                self._record(partial(self.store.release, job))
                return
            except Exception as raised:
                if (error := explained(raised)).traceback:
                    log.error("job %s: the check failed\n%s", job.id, error.traceback)
                end = {"state": "error", "error": _storable(str(error)), "error_code": error.code}
            finally:
                # Memory that a warm child holds on to must not count against the next job.
                if self.child.memory_bytes() > self.settings.job_memory_bytes / 2:
                    self.child.stop()
                self.child.warm_up()
            if self._record(partial(self.store.finish, job, progress=lease.progress, **end)):
                log.info("job %s: %s", job.id, end.get("verdict") or end["error_code"])

    def _record(self, write: Callable[[], Answer]) -> Answer | None:
        """A result waits out an outage of Redis, so that the work is not done again."""
        while True:
            try:
                return write()
            except redis.RedisError:
                if time.monotonic() > self._stop_at:
                    return None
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

    def _attempt(self, order: Order, lease: Lease, reservation: Reservation, scratch: Path) -> End:
        bundle, converted = scratch / "bundle", scratch / "model.onnx"
        request = self._record(partial(with_pinned_baseline, self._fetched(order), order, self.store, scratch))
        if not request:
            raise Abandoned
        task = Task(request, bundle, converted, int(BUDGET_SHARE * self.settings.job_memory_bytes))
        deadline = time.monotonic() + self.settings.job_timeout_seconds
        watch, fixed = partial(self._watch, lease, deadline), scratch / "fixed" / _fixed_name(order.model.name)
        fixed.parent.mkdir()
        result = run_repair(self.child, task, fixed, watch) if order.repairs else run_task(self.child, task, watch)
        kept = partial(self._kept, lambda sha256: self._record(partial(reservation.brought, sha256)))
        end: End = {"state": "done", "converted_sha256": kept(converted) if converted.exists() else None}
        if (repair := result.report.repair) and repair.written:
            made = Path(shutil.make_archive(str(fixed.parent), "zip", fixed.parent)) if repair.written[1:] else fixed
            end["fixed"] = Upload(name=fixed.with_suffix(made.suffix).name, sha256=kept(made))
        if result.reproductions:
            try:
                with _storing():
                    end["bundle_sha256"] = kept(Path(shutil.make_archive(str(bundle), "zip", bundle)))
            except NodewiseError as error:
                result = result.without_reproductions(error)
        end["loss_db"] = loss_db(report := result.report)
        return end | {"report": report.to_json(), "verdict": report.verdict, "summary": _storable(report.summary)}

    def _fetched(self, order: Order) -> Request:
        def source(upload: Upload, key_in_doubt: bool = False) -> Source:
            if not self.files.holds(upload.sha256):
                _transfer(partial(outbound.fetch_upload, upload.sha256, self.files, self.settings))
            return Source(self.files.path(upload.sha256), upload.name, key_in_doubt=key_in_doubt)

        model, inputs = source(order.model), tuple(source(upload, key_in_doubt=True) for upload in order.inputs)
        # A recorded tensor may bear a name that the model does not know, so only a setting such as lr=0.1 is doubted.
        companions = {
            role: source(given, role in TENSOR_FILES and given.name.partition("=")[2][:1].isdigit())
            for role, given in order.companions.items()
        }
        options = order.options.for_engine(self.interpreters.python_for(order.options.need))
        return Request(model, inputs, options=options, **companions)

    def _kept(self, reserve: Callable[[str], object], made: Path) -> str:
        """Put a file where the front end finds it, and give its hash."""
        with made.open("rb") as file:
            sha256 = self.files.add(chunks_of(file), reserve=reserve)
        if self.settings.server_url:
            _transfer(partial(outbound.hand_in, self.files.path(sha256), self.settings))
        return sha256

    def _watch(self, lease: Lease, deadline: float, status: Status) -> None:
        if status.total:
            lease.progress = Progress(done=status.done, total=status.total)
        if lease.lost or time.monotonic() >= self._stop_at:
            raise Abandoned
        if time.monotonic() > deadline:
            seconds = self.settings.job_timeout_seconds
            raise NodewiseError("timeout", f"The check reached its time limit of {seconds:g} seconds.")
        # An address-space limit would break CUDA, and make onnxruntime raise as if the model were at fault.
        if self.child.memory_bytes() > (limit := self.settings.job_memory_bytes):
            message = f"The check reached its memory limit of {limit / 2**20:,.0f} MiB. A smaller batch needs less."
            raise NodewiseError("out_of_memory", message)
