"""The arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nodewise.engine.request import Source
from nodewise.service.api.calls import Call
from nodewise.service.api.checked import Form
from nodewise.service.cli.flags import Flags, job_options

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or CNTK model.")]
InputPaths = Annotated[
    list[Path] | None, Argument(metavar="[INPUTS]...", help="Tensor files or folders, or NAME=FILE for one input.")
]
OriginalPath = Annotated[Path | None, Option(metavar="ORIGINAL", help="The model that MODEL was derived from.")]
ExpectedPath = Annotated[Path | None, Option(metavar="FILE", help="Tensors recorded elsewhere, by name.")]
TokenizerPath = Annotated[Path | None, Option(metavar="FILE", help="By default, tokenizer.json beside MODEL.")]
GradientsPath = Annotated[Path | None, Option(metavar="FILE", help="Recorded gradients, as NAME.grad.")]
OutputGradientsPath = Annotated[Path | None, Option(metavar="FILE", help="The outputs' weights in those.")]
RuntimePython = Annotated[str | None, Option(metavar="PATH", help="The Python that has the runtime.")]
JsonPath = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")]
HtmlPath = Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one page.")]
JunitPath = Annotated[Path | None, Option(metavar="FILE", help="Write the report as JUnit XML.")]
MarkdownPath = Annotated[Path | None, Option(metavar="FILE", help="Write a summary as Markdown.")]


def call_of(
    model: Path, inputs: list[Path] | None, flags: Flags, runtime_python: str | None = None, **companions: Path | None
) -> Call:
    given = {role: Source.local(path) for role, path in companions.items() if path}
    return Call(Source.local(model), tuple(map(Source.local, inputs or ())), job_options(flags), given, runtime_python)


def report_files(
    json: Path | None, html: Path | None, junit: Path | None, markdown: Path | None
) -> dict[Form, Path | None]:
    return {"report": json, "report.html": html, "junit.xml": junit, "report.md": markdown}


def with_outputs_repeated(words: list[str]) -> list[str]:
    """The parser gives an option one value. After --outputs, each word up to the next option or file is another."""
    spelled: list[str] = []
    for word in words:
        is_name = not (word.startswith("-") or word.endswith((".npz", ".npy", ".onnx")) or os.path.isfile(word))  # noqa: PTH113
        spelled += ["--outputs", word] if is_name and spelled[-2:-1] == ["--outputs"] else [word]
    return spelled
