"""`nodewise serve`: starts Redis, the workers and the front end, restarts any that dies, and stops them in order."""

import contextlib
import ipaddress
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

import redis

from nodewise.engine.errors import InputError
from nodewise.service.redis_server import Reserve, own_redis
from nodewise.workers import processes
from nodewise.workers.files import FileStore
from nodewise.workers.settings import Settings
from nodewise.workers.store.connection import connect, hazards
from nodewise.workers.store.upgrade import upgrade

log = logging.getLogger("nodewise")

REDIS_START_SECONDS = 10
STOP_SECONDS = 8  # For a process to end by itself, once it has no job.
WATCH_SECONDS = 1.0


class Part:
    """One process of the service."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], *fds: int) -> None:
        self.name, self._command, self._environment, self._fds = name, command, environment, fds
        self.process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        return processes.start(
            self._command, when_orphaned=signal.SIGTERM, environment=self._environment, pass_fds=self._fds
        )

    def revive(self) -> None:
        if (status := self.process.poll()) is not None:
            log.warning("%s %s; starting it again", self.name, processes.how_it_ended(status))
            try:
                self.process = self._start()
            except OSError as error:
                log.warning("Cannot start %s just now: %s", self.name, error.strerror)


def _stop(parts: Sequence[Part], drain_seconds: float = 0) -> None:
    for part in parts:
        part.process.terminate()
    deadline = time.monotonic() + drain_seconds + STOP_SECONDS
    for part in parts:
        with contextlib.suppress(subprocess.TimeoutExpired):
            part.process.wait(max(deadline - time.monotonic(), 0))
        part.process.kill()
        part.process.wait()


def visible_gpus() -> list[str]:
    """Asks the driver's tool, so that this process never starts CUDA."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def _listen(host: str, port: int, settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError("no_token", f"Listening on {host} lets other machines in. Set NODEWISE_TOKEN first.")
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError("cannot_listen", f"Cannot listen on {host} port {port}: {cause}.") from error


def wait_for_redis(url: str, whose: str, server: Part | None = None) -> None:
    deadline = time.monotonic() + REDIS_START_SECONDS
    while True:
        try:
            with connect(url) as client:
                client.ping()
            return
        except redis.BusyLoadingError:
            deadline = time.monotonic() + REDIS_START_SECONDS
        except (ValueError, TypeError, AttributeError):  # An unknown option, too. The text may quote the password.
            raise InputError("no_redis", f"Cannot reach {whose}: that is no valid URL.") from None
        except redis.RedisError as error:
            if time.monotonic() > deadline or (server and server.process.poll() is not None):
                raise InputError("no_redis", f"Cannot reach {whose}: {error}") from error
        time.sleep(0.05)


def prepare_redis(url: str, whose: str = "the Redis at NODEWISE_REDIS_URL", server: Part | None = None) -> None:
    wait_for_redis(url, whose, server)
    try:
        with connect(url) as client:
            for hazard in hazards(client):
                log.warning("Warning: %s %s", whose, hazard)
            upgrade(client)
    except redis.RedisError as error:
        raise InputError("no_redis", f"Cannot write to {whose}: {error}") from error


def _start_workers(count: int | None, environment: dict[str, str]) -> list[Part]:
    gpus, pool = visible_gpus(), []
    for index in range(max(len(gpus), 1) if count is None else count):
        own_gpu = {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}
        command = processes.python_module("nodewise.workers.main", secrets.token_hex(8))
        pool.append(Part(f"worker {index + 1}", command, environment | own_gpu))
    return pool


def serve(settings: Settings, host: str, port: int, workers: int | None) -> None:
    processes.start_logging()
    os.umask(0o077)  # Redis's files hold reports and webhook URLs.
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port, settings))
        FileStore(settings.data)
        storage: list[Part] = []
        reserve = Reserve(settings.data)
        if (url := settings.redis_url) is not None:
            prepare_redis(url)
        else:
            own = stack.enter_context(own_redis(settings.data))
            stack.callback(reserve.give_up)
            reserve.adjust()
            storage.append(Part("Redis", own.command, processes.without_settings(os.environ), own.lock))
            stack.callback(_stop, storage)
            prepare_redis(url := own.url, f"the Redis just started (see {settings.data}/redis/log)", storage[0])
        environment = {**os.environ, "NODEWISE_REDIS_URL": url, "NODEWISE_DATA": str(settings.data.resolve())}
        environment.pop("NODEWISE_SERVER_URL", None)  # These workers share the front end's folder.
        command = processes.python_module("nodewise.service.app", str(listener.fileno()))
        stack.callback(_stop, [front_end := Part("the front end", command, environment, listener.fileno())])
        # The workers stop first, so that a client that waits for a running job still gets its report.
        stack.callback(_stop, pool := _start_workers(workers, environment), settings.drain_seconds)
        shown = f"[{host}]" if ":" in host else host
        print(
            f"nodewise is at http://{shown}:{listener.getsockname()[1]}/ and keeps its data in {settings.data}",
            flush=True,
        )
        if storage:
            print(f"For more workers on this machine: NODEWISE_REDIS_URL={url}", flush=True)
        while not stopping.wait(WATCH_SECONDS):
            if storage:
                reserve.adjust()
            for part in (*storage, front_end, *pool):
                part.revive()
