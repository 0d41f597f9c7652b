"""The building blocks of a CNTK v1 file. Nothing in it carries its length, so every read checks what is left."""

import re
import struct
from typing import Any

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, HostArray, Shape

MAX_RANK = 12  # CNTK's own limit.
MAX_TEXT = 2**16
# UTF-16 code units up to the first that is zero.
TEXT = re.compile(rb"(?:[^\0].|\0[^\0]){0,%d}+\0\0" % MAX_TEXT, re.DOTALL)
NARROW_TEXT = re.compile(rb"[^\0]{0,%d}+\0" % MAX_TEXT)
FLOATS: dict[int, DType] = {size: np.dtype(f"float{8 * size}") for size in (2, 4, 8)}


class Damage(Exception):
    """The bytes or the network make no sense. The message is a clause that says why."""


def encoded(text: str) -> bytes:
    return text.encode("utf-16-le") + b"\0\0"


class Stream:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> memoryview:
        start, left = self.position, len(self.data) - self.position
        if size > left:
            raise Damage(f"it needs {size:,} bytes at byte {start:,}, where {left:,} are left, so it may be cut off")
        self.position += size
        return memoryview(self.data)[start : self.position]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        """One value for each of these `struct` codes."""
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def array(self, dtype: DType, count: int) -> HostArray:
        if dtype == np.float16:  # Its bits are stored as an integer of 32.
            return self.array(np.dtype("int32"), count).astype(np.int16).view(dtype)
        stored = dtype.newbyteorder("<")
        return np.frombuffer(self.take(count * stored.itemsize), stored).astype(dtype)

    def count(self, code: str, least_bytes: int) -> int:
        """The length of a list whose items take at least so many bytes each."""
        start, count = self.position, int(self.number(code))
        if not 0 <= count * least_bytes <= len(self.data) - self.position:
            raise Damage(f"it declares {count:,} items at byte {start:,}, which it cannot hold, so it may be cut off")
        return count

    def text(self, wide: bool = True) -> str:
        if (found := (TEXT if wide else NARROW_TEXT).match(self.data, self.position)) is None:
            raise Damage(f"the text at byte {self.position:,} has no end, so it may be cut off")
        return str(self.take(found.end() - self.position), "utf-16-le" if wide else "utf-8", "replace").removesuffix(
            "\0"
        )

    def texts(self) -> tuple[str, ...]:
        return tuple(self.text() for _ in range(self.count("Q", 2)))

    def is_at(self, *markers: str, ahead: int = 0) -> bool:
        return self.data.startswith(tuple(map(encoded, markers)), self.position + ahead)

    def skip(self, marker: str) -> bool:
        """Pass an optional marker, and say whether it was there."""
        if found := self.is_at(marker):
            self.take(len(encoded(marker)))
        return found

    def expect(self, marker: str) -> None:
        start = self.position
        if self.take(len(encoded(marker))) != encoded(marker):
            raise Damage(f"the marker {marker} is missing at byte {start:,}, so it may be cut off")

    def flags(self) -> tuple[bool, ...]:
        return self.numbers(f"{self._rank('Q')}?")

    def shape(self) -> Shape:
        """Sizes in the file's order: the fastest axis first."""
        return self.numbers(f"{self._rank('I')}I")

    def old_shape(self) -> Shape:
        """A shape, or the three 64-bit sizes that came before shapes. The upper half of the first tells which."""
        rank, following = (self.data[at : at + 4] for at in (self.position, self.position + 4))
        if not any(rank) or any(following):
            return self.shape()
        width, height, channels = self.numbers("3Q")
        return channels, width, height

    def matrix(self) -> HostArray:
        """A matrix's values, column after column."""
        start, kind = self.position, self.number("c")
        if kind == b"s":
            raise Unsupported("it holds a sparse matrix")
        if kind != b"d":
            raise Damage(f"there is no matrix at byte {start:,}")
        self.expect("BMAT")
        if (size := self.number("Q")) not in FLOATS:
            raise Damage(f"the matrix at byte {start:,} has elements of {size:,} bytes")
        self.text()
        _, rows, columns = self.numbers("iQQ")
        values = self.array(FLOATS[size], rows * columns)
        self.expect("EMAT")
        return values

    def _rank(self, code: str) -> int:
        start, rank = self.position, int(self.number(code))
        if rank > MAX_RANK:
            raise Damage(f"it declares {rank:,} axes at byte {start:,}")
        return rank
