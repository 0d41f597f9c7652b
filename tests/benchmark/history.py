"""The history and its search, on a service that holds 100,000 jobs."""

import random
import statistics
import subprocess
import time
from datetime import UTC, datetime

from nodewise.workers.jobs import Job, Order, Upload
from nodewise.workers.store import keys
from nodewise.workers.store.upgrade import upgrade
from tests.benchmark.timing import row, table
from tests.support.service import Service

JOBS, CALLS = 100_000, 10
CASES = {
    "The home page": "/",
    "The last page of the history": "/?before=26",
    "A search that most jobs match": "/api/v1/jobs?query=onnx",
    "A search for the oldest job": "/api/v1/jobs?query=needle",
    "A search for the oldest job, by a verdict": "/api/v1/jobs?verdict=incomplete",
    "A search for two common words that never meet": "/api/v1/jobs?query=nightly+release",
}


def _stored(number, chance):
    name = f"{chance.choice(['resnet50', 'minilm', 'whisper-encoder'])}-{chance.randrange(500)}.onnx"
    label = "needle" if number == 1 else f"{chance.choice(['nightly', 'release'])} {chance.randbytes(20).hex()}"
    order = Order(model=Upload(name=name, sha256=chance.randbytes(32).hex()), label=label)
    verdict, now = "incomplete" if number == 1 else chance.choice(["pass", "fail"]), datetime.now(UTC)
    fields = {"state": "done", "verdict": verdict, "summary": "All 174 nodes are right.", "ended_at": now}
    return Job(id=f"{number:016x}", number=number, order=order, site="http://localhost/", created_at=now, **fields)


def history(models, scratch, repeats):
    """The records are written as the first release kept them, and indexed as an upgrade does it."""
    with Service(scratch / "data", "--workers", "0", log=subprocess.DEVNULL) as service:
        redis, chance = service.store.redis, random.Random(0)
        for start in range(1, JOBS, 1000):
            jobs = [_stored(number, chance) for number in range(start, start + 1000)]
            redis.mset({keys.job(job.id): job.model_dump_json() for job in jobs})
            redis.zadd(keys.HISTORY, {job.id: job.number for job in jobs})
        redis.delete(keys.LAYOUT)
        began = time.perf_counter()
        upgrade(redis)
        table(f"With {JOBS:,} jobs", "Time")
        row("Indexing them, once, at an upgrade", f"{time.perf_counter() - began:.0f} s")
        assert [job["label"] for job in service.get("/api/v1/jobs?query=needle").json()["jobs"]] == ["needle"]
        for title, path in CASES.items():
            times = []
            for _ in range(CALLS * repeats):
                began = time.perf_counter()
                service.get(path).raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            row(title, f"{statistics.median(times):.0f} ms; at most {max(times):.0f} ms")
