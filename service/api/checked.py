"""What a check gives the command, wherever it ran."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nodewise.engine.report.schema import Report
from nodewise.engine.runtimes.hosted.launch import interpreter

Form = Literal["report", "report.html", "junit.xml", "report.md"]  # As a job's routes name them.


@dataclass(frozen=True)
class Checked:
    report: Report
    rendered: Callable[[Form], bytes]
    pointers: list[str]  # Where the user finds more, a line each.


def reproduction_lines(folders: Iterable[Path], python: str | None = None) -> list[str]:
    return [
        f"reproduction: {shlex.join([interpreter(python)[0] if python else 'python', str(folder / 'reproduce.py')])}"
        for folder in folders
    ]
