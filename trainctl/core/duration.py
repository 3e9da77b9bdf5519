"""Lengths of time with a unit: `90ep`, `500ba`, `1e6sp`, `2e9tok`, `0.1dur`, `2hr`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from trainctl.utils.errors import InputError

Unit = Literal["ep", "ba", "sp", "tok", "dur", "sec"]

_COUNTS: dict[str, Unit] = {"ep": "ep", "ba": "ba", "sp": "sp", "tok": "tok", "dur": "dur"}
_SECONDS = {"hr": 3600, "h": 3600, "min": 60, "m": 60, "sec": 1, "s": 1}
_SPELLED_OUT = {
    "ep": ("e", "eps", "epoch", "epochs"),
    "ba": ("b", "batch", "batches", "step", "steps", "it", "iter", "iters", "iterations"),
    "sp": ("sample", "samples"),
    "tok": ("t", "toks", "token", "tokens"),
    "hr": ("hrs", "hour", "hours"),
    "min": ("mins", "minute", "minutes"),
    "sec": ("secs", "second", "seconds"),
}
_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_UNITS = "The units are ep, ba (optimizer steps), sp (samples), tok, dur (share of the run), hr, min and sec."


@dataclass(frozen=True)
class Duration:
    """An amount of training. Wall-clock units are held as seconds.

    A constructor argument with this annotation arrives parsed. Write its default as `Duration.parse("1ep")`.

    Attributes:
        value: The amount, in its unit.
    """

    value: float
    unit: Unit
    text: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return self.text or f"{self.value:g}{self.unit}"

    @classmethod
    def parse(cls, given: Duration | str) -> Duration:
        """Parse text such as `10ep` or `1h30min`, or raise `InputError`. A `Duration` is returned as it is."""
        if isinstance(given, Duration):
            return given
        text = str(given).strip().lower()
        if re.fullmatch(_NUMBER, text):
            likely = ("dur", "ep") if 0 < _number(text) < 1 else ("ep", "ba")
            raise InputError(
                f"'{text}' needs a unit. Did you mean '{text}{likely[0]}' or '{text}{likely[1]}'? {_UNITS}"
            )
        terms = _TERM.findall(text)
        if not terms or _TERM.sub("", text):
            raise InputError(f"'{given}' is not a duration, such as 10ep or 500ba. {_UNITS}")
        if all(unit in _SECONDS for _, unit in terms):
            return cls(sum(_number(number) * _SECONDS[unit] for number, unit in terms), "sec", text)
        if len(terms) > 1:
            raise InputError(f"'{given}' has several units, which only wall-clock times such as 1h30min may.")
        number, unit = terms[0]
        if unit not in _COUNTS:
            hints = [f"Did you mean '{number}{short}'?" for short, words in _SPELLED_OUT.items() if unit in words]
            raise InputError(f"'{given}' has an unknown unit. {hints[0] if hints else _UNITS}")
        value = _number(number)
        if unit in ("ba", "sp", "tok") and not value.is_integer():
            raise InputError(f"'{given}' must be a whole number of {unit}.")
        return cls(value, _COUNTS[unit], text)


def _number(text: str) -> float:
    value = float(text.replace("_", ""))
    if not math.isfinite(value):
        raise InputError(f"'{text}' is too large.")
    return value
