"""Reading one cell as a number, with the marks that spreadsheets put around and within it."""

import re
from collections import Counter
from collections.abc import Iterable

from trainctl.data.io.numerals import BadNumber, decimal_marks, read_number

_UNIT = re.compile(r"[$€£¥₹₽₩%]")
# Most cells are one of these, and need none of the slower steps. Three decimals could be thousands.
_PLAIN = re.compile(r"-?[0-9]{1,30}(\.(?:[0-9]{1,2}|[0-9]{4,}))?")
_IN_BRACKETS = re.compile(r"\((.+)\)")  # a negative amount, as accountants write it


def bare(text: str) -> str:
    """Remove a currency sign or a percent sign, and turn brackets into a minus."""
    text = "".join(part.strip() for part in _UNIT.split(text, maxsplit=1))
    negative = _IN_BRACKETS.fullmatch(text)
    return f"-{negative[1]}" if negative else text


def unit_of(text: str) -> str:
    """Return a cell's currency sign or percent sign, or an empty string."""
    unit = _UNIT.search(text)
    return unit[0] if unit else ""


def commonest_unit(cells: Iterable[str]) -> str:
    """Return the currency sign or percent sign that most cells have, or an empty string if none has one."""
    units = Counter(_UNIT.findall("".join(cells)))
    return units.most_common(1)[0][0] if units else ""


def is_number(text: str) -> bool:
    return bool(_readings(text))


def marks_shown(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that some cell proves to be in use, as `1,5` does and `1,500` does not."""
    return {marks for marks in map(_readings, cells) if len(marks) == 1}


def _readings(text: str) -> str:
    """Return the decimal marks with which a cell is a number."""
    if plain := _PLAIN.fullmatch(text):
        return "." if plain[1] else ".,"
    return decimal_marks(bare(text))


def has_thousands(text: str, decimal: str) -> bool:
    """Return whether a number has the thousands separator that goes with this decimal mark."""
    return ("," if decimal == "." else ".") in text


def to_number(text: str, decimal: str | None, thousands: bool) -> float:
    """Read a number. Only a cell that reads in two ways, such as `1,234`, depends on the other arguments.

    Args:
        text: The cell.
        decimal: The decimal mark of its column, or None if that is unknown.
        thousands: Whether the other mark is known to separate thousands there.

    Raises:
        BadNumber: The cell is not a number, or cannot be read without a guess.
    """
    if _PLAIN.fullmatch(text):
        return float(text)
    digits = bare(text)
    marks = decimal_marks(digits)
    if not marks:
        raise BadNumber(text, "is not a number")
    mark = marks if len(marks) == 1 else decimal or "."
    if len(marks) > 1 and has_thousands(digits, mark) and not (decimal and thousands):
        raise BadNumber(text, "may have a decimal mark or a thousands separator")
    return read_number(digits, mark)
