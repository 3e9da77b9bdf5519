"""A parser for numbers as spreadsheets write them in different countries."""

import math
import re
from collections.abc import Iterable


def _number_pattern(thousands: str, decimal: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|\d*"
    return re.compile(rf"[+-]?(?=[{decimal}]?\d)(?:{whole})(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?")


_DECIMAL_POINT = _number_pattern(thousands=",", decimal=".")
_DECIMAL_COMMA = _number_pattern(thousands=".", decimal=",")
_GROUPING = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")


class BadNumber(ValueError):
    """A cell that cannot be read as a number. The exception's arguments are its text and the reason."""


def is_plain_number(text: str) -> bool:
    """Return whether `text` is a number, with either a decimal point or a decimal comma."""
    return bool(_DECIMAL_POINT.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text))


def decimal_marks(text: str) -> str:
    """Return the decimal marks with which `text` is a number: ".", ",", both of them or neither."""
    clean = _cleaned(text)
    return ("." if _DECIMAL_POINT.fullmatch(clean) else "") + ("," if _DECIMAL_COMMA.fullmatch(clean) else "")


def read_number(text: str, decimal: str) -> float:
    """Read a number that has this decimal mark. Raise `BadNumber` if it is too large for float32."""
    clean = _cleaned(text)
    number = float(clean.replace(".", "").replace(",", ".") if decimal == "," else clean.replace(",", ""))
    if not math.fabs(number) < 1e38:
        raise BadNumber(text, "is too large for 32-bit floats")
    return number


def _cleaned(text: str) -> str:
    """Remove the spaces or apostrophes between thousands, and replace a typographic minus."""
    return _GROUPING.sub("", text).replace("\u2212", "-")


def read_numbers(column: Iterable[str]) -> dict[str, float]:
    """Map each text of a column to its number. The whole column decides whether a comma is a decimal mark.

    Raises:
        BadNumber: A text is not a number, is ambiguous, or is too large for float32.
    """
    cleaned = {text: _cleaned(text) for text in column}
    for text, clean in cleaned.items():
        if not is_plain_number(clean):
            raise BadNumber(text, "is not a number")
    needs_comma = next((text for text, clean in cleaned.items() if not _DECIMAL_POINT.fullmatch(clean)), None)
    needs_point = next((text for text, clean in cleaned.items() if not _DECIMAL_COMMA.fullmatch(clean)), None)
    if needs_comma and needs_point:
        raise BadNumber(needs_comma, f"has a decimal comma, but '{needs_point}' has a point")
    if not needs_comma and not needs_point:
        for text in cleaned:
            if "," in text:
                raise BadNumber(text, "may have a decimal comma or a thousands separator; write it without the comma")
    return {text: read_number(text, "," if needs_comma else ".") for text in cleaned}
