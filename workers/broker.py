"""Celery. A message is only a wake-up call: it names no job, so losing or repeating one does no harm."""

from celery import Celery

from nodewise.workers.store import WAKE_UPS

TASK = "nodewise.work"


def celery_app(redis_url: str) -> Celery:
    if redis_url.startswith("unix://"):  # redis-py and kombu spell a socket differently.
        redis_url = "redis+socket" + redis_url.removeprefix("unix").replace("?db=", "?virtual_host=")
    app = Celery("nodewise", broker=redis_url, set_as_current=False, fixups=[])
    app.conf.update(
        task_default_queue=WAKE_UPS,
        task_ignore_result=True,
        task_acks_late=True,
        # No limit: a call that could not be acknowledged would count against one for ever, and stop the worker.
        # A busy worker still takes no call that an idle one could answer, since its job runs in the thread that polls.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A call that cannot be sent now is made up for by the workers' sweep.
        task_publish_retry=False,
    )
    return app


def wake_worker(app: Celery) -> None:
    app.send_task(TASK)
