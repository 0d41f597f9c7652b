"""The arguments that several commands take, and what is asked of them before any work starts."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument

from nodewise.engine.errors import InputError
from nodewise.engine.request import Source

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or CNTK model.")]
InputPaths = Annotated[
    list[Path] | None, Argument(metavar="[INPUTS]...", help="Tensor files or folders, or NAME=FILE for one input.")
]


def require_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse before the work, not after it, and never write over a file that the command reads."""
    taken = {Source.local(path).path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken and not path.is_char_device():
            raise InputError("unwritable", f"Cannot write {path}: the command already uses that file.")
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InputError("unwritable", f"Cannot write {path}: {cause}.")
        taken.add(path.resolve())


def with_outputs_repeated(words: list[str]) -> list[str]:
    """The parser gives an option one value. After --outputs, each word up to the next option or file is another."""
    spelled: list[str] = []
    for word in words:
        is_name = not (word.startswith("-") or word.endswith((".npz", ".npy", ".onnx")) or os.path.isfile(word))  # noqa: PTH113
        spelled += ["--outputs", word] if is_name and spelled[-2:-1] == ["--outputs"] else [word]
    return spelled
