"""The files that a call reads without naming them: the external data of its models."""

import contextlib
import mmap
from pathlib import Path

from nodewise.engine.errors import InputError
from nodewise.engine.request import Source

EXTERNAL_KEY = b"location"  # Every tensor with external data has it.


def _may_name_files(source: Source) -> bool:
    """Spares most calls the import of onnx, and a second parse of the model."""
    if source.path.is_file():
        with source.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(EXTERNAL_KEY) >= 0
    return source.is_folder


def used_files(source: Source) -> list[Path]:
    """A source that is no model, or that cannot be read, stands for itself. The check then says what is wrong."""
    with contextlib.suppress(InputError, OSError, ValueError):
        if _may_name_files(source):
            from nodewise.engine.repair.saving import files_of

            return [source.path, *files_of(source)[0]]
    return [source.path]
