"""Starting processes that do not outlive the one that started them, and watching them."""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

PR_SET_PDEATHSIG = 1
MAC_FILES = 10240  # macOS refuses more, whatever it gives as the hard limit.
SETTINGS_PREFIX = "NODEWISE_"


def without_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that is to know none of the service's secrets."""
    return {key: value for key, value in environment.items() if not key.upper().startswith(SETTINGS_PREFIX)}


def python_module(name: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path, where a user's own numpy.py would replace the real one.
    return [sys.executable, "-P", "-m", name, *arguments]


def start(
    command: Sequence[str],
    *,
    when_orphaned: signal.Signals,
    environment: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Call this from the main thread: Linux sends `when_orphaned` when the starting thread ends.

    The process gets a session of its own, so that Ctrl-C reaches only its parent, which then stops things in order.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,
        preexec_fn=(lambda: prctl(PR_SET_PDEATHSIG, int(when_orphaned))) if prctl else None,
    )


class Fork:
    """Runs a module's `main` in a copy of this process, in a session of its own. Its methods are those of Popen."""

    def __init__(self, module: str, arguments: Sequence[str], environment: Mapping[str, str], close_fd: int) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid:
            return
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()
            os.close(close_fd)
            os.environ.clear()
            os.environ.update(environment)
            tempfile.tempdir = None  # It is looked up again, in the new environment.
            importlib.import_module(module).main(*arguments)
        finally:
            os._exit(1)  # The parent's clean-up is not to run here.

    def poll(self, *, block: bool = False) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, 0 if block else os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self) -> int:
        return self.poll(block=True) or 0

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def kill_group(leader: int) -> None:
    """A check starts processes of its own: to try a model that may die, and to try a reproduction."""
    with contextlib.suppress(OSError):  # It has ended already.
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def how_it_ended(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


@functools.lru_cache(1)
def _descendants(pid: int, second: int) -> list[int]:
    """The search reads every process of the machine, so its result serves for the whole `second`."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return [process.pid for process in psutil.Process(pid).children(recursive=True)]
    return []


def memory_bytes(pid: int) -> int:
    """What a process and those below it hold. Mapped files do not count, where the system tells them apart."""
    import psutil

    total = 0
    for member in (pid, *_descendants(pid, int(time.monotonic()))):
        with contextlib.suppress(psutil.Error):  # It has just ended.
            memory = psutil.Process(member).memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def allow_many_open_files() -> None:
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if sys.platform == "linux" else min(most, MAC_FILES), most))


def start_logging() -> None:
    """To standard error. Unlike print, logging carries on when that is a file on a full disk."""
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("nodewise").setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings repeat URLs, which may hold secrets.
