"""`fix`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nodewise.service.api import calls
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
from nodewise.service.cli.check import deliver
from nodewise.service.cli.exits import STATUS_OF_VERDICT, unwinding_on_sigterm
from nodewise.service.cli.flags import Flags, with_flags
from nodewise.service.terminal import progress_bar
from nodewise.workers.child import Child


@with_flags()
def fix(
    context: typer.Context,
    model: ModelPath,
    output: Annotated[Path, Option(metavar="OUT.onnx", help="Where to write the repaired model.")],
    inputs: InputPaths = None,
    *,
    against: OriginalPath = None,
    expected: ExpectedPath = None,
    tokenizer: TokenizerPath = None,
    baseline: Annotated[Path | None, Option(metavar="REPORT", help="Repair only what is new or worse.")] = None,
    gradients: GradientsPath = None,
    output_gradients: OutputGradientsPath = None,
    runtime_python: RuntimePython = None,
    flags: Flags,
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
    junit: JunitPath = None,
    markdown: MarkdownPath = None,
) -> None:
    """Make the smallest edit with which a model passes its check, and prove it."""
    from nodewise.service.api import fixing

    files = report_files(json_path, html_path, junit, markdown)
    recorded = {"expected": expected, "gradients": gradients, "output_gradients": output_gradients}
    call = call_of(
        model, inputs, flags, runtime_python, against=against, tokenizer=tokenizer, baseline=baseline, **recorded
    )
    calls.require_writable([output, Path(f"{output}.data"), *files.values()], calls.with_tokenizer(call).sources)
    with unwinding_on_sigterm():
        with progress_bar() as show, context.obj or Child() as child:
            checked = fixing.fix(child, call, output, show)
        deliver(checked, files)
    raise typer.Exit(STATUS_OF_VERDICT[checked.report.verdict])
