"""A worker's handle on its child process, the only one that opens a model. A crash there costs one job."""

import json
import os
import signal
import socket
import subprocess
from multiprocessing.connection import Connection
from typing import Any

from workers import processes
from workers.settings import PREFIX


class ChildDied(Exception):
    pass


class Child:
    """Stays warm between jobs, and is replaced when it has died. Messages are JSON, since it parses users' files."""

    def __init__(self) -> None:
        self._process, self._line = self._start()

    @staticmethod
    def _start() -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = processes.start(
                processes.python_module("workers.child_main", str(theirs.fileno())),
                when_orphaned=signal.SIGKILL,
                environment={key: value for key, value in os.environ.items() if not key.upper().startswith(PREFIX)},
                pass_fds=[theirs.fileno()],
            )
        return process, Connection(ours.detach())

    def send(self, message: dict[str, Any]) -> None:
        if self._process.poll() is not None:
            self.replace()
        try:
            self._line.send_bytes(json.dumps(message).encode())
        except OSError:
            raise self._death() from None

    def receive(self, seconds: float) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._line.recv_bytes())) if self._line.poll(seconds) else None
        except (EOFError, OSError):
            raise self._death() from None

    def _death(self) -> ChildDied:
        cause = processes.how_it_ended(self._process.wait())
        self.replace()
        return ChildDied(cause)

    def replace(self) -> None:
        self.stop()
        self._process, self._line = self._start()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._line.close()
