"""A check on this machine. It runs in a child process, so that there is a report when onnxruntime kills that."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from engine.errors import Died
from engine.report import Report
from engine.request import Request
from engine.tuning import prepare_for_checks
from service.cli.checked import Checked, Form, reproduction_lines
from service.cli.exits import Stop, stop_for
from service.terminal import REFRESH_SECONDS, Show, stage_at
from workers.processes import how_it_ended

# A fork costs no second start of Python. It is safe because this process has no threads and has not touched CUDA.
CONTEXT = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
# These come from a person or from the kernel's want of memory, and say nothing against onnxruntime.
FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")


@dataclass
class Attempt:
    """What has been heard from one child."""

    stage: str
    progress: tuple[int, int] = (0, 0)
    report: Report | None = None
    reproductions: list[Path] = field(default_factory=list)
    stop: Stop | None = None
    death: str | None = None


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


def _detach(scratch: str) -> None:
    """Leave Ctrl-C to the parent, and temporary files where it will remove them."""
    if sys.platform != "win32":
        os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tempfile.tempdir = os.environ["TMPDIR"] = scratch


def _child(line: Connection, scratch: str, bundle: Path | None, after_death: str | None) -> None:
    """It is sent the request. Each message back holds new values for fields of the parent's Attempt."""
    _detach(scratch)
    last_sent = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal last_sent
        if done == total or time.monotonic() - last_sent > REFRESH_SECONDS:
            last_sent = time.monotonic()
            line.send({"stage": stage_at(done, total), "progress": (done, total)})

    try:
        prepare_for_checks()
        threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
        from engine.verify.check import check

        outcome = check(line.recv(), progress, after_death=after_death)
        line.send({"report": outcome.report})
        if bundle and outcome.bundle:
            line.send({"stage": "Writing reproductions", "progress": (0, 0)})
            line.send({"reproductions": outcome.bundle.write(bundle)})
    except Exception as error:
        line.send({"stop": stop_for(error)})


def _listen(line: Connection, attempt: Attempt, show: Show) -> None:
    with contextlib.suppress(EOFError, OSError):  # The second, if the child died in the middle of a message.
        while True:
            show(attempt.stage, *attempt.progress)
            if line.poll(REFRESH_SECONDS):
                vars(attempt).update(line.recv())


def _attempt(
    request: Callable[[], Request], bundle: Path | None, show: Show, after_death: str | None = None
) -> Attempt:
    attempt = Attempt("Finding the node at which onnxruntime dies" if after_death else stage_at(0, 0))
    ours, theirs = CONTEXT.Pipe()
    with ours, tempfile.TemporaryDirectory(prefix="nodewise-", ignore_cleanup_errors=True) as scratch:
        child = CONTEXT.Process(target=_child, args=(theirs, scratch, bundle, after_death))
        try:
            with theirs:
                child.start()
            made = request()
            with contextlib.suppress(OSError):  # The child has ended already, and may have said why.
                ours.send(made)
            _listen(ours, attempt, show)
            child.join()
        finally:
            if child.pid:
                child.kill()  # It may not lead a group yet.
                _kill_group(child.pid)
                child.join()
    attempt.death = how_it_ended(child.exitcode) if child.exitcode else None
    return attempt


def _rendered(report: Report, form: Form) -> bytes:
    from service import html, junit, markdown

    renderers: dict[Form, Callable[[Report], str]] = {
        "report": lambda report: report.to_json() + "\n",
        "report.html": html.standalone_report,
        "junit.xml": junit.junit_xml,
        "report.md": markdown.markdown,
    }
    return renderers[form](report).encode(errors="backslashreplace")


def check_here(request: Callable[[], Request], bundle: Path | None, show: Show) -> Checked:
    """The request is made while the child imports the engine, since each takes a while."""
    attempt = _attempt(request, bundle, show)
    if attempt.death and not (attempt.report or attempt.stop or attempt.death.endswith(FROM_OUTSIDE)):
        attempt = _attempt(request, bundle, show, attempt.death)
    if attempt.report is None:
        raise attempt.stop or Died(f"The process that ran the model {attempt.death}, so there is no verdict.")
    pointers = reproduction_lines(attempt.reproductions)
    # A reproduction that could not be made does not cost the user the report.
    if cause := attempt.stop.message if attempt.stop else attempt.death and f"The process {attempt.death}.":
        pointers.append(f"The reproductions are incomplete. {cause}")
    return Checked(attempt.report, partial(_rendered, attempt.report), pointers)
