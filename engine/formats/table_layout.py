"""Which cells of a CSV file are values. The csv module reads it, and docs/files.md states the rule."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

Row = tuple[int, list[str]]  # With its line number.

COMMENT = "# "  # As numpy.savetxt writes it. With no space, it may be an error of Excel's in any language: #NV, ####.
EXCEL_HINT = "sep="
PADDING = ' \t\xa0"'
BLANK = " \t\r\n,;"
ONE_COLUMN = "\x1f"  # The csv module wants a delimiter.
QUOTED = re.compile(r'"[^"]*"')
# A heading begins with a letter. These words do too, but programs write them in place of a number.
NAME = re.compile(r"(?!(nan|inf|infinity|true|false|n[./]?a\.?|null|none|err:\d+)$)[^\W\d]", re.IGNORECASE)
NO_NAME = re.compile(r"#|[-+\u2212]?([\d.,]+(e[-+]?\d+)?|nan|inf|infinity)$", re.IGNORECASE)
INTEGER = re.compile(r"[+-]?\d+")
FEWEST_COUNTED = 3  # Rows of data begin with 0 or 0,1 too often for that to be taken for pandas' heading.


@dataclass(frozen=True)
class Layout:
    data: bytes
    delimiter: str
    first_line: int  # Of the values.
    columns: range
    headings: Sequence[str] = ()
    spaced: bool = False  # The first row has a space after its separators, which is then no part of a text.

    def records(self) -> Iterator[Row]:
        """All from the first line of values on. A comment is a blank record with the line number 0."""
        number, is_between_records = 0, True

        def lines() -> Iterator[str]:
            nonlocal number, is_between_records
            for line, text in itertools.islice(enumerate(_text(self.data), 1), self.first_line - 1, None):
                is_comment = is_between_records and text.startswith(COMMENT)
                if is_comment and self.headings and text.count(self.delimiter) + 1 >= self.columns.stop > 1:
                    raise ValueError(f"line {line} may be a comment or a row. Delete it, or quote its first cell")
                number, is_between_records = 0 if is_comment else line, False
                yield text if number else ""

        try:
            for cells in _reader(lines(), self.delimiter, self.spaced):
                yield number, cells
                is_between_records = True
        except csv.Error as error:
            raise ValueError(f"line {number} has a quote that is out of place or is never closed ({error})") from error

    def rows(self) -> Iterator[Row]:
        """The values. An empty row above another is a row of missing values, unless it is a blank line in a table."""
        start, stop, gap, last = self.columns.start, self.columns.stop, 0, 0
        for line, cells in self.records():
            if not any(map(str.strip, cells)) and cells != [""]:  # pandas writes a lone NaN as "".
                gap = gap or (line if len(cells) > 1 or stop == 1 else 0)
                last = last or line * (len(cells) == stop > 1)  # That is how pandas writes a row of NaN.
                continue
            if gap:
                raise _no_values(gap)
            if len(cells) < stop or any(map(str.strip, cells[stop:])):
                raise ValueError(f"line {line} has {_width(cells)} values, where the first row has {stop}")
            yield line, cells[start:stop]
        if last:
            raise _no_values(last)


def _no_values(line: int) -> ValueError:
    return ValueError(f"line {line} is a row with no values. Delete it, or write nan for a missing value")


def layout_of(data: bytes) -> Layout:
    top = _without_titles(_filled_lines(data))
    if not top:
        raise ValueError("it has no row of numbers")
    (line, text), below = top[0], top[1:]
    hint = _text(data).readline().rstrip("\r\n")
    is_hinted = hint[:-1] == EXCEL_HINT and hint[-1] != '"'
    delimiter = hint[-1] if is_hinted else _delimiter(text, below[0][1] if below else text)
    cells = _cells(text, delimiter)
    plain = Layout(data, delimiter, line, range(max(_width(cells), 1)), spaced=f"{delimiter} " in QUOTED.sub("", text))
    cells = cells[: plain.columns.stop]
    if not below:
        if _are_names(cells):
            raise ValueError("it has no row of numbers")
        return plain
    indexed = int(len(cells) > 1 and not cells[0])
    headed = replace(plain, first_line=line + 1, columns=plain.columns[indexed:], headings=cells[indexed:])
    if _are_names(cells):
        return headed
    if any(heading != str(number) for number, heading in enumerate(headed.headings)):
        return plain
    values = (cell.strip(PADDING) for _, row in headed.rows() for cell in row)
    if indexed or (len(cells) >= FEWEST_COUNTED and not any(map(INTEGER.fullmatch, values))):
        return headed
    raise ValueError(
        f"line {line}, {text.strip()[:30]!r}, may be values or pandas' numbering of the columns. "
        "If it is pandas', delete it or save with header=False. If it is values, write its 0 as 0.0"
    )


def _text(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace", newline="")


def _reader(lines: Iterator[str], delimiter: str, spaced: bool) -> Iterator[list[str]]:
    if delimiter == " ":
        lines, spaced = map(str.strip, lines), True
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)


def _filled_lines(data: bytes) -> Iterator[tuple[int, str]]:
    lines = enumerate(_text(data), 1)
    return ((n, text) for n, text in lines if text.strip(BLANK) and not text.startswith((COMMENT, EXCEL_HINT)))


def _without_titles(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    """The first two rows of the table. A title is a lone cell of text above the headings of several columns."""
    top: list[tuple[int, str]] = []
    for line, text in lines:
        top.append((line, text))
        if top[1:] and text.count('"') % 2:  # A value that goes on in the next line.
            break
        cells = _cells(text, _delimiter(text, ""))
        if _width(cells) > 1 and _are_names(cells):
            return [top[-1], *itertools.islice(lines, 1)]
        if not _are_names(cells):
            break
    return [*top, *itertools.islice(lines, 1)][:2]


def _delimiter(first: str, second: str) -> str:
    bare = QUOTED.sub("x", first).rstrip()
    if mark := next((mark for mark in "\t;," if mark in bare), None):
        return mark
    # The heading of a lone column may be several words.
    spaced = " " in bare.strip() and (" " in second.strip() or not _are_names([first.strip().strip(PADDING)]))
    return " " if spaced else ONE_COLUMN


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip(PADDING) for cell in next(_reader(iter([text]), delimiter, True))]
    except csv.Error as error:
        raise ValueError(f"the row {text[:30]!r} has a quote that is out of place or is never closed") from error


def _width(cells: Sequence[str]) -> int:
    """A spreadsheet may add columns with neither a heading nor a value."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _are_names(cells: Sequence[str]) -> bool:
    return not any(map(NO_NAME.match, cells)) and any(map(NAME.match, cells))
