"""`check`: its options, and what it prints and writes, which is the same here and on a server."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nodewise.engine.errors import InputError, writing
from nodewise.engine.request import OPSET, Request, Source
from nodewise.service.cli.arguments import (
    DeviceOption,
    InputPaths,
    ModelPath,
    OpsetOption,
    OutputsOption,
    require_writable,
)
from nodewise.service.cli.checked import Checked, Form
from nodewise.service.cli.exits import STATUS_OF_VERDICT, unwinding_on_sigterm
from nodewise.service.terminal import print_report, progress_bar

if TYPE_CHECKING:
    from nodewise.workers.options import JobOptions


def _pairs(option: str, form: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts or ()]
    if wrong := [value for name, _, value in pairs if not name]:
        raise InputError("wrong_options", f"{option} {wrong[0]} is not of the form {form}.")
    return {name: value for name, _, value in pairs}


def _shapes(texts: list[str] | None) -> dict[str, list[str]]:
    shapes = {name: sizes.split("x") if sizes else [] for name, sizes in _pairs("--shape", "NAME=2x3", texts).items()}
    if wrong := [name for name, sizes in shapes.items() if not all(map(str.isdecimal, sizes))]:
        raise InputError("wrong_options", f"The --shape of {wrong[0]} is not of the form NAME=2x3.")
    return shapes


def _job_options(**given: object) -> "JobOptions":
    from pydantic import ValidationError

    from nodewise.workers.options import JobOptions, first_problem

    try:
        return JobOptions.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError("wrong_options", f"--{name.replace('_', '-')}: {problem}.") from None


def _deliver(checked: Checked, files: dict[Form, Path | None]) -> None:
    try:
        print_report(checked.report, checked.pointers)
    except BrokenPipeError:  # A reader such as `head` has had enough. The files and the status are still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for form, path in files.items():
        if path:
            with writing(path):
                path.write_bytes(checked.rendered(form))


def check(
    context: typer.Context,  # Its object is the child process, if that was started ahead.
    model: ModelPath,
    inputs: InputPaths = None,
    against: Annotated[Path | None, Option(metavar="ORIGINAL", help="The model that MODEL was derived from.")] = None,
    expected: Annotated[Path | None, Option(metavar="FILE", help="Tensors recorded elsewhere, by name.")] = None,
    rtol: Annotated[float | None, Option(help="Your relative budget for each output element.")] = None,
    atol: Annotated[float | None, Option(help="Your absolute budget for each output element.")] = None,
    min_snr: Annotated[float | None, Option(metavar="DB", help="Your budget as signal to noise.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Your budget as the same K best classes.")] = None,
    optimization_level: Annotated[str, Option(metavar="LEVEL", help="none, basic, extended, layout or all.")] = "all",
    disable_optimizer: Annotated[list[str] | None, Option(metavar="NAME", help="A pass that you turn off.")] = None,
    session_config: Annotated[list[str] | None, Option(metavar="K=V", help="A session entry that you set.")] = None,
    provider_option: Annotated[list[str] | None, Option(metavar="K=V", help="A CUDA option that you set.")] = None,
    memory_reuse: Annotated[bool, Option(help="Your session's enable_mem_reuse.")] = True,
    waive: Annotated[list[str] | None, Option(metavar="NODE|KIND", help="A known fault that is not to fail.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="NAME=2x3", help="The shape of a generated input.")] = None,
    seed: Annotated[int, Option(help="The seed of generated inputs.")] = 0,
    outputs: OutputsOption = None,
    opset: OpsetOption = OPSET,
    memory: Annotated[str | None, Option(metavar="SIZE", help="A budget for tensors, such as 2GB.")] = None,
    device: DeviceOption = "auto",
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    html_path: Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one page.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write the report as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary as Markdown.")] = None,
    bundle: Annotated[Path | None, Option(metavar="DIR", help="Write a reproduction of each fault.")] = None,
    server: Annotated[str | None, Option(metavar="URL", help="Check on this service, with NODEWISE_TOKEN.")] = None,
    label: Annotated[str | None, Option(metavar="TEXT", help="The job's label on the server.")] = None,
    webhook_url: Annotated[str | None, Option(metavar="URL", help="Where the server announces the end.")] = None,
) -> None:
    """Verify a model, as written and as you deploy it. With no INPUTS, inputs are generated."""
    files: dict[Form, Path | None] = {
        "report": json_path,
        "report.html": html_path,
        "junit.xml": junit,
        "report.md": markdown,
    }
    require_writable(files.values(), [model, *(inputs or ()), expected, against])
    if bundle and bundle.exists() and not bundle.is_dir():
        raise InputError("unwritable", f"Cannot write into {bundle}: it is no folder.")
    if server is None and (label or webhook_url):
        raise InputError("wrong_options", "--label and --webhook-url describe a job on a server. Add --server URL.")
    options = partial(
        _job_options,
        rtol=rtol,
        atol=atol,
        min_snr=min_snr,
        top_k=top_k,
        optimization_level=optimization_level,
        disable_optimizer=disable_optimizer,
        session_config=_pairs("--session-config", "K=V", session_config),
        provider_option=_pairs("--provider-option", "K=V", provider_option),
        memory_reuse=memory_reuse,
        waive=waive,
        shape=_shapes(shape),
        seed=seed,
        outputs=outputs,
        opset=opset,
        memory=memory,
        device=device,
    )
    recorded, original = (Source.local(path) if path else None for path in (expected, against))

    def request() -> Request:
        samples = tuple(map(Source.local, inputs or ()))
        return Request(Source.local(model), samples, recorded, options().for_engine(), original)

    with unwinding_on_sigterm():
        with progress_bar() as show:
            if server is None:
                from nodewise.service.cli.local import check_here

                checked = check_here(context.obj, request(), bundle, show)
            else:
                from nodewise.service.cli.remote import check_on_server

                fields = {
                    "options": options().model_dump_json(exclude_defaults=True),
                    "label": label,
                    "webhook_url": webhook_url,
                }
                checked = check_on_server(server, request(), fields, bundle, show)
        _deliver(checked, files)
    raise typer.Exit(STATUS_OF_VERDICT[checked.report.verdict])
