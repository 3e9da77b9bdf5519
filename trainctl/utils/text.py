"""Users' text where it could be taken for something else: on a terminal, and in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SPACES = "\u00a0\u3000"  # which `isprintable` rejects, though they steer nothing


def printable(text: object) -> str:
    """With escapes in place of whatever would move a terminal's cursor, or hide or reorder what follows."""
    return "".join(each if each.isprintable() or each in _SPACES else ascii(each)[1:-1] for each in str(text))


def csv_line(values: Iterable[Any], delimiter: str = ",") -> str:
    """Text that a spreadsheet would run gets the apostrophe that marks it as text."""
    cells, line = [f"'{value}" if _is_formula(value) else value for value in values], io.StringIO()
    # Where Excel splits at semicolons, what follows an unquoted one would be a cell of its own.
    risky = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in cells)
    quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
    csv.writer(line, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(cells)
    return line.getvalue()


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 trial" or "2,500 trials"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
