"""Tensors as a file holds them, before they are linked to a model."""

import re

from engine.formats.folder import Folder

TEST_DATA = re.compile(r"(?:^|/)(input|output)_(\d{1,6})\.pb$", re.IGNORECASE)
SUFFIXES = (".npy", ".npz", ".pb", ".safetensors")
TEXT_SUFFIXES = (".json", ".csv", ".ctf")


def tensor_files_in(folder: Folder) -> list[str]:
    """Test data if there is any; else binary files; else text, which beside the others is likely to be notes."""
    binary, text = ([m for m in folder.files if m.lower().endswith(ends)] for ends in (SUFFIXES, TEXT_SUFFIXES))
    found = [member for member in binary if TEST_DATA.search(member)] or binary or text
    return sorted(found, key=lambda member: re.sub(r"\d+", lambda digits: digits[0].zfill(12), member))
