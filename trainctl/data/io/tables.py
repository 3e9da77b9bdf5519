"""Streaming the rows of CSV, TSV, JSON Lines and Parquet files. No cell is ever guessed to be a number or missing."""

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

_JSON, _PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON, *_PARQUET)

_LOOKAHEAD = 200  # lines in which the header and the delimiter are sought
_JSON_LOOKAHEAD = 10_000  # records in which a field is sought
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "none": ONE_COLUMN}
_USUAL_NAMES = {
    "image": ("image", "img", "file", "filename", "file_name", "path", "image_path", "filepath"),
    "text": ("text", "sentence"),
    "label": ("label", "labels", "class", "target", "category"),
}


class Row(NamedTuple):
    path: Path
    line: int  # from 1; in Parquet or a JSON array, the row
    cells: dict[str, Cell]
    heading: str = ""  # a delimited row's first cell that is not empty, in whichever column

    @property
    def place(self) -> str:
        return place(self.path, self.line)


class MissingColumn(InputError):
    """The table lacks a column that is not optional."""


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() in (*_PARQUET, '.json') else 'line'} {line}"


def read_table(
    path: str | os.PathLike[str],
    columns: Mapping[str, Column],
    optional: Collection[str] = (),
    header: bool | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Iterator[Row]:
    """The rows, with a cell for each key of `columns`. An empty or null cell is `""`.

    A key in `optional` has no cells if the table lacks its column. `header` matters only when every column is given
    by number; None then takes the first row as a header if it has a usual name, such as `label`.
    """
    path, wanted = Path(path), _Wanted(Path(path), columns, optional)
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
            raise InputError(f"{path} is a workbook or an archive. Save its table as CSV, or unpack it.")
        if start == b"PAR1" or path.suffix.lower() in _PARQUET:
            yield from _parquet(path, wanted)
            return
        encoding = encoding or encoding_of(path)
        with path.open(encoding=encoding) as text:
            lines = chain([text.readline().removeprefix("\ufeff")], text)
            if path.suffix.lower() in _JSON:
                yield from _json(lines, wanted)
            else:
                yield from _delimited(lines, wanted, header, delimiter)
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
    if isinstance(value, dict):  # an image, as Hugging Face stores one
        value = value.get("bytes") or value.get("path") or json.dumps(value, default=str)
    if isinstance(value, list):
        return [str(as_cell(item)) for item in value]
    if value is None or value != value:
        return ""
    return value if isinstance(value, bytes) else str(value).lower() if isinstance(value, bool) else str(value)


def named_delimiter(given: str | None) -> str | None:
    """The character that `data.delimiter` stands for."""
    delimiter = _DELIMITER_NAMES.get(given or "", given)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(
            f"'data.delimiter' must be one character or one of {', '.join(_DELIMITER_NAMES)}, not {given!r}."
        )
    return delimiter


class _Wanted:
    def __init__(self, path: Path, columns: Mapping[str, Column], optional: Collection[str]) -> None:
        self.path, self.columns = path, columns
        self.required = {key: column for key, column in columns.items() if key not in optional}
        self.names = [column for column in self.required.values() if isinstance(column, str)]

    def matches(self, names: Sequence[str]) -> int:
        """How many of the required names are among `names`."""
        return sum(bool(_positions(name, names)) for name in self.names)

    def locate(self, names: Sequence[str], delimited: bool = False) -> dict[str, int]:
        found = {}
        for key, column in self.columns.items():
            positions = _positions(column, names)
            if len(positions) > 1:
                raise InputError(f"{self.path} has {len(positions)} columns named '{column}'. Rename all but one.")
            if positions:
                found[key] = positions[0]
            elif key in self.required:
                option = f"data.{key.partition(':')[0]}_column"
                listed = abridge((f"{index} '{name[:30]}'" for index, name in enumerate(names)), 12)
                numbers = ", or to numbers if it has no header. Or set data.delimiter" if delimited else ""
                raise MissingColumn(
                    f"{self.path} has no column {column!r}. It has: {listed}.\nSet {option} to one of these{numbers}."
                )
        return found


def _positions(column: Column, names: Sequence[str]) -> list[int]:
    if isinstance(column, int):
        return [column] if 0 <= column < len(names) else []
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if _folded(name) == _folded(column)]


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("# ").casefold())


