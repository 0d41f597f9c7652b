"""Tensor files: NumPy's .npz, and .npy for a lone tensor."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from engine.device import HostValue, storable
from engine.errors import InputError
from engine.graph import HostArray
from engine.request import Source
from engine.values import holds_numbers

# What numpy.savez calls an array that was given no name.
UNNAMED = "arr_0"
MARKS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUM")


def load_tensors(source: Source) -> dict[str, HostArray]:
    with source.open() as file:
        if file.read(4) not in MARKS:
            raise InputError("not_tensors", f"{source.name} is not a NumPy .npz or .npy file.")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            tensors = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, OSError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError("not_tensors", f"Cannot read the tensors in {source.name}: {error}.") from error
    for name, tensor in tensors.items():
        if not isinstance(tensor, np.ndarray):
            raise InputError("not_tensors", f'{source.name} is a zip archive, but its "{name}" is no NumPy array.')
    return {name: t.astype(t.dtype.newbyteorder("="), order="C", copy=False) for name, t in tensors.items()}


def save_tensors(path: Path, tensors: Mapping[str, HostValue]) -> None:
    arrays = {name: _writable(path, name, tensor) for name, tensor in tensors.items()}
    # numpy.savez would add a suffix to the path, and take a tensor named "file" for its own parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _writable(path: Path, name: str, value: HostValue) -> HostArray:
    """The format cannot name bfloat16 or the types of 8 bits or fewer. Their storage types hold their values."""
    problem = f'Cannot write "{name}" to {path.name}'
    if value is None or isinstance(value, list | dict):
        kind = "an empty optional" if value is None else "a sequence" if isinstance(value, list) else "a map"
        raise InputError("not_tensors", f"{problem}: it is {kind}, and an .npz holds only tensors.")
    array = storable(np.asarray(value))
    if holds_numbers(array):
        return array
    text = array.astype(str)
    if np.any(text.astype(object) != array):
        raise InputError("not_tensors", f"{problem}: one of its strings ends in a null character, which NumPy drops.")
    return text
