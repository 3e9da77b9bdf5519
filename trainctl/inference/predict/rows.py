"""The streaming writer of rows, as CSV, TSV or JSON Lines."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

from trainctl.inference.destination import opened, writing
from trainctl.utils.errors import InputError
from trainctl.utils.text import csv_line

Row = dict[str, Any]
ORIGIN = "_origin"
"""The key of a row's `Origin`, which is for those who draw the row and is never written."""

_BY_SUFFIX = {".csv": "csv", ".txt": "csv", "": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def choose_format(output: Path | None, asked: str | None = None) -> str:
    """Return `csv`, `tsv` or `jsonl`: the format that was asked for, or else the one that `output`'s suffix implies."""
    if output is not None and output.is_dir():
        raise InputError(f"--output must be a file, but {output} is a folder.")
    if asked or output is None:
        return asked or "csv"
    if output.suffix.lower() not in _BY_SUFFIX:
        raise InputError(f"Cannot write a {output.suffix} file. Give --output a name in .csv, .tsv or .jsonl.")
    return _BY_SUFFIX[output.suffix.lower()]


def write_rows(rows: Iterable[Row], output: Path | None, form: str) -> int:
    """Write rows to `output`, or to standard output if it is None, and return their number.

    In CSV and TSV, the first row gives the columns.
    """
    count = 0
    names: list[str] = []
    with opened(output) as file:
        for count, row in enumerate(rows, start=1):
            with writing(output or "the output"):
                if form == "jsonl":
                    file.write(_encodable(_json(to_json_types(row, _rounded))) + "\n")
                else:
                    if count == 1:
                        names = list(row)
                        _write_cells(file, names, form)
                    _write_cells(file, [row.get(name) for name in names], form)
                if output is None:  # a program at the other end of a pipe may be waiting for it
                    file.flush()
    return count


def _write_cells(file: TextIO, values: list[Any], form: str) -> None:
    values = to_json_types(values, _rounded)
    lists = [value for value in values if isinstance(value, list)]
    # Several labels are written `a|b`, as a training table has them. Any other list is written as JSON.
    if any(map(_is_label_list, lists)) and all(map(_can_join, lists)):
        values = ["|".join(map(str, value)) if isinstance(value, list) else value for value in values]
    cells = (_json(value) if isinstance(value, list | dict) else value for value in values)
    file.write(_encodable(csv_line(cells, "\t" if form == "tsv" else ",")))


def _is_label_list(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _can_join(items: list[Any]) -> bool:
    """Return whether the items can be joined with `|` and split again."""
    return all(isinstance(item, float) or (isinstance(item, str) and "|" not in item) for item in items)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def to_json_types(value: Any, convert_float: Callable[[float], Any] = float) -> Any:
    """Turn tensors, arrays and tuples into lists, and objects of unknown types into text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): to_json_types(item, convert_float) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item, convert_float) for item in value]
    if isinstance(value, float):
        return convert_float(value)
    return value if value is None or type(value) in (int, bool) else str(value)


def _rounded(value: float) -> float | None:
    """Keep the seven digits that fp32 has. JSON has no NaN, so that becomes null."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _encodable(text: str) -> str:
    """Escape the bytes that are not valid UTF-8, as a file's name may have. JSON reads the escapes back."""
    return text.encode("utf-8", "backslashreplace").decode()
