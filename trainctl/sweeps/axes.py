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
class NumberRange:
    """Numbers from `low` to `high`, both included."""

    low: float
    high: float
    step: float | None = None  # None for a continuous range
    integer: bool = False
    log: bool = False
    descending: bool = False  # the order in which a grid takes them, which matters when they are paired


@dataclass(frozen=True)
class Axis:
    """One swept argument, with either a list of choices or a range of numbers."""

    prefix: str  # what precedes the key, such as "+"
    key: str
    text: str  # the whole argument
    choices: list[str] = field(default_factory=list)  # each in override syntax
    numbers: NumberRange | None = None  # in place of `choices`, for a range or an interval

    def override(self, value: str) -> str:
        """Return the argument with one value in place of the sweep."""
        return f"{self.prefix}{self.key}={value}"

    def choices_or_bounds(self) -> list[str]:
        """Return every choice, or the two ends of a range."""
        return [str(self.numbers.low), str(self.numbers.high)] if self.numbers else self.choices

    def values(self) -> list[str]:
        """Return every value, for a grid. A continuous or logarithmic range raises `InputError`."""
        numbers = self.numbers
        if numbers is None:
            return self.choices
        if numbers.step is None or numbers.log:
            raise InputError(f"'{self.text}' cannot be listed. Search it with `trainctl tune`, or give a,b,c.")
        # In decimal arithmetic, so that 3 x 0.1 is 0.3.
        low = Decimal(str(numbers.low))
        step = Decimal(str(numbers.step))
        count = round((Decimal(str(numbers.high)) - low) / step) + 1
        check_trial_count(count)
        number_type = int if numbers.integer else float
        ascending = [str(number_type(low + step * index)) for index in range(count)]
        return ascending[::-1] if numbers.descending else ascending


def read_axis(argument: str, library: Library) -> Axis | None:
    """Parse a swept argument. Return None if the argument gives only one value."""
    prefix, key, raw = overrides.split(argument)
    if raw is None or os.path.exists(os.path.expanduser(raw)):  # noqa: PTH110, PTH111  (these never raise)
        return None
    # Lists are split here and not by Hydra, which rejects paths with `=`, `~` or Chinese, and would make 1.10 into 1.1.
    items = _split_items(raw)
    if len(items) == 1 and raw.startswith("choice(") and raw.endswith(")") and not raw.isascii():
        items = _split_items(raw.removeprefix("choice(")[:-1])
    elif len(items) == 1:
        return _parse_sweep_function(Axis(prefix, key, argument), raw, library)
    if "" in items:
        raise InputError(f"'{argument}' has an empty value. Leave no space after a comma, or quote the argument.")
    return _with_choices(Axis(prefix, key, argument), items)


def grid(axes: list[Axis], paired: bool | list[str]) -> list[dict[str, str]]:
    """Return the points of the grid, each as values by key. As in Hydra, the last axis changes fastest.

    Args:
        axes: The swept arguments.
        paired: The keys whose values are zipped and not crossed, or True for all keys.
    """
    values = {axis.key: axis.values() for axis in axes}
    paired_keys = list(values) if paired is True else [key.lstrip("+") for key in paired or ()]
    for key in paired_keys:
        if key not in values:
            raise InputError(f"'sweep.paired' names '{key}', which is not swept. {suggest(key, values)}")
    if len({len(values[key]) for key in paired_keys}) > 1:
        counts = ", ".join(f"{key} has {len(values[key])}" for key in paired_keys)
        raise InputError(f"Paired keys need equally many values, but {counts}.")

    # The paired keys together are one dimension of the grid, and every other key is its own.
    dimensions = dict.fromkeys(tuple(paired_keys) if key in paired_keys else (key,) for key in values)
    check_trial_count(math.prod(len(values[keys[0]]) for keys in dimensions))
    settings_by_dimension = []
    for keys in dimensions:
        rows = zip(*(values[key] for key in keys), strict=True)
        settings_by_dimension.append([dict(zip(keys, row, strict=True)) for row in rows])
    points = []
    for combination in itertools.product(*settings_by_dimension):
        point = {key: value for setting in combination for key, value in setting.items()}
        points.append({key: point[key] for key in values})  # in the order typed
    return points


def check_trial_count(count: int) -> None:
    """Raise `InputError` if a sweep may not have so many trials."""
    if count > MAX_TRIALS:
        number = f"{count:,}" if count < 10**15 else "over 10^15"
        raise InputError(
            f"That is {number} trials, and a sweep may have {MAX_TRIALS:,}. Sweep fewer values, or sample them with "
            "`trainctl tune`."
        )


def spelled(value: Any) -> str:
    """Return the text that an override parses as `value`, with quotes where they are needed."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"[\w./-]+", value, re.ASCII) and overrides.parse(f"key={value}").value == value:
        return value
    return QuotedString(value, Quote.single).with_quotes()


def _split_items(raw: str) -> list[str]:
    """Split at the commas outside brackets and quotes."""
    items = [""]
    depth = 0
    for token in _TOKEN.findall(raw):
        if token in "[{(":
            depth += 1
        elif token in "]})":
            depth -= 1
        if token == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _parse_sweep_function(axis: Axis, raw: str, library: Library) -> Axis | None:
    """Have Hydra parse a value such as `range(1,5)` or `glob(*)`. Return None if it is not a sweep."""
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
        return Axis(axis.prefix, axis.key, axis.text, numbers=_number_range(sweep, axis.text))
    if isinstance(sweep, Glob) and not library.is_group(axis.key):
        raise InputError(f"'{axis.text}': glob chooses among a group's options, and '{axis.key}' is not a group.")
    return _with_choices(axis, list(parsed.sweep_string_iterator()))


def _number_range(sweep: Any, text: str) -> NumberRange:
    """Validate and convert Hydra's `range` or `interval`."""
    log = "log" in sweep.tags
    if unknown_tags := sweep.tags - {"log"}:
        raise InputError(f"'{text}': the only tag is 'log', not '{min(unknown_tags)}'.")
    is_interval = isinstance(sweep, IntervalSweep)
    arguments = (sweep.start, sweep.end) if is_interval else (sweep.start, sweep.stop, sweep.step)
    if not all(math.isfinite(number) for number in arguments):
        raise InputError(f"'{text}' needs finite bounds.")
    integer = all(isinstance(number, int) for number in arguments)
    if is_interval:
        if sweep.start >= sweep.end:
            raise InputError(f"'{text}' is empty: its start must be below its end.")
        numbers = NumberRange(sweep.start, sweep.end, 1 if integer else None, integer, log)
    else:
        start, stop, step = (Decimal(str(number)) for number in arguments)
        count = math.ceil((stop - start) / step) if step else 0
        if count < 1:
            raise InputError(f"'{text}' is empty. It is range(start, stop, step), and the stop is left out.")
        last = start + step * (count - 1)
        low, high = sorted(map(int if integer else float, (start, last)))
        numbers = NumberRange(low, high, abs(sweep.step), integer, log, descending=step < 0)
    if log and (numbers.low <= 0 or numbers.step not in (None, 1) or (numbers.step and not integer)):
        raise InputError(f"'{text}': a log scale needs bounds above 0, and no step.")
    return numbers


def _with_choices(axis: Axis, choices: list[str]) -> Axis:
    if not choices:
        raise InputError(f"'{axis.text}' matches nothing. See `trainctl list {axis.key}`.")
    check_trial_count(len(choices))
    return Axis(axis.prefix, axis.key, axis.text, choices)
