"""A check on this machine."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from nodewise.engine.errors import Died
from nodewise.engine.report.schema import Report
from nodewise.engine.request import Request
from nodewise.service.cli.checked import Checked, Form, reproduction_lines
from nodewise.service.cli.child import Task, child
from nodewise.service.cli.exits import Stop
from nodewise.service.terminal import REFRESH_SECONDS, Show, stage_at
from nodewise.workers.processes import how_it_ended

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
    with (
        tempfile.TemporaryDirectory(prefix="nodewise-", ignore_cleanup_errors=True) as scratch,
        child() as (process, line),
    ):
        task = Task(request(), scratch, bundle, after_death)
        with contextlib.suppress(OSError):  # The child has ended already, and may have said why.
            line.send(task)
        _listen(line, attempt, show)
        process.join()
    attempt.death = how_it_ended(process.exitcode) if process.exitcode else None
    return attempt


def _rendered(report: Report, form: Form) -> bytes:
    from nodewise.service import html, junit, markdown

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
