"""A parser for CSV and similar formats that accepts both spreadsheet exports and hand-typed files."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

Record = tuple[int, list[str]]
"""The number of a record's first line, and its cells."""

DELIMITERS = ("\t", ";", ",", "|")
ONE_COLUMN = "\x1f"  # a delimiter that text does not contain, so each line is one cell
MAX_CELL = 10_000_000  # characters


class BadQuote(Exception):
    """A quote that is not closed where its cell ends. The exception's argument is the line number."""


def records(lines: Iterable[str], delimiter: str, width: int | None = None) -> Iterator[Record]:
    """Parse `lines` into records, skipping blank ones.

    Args:
        lines: The file's lines, with their line endings.
        delimiter: The character between cells.
        width: The table's number of columns. With None, as while detecting the format, bad quotes raise no error.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    source = _RewindableLines(lines)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    while True:
        source.consumed = []
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = _parse_leniently(source, delimiter, width, line_number)
        if cells is None:
            return
        # Programs write TSV with no quoting, so two stray quotes must not make one cell of the rows between them.
        if delimiter == "\t" and len(source.consumed) > 1 and _are_complete_rows(source.consumed, width):
            cells = source.keep_first().split(delimiter)
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells):
            yield line_number, cells
        line_number += len(source.consumed)


def _are_complete_rows(lines: list[str], width: int | None) -> bool:
    """Return whether each of `lines` has enough tabs to be a row by itself."""
    widths = {line.count("\t") + 1 for line in lines if line.strip()}
    return len(widths) == 1 and widths != {1} and width in (None, *widths)


def _parse_leniently(source: "_RewindableLines", delimiter: str, width: int | None, line_number: int) -> list[str]:
    """Split a line whose quoting is not valid CSV.

    Its quotes are kept as part of the text, if that gives the right number of cells.
    """
    line = source.keep_first()
    trimmed = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([trimmed], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(delimiter)
    unclosed = delimiter != "\t" and any(cell.count('"') % 2 and cell.lstrip().startswith('"') for cell in cells)
    if width is not None and (len(cells) != width or unclosed or len(line) > MAX_CELL):
        raise BadQuote(line_number)
    return cells


class _RewindableLines:
    """An iterator of lines for `csv.reader` that can put back the lines that a record consumed."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._put_back: deque[str] = deque()
        self.consumed: list[str] = []

    def __iter__(self) -> "_RewindableLines":
        return self

    def __next__(self) -> str:
        self.consumed.append(self._put_back.popleft() if self._put_back else next(self._lines))
        return self.consumed[-1]

    def keep_first(self) -> str:
        """Return the first consumed line, and put the others back to be read again."""
        self._put_back.extendleft(reversed(self.consumed[1:]))
        del self.consumed[1:]
        return self.consumed[0].rstrip("\n")
