"""Comparing a generated answer with a reference, after a marker such as GSM8K's `####`."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"\$?\s*([-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?")


def final_answer(text: str, marker: str) -> str | Decimal | None:
    """Return the rest of the line after the last `marker`, or None if there is none. An empty marker takes all.

    A number is returned as its value, whatever its separators of thousands, its dollar sign or a final full stop.
    """
    if marker:
        _, found, rest = text.rpartition(marker)
        if not found:
            return None
        text = rest.strip().partition("\n")[0]
    number = _NUMBER.fullmatch(text.strip())
    return Decimal(number[1].replace(",", "")) if number else text.strip()
