"""A long queue on a real service on loopback, beside slow clients and receivers, while its processes are killed.

Usage: python -m tests.soak [--jobs 10000] [--kills 200] [--clients 8] [--workers 2] [--seed 0] [--minutes 60]
"""

import argparse
import collections
import contextlib
import hashlib
import json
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
from pathlib import Path

import numpy as np
import psutil
import redis
import requests
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.models import parse, write_case
from tests.support.network import head, sent, slow_server
from tests.support.service import SECRET, Handler, Receiver, Service, compile_as_installed, receiving, serving

PARTS = {
    "child": "nodewise.workers.child_main",
    "worker": "nodewise.workers.main",
    "front end": "nodewise.service.app",
    "Redis": "-server",
}
ONE_NODE = "(float[1] x) => (float[1] y) { y = Neg (x) }"  # The service is on trial, and not the engine.
AGAIN = (429, 503)
SLOW_CLIENTS = 50  # Of each kind.
TO_DRIPPING, TO_SILENT = 100, 400  # One job in so many.


class DripsAtFirst(Handler):
    """Drags its answer to each message out for ever the first time, and takes it the second."""

    def do_POST(self):
        if (message := self.headers["webhook-id"]) in self.server.seen:
            return super().do_POST()
        self.server.seen.add(message)
        with contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
            while True:
                time.sleep(1)
                self.wfile.write(b"x")


