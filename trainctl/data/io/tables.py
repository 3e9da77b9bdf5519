"""A streaming reader of CSV, TSV, JSON Lines and Parquet files. No cell is ever guessed to be a number or missing."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.data.io.delimited import DELIMITERS, MAX_CELL, ONE_COLUMN, BadQuote, Record, records
from trainctl.data.io.encoding import encoding_of
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.extras import require
from trainctl.utils.messages import log

Column = str | int  # a name, in any letter case, or a position from 0
Cell = str | list[str] | bytes  # lists come from JSON and Parquet, and bytes from Parquet

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_SUFFIXES, *_PARQUET_SUFFIXES)
WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip and .xls
GZIP_MAGIC = b"\x1f\x8b"

_LOOKAHEAD = 200  # lines searched for the header and the delimiter
_JSON_LOOKAHEAD = 10_000  # records searched for a field
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "none": ONE_COLUMN}
_USUAL_NAMES = {
    "image": ("image", "img", "file", "filename", "file_name", "path", "image_path", "filepath"),
    "text": ("text", "sentence"),
    "label": ("label", "labels", "class", "target", "category"),
}


class Row(NamedTuple):
    """The requested cells of one row, and where the row is in its file."""

    path: Path
    line: int  # from 1; in Parquet or a JSON array, the row
    cells: dict[str, Cell]
    heading: str = ""  # a delimited row's first cell that is not empty, in whichever column

    @property
    def place(self) -> str:
        return place(self.path, self.line)


class MissingColumn(InputError):
    """An error for a table that lacks a required column."""


def place(path: Path, line: int) -> str:
    """Return a row's location for a message, such as "train.csv, line 3"."""
    unit = "row" if path.suffix.lower() in (*_PARQUET_SUFFIXES, ".json") else "line"
    return f"{path}, {unit} {line}"


def read_table(
    path: str | os.PathLike[str],
    columns: Mapping[str, Column],
    optional: Collection[str] = (),
    header: bool | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Iterator[Row]:
    """Yield a table's rows, with a cell for each key of `columns`. An empty or null cell is `""`.

    Args:
        path: The table.
        columns: For each key, the name or position of its column.
        optional: The keys whose column may be absent. Rows then have no cell for them.
        header: Whether the first row is a header. It matters only when every column is given by number; None then
            takes the first row as a header if it has a usual name, such as `label`.
        encoding: The text encoding, or None to detect it.
        delimiter: A character or its name, such as `tab`, or None to detect it.
    """
    return _read(_WantedColumns(Path(path), columns, optional), header, encoding, delimiter)


class WholeTable(NamedTuple):
    """Every column of a table.

    Attributes:
        names: The columns' names. None if no header was found, and the first row may then be one.
        is_delimited: Whether the table is text with delimiters, as opposed to JSON or Parquet.
        rows: Its rows, each with a cell for every column, in order.
    """

    names: list[str] | None
    is_delimited: bool
    rows: Iterator[Row]


def read_all_columns(
    path: Path, expected: Sequence[str], encoding: str | None = None, delimiter: str | None = None
) -> WholeTable:
    """Open a table to read all of its columns. A line that has some of the `expected` names is taken as its header."""
    wanted = _AllColumns(path, expected)
    rows = _read(wanted, None, encoding, delimiter)
    first = list(islice(rows, 1))
    has_names = not wanted.is_delimited or wanted.count_matches(wanted.found)
    return WholeTable(wanted.found if has_names else None, wanted.is_delimited, chain(first, rows))


def _read(wanted: "_WantedColumns", header: bool | None, encoding: str | None, delimiter: str | None) -> Iterator[Row]:
    path = wanted.path
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic in WORKBOOK_MAGIC or magic.startswith(GZIP_MAGIC):
            raise InputError(f"{path} is a workbook or an archive. Save its table as CSV, or unpack it.")
        if magic == b"PAR1" or path.suffix.lower() in _PARQUET_SUFFIXES:
            yield from _read_parquet(path, wanted)
            return
        encoding = encoding or encoding_of(path)
        with path.open(encoding=encoding) as text:
            lines = chain([text.readline().removeprefix("\ufeff")], text)
            if path.suffix.lower() in JSON_SUFFIXES:
                yield from _read_json(lines, wanted)
            else:
                yield from _read_delimited(lines, wanted, header, delimiter)
    except OSError as error:
        raise InputError(f"Cannot read the table {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not all in {encoding}. Save it as UTF-8, or set data.encoding.") from None
    except BadQuote as error:
        raise InputError(
            f"{place(path, error.args[0])}: a quote is not closed where its cell ends, or a cell is longer than "
            f'{MAX_CELL:,} characters. Within a quoted cell, write a quote twice: "say ""hi""".'
        ) from None


def as_cell(value: Any) -> Cell:
    """Convert a JSON or Parquet value to a cell. Null and NaN become `""`."""
    if isinstance(value, dict):  # an image, as Hugging Face stores one
        value = value.get("bytes") or value.get("path") or json.dumps(value, default=str)
    if isinstance(value, list):
        return [str(as_cell(item)) for item in value]
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        return value
    return str(value).lower() if isinstance(value, bool) else str(value)


def named_delimiter(given: str | None) -> str | None:
    """Return the character that a value of `data.delimiter` stands for."""
    delimiter = _DELIMITER_NAMES.get(given or "", given)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(
            f"'data.delimiter' must be one character or one of {', '.join(_DELIMITER_NAMES)}, not {given!r}."
        )
    return delimiter


class _WantedColumns:
    """The columns to read from one table."""

    def __init__(self, path: Path, columns: Mapping[str, Column], optional: Collection[str]) -> None:
        self.path = path
        self.columns = columns
        self.required = {key: column for key, column in columns.items() if key not in optional}
        self.names = [column for column in self.required.values() if isinstance(column, str)]

    def count_matches(self, names: Sequence[str]) -> int:
        """Count the required names that are among `names`."""
        return sum(1 for name in self.names if positions_of(name, names))

    def are_among(self, names: Sequence[str]) -> bool:
        """Return whether every wanted column is among `names`."""
        return all(positions_of(column, names) for column in self.columns.values())

    def locate(self, names: Sequence[str], delimited: bool = False) -> dict[str, int]:
        """Return each key's position among the table's column `names`. Refuse a missing or ambiguous column."""
        located = {}
        for key, column in self.columns.items():
            positions = positions_of(column, names)
            if len(positions) > 1:
                raise InputError(f"{self.path} has {len(positions)} columns named '{column}'. Rename all but one.")
            if positions:
                located[key] = positions[0]
            elif key in self.required:
                option = f"data.{key.partition(':')[0]}_column"
                listed = abridge((f"{index} '{name[:30]}'" for index, name in enumerate(names)), 12)
                hint = ", or to numbers if it has no header. Or set data.delimiter" if delimited else ""
                raise MissingColumn(
                    f"{self.path} has no column {column!r}. It has: {listed}.\nSet {option} to one of these{hint}."
                )
        return located


class _AllColumns(_WantedColumns):
    """All columns of one table, of which there are at least two. It notes the names that it is shown."""

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        super().__init__(path, {"second": 1}, ())
        self.names = list(expected)
        self.found: list[str] = []
        self.is_delimited = True

    def are_among(self, names: Sequence[str]) -> bool:
        return False

    def locate(self, names: Sequence[str], delimited: bool = False) -> dict[str, int]:
        self.found = list(names)
        self.is_delimited = delimited
        return {str(position): position for position in range(len(names))}


def positions_of(column: Column, names: Sequence[str]) -> list[int]:
    """Return the positions in `names` that `column` matches. Exact matches take precedence over normalized ones."""
    if isinstance(column, int):
        return [column] if 0 <= column < len(names) else []
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if normalize_name(name) == normalize_name(column)]


