"""The process in which a local check runs, so that there is a report when onnxruntime kills it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nodewise.service.cli.exits import stop_for
from nodewise.workers.tuning import prepare_for_checks

if TYPE_CHECKING:
    from nodewise.engine.request import Request

# A fork costs no second start of Python. It is safe because this process has no threads and has not touched CUDA.
CONTEXT = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")


class Task(NamedTuple):
    request: "Request"
    scratch: str  # For temporary files. The parent removes it.
    bundle: Path | None
    after_death: str | None


class Child(NamedTuple):
    """It imports the engine, and then waits for one Task."""

    process: BaseProcess
    line: Connection


_idle: list[tuple[Child, contextlib.ExitStack]] = []  # With what ends it.


@contextlib.contextmanager
def head_start(words: list[str]) -> Iterator[None]:
    """Start the next child now, so that its imports run beside this process's own.

    The memory that it will soon need is guessed as thrice the size of the files among the command's `words`.
    """
    given = sum(map(os.path.getsize, filter(os.path.isfile, words)))
    with contextlib.ExitStack() as ending:
        ending.callback(_idle.clear)
        _idle.append((ending.enter_context(_started(3 * given)), ending))
        yield


@contextlib.contextmanager
def child() -> Iterator[Child]:
    early, ending = _idle.pop() if _idle else (None, contextlib.ExitStack())
    with ending:
        yield early or ending.enter_context(_started())


@contextlib.contextmanager
def _started(needed_soon: int = 0) -> Iterator[Child]:
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_work, args=(theirs, needed_soon))
    with ours:
        try:
            with theirs:
                process.start()
            yield Child(process, ours)
        finally:
            if process.pid:
                process.kill()  # It may not lead a group yet.
                _kill_group(process.pid)
                process.join()


def _kill_group(leader: int) -> None:
    """The child starts processes of its own: to try a model that may die, and to try a reproduction."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    _kill_group(os.getpid())


def _work(line: Connection, needed_soon: int) -> None:
    """Each message back holds new values for fields of the parent's Attempt."""
    if sys.platform != "win32":
        os.setsid()  # Ctrl-C is left to the parent.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        prepare_for_checks(needed_soon)
        threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
        _check(line.recv(), line)
    except Exception as error:
        line.send({"stop": stop_for(error)})


def _check(task: Task, line: Connection) -> None:
    from nodewise.engine.check import check
    from nodewise.service.terminal import REFRESH_SECONDS, stage_at

    tempfile.tempdir = os.environ["TMPDIR"] = task.scratch
    last_sent = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal last_sent
        if done == total or time.monotonic() - last_sent > REFRESH_SECONDS:
            last_sent = time.monotonic()
            line.send({"stage": stage_at(done, total), "progress": (done, total)})

    outcome = check(task.request, progress, after_death=task.after_death)
    line.send({"report": outcome.report})
    if task.bundle and outcome.bundle:
        line.send({"stage": "Writing reproductions", "progress": (0, 0)})
        line.send({"reproductions": outcome.bundle.write(task.bundle)})
