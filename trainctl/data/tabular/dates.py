"""Reading one cell as a date, with or without a time of day."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1)

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
_TIME = re.compile(r"[T ,]+(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s*([AP]M)?$", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})(?:([-/.])(\d\d?)\2(\d\d?)|[-/](0[1-9]|1[0-2]))")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_WITH_MONTH_NAME = re.compile(r"(?=.*\d)(?=.*[a-z]{3})[\w ,./-]{6,24}", re.IGNORECASE)
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y")


class AmbiguousDate(ValueError):
    """A date such as 01/02/2024, in a column that does not show whether the day or the month comes first."""


def is_date(text: str) -> bool:
    return _parse(text, day_first=True) is not None


def orders_shown(cells: Iterable[str]) -> set[bool]:
    """Return what the cells prove of the order: True if some have the day first, and False if some the month.

    Without a proof, dots between the numbers stand for the day first.
    """
    orders = set()
    has_dots = False
    for text in cells:
        match = _YEAR_LAST.fullmatch(_TIME.sub("", text))
        if match and (order := _own_order(match)) is not None:
            orders.add(order)
        has_dots = has_dots or bool(match and match[2] == ".")
    return orders or ({True} if has_dots else set())


def to_days(text: str, day_first: bool | None) -> float:
    """Return the days since 1970, with the time of day as a fraction. A time zone's offset is taken off.

    Raises:
        AmbiguousDate: The cell reads in two ways, and `day_first` is None.
        ValueError: It is not a date.
    """
    moment = _parse(text, day_first)
    if moment is None:
        raise ValueError(text)
    return (moment - EPOCH) / timedelta(days=1)


def _own_order(match: re.Match[str]) -> bool | None:
    """Return whether a date that ends with its year has the day first, or None if it does not tell."""
    if int(match[3]) > 12:
        return False
    return True if int(match[1]) > 12 else None


def _parse(text: str, day_first: bool | None) -> datetime | None:
    if _ISO.fullmatch(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    time = _TIME.search(text)
    try:
        day = _parse_day(text[: time.start()] if time else text, day_first)
        if day is None or time is None:
            return day
        hour = int(time[1])
        if time[4]:
            hour = hour % 12 + (12 if time[4].upper() == "PM" else 0)
        return day.replace(hour=hour, minute=int(time[2]), second=int(time[3] or 0))
    except AmbiguousDate:
        raise
    except ValueError:  # no such day or hour
        return None


def _parse_day(text: str, day_first: bool | None) -> datetime | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return datetime(int(match[1]), int(match[3] or match[5]), int(match[4] or 1))
    if match := _YEAR_LAST.fullmatch(text):
        first, second = int(match[1]), int(match[3])
        order = _own_order(match)
        if day_first is None and match[2] == ".":
            day_first = True
        if order is None and day_first is None and first != second:
            raise AmbiguousDate(text)
        day, month = (first, second) if (day_first if order is None else order) else (second, first)
        year = datetime.strptime(match[4], "%Y" if len(match[4]) == 4 else "%y").year
        return datetime(year, month, day)
    if _WITH_MONTH_NAME.fullmatch(text):
        words = " ".join(re.split(r"[ ,./-]+", text))
        for form in _MONTH_NAME_FORMATS:
            with suppress(ValueError):
                return datetime.strptime(words, form)
    return None
