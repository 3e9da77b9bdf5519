"""Telling from a column's name and cells whether it holds numbers, categories or dates, or should be left out."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from trainctl.data.tabular.cells import BadCell, Gaps, Kind, category_key
from trainctl.data.tabular.dates import is_date
from trainctl.data.tabular.numbers import is_number

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key)|^(row[\W_]?)?(index|idx)|^unnamed: ?\d+)$|[a-z](ID|Id)$")
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(code|zip|zipcode|postcode))$|[a-z]Code$")
_DIGITS = re.compile(r"[0-9]{1,30}")
_MIN_ROWS = 10  # in fewer, any column may lack repeats by chance
_MIN_UNIQUE_SHARE = 0.95  # not 1, since a table may have a few rows twice
_MIN_ROWS_PER_ID = 5  # with so many on average, an id such as a shop's is a category
_FEW_VALUES = 10
_LONG_DIGITS = 9  # of an account or a telephone number


class Verdict(NamedTuple):
    """What a column is taken for.

    Attributes:
        kind: None if it is left out.
        reason: Why it is left out.
        identifies: Whether it tells the rows apart, and so is worth showing beside a prediction.
    """

    kind: Kind | None
    reason: str = ""
    identifies: bool = False


class StrayCell(BadCell):
    """A cell of another kind in a column of numbers or dates. The arguments are the cell and the column's kind."""


def infer_kind(name: str, counts: Counter[str], gaps: Gaps, min_count: int) -> Verdict:
    """Decide what a column is.

    Args:
        name: Its name.
        counts: How often each of its cells occurs.
        gaps: The cells that stand for a missing value.
        min_count: How often a category must occur to be learned.

    Raises:
        StrayCell: The column holds numbers or dates, but for a few cells.
    """
    first_key = category_key(next(iter(counts)), gaps)
    if all(category_key(text, gaps) == first_key for text in counts):
        return Verdict(None, "has one value" if first_key else "is empty")
    values = Counter({text: count for text, count in counts.items() if not gaps.in_numbers(text)})
    is_unique = values.total() >= _MIN_ROWS and len(values) >= _MIN_UNIQUE_SHARE * values.total()
    are_digits = bool(values) and all(_DIGITS.fullmatch(text) for text in values)
    is_named_id = bool(_ID_NAME.search(name))
    rarely_repeats = values.total() >= _MIN_ROWS and len(values) * _MIN_ROWS_PER_ID > values.total()
    if (is_named_id and rarely_repeats) or (is_unique and are_digits and _are_serial_numbers(values)):
        return Verdict(None, "is an identifier", identifies=True)
    is_code = is_named_id or _CODE_NAME.search(name) or (are_digits and _are_padded(values))
    if not is_code and _holds(values, is_number, "number"):
        return Verdict("number")
    if not is_code and _holds(values, is_date, "date"):
        return Verdict("date")
    is_free_text = sum(text.count(" ") for text in values) > 3 * len(values)
    if is_unique:
        return Verdict(None, "is free text" if is_free_text else "is an identifier", identifies=not is_free_text)
    categories: Counter[str] = Counter()
    for text, count in counts.items():
        categories[category_key(text, gaps)] += count
    if not any(count >= min_count for key, count in categories.items() if key):
        return Verdict(None, f"has no value that occurs data.min_category_count={min_count} times")
    return Verdict("category")


def _are_serial_numbers(values: Counter[str]) -> bool:
    """Return whether distinct whole numbers count the rows, or are too long and too even in length to be amounts."""
    numbers = list(map(int, values))
    lengths = set(map(len, values))
    counts_rows = max(numbers) - min(numbers) < 1.25 * len(numbers)
    return counts_rows or (len(lengths) == 1 and min(lengths) >= _LONG_DIGITS)


def _are_padded(values: Counter[str]) -> bool:
    """Return whether some start with a zero, as postal codes do. Two digits may be a month or an hour."""
    return any(len(text) > 2 and text.startswith("0") for text in values)


def _holds(values: Counter[str], fits: Callable[[str], bool], kind: Kind) -> bool:
    """Return whether all cells fit the kind. A few strays among many that do are an error, not a sign of categories."""
    max_strays = max(3, len(values) // 20)
    strays = []
    for text in values:
        if not fits(text):
            strays.append(text)
            if len(strays) > max_strays:
                return False
    if strays and len(values) - len(strays) > _FEW_VALUES:
        raise StrayCell(strays[0], kind)
    return bool(values) and not strays
