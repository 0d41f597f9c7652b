"""What an operator's tools ask. Figures come from Redis, so they hold for all workers and outlast a restart."""

from collections.abc import Iterator
from dataclasses import dataclass

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from nodewise.service.backend import Backend, UsesBackend
from nodewise.workers.store.connection import require_writable

router = APIRouter(tags=["service"])

OUTCOMES = ("pass", "fail", "incomplete", "error", "cancelled")
HEALTH_THREADS = CapacityLimiter(16)  # Its own, so that it does not queue behind other requests.


@dataclass(frozen=True)
class Figures(Collector):
    backend: Backend

    def collect(self) -> Iterator[Metric]:
        census, files = self.backend.store.census(), self.backend.files
        for name, meaning, value in (
            ("jobs_queued", "Jobs that wait for a worker.", census.queued),
            ("jobs_running", "Jobs that a worker holds.", census.running),
            ("jobs_stored", "Jobs in the history.", census.stored),
            ("queue_wait_seconds", "The age of the oldest queued job.", census.wait_seconds),
            ("workers", "Workers that were heard from lately.", census.workers),
            ("webhooks_pending", "Webhooks that are yet to be delivered.", census.webhooks),
            ("requests_waiting", "Requests that wait for a job, at this front end.", len(self.backend.watcher)),
            ("files_bytes", "The size of the stored files.", sum(files.sizes().values())),
            ("disk_room_bytes", "The room that is left for files.", files.room_bytes()),
        ):
            yield GaugeMetricFamily(f"nodewise_{name}", meaning, value)
        totals = census.totals
        ended = CounterMetricFamily("nodewise_jobs_ended", "Jobs that have ended.", labels=["outcome"])
        for outcome in OUTCOMES:
            ended.add_metric([outcome], totals[outcome])
        yield ended
        yield SummaryMetricFamily("nodewise_job_seconds", "How long jobs ran.", int(totals["runs"]), totals["seconds"])
        yield CounterMetricFamily("nodewise_workers_lost", "Attempts whose worker died.", totals["workers_lost"])
        yield CounterMetricFamily("nodewise_webhooks_failed", "Webhooks that were given up.", totals["webhooks_failed"])


@router.get("/healthz")
async def health(backend: UsesBackend) -> dict[str, str]:
    """200 when jobs can be accepted."""
    await to_thread.run_sync(require_writable, backend.store.redis, limiter=HEALTH_THREADS)
    if not backend.files.room_bytes():
        raise HTTPException(503, "The service's disk is full.")
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
def metrics(backend: UsesBackend) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(Figures(backend)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
