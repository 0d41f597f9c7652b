"""The near side of a host: one process, which starts again after a crash has brought it down."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from typing import IO, Any

from nodewise.engine.errors import Died, InputError, Unsupported
from nodewise.engine.runtimes.hosted.host import receive, send
from nodewise.engine.runtimes.hosted.launch import About, about_from, host_command
from nodewise.engine.runtimes.protocol import Crash

Opening = tuple[str, dict[str, Any]]  # A model's file, and the settings for its session.


def _end(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError), log, process:
        pass


class Host:
    """It lives as long as this object does. Threads take turns."""

    about: About

    def __init__(self, runtime: str, python: str | None = None) -> None:
        self.runtime, self.python = runtime, python
        self._turn, self._closed = threading.Lock(), deque[int]()
        self._start()

    def __reduce__(self) -> tuple[object, ...]:
        return Host, (self.runtime, self.python)

    def _start(self) -> None:
        self._open: set[int] = set()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - It is closed with the process.
        command, pipe = host_command(self.runtime, self.python), subprocess.PIPE
        try:
            self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            raise InputError("no_runtime", f"Cannot start {command[0]}: {error.strerror}.") from error
        self._stop = weakref.finalize(self, _end, self._process, self._log)
        assert self._process.stdout is not None
        self.about = about_from(self._process.stdout.readline(), self._logged(), self.runtime, self.python)

    def _logged(self) -> str:
        """What it has printed since this was last asked."""
        self._log.seek(0, os.SEEK_SET)
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        return text

    def close(self, session: int) -> None:
        """The garbage collector calls this, perhaps in the middle of a request. So it goes with the next one."""
        self._closed.append(session)

    def call(self, session: int, opening: Opening, method: str, *arguments: object) -> tuple[Any, str]:
        """The result, and what was printed meanwhile. A session that went down with the process is opened again."""
        with self._turn:
            if not self._stop.alive:
                self._start()
            if method == "open" or session not in self._open:
                result = self._exchange(session, "open", opening)
                self._open.add(session)
            return result if method == "open" else self._exchange(session, method, arguments)

    def _exchange(self, session: int, method: str, arguments: tuple[object, ...]) -> tuple[Any, str]:
        closed = [self._closed.popleft() for _ in range(len(self._closed))]
        self._open.difference_update(closed)
        try:
            send(self._process.stdin, [closed, session, method, list(arguments)])
            answer = receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise self._death() from None
        except BaseException:  # Half a message may be left in the pipe.
            self._stop()
            raise
        log = self._logged()
        match answer.get("kind"):
            case None:
                return answer["result"], log
            case "MemoryError":
                raise MemoryError(answer["error"])
            case "NotImplementedError":  # A driver's word for what is no fault of the model.
                raise Unsupported(answer["error"])
            case "ImportError":  # And for a provider that does not load.
                raise InputError("no_provider", answer["error"])
        raise Crash(answer["error"], log=log)

    def _death(self) -> Exception:
        status = self._process.wait()
        self._stop()
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if how.endswith(("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")):  # No faulty operator raises these.
            return Died(f"The process that ran {self.runtime} {how}. The machine may have run out of memory.")
        return Crash(f"nothing, for its process {how}.")
