"""Removing the files of deleted jobs and, if the operator has set a limit, old jobs."""

import logging
from collections.abc import Iterable
from datetime import timedelta

from nodewise.workers.files import FileStore
from nodewise.workers.jobs import Job
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore

log = logging.getLogger("nodewise.retention")

EVERY_SECONDS = 60
# Time for a client to fetch the report of a job that has just ended, or to name a file that it has just sent.
GRACE = timedelta(minutes=10)


def remove_released(store: JobStore, files: FileStore, among: Iterable[str] | None = None) -> None:
    """The files of deleted jobs and of refused requests go, unless another job uses them."""
    for sha256 in store.uses.released() if among is None else among:
        with files.locked(), store.uses.deciding(sha256) as use:
            if use == "free":
                files.path(sha256).unlink(missing_ok=True)


def remove_unused_copies(store: JobStore, files: FileStore) -> None:
    for sha256 in files.sizes():
        with files.locked():
            if store.uses.of(sha256) == "free":
                files.path(sha256).unlink(missing_ok=True)


def tidy(store: JobStore, files: FileStore, settings: Settings, grace: timedelta = GRACE) -> None:
    files.drop_unfinished(grace.total_seconds())
    (remove_released if files.served else remove_unused_copies)(store, files)
    days, limit = settings.retention_days, settings.retention_bytes
    if days is None and limit is None:
        return
    now, sizes = store.now(), files.sizes()

    def age(job: Job) -> timedelta:
        return now - (job.ended_at or now)

    def in_use(job: Job) -> bool:
        return not job.ended or job.deliver_at is not None or job.pinned_at is not None or age(job) < grace

    needed: set[str] = set()
    used_bytes = 0
    # Jobs in use come first and the rest newest first, so once the limit is passed, every older job goes.
    for job in sorted(store.newest_first(), key=in_use, reverse=True):
        too_old = days is not None and age(job) / timedelta(days=1) > days
        if limit is not None and (in_use(job) or not too_old):
            used_bytes += store.report_bytes(job.id) + sum(sizes.get(file, 0) for file in job.files - needed)
        is_due = not in_use(job) and (too_old or (limit is not None and used_bytes > limit))
        # The job may have been pinned just now, and its files asked for.
        if is_due and store.delete(job.id, with_files=False):
            log.info("job %s: removed", job.id)
        else:
            needed |= job.files
    files.drop_all_but(needed, grace.total_seconds())
