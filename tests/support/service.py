"""A real service and a real webhook receiver, both on loopback."""

import compileall
import contextlib
import functools
import http.server
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from nodewise.service.redis_server import own_redis
from nodewise.service.supervisor import wait_for_redis
from nodewise.workers.store import JobStore
from tests.support.models import ROOT, TINY, TINY_INPUTS, parse, write_case

NODEWISE = [sys.executable, "-c", "from nodewise.service.cli import main; main()"]
SECRET = "whsec_" + "dGVzdHMgb2Ygbm9kZXdpc2Ugb25seSEh"
PATIENCE_SECONDS = 90
# Its steps are slow enough for it to run for many minutes before it reaches the limit on iterations.
ENDLESS = """(float[n] x, int64 count) => (float[n] y) {
    y = Loop (count, "", x) <body = step (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity (go)  b = Sin (a)
    }>
}"""


def compile_as_installed():
    """pip compiles what it installs. Under PYTHONDONTWRITEBYTECODE a checkout is compiled anew by each process."""
    for package in ("engine", "service", "workers"):
        compileall.compile_dir(ROOT / package, quiet=1)


@pytest.fixture(scope="session", autouse=True)
def compiled():
    compile_as_installed()


def eventually(probe):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def need_program(*names):
    """Without the program a developer's run skips the test, and CI, which installs it, fails."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")


def descendants(pid):
    """The command line of each process below this one, by process id."""
    rows = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True).splitlines()
    table = [(int(child), int(parent), command) for child, parent, command in (row.split(None, 2) for row in rows)]
    found, parents = {}, {pid}
    while below := {child: command for child, parent, command in table if parent in parents}:
        found |= below
        parents = set(below)
    return found


def alive(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(map(str, pids))], capture_output=True, text=True)
    # A zombie that still has threads ("l") has not yet closed its sockets.
    return [state for state in states.stdout.split() if not state.startswith("Z") or "l" in state]


def signed(body, message_id, secret=SECRET, when=None):
    """The headers of a message to the hook."""
    when = when or datetime.now(UTC)
    signature = Webhook(secret).sign(message_id, when, body)
    return {"webhook-id": message_id, "webhook-timestamp": str(int(when.timestamp())), "webhook-signature": signature}


@contextlib.contextmanager
def redis_of(data):
    """The URL of a Redis on this data folder, with no service around it."""
    with own_redis(data) as own, subprocess.Popen(own.command) as server:
        try:
            wait_for_redis(own.url, "the test's Redis")
            yield own.url
        finally:
            server.terminate()


def stored_job(data, job_id):
    with redis_of(data) as url:
        return JobStore(url, lease_seconds=1).get(job_id)


class Service:
    def __init__(self, data, *arguments, command=NODEWISE, cwd=None, log=None, **settings):
        self.data = data
        self.environment = os.environ | {f"NODEWISE_{name.upper()}": str(value) for name, value in settings.items()}
        serve = [*command, "serve", "--port", "0", "--data", str(data), *arguments]
        self.process = subprocess.Popen(
            serve, env=self.environment, cwd=cwd, stdout=subprocess.PIPE, stderr=log, text=True
        )
        self.url = re.search(r"http://[^/]+", self.process.stdout.readline())[0]
        self.redis_url = settings.get("redis_url") or self.process.stdout.readline().strip().partition("URL=")[2]
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers["Connection"] = "close"  # A kept connection may lead to a front end that was killed.
        if "token" in settings:
            self.http.headers["Authorization"] = f"Bearer {settings['token']}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)
        self.process.stdout.close()
        self.http.close()

    def request(self, method, path, **options):
        return self.http.request(
            method, path if "://" in path else self.url + path, timeout=2 * PATIENCE_SECONDS, **options
        )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def submit(self, model=TINY, inputs=(TINY_INPUTS,), wait=PATIENCE_SECONDS, headers=None, **fields):
        parts = [("model", model), *(("inputs", path) for path in inputs), *fields.items()]
        files = [(key, (v.name, v.read_bytes()) if isinstance(v, Path) else (None, v)) for key, v in parts]
        return self.request("POST", "/api/v1/jobs", params={"wait": wait}, files=files, headers=headers)

    def start(self, **fields):
        """The id of a new job, once it is running."""
        job_id = self.submit(**fields, wait=0).json()["id"]
        eventually(lambda: self.job(job_id)["state"] == "running")
        return job_id

    def hook(self, message_id, **message):
        body = json.dumps(message)
        headers = signed(body, message_id) | {"Authorization": None}
        return self.request("POST", "/api/v1/hooks/ci", data=body, headers=headers)

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {" ".join((s.name, *s.labels.values())): s.value for family in families for s in family.samples}

    @functools.cached_property
    def store(self):
        return JobStore(self.redis_url, lease_seconds=1)

    def record(self, job_id):
        return self.store.get(job_id)

    @contextlib.contextmanager
    def worker(self, script=NODEWISE[-1], **variables):
        """One more worker, by default on the service's folder."""
        environment = self.environment | {"NODEWISE_REDIS_URL": self.redis_url, "NODEWISE_DATA": str(self.data)}
        with subprocess.Popen([sys.executable, "-c", script, "worker"], env=environment | variables) as process:
            try:
                yield process
            finally:
                process.terminate()

    def job(self, job_id, wait=0):
        return self.get(f"/api/v1/jobs/{job_id}", params={"wait": wait}).json()

    def pids(self, word):
        return [pid for pid, command in descendants(self.process.pid).items() if word in command]


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("data"), webhook_secret=SECRET, outbound_hosts="127.0.0.1") as running:
        yield running


@pytest.fixture(scope="session")
def idle(tmp_path_factory):
    """A guarded service whose jobs never start."""
    settings = {"token": "secret", "max_upload_bytes": 1 << 20, "client_timeout_seconds": 1}
    with Service(tmp_path_factory.mktemp("idle"), "--workers", "0", **settings) as running:
        yield running


@pytest.fixture
def endless(tmp_path):
    model, inputs = write_case(tmp_path, parse(ENDLESS), x=np.ones(2**18, "float32"), count=np.array(2**62))
    return {"model": model, "inputs": [inputs]}


class Receiver(http.server.ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 204. Serves `files`, where a text is a redirect."""

    request_queue_size = 128

    def __init__(self, tls=None, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook"
        self.statuses, self.headers, self.received = [], {}, queue.Queue()
        self.files, self.fetched = {}, []

    def offer(self, path, content):
        self.files[path] = content.read_bytes() if isinstance(content, Path) else content
        return self.url.removesuffix("/hook") + path

    def next(self):
        return self.received.get(timeout=PATIENCE_SECONDS)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.put((body, dict(self.headers)))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        for name, value in {"Location": self.server.url, **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.server.fetched.append(self.path)
        content = self.server.files.get(self.path)
        self.send_response({bytes: 200, str: 302}.get(type(content), 404))
        if isinstance(content, str):
            self.send_header("Location", content)
        self.end_headers()
        if isinstance(content, bytes):
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def receiving(tls=None):
    return serving(Receiver(tls))


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server
