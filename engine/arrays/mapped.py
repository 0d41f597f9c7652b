"""Arrays that lie in files: large weights, and the tensors of a trace that outgrows the memory budget.

The files are mapped, so the arrays are ordinary read-only ones, and their pages can be given back at any time.
"""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nodewise.engine.errors import DISK_FULL, NoRoom
from nodewise.engine.ir.graph import DType, HostArray, Shape

ALIGNMENT = 64
RESIDENT_BYTES = 128 << 20  # Pages are given back each time that this much has been read.
Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def stamp_of(path: Path) -> Stamp | None:
    """It differs once the file has been written to, replaced or removed."""
    with contextlib.suppress(OSError):
        return _stamp(path.stat())
    return None


class _Mappings:
    def __init__(self) -> None:
        self._by_file: weakref.WeakValueDictionary[tuple[object, ...], mmap.mmap] = weakref.WeakValueDictionary()
        self._read = 0

    def of(self, path: Path) -> mmap.mmap:
        with path.open("rb") as file:
            key = path, _stamp(os.fstat(file.fileno()))
            if (mapping := self._by_file.get(key)) is None:
                mapping = self._by_file[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping

    def count_read(self, array: HostArray) -> None:
        self._read += 0 if array.flags.writeable else array.nbytes
        if self._read > RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._read = 0
            for mapping in (reference() for reference in self._by_file.valuerefs()):
                if mapping is not None:
                    mapping.madvise(mmap.MADV_DONTNEED)


_MAPPINGS = _Mappings()
# To be called before an array is read. A page that was read counts as the process's memory until it is given back.
count_read = _MAPPINGS.count_read


def array_in(path: Path, offset: int, dtype: DType, shape: Shape) -> HostArray:
    return np.frombuffer(_MAPPINGS.of(path), dtype, math.prod(shape), offset).reshape(shape)


def remove_when_unused(path: Path) -> object:
    """The file stays as long as the returned object does, or any array in the file."""
    if not (path.exists() and path.stat().st_size):  # An empty file cannot be mapped.
        _remove(path)
        return None
    mapping = _MAPPINGS.of(path)
    weakref.finalize(mapping, _remove, path)
    return mapping


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows refuses while onnxruntime has the file open.
        path.unlink()


def _no_room() -> NoRoom:
    return NoRoom(f"There is no room for the model's tensors in {tempfile.gettempdir()}. Set TMPDIR to a larger disk.")


def require_room(size: int) -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise _no_room()


def scratch_path() -> Path:
    handle, name = tempfile.mkstemp(prefix="nodewise-")
    os.close(handle)
    return Path(name).resolve()


@dataclass
class Scratch:
    path: Path
    file: IO[bytes]
    owner: object = None  # Set when the writing is done. See remove_when_unused.

    def next_offset(self) -> int:
        return self.file.seek(-self.file.tell() % ALIGNMENT, os.SEEK_CUR)


@contextlib.contextmanager
def scratch_file() -> Iterator[Scratch]:
    path = scratch_path()
    try:
        with path.open("wb") as file:
            yield (scratch := Scratch(path, file))
        scratch.owner = remove_when_unused(path)
    except BaseException as error:
        _remove(path)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise _no_room() from error
        raise


def spilled(arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """The same arrays, in a file. They are of numbers, and not empty."""
    if not arrays:
        return {}
    offsets = {}
    with scratch_file() as scratch:
        for name, array in arrays.items():
            offsets[name] = scratch.next_offset()
            scratch.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return {name: array_in(scratch.path, offsets[name], array.dtype, array.shape) for name, array in arrays.items()}


def give_back_freed_memory() -> None:
    """glibc keeps the packed weights of a closed session in its heap, where mapped pages cannot take their place."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