def normalize_name(name: str) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("# ").casefold())


def _read_delimited(
    lines: Iterator[str], wanted: _WantedColumns, header: bool | None, delimiter_option: str | None
) -> Iterator[Row]:
    """Detect the delimiter and the header from the first lines, and then yield the rows."""
    path = wanted.path
    sample = list(islice(lines, _LOOKAHEAD))
    candidates: Sequence[str] = DELIMITERS
    if excel_hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE):
        candidates = [excel_hint[1]]
        sample[0] = "\n"
    if configured := named_delimiter(delimiter_option):
        candidates = [configured]
    parses = {delimiter: list(records(sample, delimiter)) for delimiter in candidates}
    if not all(parses.values()):
        return
    if wanted.names and header is False:
        raise InputError(f"{path} is set to have no header, so give its columns by number, from 0.")

    named_header = _find_header(parses, wanted) if wanted.names else None
    delimiter, (first_line, names) = named_header or _find_shape(parses, wanted, header)
    positions = wanted.locate(names, delimited=True)
    width = len(names)
    if header is None:
        header = named_header is not None or _has_usual_name(names, positions)
    if not named_header:
        title_lines = [number for number, _ in parses.get(delimiter, ()) if number < first_line]
        if title_lines:
            log.warning(f"{place(path, title_lines[0])} is taken as a title and left out.")

    # Blank lines stand in for the title, so that the line numbers stay right.
    body = chain(["\n"] * (first_line - 1), sample[first_line - 1 :], lines)
    for number, cells in records(body, delimiter, width):
        if header and cells == names:  # the header repeats where files were concatenated
            continue
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{place(path, number)} has {len(cells)} cells, but the table has {width} columns. "
                f"Put quotes around a cell that holds {delimiter!r}, or set another data.delimiter."
            )
        selected: dict[str, Cell] = {key: cells[at] if at < len(cells) else "" for key, at in positions.items()}
        yield Row(path, number, selected, cells[0] or next(filter(None, cells)))


def _has_usual_name(cells: list[str], positions: Mapping[str, int]) -> bool:
    """Return whether any wanted cell holds a usual name for its column, such as `label`."""
    return any(
        normalize_name(cells[position]) in _USUAL_NAMES.get(key.partition(":")[0], ())
        for key, position in positions.items()
    )


