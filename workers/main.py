"""A worker process: a Celery worker that runs one job at a time, sweeps expired leases and delivers webhooks."""

import contextlib
import logging
import secrets
import sys
import warnings
from dataclasses import replace
from functools import partial

from celery import signals
from celery.exceptions import SecurityWarning

from nodewise.workers import broker, processes, retention
from nodewise.workers.child import Child
from nodewise.workers.chores import REDIS_ERRORS, Chore
from nodewise.workers.files import FileStore
from nodewise.workers.offers import Interpreters, Need
from nodewise.workers.presence import Presence
from nodewise.workers.runner import Runner
from nodewise.workers.scratch import own_temporary_folder
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore
from nodewise.workers.store.roster import claimable
from nodewise.workers.sweep import Sweep
from nodewise.workers.task import offer_of
from nodewise.workers.webhooks import Courier

SWEEP_SECONDS = 1.0
LAST_WEBHOOKS_SECONDS = 5


@own_temporary_folder()
def run_worker(settings: Settings, name: str | None = None) -> None:
    """A worker that replaces a dead one takes its `name`, and with it its job."""
    assert settings.redis_url is not None
    processes.start_logging()
    warnings.simplefilter("ignore", SecurityWarning)  # It is about unpickling as root, and no message is pickled.
    name = name or secrets.token_hex(8)
    store = JobStore(settings.redis_url, settings.lease_seconds)
    runner = Runner(settings, store, FileStore(settings.data), Child(supervised=True))
    runner.child.warm_up()
    presence, courier = Presence(store.roster, name), Courier(store.outbox, settings)
    if settings.server_url:  # It has copies of the uploads on a disk of its own.
        Chore(partial(retention.tidy, store, runner.files, settings), retention.EVERY_SECONDS)
    runner.interpreters = Interpreters.found(own := offer_of(runner.child), settings.listed_pythons)
    presence.offer(offer := replace(own, others=tuple(runner.interpreters.pythons)[1:]))
    if offer.trouble:
        logging.getLogger("nodewise.worker").warning("%s", offer.trouble)
    app = broker.celery_app(settings.redis_url, offer.meets)
    Chore(Sweep(store, app, settings), SWEEP_SECONDS)

    def needs() -> list[Need]:
        return offer.meets if offer.version else claimable(offer, store.roster.workers())

    def work() -> None:
        with contextlib.suppress(*REDIS_ERRORS):  # The sweep reports the outage, and repeats the call after it.
            while not runner.draining and (job := store.claim(name, needs())):
                runner.run(job)
                courier.nudge()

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
        presence.leave()
        courier.end(LAST_WEBHOOKS_SECONDS)


if __name__ == "__main__":
    run_worker(Settings(), sys.argv[1])
