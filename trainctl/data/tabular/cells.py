"""From a cell as it was written to its value: a number, a date's number of days, a category's key, or a gap."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from trainctl.data.io.numerals import BadNumber
from trainctl.data.labelled.label_text import tidy
from trainctl.data.labelled.spellings import normalize_spelling
from trainctl.data.tabular.dates import AmbiguousDate, orders_shown, to_days
from trainctl.data.tabular.numbers import marks_shown, to_number

Kind = Literal["number", "category", "date"]

GAPS = ("?", "NA", "N/A", "#N/A", "NaN", "null")
"""The cells that stand for a missing value by default, besides an empty one."""
_GAPS_AMONG_NUMBERS = frozenset(("-", "--", "–", "—", ".", "none", "nat", "#div/0!", "#value!", "#num!", "#ref!"))


class BadCell(ValueError):
    """A cell that its column cannot have. The message is the reason, such as `is not a number`."""


class AmbiguousCell(BadCell):
    """A cell that reads in two ways."""


@dataclass(frozen=True)
class Notation:
    """How a column writes the numbers or dates that read in two ways.

    Attributes:
        decimal: The decimal mark, or None if that is unknown.
        thousands: Whether the other mark separates thousands.
        day_first: Whether 01/02/2024 is in February, or None if that is unknown.
    """

    decimal: str | None = None
    thousands: bool = False
    day_first: bool | None = None


class Gaps:
    """Tells which cells stand for a missing value. Letter case does not matter."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = {"", *(str(marker).casefold() for marker in markers)}
        self._among_numbers = self._markers | _GAPS_AMONG_NUMBERS

    def in_text(self, text: str) -> bool:
        return text.casefold() in self._markers

    def in_numbers(self, text: str) -> bool:
        """Among numbers and dates a dash, `None` and a spreadsheet's errors are gaps too."""
        return text.casefold() in self._among_numbers


def category_key(text: str, gaps: Gaps) -> str:
    """Return what a category is known by, so that `Male.` is `male` and `1.0` is `1`. A gap's key is empty."""
    return "" if gaps.in_text(text) else normalize_spelling(" ".join(tidy(text).split()))


def to_value(text: str, kind: Kind, notation: Notation, gaps: Gaps) -> float:
    """Return a number, or a date as days since 1970. A gap is NaN. Raise `BadCell` for anything else."""
    if gaps.in_numbers(text):
        return math.nan
    try:
        if kind == "date":
            return to_days(text, notation.day_first)
        return to_number(text, notation.decimal, notation.thousands)
    except BadNumber as error:
        reason = error.args[1]
        raise (AmbiguousCell if reason.startswith("may") else BadCell)(reason) from None
    except AmbiguousDate:
        raise AmbiguousCell("may have the day or the month first") from None
    except ValueError:
        raise BadCell("is not a date, such as 2024-12-31") from None


def find_notations(
    cells: Mapping[str, Collection[str]], kinds: Mapping[str, Kind], given: Notation, fallbacks: Mapping[str, Notation]
) -> dict[str, Notation]:
    """Work out how one table writes its numbers and dates.

    What the user has `given` counts first, then what a column's own cells show, then what the other columns agree on,
    and then the column's entry in `fallbacks`.

    Args:
        cells: The distinct cells of each column, by its name.
        kinds: The kind of each column that is wanted.
        given: The notation that the config sets, as far as it does.
        fallbacks: By column, the notation that it had in training.
    """
    marks = {name: marks_shown(cells[name]) for name, kind in kinds.items() if kind == "number"}
    orders = {name: orders_shown(cells[name]) for name, kind in kinds.items() if kind == "date"}
    notations = {}
    for name, shown in marks.items():
        shown = {given.decimal} if given.decimal else shown or set().union(*marks.values())
        if len(shown) == 1:
            notations[name] = Notation(decimal=next(iter(shown)), thousands=True)
        else:
            notations[name] = Notation() if marks[name] else fallbacks.get(name, Notation())
    for name, order in orders.items():
        order = {given.day_first} if given.day_first is not None else order or set().union(*orders.values())
        if len(order) == 1:
            notations[name] = Notation(day_first=next(iter(order)))
        else:
            notations[name] = Notation() if orders[name] else fallbacks.get(name, Notation())
    return notations