def _find_header(parses: dict[str, list[Record]], wanted: _WantedColumns) -> tuple[str, Record] | None:
    """Find the first record with the most of the wanted names. Any lines above it are a title.

    Args:
        parses: The file's first records, as parsed with each candidate delimiter.
        wanted: The columns to read.

    Returns:
        The delimiter and the header, or None if no record has a wanted name.
    """

    def score(candidate: tuple[str, Record]) -> tuple[int, int, int]:
        _, (number, cells) = candidate
        return wanted.count_matches(cells), -number, len(cells)

    candidates = [(delimiter, record) for delimiter, parsed in parses.items() for record in parsed[:20]]
    delimiter, (number, cells) = max(candidates, key=score)
    if not wanted.count_matches(cells):
        return None
    if len(cells) == 1:
        delimiter = ONE_COLUMN
    return delimiter, (number, cells)


def _find_shape(parses: dict[str, list[Record]], wanted: _WantedColumns, header: bool | None) -> tuple[str, Record]:
    """Return the delimiter that splits the most lines into equally many cells, and the first record after any title."""
    min_width = max([1, *(column + 1 for column in wanted.required.values() if isinstance(column, int))])

    def evenness(delimiter: str) -> tuple[bool, float, int]:
        """Return whether the usual width is enough, the fraction of records that have it, and that width."""
        widths = Counter(len(cells) for _, cells in parses[delimiter])
        width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1]))
        return width >= max(2, min_width), count / widths.total(), width

    delimiter = max(parses, key=lambda delimiter: evenness(delimiter)[:2])
    _, fraction, width = evenness(delimiter)
    parsed = parses[delimiter]
    min_fraction = 0.5 if delimiter == "\t" else 0.9
    if width == 1 or (min_width == 1 and not wanted.names and fraction < min_fraction):
        number, cells = parsed[0]
        return ONE_COLUMN, (number, [delimiter.join(cells)])

    # One filled cell is a whole row only if one column is wanted.
    needs_several_cells = min_width > 1 or bool(header) or bool(wanted.names)

    def is_title(record: Record) -> bool:
        _, cells = record
        return not any(cells[1:]) and (needs_several_cells or len(cells) < width)

    number, cells = next(dropwhile(is_title, parsed), parsed[0])
    if not header:
        cells = (cells + [""] * width)[:width]
    return delimiter, (number, cells)


def _read_json(lines: Iterable[str], wanted: _WantedColumns) -> Iterator[Row]:
    path = wanted.path
    objects = _json_objects(lines, path)
    # Any record may lack a field, even the first, so read ahead until every wanted field has been seen.
    lookahead = []
    seen: dict[str, None] = {}
    for number, record in islice(objects, _JSON_LOOKAHEAD):
        lookahead.append((number, record))
        if not record.keys() <= seen.keys():
            known = set(map(normalize_name, seen))
            seen |= dict.fromkeys(name for name in record if normalize_name(name) not in known)
            if wanted.are_among(list(seen)):
                break
    if not lookahead:
        return
    names = list(seen)
    fields = {key: names[position] for key, position in wanted.locate(names).items()}
    for number, record in chain(lookahead, objects):
        cells = {}
        for key, name in fields.items():
            if name not in record:  # this record may spell it differently
                record_names = list(record)
                name = next((record_names[position] for position in positions_of(name, record_names)), name)
            cells[key] = as_cell(record.get(name))
        yield Row(path, number, cells)


def _json_objects(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record as a dict, with its number. A list becomes a dict keyed by position."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # 1.10 stays as it was written
    for number, record in json_values(lines, path, decoder):
        if isinstance(record, list):
            record = {str(index): value for index, value in enumerate(record)}
        if not isinstance(record, dict):
            raise InputError(f'{place(path, number)} must be a JSON object, such as {{"text": "...", "label": "..."}}.')
        yield number, record


def json_values(lines: Iterable[str], path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Yield the numbered values of JSON Lines, or of one JSON array of objects."""
    lines = iter(lines)
    for number, line in enumerate(lines, start=1):
        try:
            if re.match(r"\s*\[\s*(\{|$)", line):  # one array of objects
                yield from enumerate(decoder.decode(line + "".join(lines)), start=1)
            elif line.strip():
                yield number, decoder.decode(line.strip().removeprefix("\ufeff").removesuffix(","))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number + error.lineno - 1} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise InputError(f"{path}, line {number} is nested too deeply.") from None


def _read_parquet(path: Path, wanted: _WantedColumns) -> Iterator[Row]:
    arrow = require("pyarrow", "data")
    parquet = require("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            fields = {key: names[position] for key, position in wanted.locate(names).items()}
            batches = file.iter_batches(1024, columns=list(dict.fromkeys(fields.values())), use_threads=False)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield Row(path, number, {key: as_cell(record[name]) for key, name in fields.items()})
    except arrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}") from None
