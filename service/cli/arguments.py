"""The arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument

from nodewise.engine.request import Source
from nodewise.service.api.calls import Call
from nodewise.service.cli.flags import Flags, job_options

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or CNTK model.")]
InputPaths = Annotated[
    list[Path] | None, Argument(metavar="[INPUTS]...", help="Tensor files or folders, or NAME=FILE for one input.")
]


def call_of(model: Path, inputs: list[Path] | None, flags: Flags, **companions: Path | None) -> Call:
    given = {role: Source.local(path) for role, path in companions.items() if path}
    return Call(Source.local(model), tuple(map(Source.local, inputs or ())), job_options(flags), given)


def with_outputs_repeated(words: list[str]) -> list[str]:
    """The parser gives an option one value. After --outputs, each word up to the next option or file is another."""
    spelled: list[str] = []
    for word in words:
        is_name = not (word.startswith("-") or word.endswith((".npz", ".npy", ".onnx")) or os.path.isfile(word))  # noqa: PTH113
        spelled += ["--outputs", word] if is_name and spelled[-2:-1] == ["--outputs"] else [word]
    return spelled
