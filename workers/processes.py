"""Starting processes that do not outlive the one that started them, and watching them."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

PR_SET_PDEATHSIG = 1


def python_module(name: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path, where a user's own engine.py would replace ours.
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


def how_it_ended(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def memory_bytes(pid: int) -> int:
    """What a process and those below it hold, not counting mapped files. Zero where there is no /proc, as on macOS."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        below = Path(f"/proc/{pid}/task/{pid}/children")
        children = below.read_text().split() if below.exists() else []
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") + sum(memory_bytes(int(child)) for child in children)


def start_logging() -> None:
    """To standard error. Unlike print, logging carries on when that is a file on a full disk."""
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("nodewise").setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings repeat URLs, which may hold secrets.
