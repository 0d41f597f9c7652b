"""`fix`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nodewise.service.api import calls
from nodewise.service.api.checked import Form
from nodewise.service.cli.arguments import InputPaths, ModelPath, call_of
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
    against: Annotated[Path | None, Option(metavar="ORIGINAL", help="The model that MODEL was derived from.")] = None,
    expected: Annotated[Path | None, Option(metavar="FILE", help="Tensors recorded elsewhere, by name.")] = None,
    tokenizer: Annotated[Path | None, Option(metavar="FILE", help="By default, tokenizer.json beside MODEL.")] = None,
    baseline: Annotated[Path | None, Option(metavar="REPORT", help="Repair only what is new or worse.")] = None,
    gradients: Annotated[Path | None, Option(metavar="FILE", help="Recorded gradients, as NAME.grad.")] = None,
    output_gradients: Annotated[Path | None, Option(metavar="FILE", help="The outputs' weights in those.")] = None,
    runtime_python: Annotated[str | None, Option(metavar="PATH", help="The Python that has the runtime.")] = None,
    flags: Flags,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    html_path: Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one page.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write the report as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary as Markdown.")] = None,
) -> None:
    """Make the smallest edit with which a model passes its check, and prove it."""
    from nodewise.service.api import fixing

    files: dict[Form, Path | None] = {
        "report": json_path,
        "report.html": html_path,
        "junit.xml": junit,
        "report.md": markdown,
    }
    recorded = {"expected": expected, "gradients": gradients, "output_gradients": output_gradients}
    call = call_of(model, inputs, flags, against=against, tokenizer=tokenizer, baseline=baseline, **recorded)
    call = replace(call, runtime_python=runtime_python)
    calls.require_writable([output, Path(f"{output}.data"), *files.values()], calls.with_tokenizer(call).sources)
    with unwinding_on_sigterm():
        with progress_bar() as show, context.obj or Child() as child:
            checked = fixing.fix(child, call, output, show)
        deliver(checked, files)
    raise typer.Exit(STATUS_OF_VERDICT[checked.report.verdict])
