"""A worker's handle on its child process, the only one that opens a model. A crash there costs one job."""

import contextlib
import json
import os
import signal
import socket
import tempfile
from multiprocessing.connection import Connection
from typing import Any

from nodewise.workers import processes
from nodewise.workers.settings import without_settings


class ChildDied(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(processes.how_it_ended(status))
        self.status = status


class Child:
    """Stays warm between jobs, and is replaced when it has died. Messages are JSON, since it parses users' files."""

    def __init__(self) -> None:
        self._line: Connection | None = None
        self._warm_up()

    def _start(self) -> Connection:
        # A killed process cannot remove its temporary files, so they go where we can.
        self._scratch = tempfile.TemporaryDirectory(prefix="nodewise-", ignore_cleanup_errors=True)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = processes.start(
                processes.python_module("nodewise.workers.child_main", str(theirs.fileno())),
                when_orphaned=signal.SIGKILL,
                environment=without_settings(os.environ) | {"TMPDIR": self._scratch.name},
                pass_fds=[theirs.fileno()],
            )
        return Connection(ours.detach())

    def _warm_up(self) -> None:
        with contextlib.suppress(OSError):  # The next job tries again, and ends with the cause.
            self._line = self._start()

    def send(self, message: dict[str, Any]) -> None:
        if self._line is None or self._process.poll() is not None:
            self.stop()
            self._line = self._start()
        try:
            self._line.send_bytes(json.dumps(message).encode())
        except OSError:
            raise self._death() from None

    def receive(self, seconds: float) -> dict[str, Any] | None:
        assert self._line is not None
        try:
            return dict(json.loads(self._line.recv_bytes())) if self._line.poll(seconds) else None
        except (EOFError, OSError):
            raise self._death() from None

    def memory_bytes(self) -> int:
        return processes.memory_bytes(self._process.pid)

    def _death(self) -> ChildDied:
        status = self._process.wait()
        self.replace()
        return ChildDied(status)

    def replace(self) -> None:
        self.stop()
        self._warm_up()

    def stop(self) -> None:
        if self._line is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a dead group.
            os.killpg(self._process.pid, signal.SIGKILL)  # Its group: it may have started processes of its own.
        self._process.wait()
        self._line.close()
        self._line = None
        self._scratch.cleanup()
