"""Formatting text, and escaping users' text for a terminal or a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SPACES = "\u00a0\u3000"  # which `isprintable` rejects, though they are harmless


def printable(text: object) -> str:
    """Escape the characters that would move a terminal's cursor, or hide or reorder what follows."""
    return "".join(char if char.isprintable() or char in _SPACES else ascii(char)[1:-1] for char in str(text))


def csv_line(values: Iterable[Any], delimiter: str = ",") -> str:
    """Return one CSV line. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    cells = [f"'{value}" if _is_formula(value) else value for value in values]
    # Where Excel splits at semicolons, what follows an unquoted one would be a cell of its own.
    risky = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in cells)
    quoting: Any = csv.QUOTE_NONNUMERIC if risky else csv.QUOTE_MINIMAL
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(cells)
    return line.getvalue()


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 trial" or "2,500 trials"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
