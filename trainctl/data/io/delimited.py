"""The records of CSV and its relatives, as spreadsheets save them and as people type them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

Record = tuple[int, list[str]]  # its first line's number, and its cells

DELIMITERS = ("\t", ";", ",", "|")
ONE_COLUMN = "\x1f"
MAX_CELL = 10_000_000  # characters


class BadQuote(Exception):
    """Its argument is the number of the line."""


def records(lines: Iterable[str], delimiter: str, width: int | None = None) -> Iterator[Record]:
    """Blank records are left out. Without `width`, as when a file is first looked at, no quote is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    feed = _Feed(lines)
    reader, number = csv.reader(feed, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    while True:
        feed.taken = []
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = _typed(feed, delimiter, width, number)
        if cells is None:
            return
        # Programs write TSV with no quoting, so two stray quotes must not make one cell of the rows between them.
        if delimiter == "\t" and len(feed.taken) > 1 and _whole_rows(feed.taken, width):
            cells = feed.keep_first().split(delimiter)
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells):
            yield number, cells
        number += len(feed.taken)


def _whole_rows(lines: list[str], width: int | None) -> bool:
    widths = {line.count("\t") + 1 for line in lines if line.strip()}
    return len(widths) == 1 and widths != {1} and width in (None, *widths)


def _typed(feed: "_Feed", delimiter: str, width: int | None, number: int) -> list[str]:
    """A line whose quotes are not CSV's: they belong to the text, if that gives the right number of cells."""
    line = feed.keep_first()
    tidied = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([tidied], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(delimiter)
    unclosed = delimiter != "\t" and any(cell.count('"') % 2 and cell.lstrip().startswith('"') for cell in cells)
    if width is not None and (len(cells) != width or unclosed or len(line) > MAX_CELL):
        raise BadQuote(number)
    return cells


class _Feed:
    """Lines for `csv.reader`, which can be taken back from it."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        return self.taken[-1]

    def keep_first(self) -> str:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0].rstrip("\n")
