"""Many jobs from many clients on a real service on loopback, while its processes are killed at random.

Usage: python -m tests.soak [--jobs 200] [--clients 20] [--workers 2] [--kills 20] [--seed 0] [--minutes 10]
"""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import redis
import requests
from standardwebhooks import Webhook, WebhookVerificationError

from nodewise.workers.store import JobStore
from tests.support.service import SECRET, Service, descendants, receiving

PARTS = {
    "child": "nodewise.workers.child_main",
    "worker": "nodewise.workers.main",
    "front end": "nodewise.service.app",
    "Redis": "-server",
}
AGAIN = (429, 503)


class Soak:
    def __init__(self, service, receiver, workers, minutes):
        self.service, self.receiver, self.store = service, receiver, JobStore(service.redis_url, lease_seconds=1)
        self.workers, self.deadline, self.over = workers, time.monotonic() + 60 * minutes, threading.Event()
        self.kills, self.page_seconds, self.page_failures = collections.Counter(), [], 0
        self.orphaned_at = {}  # By job: when its worker was last killed.
        self.announced = collections.defaultdict(list)

    def until(self, probe):
        while time.monotonic() < self.deadline:
            with contextlib.suppress(requests.RequestException):
                if result := probe():
                    return result
            time.sleep(0.2)
        raise TimeoutError("The soak reached its time limit.")

    def run_job(self, number):
        """As a careful client does: repeat the request under one key, and then wait for the end."""

        def submit():
            headers = {"Idempotency-Key": str(number)}
            answer = self.service.submit(wait=0, headers=headers, webhook_url=self.receiver.url)
            return answer.status_code not in AGAIN and answer.json()["id"]

        job_id = self.until(submit)
        self.until(lambda: self.service.job(job_id, wait=10).get("ended_at"))
        return job_id

    def browse(self):
        while not self.over.wait(0.25):
            start, answered = time.monotonic(), False
            with contextlib.suppress(requests.RequestException):
                answered = self.service.get("/").ok
            if answered:
                self.page_seconds.append(time.monotonic() - start)
            self.page_failures += not answered

    def kill(self, count, chance):
        while self.kills.total() < count and not self.over.wait(chance.uniform(0.5, 3)):
            part = chance.choice(list(PARTS))
            if pids := self.service.pids(PARTS[part]):
                pid = chance.choice(pids)
                command = descendants(self.service.process.pid).get(pid, "")
                with contextlib.suppress(ProcessLookupError, redis.RedisError):
                    os.kill(pid, signal.SIGKILL)
                    self.kills[part] += 1
                    now, running = datetime.now(UTC), self.store.history(self.workers, verdict="running")
                    self.orphaned_at |= {job.id: now for job in running if job.worker in command}

    def all_announced(self, ids):
        while not self.receiver.received.empty():
            with contextlib.suppress(WebhookVerificationError):  # Its sender was killed half-way.
                job = Webhook(SECRET).verify(*self.receiver.next())["data"]
                self.announced[job["id"]].append((job["state"], job["ended_at"]))
        return set(ids) <= set(self.announced)

    def faults(self, ids):
        jobs = list(self.store.newest_first())
        ended = sum(value for name, value in self.service.metrics().items() if "jobs_ended" in name)
        if not len(ids) == len(set(ids)) == len(jobs) == ended:
            yield f"{len(ids)} requests made {len(jobs)} jobs, which ended {ended:g} times"
        for job in jobs:
            if len(set(self.announced[job.id])) != 1:
                yield f"job {job.id} was announced as {self.announced[job.id]}"
            if job.verdict != "pass" and not (self.kills and job.error_code in ("process_died", "worker_lost")):
                yield f"job {job.id} ended as {job.verdict or job.error}"
        if self.page_failures and not self.kills:
            yield f"{self.page_failures} pages did not answer"

    def figures(self, seconds):
        jobs = list(self.store.newest_first())
        ends = collections.Counter(job.verdict or job.error_code for job in jobs)
        yield f"{len(jobs)} jobs in {seconds:.0f} s: {dict(ends)}; kills: {dict(self.kills)}"
        if waits := [job.started_at - self.orphaned_at[job.id] for job in jobs if job.id in self.orphaned_at]:
            yield f"{len(waits)} jobs lost their worker, and ran again within {max(waits).total_seconds():.1f} s"
        yield f"Webhooks: {sum(map(len, self.announced.values()))} for {len(self.announced)} jobs"
        median, slowest = statistics.median(self.page_seconds), max(self.page_seconds)
        yield f"Pages: median {median:.2f} s, slowest {slowest:.2f} s; {self.page_failures} did not answer"


def soak_once(folder, arguments, kills):
    settings = {"webhook_secret": SECRET, "outbound_hosts": "127.0.0.1"}
    with (
        (folder / "log").open("w") as log,
        receiving() as receiver,
        Service(folder / "data", "--workers", str(arguments.workers), log=log, **settings) as service,
        ThreadPoolExecutor(2) as background,
        ThreadPoolExecutor(arguments.clients) as clients,
    ):
        soak = Soak(service, receiver, arguments.workers, arguments.minutes)
        service.get("/healthz")
        start = time.monotonic()
        chores = [background.submit(soak.browse), background.submit(soak.kill, kills, random.Random(arguments.seed))]
        try:
            ids = list(clients.map(soak.run_job, range(arguments.jobs)))
        finally:
            soak.over.set()
        seconds = time.monotonic() - start
        for chore in chores:
            chore.result()
        soak.until(lambda: service.get("/healthz").ok and soak.all_announced(ids))
        faults = list(soak.faults(ids))
        print(*soak.figures(seconds), *faults, sep="\n", flush=True)
        return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"jobs": 200, "clients": 20, "workers": 2, "kills": 20, "seed": 0, "minutes": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    for kills in sorted({0, arguments.kills}):
        folder = Path(tempfile.mkdtemp(prefix="nodewise-soak-"))
        print(f"With up to {kills} kills. If this fails, the log and the data stay in {folder}", flush=True)
        if not soak_once(folder, arguments, kills):
            sys.exit(1)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