def _delimited(lines: Iterator[str], wanted: _Wanted, header: bool | None, given: str | None) -> Iterator[Row]:
    path, sample = wanted.path, list(islice(lines, _LOOKAHEAD))
    delimiters: Sequence[str] = DELIMITERS
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE):  # Excel's own hint
        delimiters, sample[0] = [stated[1]], "\n"
    if given := named_delimiter(given):
        delimiters = [given]
    readings = {delimiter: list(records(sample, delimiter)) for delimiter in delimiters}
    if not all(readings.values()):
        return
    if wanted.names and header is False:
        raise InputError(f"{path} is said to have no header, so give its columns by number, from 0.")
    found = _find_header(readings, wanted) if wanted.names else None
    delimiter, (first, names) = found or _find_shape(readings, wanted, header)
    positions, width = wanted.locate(names, delimited=True), len(names)
    if header is None:
        usual = (_folded(names[at]) in _USUAL_NAMES.get(key.partition(":")[0], ()) for key, at in positions.items())
        header = bool(found) or any(usual)
    if not found and (titles := [number for number, _ in readings.get(delimiter, ()) if number < first]):
        log.warning(f"{place(path, titles[0])} is taken as a title and left out.")

    body = chain(["\n"] * (first - 1), sample[first - 1 :], lines)
    for number, cells in records(body, delimiter, width):
        if header and cells == names:  # again, too, where files were joined
            continue
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{place(path, number)} has {len(cells)} cells, but the table has {width} columns. "
                f"Put quotes round a cell that holds {delimiter!r}, or name another data.delimiter."
            )
        chosen: dict[str, Cell] = {key: cells[at] if at < len(cells) else "" for key, at in positions.items()}
        yield Row(path, number, chosen, cells[0] or next(filter(None, cells)))


def _find_header(readings: dict[str, list[Record]], wanted: _Wanted) -> tuple[str, Record] | None:
    """The first record with the most of the wanted names. What stands above it is a title."""
    candidates = [(delimiter, record) for delimiter, found in readings.items() for record in found[:20]]
    delimiter, record = max(candidates, key=lambda each: (wanted.matches(each[1][1]), -each[1][0], len(each[1][1])))
    if not wanted.matches(record[1]):
        return None
    return ONE_COLUMN if len(record[1]) == 1 else delimiter, record


def _find_shape(readings: dict[str, list[Record]], wanted: _Wanted, header: bool | None) -> tuple[str, Record]:
    """The delimiter that cuts the most lines into equally many cells, and the first record that is no title."""
    needed = max([1, *(column + 1 for column in wanted.required.values() if isinstance(column, int))])

    def evenness(delimiter: str) -> tuple[bool, float, int]:
        widths = Counter(len(cells) for _, cells in readings[delimiter])
        width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1]))
        return width >= max(2, needed), count / widths.total(), width

    delimiter = max(readings, key=lambda delimiter: evenness(delimiter)[:2])
    _, share, width = evenness(delimiter)
    found = readings[delimiter]
    if width == 1 or (needed == 1 and not wanted.names and share < (0.5 if delimiter == "\t" else 0.9)):
        return ONE_COLUMN, (found[0][0], [delimiter.join(found[0][1])])
    alone = needed > 1 or header or wanted.names  # one filled cell is a whole row only if one column is wanted
    rows = dropwhile(lambda record: not any(record[1][1:]) and (alone or len(record[1]) < width), found)
    number, cells = next(rows, found[0])
    return delimiter, (number, (cells + [""] * width)[:width] if not header else cells)


def _json(lines: Iterable[str], wanted: _Wanted) -> Iterator[Row]:
    path = wanted.path
    records = _json_objects(lines, path)
    # Any record may lack a field, the first too.
    first = []
    seen: dict[str, None] = {}
    for number, record in islice(records, _JSON_LOOKAHEAD):
        first.append((number, record))
        if not record.keys() <= seen.keys():
            known = set(map(_folded, seen))
            seen |= dict.fromkeys(name for name in record if _folded(name) not in known)
            if all(_positions(column, list(seen)) for column in wanted.columns.values()):
                break
    names = list(seen)
    keys = {key: names[at] for key, at in wanted.locate(names).items()} if first else {}
    for number, record in chain(first, records):
        cells = {}
        for key, name in keys.items():
            if name not in record:
                own = list(record)
                name = next((own[at] for at in _positions(name, own)), name)
            cells[key] = as_cell(record.get(name))
        yield Row(path, number, cells)


def _json_objects(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, record in _json_records(lines, path):
        if isinstance(record, list):
            record = {str(index): value for index, value in enumerate(record)}
        if not isinstance(record, dict):
            raise InputError(f'{place(path, number)} must be a JSON object, such as {{"text": "...", "label": "..."}}.')
        yield number, record


def _json_records(lines: Iterable[str], path: Path) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # 1.10 stays as it was written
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


def _parquet(path: Path, wanted: _Wanted) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "hf"), require("pyarrow.parquet", "hf")
    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            keys = {key: names[at] for key, at in wanted.locate(names).items()}
            batches = file.iter_batches(1024, columns=list(dict.fromkeys(keys.values())), use_threads=False)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield Row(path, number, {key: as_cell(record[name]) for key, name in keys.items()})
    except arrow.ArrowException as error:
        raise InputError(f"{path} is not a sound Parquet file: {error}") from None
