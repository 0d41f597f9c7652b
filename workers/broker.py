"""Celery. A message is only a wake-up call: it names no job, so losing or repeating one does no harm."""

import os
from collections.abc import Iterable
from typing import Any

from celery import Celery
from kombu.entity import Queue
from kombu.transport import redis as kombu_redis
from kombu.utils.json import dumps

from nodewise.workers.offers import Need
from nodewise.workers.store import JobStore, keys
from nodewise.workers.store.connection import commit, connection_settings

TASK = "nodewise.work"


class Channel(kombu_redis.Channel):
    """Connects as the store does. kombu reads a URL in its own way, and would not verify a server's certificate."""

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        ours = connection_settings(self.connection.client.transport_options["url"]())
        self.connection_class = ours.get("connection_class", kombu_redis.Channel.connection_class)
        theirs = super()._connparams(asynchronous)  # type: ignore[no-untyped-call]
        return {"db": 0} | ours | {"connection_class": theirs["connection_class"]}

    def _put(self, queue: str, message: object, **_: object) -> None:
        with self.conn_or_acquire() as client:  # A full Redis would refuse a plain LPUSH, and accepted jobs would wait.
            commit(client, [("LPUSH", queue, dumps(message))])


class Transport(kombu_redis.Transport):
    Channel = Channel


def queues(needs: Iterable[Need]) -> list[Queue]:
    return [Queue(keys.wake_ups(need), no_declare=True) for need in needs]


def celery_app(redis_url: str, meets: Iterable[Need] = (Need(),)) -> Celery:
    """A worker of this app answers the calls for the needs that it `meets`."""
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # They are some other application's, and Celery puts them above its configuration.
    app = Celery("nodewise", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url="NODEWISE_REDIS_URL",  # Only what Celery calls the server in its messages.
        broker_transport=f"{__name__}:Transport",
        broker_transport_options={
            "url": lambda: redis_url,  # As a function, it shows in no message of Celery's.
            "ack_emulation": False,
            "priority_steps": [0],
            "health_check_interval": connection_settings(redis_url)["socket_timeout"],
            "max_retries": 0,  # Of a sender. A call that cannot be sent now is made up for by the workers' sweep.
        },
        task_queues=queues(meets),
        task_default_queue=keys.wake_ups(Need()),
        task_ignore_result=True,
        # No limit: a call that was cut off by an outage could count against one for ever, and stop the worker.
        # A busy worker still takes no call that an idle one could answer, since its job runs in the thread that polls.
        worker_prefetch_multiplier=0,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # Only of tasks that are acknowledged late: none.
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_publish_retry=False,
    )
    return app


def announce(store: JobStore, app: Celery) -> None:
    """Wake as many workers as there are queued jobs for."""
    if needs := store.needs():
        workers = [worker for worker in store.roster.workers() if worker.state != "away"]
        for need, queue in zip(needs, queues(needs), strict=True):
            able = sum(worker.may_meet(need) for worker in workers) or 1  # After an outage, all seem to be away.
            for _ in range(store.unannounced(need, able)):
                app.send_task(TASK, queue=queue)
