"""Tensors as a file holds them, before they are linked to a model."""

import re
from dataclasses import dataclass, field

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.errors import InputError
from nodewise.engine.formats import pictures
from nodewise.engine.formats.cntk_text import Stream
from nodewise.engine.formats.folder import Folder
from nodewise.engine.formats.pictures import Pictures
from nodewise.engine.formats.tensor_table import Cells
from nodewise.engine.ir.graph import HostArray, Port
from nodewise.engine.request import PREPROCESSOR

TEST_DATA = re.compile(r"(?:^|/)(input|output)_([0-9]{1,6})\.pb$", re.IGNORECASE)
SUFFIXES = (".npy", ".npz", ".pb", ".safetensors")
TEXT_SUFFIXES = (".json", ".csv", ".ctf")


@dataclass(frozen=True, eq=False)
class Items:
    """An optional has the same bytes as a sequence of one item or none. Only the model's type tells them apart."""

    items: list[HostValue]
    of_tensors: bool

    def value_for(self, port: Port | None) -> HostValue:
        """Raises ValueError if it is not what the port declares."""
        if port is None or (port.kind == "sequence" and (self.of_tensors or not port.optional)):
            return self.items
        if not port.optional:
            raise ValueError(f"it is a sequence or an optional, where a {port.kind} belongs")
        if len(self.items) > 1:
            raise ValueError(f"it is a sequence of {len(self.items)}, where an optional {port.kind} belongs")
        return self.items[0] if self.items else None


@dataclass(frozen=True, eq=False)
class Stored:
    values: HostArray | Stream | Cells | Items | Pictures
    file: str
    name: str | None = None  # The one that the file gives it.
    key: str | None = None  # From NAME=file.
    key_in_doubt: bool = False
    stem: str | None = None  # What its file is called, which may be the tensor's name.
    position: int | None = None  # The N of input_N.pb or arr_N.
    lone: bool = False  # It has no name, and suits a model that has only one place for it.
    typed: bool = True  # Text gives numbers no type,
    shaped: bool = True  # and a table has two axes whatever the tensor has.
    remark: str | None = None

    @property
    def called(self) -> str:
        return self.key or self.name or (f"arr_{self.position}" if self.position else self.file)


@dataclass(frozen=True)
class TensorSet:
    """Tensors that belong together: one file, one iteration in a file, or one test_data_set folder."""

    title: str
    tensors: list[Stored]
    outputs: list[Stored] = field(default_factory=list)  # Only test data has them.


def unreadable(file_name: str, cause: object) -> InputError:
    return InputError("not_tensors", f"Cannot read the tensors in {file_name}: {cause}.")


def tensor_files_in(folder: Folder) -> list[str]:
    """Test data if there is any; else binary files; else images or text, whichever are more.

    The others are likely to be notes, labels or plots.
    """
    files = [member for member in folder.files if member.rpartition("/")[2] != PREPROCESSOR]
    kinds = SUFFIXES, TEXT_SUFFIXES, pictures.SUFFIXES
    binary, text, images = ([member for member in files if member.lower().endswith(ends)] for ends in kinds)
    found = [member for member in binary if TEST_DATA.search(member)] or binary or max(text, images, key=len)
    return sorted(found, key=lambda member: re.sub(r"\d+", lambda digits: digits[0].zfill(12), member))
