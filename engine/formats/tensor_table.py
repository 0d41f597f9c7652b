"""One tensor as a table of numbers, as a spreadsheet, pandas or numpy.savetxt writes it."""

import csv
import re
from contextlib import suppress

import numpy as np

from nodewise.engine.formats.cntk_text import read_number
from nodewise.engine.formats.stored import Stored, unreadable
from nodewise.engine.formats.tensor_json import bool_or_numbers

Rows = dict[int, list[str]]  # By line number.
INTEGER = re.compile(r"(?!-0+$)[+-]?[0-9]{1,19}")  # -0 is a float, to keep its sign.
SKIPPED = re.compile(r'[\s,;"]*$|#(?![A-Z/0]+[!?]|N/A)')  # Empty, or a comment. #DIV/0! and #N/A are cells.
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def read_table(text: str, file_name: str) -> Stored:
    try:
        lines = _rows(text)
        rows = _with_decimal_points(_body(dict(lines)))
        width = len(next(iter(rows.values())))
        table = np.array([_numbers(line, cells, width) for line, cells in rows.items()], object)
        array = bool_or_numbers(table, set(map(type, table.flat)), "it")
    except (ValueError, csv.Error) as error:
        raise unreadable(file_name, f"taken as CSV, {error}") from error
    headed = f"{file_name} has headings, so it was read from line {min(rows)}." if len(rows) < len(lines) else None
    return Stored(array, file_name, typed=False, shaped=False, remark=headed)


def _rows(text: str) -> Rows:
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if not SKIPPED.match(line)}
    last = next(reversed(lines.values()), "").strip()
    delimiter = next((mark for mark in ";\t," if mark in last), None)
    if delimiter is None:
        return {n: [cell.strip('"') for cell in line.split()] for n, line in lines.items()}
    return {
        n: [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        for n, line in lines.items()
    }


def _is_number(cell: str) -> bool:
    with suppress(ValueError):
        read_number(cell.replace(",", "."))
        return True
    return False


def _body(rows: Rows) -> Rows:
    """Without the header, and without the column of row labels that an empty first heading announces."""
    header: list[str] = []
    for line, cells in list(rows.items()):
        if any(map(_is_number, cells)) and not _counts_columns(cells, rows):
            break
        header = rows.pop(line)
        if any(map(_is_number, header)):
            break
    if not rows:
        raise ValueError("it has no row of numbers")
    start = int(header[:1] == [""] and len(header) > 1)
    # A spreadsheet may add columns with neither a heading nor a value.
    end = max(n + 1 for cells in (header, *rows.values()) for n, cell in enumerate(cells) if cell)
    return {line: cells[start:end] for line, cells in rows.items()}


def _counts_columns(cells: list[str], rows: Rows) -> bool:
    """pandas heads nameless columns 0, 1, 2. Above rows of whole numbers, that may as well be data."""
    headings = cells[1:] if cells[0] == "" else cells
    if headings != [str(n) for n in range(len(headings))]:
        return False
    below = [cell for row in rows.values() if row is not cells for cell in row]
    return cells[0] == "" or (len(cells) > 1 and bool(below) and not any(map(INTEGER.fullmatch, below)))


def _with_decimal_points(rows: Rows) -> Rows:
    commas = [(line, cell) for line, cells in rows.items() for cell in cells if "," in cell]
    points = any("." in cell for cells in rows.values() for cell in cells)
    if commas and (points or all(THOUSANDS.fullmatch(cell) for _, cell in commas)):
        line, cell = commas[0]
        raise ValueError(f"the comma of {cell[:30]!r} on line {line} may mark thousands. Write numbers as 1234.5")
    return {line: [cell.replace(",", ".") for cell in cells] for line, cells in rows.items()}


def _numbers(line: int, cells: list[str], width: int) -> list[int | float]:
    if len(cells) != width:
        raise ValueError(f"line {line} has {len(cells)} values, where the first row has {width}")
    try:
        return [int(cell) if INTEGER.fullmatch(cell) else read_number(cell) for cell in cells]
    except ValueError as error:
        raise ValueError(f"on line {line}, {error}") from error
