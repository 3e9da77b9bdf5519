"""The swept arguments of a command, in Hydra's syntax, and the points of their grid."""

import itertools
import math
import os
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from trainctl.config import overrides
from trainctl.config.layers import Library
from trainctl.config.sweep import MAX_TRIALS
from trainctl.utils.errors import InputError, suggest

_FUNCTION = re.compile(r"(range|interval|choice|glob|tag|sort|shuffle)\(")
_QUOTED = r"""(?:^|(?<=[,\[{(:]))\s*(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")"""
_TOKEN = re.compile(rf"{_QUOTED}|\\.|.", re.DOTALL)


@dataclass(frozen=True)
class Span:
    """Numbers from `low` to `high`, both included."""

    low: float
    high: float
    step: float | None = None  # None for all that lie between
    whole: bool = False
    log: bool = False
    falling: bool = False  # the order in which a grid takes them, which matters when they are paired


@dataclass(frozen=True)
class Axis:
    prefix: str
    key: str
    text: str  # the whole argument
    choices: list[str] = field(default_factory=list)  # as one would type each
    span: Span | None = None  # in their place, for a range or an interval

    def set_to(self, value: str) -> str:
        return f"{self.prefix}{self.key}={value}"

    def landmarks(self) -> list[str]:
        """Every choice, or a span's two ends."""
        return [str(self.span.low), str(self.span.high)] if self.span else self.choices

    def values(self) -> list[str]:
        if (span := self.span) is None:
            return self.choices
        if span.step is None or span.log:
            raise InputError(f"'{self.text}' cannot be listed. Search it with `trainctl tune`, or give a,b,c.")
        low, step = Decimal(str(span.low)), Decimal(str(span.step))  # so that 3 x 0.1 is 0.3
        count = round((Decimal(str(span.high)) - low) / step) + 1
        refuse_many(count)
        rising = [str((int if span.whole else float)(low + step * index)) for index in range(count)]
        return rising[::-1] if span.falling else rising


def read_axis(argument: str, library: Library) -> Axis | None:
    """None if the argument gives one value."""
    prefix, key, raw = overrides.split(argument)
    if raw is None or os.path.exists(os.path.expanduser(raw)):  # noqa: PTH110, PTH111  (these never raise)
        return None
    # Lists are split here and not by Hydra, which takes no path with `=`, `~` or Chinese, and would respell 1.10.
    items = _items(raw)
    if len(items) == 1 and raw.startswith("choice(") and raw.endswith(")") and not raw.isascii():
        items = _items(raw.removeprefix("choice(")[:-1])
    elif len(items) == 1:
        return _from_function(Axis(prefix, key, argument), raw, library)
    if "" in items:
        raise InputError(f"'{argument}' has an empty value. Leave no space after a comma, or quote the argument.")
    return _with_choices(Axis(prefix, key, argument), items)


def grid(axes: list[Axis], paired: bool | list[str]) -> list[dict[str, str]]:
    """Each point's values by key. As in Hydra, the last axis changes fastest."""
    values = {axis.key: axis.values() for axis in axes}
    together = list(values) if paired is True else [key.lstrip("+") for key in paired or ()]
    for key in together:
        if key not in values:
            raise InputError(f"'sweep.paired' names '{key}', which is not swept. {suggest(key, values)}")
    if len({len(values[key]) for key in together}) > 1:
        counts = ", ".join(f"{key} has {len(values[key])}" for key in together)
        raise InputError(f"Paired keys need equally many values, but {counts}.")
    groups = dict.fromkeys(tuple(together) if key in together else (key,) for key in values)
    refuse_many(math.prod(len(values[keys[0]]) for keys in groups))
    steps = [
        [dict(zip(keys, row, strict=True)) for row in zip(*(values[key] for key in keys), strict=True)]
        for keys in groups
    ]
    points = ({key: value for part in parts for key, value in part.items()} for parts in itertools.product(*steps))
    return [{key: point[key] for key in values} for point in points]


def refuse_many(count: int) -> None:
    if count > MAX_TRIALS:
        number = f"{count:,}" if count < 10**15 else "over 10^15"
        raise InputError(
            f"That is {number} trials, and a sweep may have {MAX_TRIALS:,}. Sweep fewer values, or sample them with "
            "`trainctl tune`."
        )


def spelled(value: Any) -> str:
    """The text that an override reads as `value`."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    plain = re.fullmatch(r"[\w./-]+", value, re.ASCII) and overrides.parse(f"key={value}").value == value
    return value if plain else QuotedString(value, Quote.single).with_quotes()


def _items(raw: str) -> list[str]:
    """Split at the commas outside brackets and quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(raw):
        depth += (token in "[{(") - (token in "]})")
        if token == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _from_function(axis: Axis, raw: str, library: Library) -> Axis | None:
    try:
        parsed = OverridesParser.create(library.hydra.config_loader).parse_overrides([f"{axis.key}={raw}"])[0]
    except HydraException as error:
        if not _FUNCTION.match(raw):
            return None
        raise InputError(f"Cannot read '{axis.text}': {str(error).splitlines()[0]}") from None
    if not parsed.is_sweep_override():
        return None
    sweep = parsed.value()
    if isinstance(sweep, RangeSweep) and sweep.shuffle:
        raise InputError(f"'{axis.text}' would differ each time. For a random sample, use `trainctl tune`.")
    if isinstance(sweep, RangeSweep | IntervalSweep):
        return Axis(axis.prefix, axis.key, axis.text, span=_span(sweep, axis.text))
    if isinstance(sweep, Glob) and not library.is_group(axis.key):
        raise InputError(f"'{axis.text}': glob chooses among a group's options, and '{axis.key}' is not a group.")
    return _with_choices(axis, list(parsed.sweep_string_iterator()))


def _span(sweep: Any, text: str) -> Span:
    log = "log" in sweep.tags
    if strays := sweep.tags - {"log"}:
        raise InputError(f"'{text}': the only tag is 'log', not '{min(strays)}'.")
    interval = isinstance(sweep, IntervalSweep)
    numbers = (sweep.start, sweep.end) if interval else (sweep.start, sweep.stop, sweep.step)
    if not all(math.isfinite(number) for number in numbers):
        raise InputError(f"'{text}' needs finite bounds.")
    whole = all(isinstance(number, int) for number in numbers)
    if interval:
        if sweep.start >= sweep.end:
            raise InputError(f"'{text}' is empty: its start must be below its end.")
        span = Span(numbers[0], numbers[1], 1 if whole else None, whole, log)
    else:
        start, stop, step = (Decimal(str(number)) for number in numbers)
        if not step or (count := math.ceil((stop - start) / step)) < 1:
            raise InputError(f"'{text}' is empty. It is range(start, stop, step), and the stop is left out.")
        low, high = sorted(map(int if whole else float, (start, start + step * (count - 1))))
        span = Span(low, high, abs(sweep.step), whole, log, falling=step < 0)
    if log and (span.low <= 0 or span.step not in (None, 1) or (span.step and not whole)):
        raise InputError(f"'{text}': a log scale needs bounds above 0, and no step.")
    return span


def _with_choices(axis: Axis, choices: list[str]) -> Axis:
    if not choices:
        raise InputError(f"'{axis.text}' matches nothing. See `trainctl list {axis.key}`.")
    refuse_many(len(choices))
    return Axis(axis.prefix, axis.key, axis.text, choices)
