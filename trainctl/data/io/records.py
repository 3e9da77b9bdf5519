"""A streaming reader of tables whose cells hold lists and objects, such as dialogues."""

import gzip
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.tables import (
    GZIP_MAGIC,
    JSON_SUFFIXES,
    WORKBOOK_MAGIC,
    MissingColumn,
    json_values,
    normalize_name,
    read_table,
)
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require


def read_records(
    path: Path, layouts: Sequence[Sequence[str]], names: Collection[str], encoding: str | None, delimiter: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location and its values, with lists and objects as they are. JSON may be gzipped.

    The kind of file is told by its contents. The keys of a row are spelled as `normalize_name` gives them.

    Args:
        path: The table.
        layouts: Sets of columns. The first that a delimited file has identifies its header.
        names: All the columns to read from a delimited file.
        encoding: The text encoding, or None to detect it.
        delimiter: A character or its name, or None to detect it.
    """
    with _reading_errors(path, encoding):
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _located(path, "row", _parquet_records(path))
            return
        is_gzip = magic.startswith(GZIP_MAGIC)
        if magic not in WORKBOOK_MAGIC:
            encoding = encoding or ("utf-8" if is_gzip else encoding_of(path))
            with gzip.open(path, "rt", encoding=encoding) if is_gzip else path.open(encoding=encoding) as text:
                start = text.read(4096).lstrip("\ufeff \t\r\n")
                if is_gzip or start.startswith(("{", "[")) or path.suffix.lower() in JSON_SUFFIXES:
                    text.seek(0)
                    lines = chain([text.readline().removeprefix("\ufeff")], text)
                    decoder = json.JSONDecoder(parse_float=_WrittenFloat)
                    unit = "row" if start.startswith("[") else "line"
                    yield from _located(path, unit, json_values(lines, path, decoder))
                    return
    yield from _delimited_records(path, layouts, names, encoding, delimiter)


class _WrittenFloat(float):
    """A number from JSON whose `str` is as it was written, such as 1.10."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def _located(path: Path, unit: str, numbered: Iterable[tuple[int, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, record in numbered:
        where = f"{path}, {unit} {number}"
        if not isinstance(record, dict):
            raise InputError(f"{where} must be a JSON object, with a name for each value.")
        yield where, {normalize_name(name): value for name, value in record.items()}


def _delimited_records(
    path: Path, layouts: Sequence[Sequence[str]], names: Collection[str], encoding: str | None, delimiter: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    columns = {name: name for name in names}
    failures = []
    for required in layouts:
        rows = read_table(path, columns, columns.keys() - set(required), None, encoding, delimiter)
        try:
            first = list(islice(rows, 1))
        except MissingColumn as error:
            failures.append(error)
            continue
        yield from ((row.place, dict(row.cells)) for row in chain(first, rows))
        return
    raise failures[-1]


@contextmanager
def _reading_errors(path: Path, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read the table {path}: {getattr(error, 'strerror', None) or error}.") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not all in {encoding or 'one encoding'}. Save it as UTF-8, or set data.encoding."
        ) from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise InputError(f"'data.encoding': there is no text encoding '{encoding}'. Try utf-8 or cp1252.") from None


def _parquet_records(path: Path) -> Iterator[tuple[int, Any]]:
    arrow = require("pyarrow", "data")
    parquet = require("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(256, use_threads=False)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield number, _without_filled_keys(record, spared_levels=2)
    except arrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}") from None


def _without_filled_keys(value: Any, spared_levels: int) -> Any:
    """Remove the nulls from objects below the outer levels, which are the row and its turns.

    Parquet gives each object the keys of all the others in its column, such as the arguments of other tools.
    """
    if isinstance(value, list):
        return [_without_filled_keys(item, spared_levels) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or spared_levels > 0}
    return {key: _without_filled_keys(item, spared_levels - 1) for key, item in kept.items()}
