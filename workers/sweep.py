"""What every worker does for the whole service, once a second."""

import time
from dataclasses import dataclass
from datetime import timedelta

from celery import Celery

from nodewise.workers import broker
from nodewise.workers.settings import Settings
from nodewise.workers.store import JobStore
from nodewise.workers.store.roster import refusal


@dataclass
class Sweep:
    """Requeues the jobs of dead workers, ends those that no worker can do, and repeats lost wake-up calls.

    After an outage or a start every worker looks dead, so only silence that this one has witnessed counts.
    """

    store: JobStore
    app: Celery
    settings: Settings
    _in_touch_since: float | None = None

    def __call__(self) -> None:
        since, self._in_touch_since = self._in_touch_since, None
        if since is not None:
            self._judge(time.monotonic() - since)
        broker.announce(self.store, self.app)
        self._in_touch_since = since or time.monotonic()

    def _judge(self, witnessed_seconds: float) -> None:
        store = self.store
        store.requeue_expired()
        if witnessed_seconds > self.settings.worker_absence_seconds:
            store.roster.forget(timedelta(seconds=self.settings.worker_absence_seconds))
        if witnessed_seconds > self.settings.lease_seconds:  # Workers that were started together are known by now.
            for need in store.needs():
                if error := refusal(need, store.roster.workers()):
                    store.turn_away(need, error)