class Soak:
    def __init__(self, folder, arguments, stack):
        self.folder, self.arguments, self.chance = folder, arguments, random.Random(arguments.seed)
        self.log = stack.enter_context((folder / "log").open("w"))
        self.case = write_case(folder, parse(ONE_NODE), x=np.ones(1, "float32"))
        self.prompt, self.silent = stack.enter_context(receiving()), stack.enter_context(slow_server())
        self.dripping = stack.enter_context(serving(Receiver(handler=DripsAtFirst)))
        self.dripping.seen = set()
        self.deadline = time.monotonic() + 60 * arguments.minutes
        self.ids, self.kills, self.announced = [], collections.Counter(), collections.defaultdict(list)
        self.page_seconds, self.page_failures = [], 0

    def until(self, probe, pause=0.2):
        while time.monotonic() < self.deadline:
            with contextlib.suppress(requests.RequestException, redis.RedisError):
                if result := probe():
                    return result
            time.sleep(pause)
        raise TimeoutError("The soak reached its time limit.")

    @contextlib.contextmanager
    def phase(self, workers, kills, progress):
        """A service with its slow clients and its kills, until the block ends and `progress` has reached 1."""
        settings = {"webhook_secret": SECRET, "outbound_hosts": "127.0.0.1", "max_queued_jobs": self.arguments.jobs}
        with (
            Service(self.folder / "data", "--workers", str(workers), log=self.log, **settings) as self.service,
            ThreadPoolExecutor(3) as background,
        ):
            self.service.get("/healthz")
            self.over = threading.Event()
            chores = [background.submit(self.browse), background.submit(self.stall)]
            killing = background.submit(self.kill, kills, progress)
            try:
                yield
                killing.result()
            except BaseException:
                self.deadline = 0
                raise
            finally:
                self.over.set()
            for chore in chores:
                chore.result()

    def submit(self, number):
        """As a careful client does: repeat the request under one key."""
        receiver = self.silent if number % TO_SILENT == 1 else self.prompt if number % TO_DRIPPING else self.dripping

        def attempt():
            headers = {"Idempotency-Key": str(number)}
            answer = self.service.submit(self.case[0], self.case[1:], 0, headers, webhook_url=receiver.url)
            return answer.status_code not in AGAIN and answer.json()["id"]

        self.ids.append(self.until(attempt))

    def browse(self):
        while not self.over.wait(1):
            start, answered = time.monotonic(), False
            with contextlib.suppress(requests.RequestException):
                answered = self.service.get("/").ok
            if answered:
                self.page_seconds.append(time.monotonic() - start)
            self.page_failures += not answered

    def stall(self):
        """Each round's clients stay for a while, and then leave without a word."""
        while not self.over.is_set():
            job = f"/api/v1/jobs/{self.ids[-1] if self.ids else 'none'}"
            upload = head("PUT", f"/api/v1/files/{hashlib.sha256().hexdigest()}", content_length=99) + "x"
            with contextlib.ExitStack() as stack:
                for text in (upload, head("GET", f"{job}?wait=3600"), head("GET", f"{job}/events"), "GET /"):
                    for _ in range(SLOW_CLIENTS):
                        with contextlib.suppress(OSError):
                            stack.enter_context(sent(self.service.url, text))
                self.over.wait(20)

    def kill(self, count, progress):
        """The kills are spread over the work, and hit only processes below the service that this soak started."""
        for number in range(count):
            due = (number + self.chance.random()) / (count + 1)
            self.until(lambda: progress() >= due)  # noqa: B023
            time.sleep(self.chance.uniform(0, 0.3))
            self.kills[self.until(self._kill_one)] += 1

    def _kill_one(self):
        part = self.chance.choice(list(PARTS))
        with contextlib.suppress(psutil.Error):
            below = psutil.Process(self.service.process.pid).children(recursive=True)
            if found := [process for process in below if PARTS[part] in " ".join(process.cmdline())]:
                self.chance.choice(found).send_signal(signal.SIGKILL)
                return part
        return None

    def ended(self):
        census = self.service.store.census()
        return 1 - (census.queued + census.running) / self.arguments.jobs

    def read_webhooks(self):
        for receiver in (self.prompt, self.dripping):
            while not receiver.received.empty():
                body, headers = receiver.next()
                with contextlib.suppress(WebhookVerificationError):  # Its sender was killed half-way.
                    job = Webhook(SECRET).verify(body, headers)["data"]
                    self.announced[job["id"]].append(json.dumps([job["state"], job["verdict"], job["ended_at"]]))

    def settled(self):
        self.read_webhooks()  # A signature holds for five minutes.
        never_taken = len(range(1, self.arguments.jobs, TO_SILENT))
        return self.ended() == 1 and self.service.store.census().webhooks <= never_taken

    def run(self):
        jobs, kills, start = self.arguments.jobs, self.arguments.kills, time.monotonic()
        with self.phase(0, kills // 5, lambda: len(self.ids) / jobs):
            with ThreadPoolExecutor(self.arguments.clients) as clients:
                list(clients.map(self.submit, range(jobs)))
            queued = self.until(lambda: self.service.store.census().queued)
        print(f"{queued} jobs are queued after {time.monotonic() - start:.0f} s", flush=True)
        with self.phase(self.arguments.workers, kills - kills // 5, self.ended):
            self.until(self.settled, pause=1)
            records, totals = self.until(lambda: (list(self.service.store.newest_first()), self.service.store.census()))
        self.read_webhooks()
        faults = list(self.faults(records, totals.totals))
        print(*self.figures(records, time.monotonic() - start), *faults[:20], sep="\n", flush=True)
        return not faults

    def faults(self, jobs, totals):
        ended = sum(totals[outcome] for outcome in ("pass", "fail", "incomplete", "error", "cancelled"))
        if not (sorted(self.ids) == sorted(job.id for job in jobs) and self.arguments.jobs == len(jobs) == ended):
            yield f"{len(self.ids)} requests made {len(jobs)} jobs, which ended {ended:g} times"
        for job in jobs:
            view = job.view().model_dump(mode="json")
            if job.order.webhook_url == self.silent.url:
                if not job.deliver_at:
                    yield f"job {job.id}: its webhook was given up"
            elif set(self.announced[job.id]) != {json.dumps([job.state, job.verdict, view["ended_at"]])}:
                yield f"job {job.id} was announced as {self.announced[job.id]}"
            if job.verdict != "pass" and not (self.kills and job.error_code in ("process_died", "worker_lost")):
                yield f"job {job.id} ended as {job.verdict or job.error}"
        if self.page_failures and not self.kills:
            yield f"{self.page_failures} pages did not answer"
        if left := list((self.folder / "tmp").iterdir()):
            yield f"temporary files were left: {left}"

    def figures(self, jobs, seconds):
        ends = collections.Counter(job.verdict or job.error_code for job in jobs)
        yield f"{len(jobs)} jobs in {seconds:.0f} s: {dict(ends)}; kills: {dict(self.kills)}"
        yield f"{sum(job.attempt > 1 for job in jobs)} jobs ran again"
        yield f"Webhooks: {sum(map(len, self.announced.values()))} for {len(self.announced)} jobs"
        prompt = [job for job in jobs if job.order.webhook_url == self.prompt.url and job.delivery.log]
        for title, times in {
            "From a job's end to its webhook": [(j.delivery.log[-1].time - j.ended_at).total_seconds() for j in prompt],
            f"Pages, of which {self.page_failures} did not answer": self.page_seconds,
        }.items():
            yield f"{title}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"jobs": 10_000, "kills": 200, "clients": 8, "workers": 2, "seed": 0, "minutes": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="nodewise-soak-"))
    print(f"If this fails, the log and the data stay in {folder}", flush=True)
    compile_as_installed()
    (folder / "tmp").mkdir()
    os.environ["TMPDIR"] = str(folder / "tmp")
    with contextlib.ExitStack() as stack:
        if not Soak(folder, arguments, stack).run():
            sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
