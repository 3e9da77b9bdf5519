"""Numbers as spreadsheets write them in different countries."""

import math
import re
from collections.abc import Iterable


def _style(thousands: str, decimal: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|\d*"
    return re.compile(rf"[+-]?(?=[{decimal}]?\d)(?:{whole})(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?")


_POINT, _COMMA = _style(",", "."), _style(".", ",")


class BadNumber(ValueError):
    """Its arguments are the text and what is wrong with it."""


def is_plain_number(text: str) -> bool:
    return bool(_POINT.fullmatch(text) or _COMMA.fullmatch(text))


def read_numbers(column: Iterable[str]) -> dict[str, float]:
    """The whole column decides whether a comma is a decimal mark."""
    texts = {text: re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))", "", text).replace("\u2212", "-") for text in column}
    for text, tidy in texts.items():
        if not is_plain_number(tidy):
            raise BadNumber(text, "is not a number")
    not_point = next((text for text, tidy in texts.items() if not _POINT.fullmatch(tidy)), None)
    not_comma = next((text for text, tidy in texts.items() if not _COMMA.fullmatch(tidy)), None)
    if not_point and not_comma:
        raise BadNumber(not_point, f"has a decimal comma, but '{not_comma}' has a point")
    if not (not_point or not_comma) and (unsure := next((text for text in texts if "," in text), None)):
        raise BadNumber(unsure, "may have a decimal comma or a thousands separator; write it without the comma")
    marks = str.maketrans({".": None, ",": "."} if not_point else {",": None})
    numbers = {text: float(tidy.translate(marks)) for text, tidy in texts.items()}
    if huge := next((text for text, number in numbers.items() if not math.fabs(number) < 1e38), None):
        raise BadNumber(huge, "is too large for 32-bit floats")
    return numbers
