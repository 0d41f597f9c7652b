"""A check on this machine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nodewise.engine.report.schema import Report
from nodewise.engine.request import Request
from nodewise.service.api.checked import Checked, Form, reproduction_lines
from nodewise.service.terminal import Show, stage_at
from nodewise.workers.child import Child
from nodewise.workers.offers import require_version
from nodewise.workers.task import Status, Task, run_task

STAGES = {"finding_crash": "Finding the node at which onnxruntime dies", "reproducing": "Writing reproductions"}


def rendered(report: Report, form: Form) -> bytes:
    from nodewise.service import html, junit, markdown

    renderers: dict[Form, Callable[[Report], str]] = {
        "report": lambda report: report.to_json() + "\n",
        "report.html": html.standalone_report,
        "junit.xml": junit.junit_xml,
        "report.md": markdown.markdown,
    }
    return renderers[form](report).encode(errors="backslashreplace")


def check_here(child: Child, request: Request, version: str | None, bundle: Path | None, show: Show) -> Checked:
    def watch(status: Status) -> None:
        show(STAGES.get(status.stage) or stage_at(status.done, status.total), status.done, status.total)

    if version:
        require_version(version, request.options.target)
    result = run_task(child, Task(request, bundle), watch)
    pointers = reproduction_lines(result.reproductions, request.options.target.python)
    return Checked(result.report, partial(rendered, result.report), pointers)
