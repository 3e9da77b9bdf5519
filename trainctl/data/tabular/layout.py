"""Finding a table's header, and a trained model's columns in another table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from trainctl.data.io.summary_rows import is_summary_heading
from trainctl.data.io.tables import Cell, Column, Row, positions_of, read_all_columns
from trainctl.data.tabular.cells import Gaps
from trainctl.data.tabular.dates import is_date
from trainctl.data.tabular.numbers import is_number
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log

_SAMPLE_ROWS = 200  # that tell a header from data
_MIN_ROWS_ABOVE_TOTAL = 3

RowCells = tuple[Row, list[str]]
"""A row, and its cells as text."""


class FileOptions(NamedTuple):
    """The keys `data.header`, `data.encoding` and `data.delimiter`."""

    header: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None


@dataclass
class OpenTable:
    """A table whose rows are yet to be read.

    Attributes:
        path: Its file.
        names: Its columns' names. Without a header they are the positions, from "0".
        has_header: Whether the file names its columns.
        is_delimited: Whether it is text with delimiters, as opposed to JSON or Parquet.
        rows: Its rows, with the cells in the order of `names`.
    """

    path: Path
    names: list[str]
    has_header: bool
    is_delimited: bool
    rows: Iterator[RowCells]

    def find(self, column: Column) -> int | None:
        """Return the position of a column, given by name or by position, or None if the table lacks it."""
        if isinstance(column, int) and column < 0:
            column += len(self.names)
        positions = positions_of(column, self.names)
        if len(positions) > 1:
            raise InputError(f"{self.path} has {len(positions)} columns named '{column}'. Rename all but one.")
        return positions[0] if positions else None

    def require(self, column: Column, key: str) -> int:
        """Return the position of the column that the config key `key` names."""
        position = self.find(column)
        if position is not None:
            return position
        if not self.has_header and self.names == _positions_as_names(len(self.names)):
            advice = f"It has no header, so give a position from 0 to {len(self.names) - 1}, or set data.header=true."
        else:
            advice = suggest(column, (name[:40] for name in self.names))
        raise InputError(f"'{key}': {self.path} has no column {column!r}. {advice}")


def open_table(path: Path, expected: Sequence[str], options: FileOptions, gaps: Gaps) -> OpenTable:
    """Open a table, and find out whether it has a header.

    Args:
        path: The table.
        expected: Names by which to know its header, below any title. Without a match, the first rows' contents tell.
        options: How to read it, as far as the user has said.
        gaps: The cells that stand for a missing value.
    """
    hints = [] if options.header is False else expected
    found = read_all_columns(path, hints, options.encoding, options.delimiter)
    rows = ((row, [_text(row, cell) for cell in row.cells.values()]) for row in found.rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    names = found.names
    if names is None and sample:
        has_header = options.header
        if has_header is None:
            has_header = _starts_with_header([cells for _, cells in sample], gaps)
        names = sample[0][1] if has_header else None
    header = names
    # The header comes again where files were joined.
    body = _without_total((row, cells) for row, cells in chain(sample, rows) if cells != header)
    first = next(body, None)
    if first is None:
        raise InputError(f"{path} has no rows.")
    positions = _positions_as_names(len(first[1]))
    names = [name or position for name, position in zip(names or positions, positions, strict=True)]
    return OpenTable(path, names, header is not None, found.is_delimited, chain([first], body))


def adopt_names(table: OpenTable, names: Sequence[str], labels: Sequence[str]) -> None:
    """Give a table without a header the `names` of the training table's columns, with or without its `labels`."""
    unlabelled = [name for name in names if name not in labels]
    width = len(table.names)
    if width not in (len(names), len(unlabelled)):
        raise InputError(
            f"{table.path} has no header and {width} columns, but the training table had {len(names)}, or "
            f"{len(unlabelled)} without the label. Give it those, in the same order."
        )
    table.names = list(names) if width == len(names) else unlabelled


def require_columns(table: OpenTable, names: Sequence[str]) -> dict[str, int]:
    """Return the position of each column that a trained model takes, by its name in training."""
    positions = {name: table.find(name) for name in names}
    if missing := [f"'{name}'" for name, position in positions.items() if position is None]:
        has = abridge((f"'{name[:30]}'" for name in table.names), 12)
        advice = "" if table.has_header else " If it has the training table's columns in order, set data.header=false."
        found = f"It has {has}." if table.has_header else "It has no header."
        raise InputError(f"{table.path} lacks columns that the model takes: {abridge(missing)}. {found}{advice}")
    return {name: position for name, position in positions.items() if position is not None}


def _without_total(rows: Iterator[RowCells]) -> Iterator[RowCells]:
    """Leave out a last row that starts with `Total`, unless an earlier one does. `Average` may well be a category."""
    held: RowCells | None = None
    has_held = False
    for number, (row, cells) in enumerate(rows):
        if held:
            yield held
            held = None
        is_total = is_summary_heading(row.heading) and row.heading.casefold() not in ("average", "mean")
        if is_total and not has_held and number >= _MIN_ROWS_ABOVE_TOTAL:
            held = (row, cells)
        else:
            yield row, cells
        has_held = has_held or is_total
    if held:
        log.info(f"{held[0].place} sums up the rows above it, and is left out.")


def _positions_as_names(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def _text(row: Row, cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bytes):
        raise InputError(f"{row.place} holds bytes. For images in a table, use data=image_table.")
    return "|".join(cell)


def _starts_with_header(rows: list[list[str]], gaps: Gaps) -> bool:
    """Return whether the first row stands out: with words above the numbers, and no cell that comes again below."""
    first = rows[0]
    if first == _positions_as_names(len(first)):  # as pandas writes unnamed columns
        return True
    below = [row for row in rows[1:] if row != first]
    if not below:
        return False

    def is_value(text: str) -> bool:
        return is_number(text) or is_date(text)

    above_values = []
    for top, column in zip(first, zip(*below, strict=True), strict=True):
        cells = {cell for cell in column if not gaps.in_numbers(cell)}
        if cells and all(map(is_value, cells)):
            above_values.append(top)
        elif top in cells:
            return False
    return not above_values or any(not is_value(top) and not gaps.in_numbers(top) for top in above_values)
