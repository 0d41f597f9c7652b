"""A worker process: a Celery worker that runs one job at a time, sweeps expired leases and delivers webhooks."""

import contextlib
import secrets
import sys
import time
import warnings
from functools import partial

from celery import Celery, signals
from celery.exceptions import SecurityWarning

from nodewise.workers import broker, processes, retention, webhooks
from nodewise.workers.child import Child
from nodewise.workers.chores import REDIS_ERRORS, Chore
from nodewise.workers.files import FileStore
from nodewise.workers.runner import Runner
from nodewise.workers.settings import Settings
from nodewise.workers.store import PRESENCE_SECONDS, JobStore

CHORE_SECONDS = 1.0
SENDERS = 4  # So that a receiver that hangs does not hold up the others' webhooks.
LAST_WEBHOOKS_SECONDS = 5


class Sweep:
    """Requeues the jobs of dead workers, and repeats lost wake-up calls."""

    def __init__(self, store: JobStore, app: Celery) -> None:
        self._store, self._app, self._redis_answered = store, app, False

    def __call__(self) -> None:
        # After an outage every lease looks expired. Living workers get one round in which to renew theirs.
        settled, self._redis_answered = self._redis_answered, False
        if settled:
            self._store.requeue_expired()
        for _ in range(self._store.unannounced()):
            broker.wake_worker(self._app)
        self._redis_answered = True


def run_worker(settings: Settings, name: str | None = None) -> None:
    """A worker that replaces a dead one takes its `name`, and with it its job."""
    assert settings.redis_url is not None
    processes.start_logging()
    warnings.simplefilter("ignore", SecurityWarning)  # It is about unpickling as root, and no message is pickled.
    name = name or secrets.token_hex(8)
    store, app = JobStore(settings.redis_url, settings.lease_seconds), broker.celery_app(settings.redis_url)
    runner = Runner(settings, store, FileStore(settings.data), Child(supervised=True))
    runner.child.warm_up()
    Chore(Sweep(store, app), CHORE_SECONDS)
    Chore(partial(store.show_presence, name), PRESENCE_SECONDS)
    senders = [Chore(partial(webhooks.deliver_due, store, settings), CHORE_SECONDS) for _ in range(SENDERS)]
    if settings.server_url:  # It has copies of the uploads on a disk of its own.
        Chore(partial(retention.tidy, store, runner.files, settings), retention.EVERY_SECONDS)

    def work() -> None:
        if not runner.draining and (job := store.claim(name)):
            runner.run(job)
            for sender in senders:
                sender.nudge()

    app.task(name=broker.TASK)(work)
    signals.worker_shutting_down.connect(lambda **_: runner.drain(), weak=False)
    # The solo pool runs the task in the main thread and never forks, which CUDA would not survive.
    worker = app.Worker(
        hostname=f"nodewise@{name}",
        pool_cls="solo",
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    try:
        with contextlib.suppress(*REDIS_ERRORS):  # The lease will run out instead.
            store.requeue_held_by(name)
        worker.start()
    finally:
        runner.child.stop()
        deadline = time.monotonic() + LAST_WEBHOOKS_SECONDS
        for sender in senders:
            sender.end(max(deadline - time.monotonic(), 0))


if __name__ == "__main__":
    run_worker(Settings(), sys.argv[1])
