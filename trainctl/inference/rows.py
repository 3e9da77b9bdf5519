"""Writing rows as they come, as CSV, TSV or JSON Lines."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from trainctl.core.errors import InputError
from trainctl.inference.destination import staged, writing

Row = dict[str, Any]

_BY_SUFFIX = {".csv": "csv", ".txt": "csv", "": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def choose_format(output: Path | None, asked: str | None = None) -> str:
    if output is not None and output.is_dir():
        raise InputError(f"--output must be a file, but {output} is a folder.")
    if asked or output is None:
        return asked or "csv"
    if output.suffix.lower() not in _BY_SUFFIX:
        raise InputError(f"Cannot write a {output.suffix} file. Give --output a name in .csv, .tsv or .jsonl.")
    return _BY_SUFFIX[output.suffix.lower()]


def write_rows(rows: Iterable[Row], output: Path | None, form: str) -> int:
    """To standard output if `output` is None. The first row gives the columns. Returns how many there were."""
    count, names = 0, list[str]()
    with _opened(output) as file:
        for count, row in enumerate(rows, start=1):
            with writing(output or "the output"):
                if form == "jsonl":
                    file.write(_encodable(json.dumps(_plain(row), ensure_ascii=False, default=str)) + "\n")
                else:
                    if count == 1:
                        names = list(row)
                        _write_cells(file, names, form)
                    _write_cells(file, [row.get(name) for name in names], form)
                if output is None:  # a program at the other end of a pipe may be waiting for it
                    file.flush()
    return count


@contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
    elif output.exists() and not output.is_file():  # a pipe or a device, which must not be replaced
        with _file(output, output) as file:
            yield file
    else:
        with staged(output) as aside, _file(aside, output) as file:
            yield file


@contextmanager
def _file(path: Path, name: Path) -> Iterator[TextIO]:
    with writing(name):
        file = path.open("w", encoding="utf-8", newline="")
    try:
        yield file
        with writing(name):
            file.flush()
    finally:
        with suppress(OSError):
            file.close()


def _write_cells(file: TextIO, values: list[Any], form: str) -> None:
    values = _plain(values)
    if all(_joins(value) for value in values if isinstance(value, list)) and any(map(_is_names, values)):
        values = ["|".join(map(str, value)) if isinstance(value, list) else value for value in values]
    cells = [_cell(value) for value in values]
    # Where Excel splits at semicolons, what follows an unquoted one would be a cell of its own.
    risky = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in cells)
    quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
    csv.writer(file, delimiter="\t" if form == "tsv" else ",", lineterminator="\n", quoting=quoting).writerow(cells)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _joins(items: list[Any]) -> bool:
    """Several labels are written `a|b`, as a training table has them. Any other list is written as JSON."""
    return all(isinstance(item, float) or (isinstance(item, str) and "|" not in item) for item in items)


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run gets the apostrophe that marks it as text."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        return value
    return _encodable(f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value)


def _plain(value: Any) -> Any:
    """Floats keep the seven digits that fp32 has. JSON has no NaN, so that becomes null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


def _encodable(text: str) -> str:
    """A file's name need not be valid UTF-8. Its stray bytes become escapes, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace").decode()
