"""Starting processes that do not outlive the one that started them."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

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
