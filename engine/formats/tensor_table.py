"""The values of a CSV file. They are read once the input's type is known, so that no digit is lost on the way."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np

from nodewise.engine.formats.cntk_text import read_number
from nodewise.engine.formats.table_layout import COMMENT, ONE_COLUMN, PADDING, Layout, Row
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.ir.precision import is_float

WITH_COMMA = re.compile(r"[-+\u2212]?[\d.]*,\d+(e[-+]?\d+)?", re.IGNORECASE)
WITH_POINT = re.compile(r"[-+\u2212]?[\d,]*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2},\d{3}")
TRUTH = {"true": "1", "false": "0"}
ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Table:
    layout: Layout
    rows: int
    may_be_two_columns: bool = False  # Its one column has decimal commas, under what may be a title.

    @classmethod
    def of(cls, layout: Layout) -> "Table":
        """Raises ValueError if the rows differ in length, or a comma may be no decimal comma."""
        rows, doubt, decimal = 0, "", False
        for line, cells in layout.rows():
            rows += 1
            for cell in map(str.strip, cells) if not decimal and "," in "".join(cells) else ():
                if WITH_COMMA.fullmatch(cell):
                    doubt = doubt or f"the comma of {cell[:30]!r} on line {line} may mark thousands"
                    decimal = decimal or not THOUSANDS.fullmatch(cell)
        points = (WITH_POINT.fullmatch(cell.strip()) for _, cells in layout.rows() for cell in cells if "." in cell)
        if doubt and (not decimal or any(points)):
            raise ValueError(f"{doubt}. Write numbers as 1234.5")
        return cls(layout, rows, decimal and layout.delimiter == ONE_COLUMN)

    @cached_property
    def by_column(self) -> list[tuple[HostArray, HostArray]]:
        """Line numbers and cells, kept so that the file is not read anew for each column."""
        rows, blocks = self.layout.rows(), []
        while block := list(itertools.islice(rows, ROWS_AT_ONCE)):
            lines, cells = zip(*block, strict=True)
            blocks.append((np.array(lines), np.array(cells, np.dtypes.StringDType())))
        return blocks

    @cached_property
    def has_inner_comments(self) -> bool:
        return any(not line for line, _ in self.layout.records())


@dataclass(frozen=True, eq=False)
class Cells:
    """A whole table, or one of its columns."""

    table: Table
    column: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.table.rows, len(self.table.layout.columns) if self.column is None else 1

    def read(self, dtype: DType) -> HostArray:
        """In a type that holds every value of `dtype`. Raises ValueError for a cell that is no such value."""
        if dtype.kind == "O" and self.column is not None:
            if self.table.has_inner_comments:
                raise ValueError(f"a line that begins with {COMMENT!r} may be a comment or text. Quote it or delete it")
            return self._array(_text, dtype)
        if is_float(dtype) or dtype.kind in "Oc":
            return self._array(_float, np.dtype(np.float64))
        return self._array(_integer, dtype if dtype == np.uint64 else np.dtype(np.int64))

    def _rows(self) -> Iterator[Row]:
        if self.column is None:
            return self.table.layout.rows()
        blocks = ((lines.tolist(), cells[:, self.column, None].tolist()) for lines, cells in self.table.by_column)
        return (row for lines, cells in blocks for row in zip(lines, cells, strict=True))

    def _array(self, read: Callable[[str], object], dtype: DType) -> HostArray:
        array = np.empty(self.shape, dtype)
        for index, (line, cells) in enumerate(self._rows()):
            try:
                array[index] = list(map(read, cells))
            except ArithmeticError as error:
                raise ValueError(f"on line {line}, a number does not fit {dtype}") from error
            except ValueError as error:
                raise ValueError(f"on line {line}, {error}") from error
        return array


def _plain(cell: str) -> str:
    word = cell.strip(PADDING).replace(",", ".").replace("\u2212", "-")
    return TRUTH.get(word.lower(), word)


def _float(cell: str) -> float:
    try:
        return read_number(cell)
    except ValueError as error:
        refusal = error
    try:
        return read_number(word := _plain(cell))
    except ValueError:
        advice = (
            f". A comment begins with {COMMENT!r}"
            if word[:1] == "#"
            else ""
            if word
            else ". Write nan if it is missing"
        )
        raise ValueError(f"{refusal}{advice}") from None


def _integer(cell: str) -> int:
    if cell.isdecimal() and len(cell) < 20:
        return int(cell)
    if not _float(cell).is_integer() or (exact := Decimal(_plain(cell))) != int(exact):
        raise ValueError(f"{cell[:30]!r} is not an integer, and the input takes integers")
    return int(exact)


def _text(cell: str) -> str:
    if "\ufffd" in cell:
        raise ValueError(f"{cell[:30]!r} is not UTF-8. Save the file as UTF-8")
    return cell
