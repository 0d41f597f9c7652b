"""`check`: its options, and what it prints and writes, which is the same here and on a server."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nodewise.engine.errors import writing
from nodewise.service.api import calls
from nodewise.service.api.checked import Checked, Form
from nodewise.service.cli.arguments import (
    ExpectedPath,
    GradientsPath,
    HtmlPath,
    InputPaths,
    JsonPath,
    JunitPath,
    MarkdownPath,
    ModelPath,
    OriginalPath,
    OutputGradientsPath,
    RuntimePython,
    TokenizerPath,
    call_of,
    report_files,
)
from nodewise.service.cli.exits import STATUS_OF_VERDICT, unwinding_on_sigterm
from nodewise.service.cli.flags import Flags, with_flags
from nodewise.service.terminal import print_report, progress_bar
from nodewise.workers.child import Child


def deliver(checked: Checked, files: dict[Form, Path | None]) -> None:
    try:
        print_report(checked.report, checked.pointers)
    except BrokenPipeError:  # A reader such as `head` has had enough. The files and the status are still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for form, path in files.items():
        if path:
            with writing(path):
                path.write_bytes(checked.rendered(form))


@with_flags()
def check(
    context: typer.Context,  # Its object is the child process, if that was started ahead.
    model: ModelPath,
    inputs: InputPaths = None,
    *,
    against: OriginalPath = None,
    expected: ExpectedPath = None,
    tokenizer: TokenizerPath = None,
    baseline: Annotated[Path | None, Option(metavar="REPORT", help="Fail only on what is new or worse.")] = None,
    gradients: GradientsPath = None,
    output_gradients: OutputGradientsPath = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Judge these tensors in place of a runtime.")] = None,
    runtime_python: RuntimePython = None,
    flags: Flags,
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
    bundle: Annotated[Path | None, Option(metavar="DIR", help="Write a reproduction of each fault.")] = None,
    server: Annotated[str | None, Option(metavar="URL", help="Check on this service, with NODEWISE_TOKEN.")] = None,
    label: Annotated[str | None, Option(metavar="TEXT", help="The job's label on the server.")] = None,
    series: Annotated[str | None, Option(metavar="NAME", help="The model's line of versions on the server.")] = None,
    webhook_url: Annotated[str | None, Option(metavar="URL", help="Where the server announces the end.")] = None,
) -> None:
    """Verify a model, as written and as you deploy it. With no INPUTS, inputs are generated."""
    files = report_files(json_path, html_path, junit, markdown)
    recorded = {"expected": expected, "gradients": gradients, "output_gradients": output_gradients, "trace": trace}
    call = call_of(
        model, inputs, flags, runtime_python, against=against, tokenizer=tokenizer, baseline=baseline, **recorded
    )
    calls.require_writable(files.values(), calls.with_tokenizer(call).sources)
    with unwinding_on_sigterm():
        with progress_bar() as show, context.obj or Child() as child:
            checked = calls.check(child, call, calls.Destination(server, label, webhook_url, series), bundle, show)
        deliver(checked, files)
    raise typer.Exit(STATUS_OF_VERDICT[checked.report.verdict])
