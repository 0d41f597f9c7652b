"""A worker process: a Celery worker that runs one job at a time, sweeps expired leases and delivers webhooks."""

import logging
import os
import socket
import threading
import warnings
from collections.abc import Callable

import redis
from celery.exceptions import SecurityWarning
from kombu.exceptions import OperationalError

from workers import broker, webhooks
from workers.child import Child
from workers.files import FileStore
from workers.runner import Runner
from workers.settings import Settings
from workers.store import JobStore

log = logging.getLogger("nodewise.worker")

CHORE_SECONDS = 1.0


def _repeat(chore: Callable[[], None]) -> threading.Event:
    """Do the chore for ever in a thread of its own. Setting the event makes it come round early."""
    nudge = threading.Event()

    def loop() -> None:
        while True:
            nudge.wait(CHORE_SECONDS)
            nudge.clear()
            try:
                chore()
            except (redis.RedisError, OperationalError) as error:
                log.warning("Redis does not answer: %s", error)
            except Exception:
                log.exception("A chore failed, and will be tried again")

    threading.Thread(target=loop, daemon=True).start()
    return nudge


def run_worker(settings: Settings) -> None:
    assert settings.redis_url is not None
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    log.setLevel(logging.INFO)
    warnings.simplefilter("ignore", SecurityWarning)  # It is about unpickling as root, and no message is pickled.
    store, app = JobStore(settings.redis_url, settings.lease_seconds), broker.celery_app(settings.redis_url)
    runner = Runner(settings, store, FileStore(settings.data), Child())

    def sweep() -> None:
        store.requeue_expired()
        for _ in range(store.unannounced()):
            broker.wake_worker(app)

    _repeat(sweep)
    outbox = _repeat(lambda: webhooks.deliver_due(store, settings))

    def work() -> None:
        if job := store.claim():
            runner.run(job)
            outbox.set()

    app.task(name=broker.TASK)(work)
    # The solo pool runs the task in the main thread and never forks, which CUDA would not survive.
    worker = app.Worker(
        hostname=f"nodewise-{os.getpid()}@{socket.gethostname()}",
        pool_cls="solo",
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    try:
        worker.start()
    finally:
        runner.child.stop()


if __name__ == "__main__":
    run_worker(Settings())
