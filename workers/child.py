"""The handle on the child process, the only one that opens a model. A crash there costs one check.

The command starts its child before it imports anything else, so this module imports little.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any, Self

from nodewise.workers import processes

MAIN, SUPERVISED = "nodewise.workers.child_main", "supervised"


class ChildDied(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(processes.how_it_ended(status))
        self.status = status


class Child:
    """Starts when it is first needed, and then takes one task after another.

    Its answers are JSON and never pickles, since it parses users' files. A worker's child is `supervised`: it leaves
    SIGTERM to the worker. One that is `embedded` in a user's program holds none of that program's files or sockets.
    Both are replaced if they die between tasks.
    """

    def __init__(self, *, supervised: bool = False, embedded: bool = False) -> None:
        self.supervised, self._embedded = supervised, embedded
        self._running: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def warm_up(self, needed_soon: int = 0, *, fork: bool = False) -> None:
        """Let the engine's imports run beside the caller's own work. `needed_soon` is in bytes of memory.

        A `fork` spares a second start of Python, a tenth of a small check. It is only for a process that has no threads
        and has not imported the engine.
        """
        with contextlib.suppress(OSError):  # The next task tries again, and ends with the cause.
            self._start(needed_soon, fork)

    def _start(self, needed_soon: int = 0, fork: bool = False) -> None:
        if self._running:
            return
        with contextlib.ExitStack() as stack:
            # A killed process cannot remove its temporary files, so they go where we can.
            scratch = tempfile.mkdtemp(prefix="nodewise-")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            environment = processes.without_settings(os.environ) | {"TMPDIR": scratch}
            ours, theirs = Pipe()
            self._line = stack.enter_context(ours)
            with theirs:
                arguments = str(theirs.fileno()), str(needed_soon)
                self._process = (
                    processes.Fork(MAIN, arguments, environment, close_fd=ours.fileno())
                    if fork and sys.platform == "linux"
                    else self._spawn(arguments, environment, theirs.fileno())
                )
                stack.callback(self._kill)
            self._running = stack.pop_all()

    def _spawn(self, arguments: Sequence[str], environment: dict[str, str], handle: int) -> "subprocess.Popen[bytes]":
        command = processes.python_module(MAIN, *arguments)
        if self.supervised:
            return processes.start(
                [*command, SUPERVISED], when_orphaned=signal.SIGKILL, environment=environment, pass_fds=[handle]
            )
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
        elif self._embedded:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[handle], start_new_session=True
            )
        else:
            os.set_inheritable(handle, True)
        # It keeps the descriptors that the shell gave us, since the user may name a file as /dev/stdin or /dev/fd/3.
        return subprocess.Popen(command, env=environment, close_fds=False, start_new_session=True)

    def send(self, task: object) -> None:
        if (self.supervised or self._embedded) and self._running and self._process.poll() is not None:
            self.stop()
        self._start()
        with contextlib.suppress(OSError):  # It has ended already, and `receive` will say how.
            self._line.send(task)

    def receive(self, seconds: float) -> dict[str, Any] | None:
        with contextlib.suppress(EOFError, OSError):
            ended = self._process.poll() is not None  # A process that it started may still hold the line open.
            if self._line.poll(seconds):
                return dict(json.loads(self._line.recv_bytes()))
            if not ended:
                return None
        raise ChildDied(self._process.wait())

    def memory_bytes(self) -> int:
        return processes.memory_bytes(self._process.pid) if self._running else 0

    def _kill(self) -> None:
        self._process.kill()  # A fork may not lead its group yet.
        processes.kill_group(self._process.pid)
        self._process.wait()

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def disown(self) -> None:
        """In a fork of its parent, which must neither use it nor keep it alive."""
        if self._running:
            self._running = None
            self._line.close()
