"""A check as a terminal shows it: its progress, and then its report."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from nodewise.engine.report.schema import Report
from nodewise.service import digest
from nodewise.service.digest import printable

LISTED = 10
COLOURS = {"pass": "green", "fail": "red", "incomplete": "yellow"}

Show = Callable[[str, int, int], None]  # What is going on, how much of it is done, and of how much (0 if unknown).


def stage_at(done: int, total: int) -> str:
    """What a check is doing once it has got through this many of its nodes."""
    if not total:
        return "Running the model"
    return "Checking nodes" if done < total else "Checking the model as deployed"


@contextlib.contextmanager
def progress_bar() -> Iterator[Show]:
    """A log gets nothing, even where colour is forced."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        bar.add_task("", total=None)
        (task,) = bar.tasks

        def show(stage: str, done: int, total: int) -> None:
            task.description, task.completed, task.total = printable(stage), done, total or None
            bar.refresh()

        yield show


def _some(lines: list[str]) -> list[str]:
    return lines[:LISTED] + ([f"... and {len(lines) - LISTED} more; see --json or --html."] if lines[LISTED:] else [])


def _worst(report: Report) -> list[str]:
    rows = [digest.WORST_COLUMNS, *(tuple(map(printable, digest.worst_row(n))) for n in digest.worst_nodes(report))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if rows[1:] else []


def print_report(report: Report, pointers: Sequence[str], file: TextIO | None = None) -> None:
    """`pointers` are further lines for its end."""
    verdict = report.verdict.upper()
    if (file or sys.stdout).isatty() and not os.environ.get("NO_COLOR"):
        import typer  # A check's child process uses this module too, and has no need of it.

        verdict = typer.style(verdict, COLOURS[report.verdict], bold=True)
    print(verdict, printable(f"{report.model.name}: {report.summary}"), file=file)
    blocks = [
        _some([f"{label}: {line}" for label, line in digest.change_lines(report)]),
        _some([f"{label}: {line}" for label, line in digest.finding_lines(report)])
        + _some([f"unchecked: {line}" for line in digest.unchecked_lines(report)]),
        _worst(report),
        [f"{label}: {line}" for label, line in digest.generation_lines(report)],
        [
            *_some([f"output {line}" for line in digest.output_lines(report)]),
            *(f"recorded tensors: {line}" for line in digest.recorded_lines(report)),
            *_some([f"not covered: {line}" for line in digest.coverage_lines(report)]),
            *(f"remark: {remark}" for remark in report.remarks),
            *([f"baseline: {report.baseline.name}"] if report.baseline else []),
            digest.environment_line(report),
            *pointers,
        ],
    ]
    for block in filter(None, blocks):
        print("", *(f"  {printable(line)}" for line in block), sep="\n", file=file, flush=True)
