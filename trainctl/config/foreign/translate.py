"""Finding the foreign settings among a job's, and our spelling of each."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, get_type_hints

from trainctl.config.foreign.table import KEYS, VALUES, Rule
from trainctl.config.foreign.values import Spelling, Swept
from trainctl.config.groups import SINGLE_GROUPS, Config
from trainctl.core.duration import Duration
from trainctl.core.schema import Fraction, NonNegative, coerce, load
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError

_SETTINGS = get_type_hints(Settings, include_extras=True)
_UNPRINTABLE = re.compile(r"://.*[@?]|[\\\n]|\$\{")  # a URL with a password, and what quotes do not protect
_PARTS_KEYS = {
    **dict.fromkeys(("optimizer.lr", "optimizer.weight_decay", "optimizer.eps"), NonNegative),
    "optimizer.betas": tuple[Fraction, Fraction],
    "scheduler.warmup": Duration,
    "algorithm.label_smoothing.smoothing": Fraction,
}


class Advice(NamedTuple):
    key: str
    value: Any
    ours: Spelling | None
    """None where only the note can help."""
    note: str = ""
    carried: bool = True
    """False if `ours` is an example, because the user's value has no counterpart."""


def advise(key: str, value: Any, job: Config) -> Advice | None:
    """None for a setting that is ours, or that nobody has. `job` holds the other settings, theirs and ours."""
    if key in VALUES:
        if isinstance(value, Swept) or _takes(key, value):
            return None
        ours = _carried(VALUES[key], value, job)
        return None if ours is None else Advice(key, value, ours, VALUES[key].note)
    if (rule := KEYS.get(key)) is None:
        return None
    if rule.ours is None:
        return Advice(key, value, None, rule.note)
    if value is None:  # their default
        return Advice(key, value, {})
    ours = _swept(rule, key, value, job) if isinstance(value, Swept) else _carried(rule, value, job)
    if ours is None:
        return Advice(key, value, _carried(rule, rule.example, {key: rule.example}), rule.note, carried=False)
    return Advice(key, value, ours, rule.note)


def in_config(config: Mapping[str, Any]) -> list[Advice]:
    """The top-level keys, and those under `trainer`, where Lightning's CLI and many templates keep them."""
    nested = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    job = {str(key).replace("-", "_"): value for key, value in {**config, **nested}.items()}
    found = {key: advise(str(key).replace("-", "_"), value, job) for key, value in config.items()}
    found |= {f"trainer.{key}": advise(key, value, job) or own(str(key), value) for key, value in nested.items()}
    return [advice._replace(key=key) for key, advice in found.items() if advice]


def own(key: str, value: Any) -> Advice | None:
    """For a key of ours that was given as a flag, or under `trainer`."""
    if key.partition(".")[0] not in (*_SETTINGS, *SINGLE_GROUPS, "recipe"):
        return None
    if fault := not isinstance(value, Swept) and _fault({key: value}):
        return Advice(key, value, None, f"Write it as {key}=VALUE. {fault}")
    return Advice(key, value, {key: value})


def _carried(rule: Rule, value: Any, job: Config) -> Spelling | None:
    assert rule.ours is not None
    with suppress(ValueError, TypeError, OverflowError):
        ours = {rule.ours: value} if isinstance(rule.ours, str) else rule.ours(value, job)
        return None if _fault(ours) else ours
    return None


def _swept(rule: Rule, key: str, sweep: Swept, job: Config) -> Spelling | None:
    if isinstance(rule.ours, str):
        return {rule.ours: sweep}
    points = [_carried(rule, value, job | {key: value}) or {} for value in sweep.values or [None]]
    if not all(points):
        return None
    columns = {name: [point.get(name) for point in points] for point in points for name in point}
    varied = [name for name, column in columns.items() if any(each != column[0] for each in column)]
    ours = {name: Swept("", column) if name in varied else column[0] for name, column in columns.items()}
    return ours | ({"sweep.paired": varied} if len(varied) > 1 else {})


def _fault(ours: Spelling) -> str:
    """Why a job could not have these values, or why they may not be printed."""
    if any(isinstance(value, str) and _UNPRINTABLE.search(value) for value in ours.values()):
        return "That value cannot be shown."
    settings: Config = {"max_duration": "1e15tok"}  # which no minimum exceeds
    try:
        for key, value in ours.items():
            root, _, name = key.partition(".")
            if root in _SETTINGS:
                settings[root] = {name: value} if name else value
            coerce(value, _PARTS_KEYS.get(key, Any), key)
        load(Settings, settings)
    except InputError as error:
        return str(error)
    return ""


def _takes(key: str, value: Any) -> bool:
    try:
        coerce(value, _SETTINGS[key], key)
    except InputError:
        return False
    return True
