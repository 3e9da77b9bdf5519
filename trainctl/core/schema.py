"""Checking config values against type annotations, for settings and for the arguments of a `_target_` alike."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import types
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from trainctl.core.duration import Duration
from trainctl.utils.errors import InputError, suggest

T = TypeVar("T")

YES_NO = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Range:
    """Bounds for a number, as in `Annotated[float, Range(0, 1)]`."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # `low` itself is not allowed

    def __contains__(self, value: float) -> bool:
        return (self.low < value if self.above else self.low <= value) and value <= self.high

    def __str__(self) -> str:
        low = f"{'above' if self.above else 'at least'} {self.low:.10g}"
        return low if self.high == math.inf else f"{low} and at most {self.high:.10g}"


Count = Annotated[int, Range(0)]
PositiveInt = Annotated[int, Range(1)]
Positive = Annotated[float, Range(0, above=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, set, abc.Sequence, abc.Iterable, abc.Collection)
_MAPPINGS = (dict, abc.Mapping)


class _Mismatch(InputError):
    """The value is of another kind altogether, so another member of a union may fit it."""


def load(cls: type[T], values: abc.Mapping[str, Any], key: str = "") -> T:
    """Build the dataclass `cls` from plain values, checking each. `key` is their place in the config."""
    hints = get_type_hints(cls, include_extras=True)
    prefix = f"{key}." if key else ""
    for name in values:
        if name not in hints:
            raise InputError(f"Unknown key '{prefix}{name}'. {suggest(name, hints, prefix)}")
    for spec in dataclasses.fields(cls):  # type: ignore[arg-type]
        if spec.name not in values and spec.default is spec.default_factory is dataclasses.MISSING:  # type: ignore[comparison-overlap]
            raise InputError(f"'{prefix}{spec.name}' is required.")
    return cls(**{name: coerce(value, hints[name], prefix + name) for name, value in values.items()})


def coerce(value: Any, hint: Any, key: str) -> Any:
    """Check `value` against `hint`, and return it converted: durations parsed, paths absolute.

    A hint that config cannot express accepts anything. An `InputError` names the config key `key`.
    """
    origin = get_origin(hint) or hint
    args = get_args(hint)
    if origin is Annotated:
        value = coerce(value, args[0], key)
        for bounds in args[1:]:
            if isinstance(bounds, Range) and value not in bounds:
                raise InputError(f"'{key}' must be {bounds}, not {value}.")
        return value
    if origin in (Union, types.UnionType):
        return _coerce_union(value, hint, key)
    if hint is Duration and isinstance(value, Duration | str | int | float):
        try:
            return Duration.parse(value)  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"'{key}': {error}") from None
    if origin in (Path, os.PathLike) and isinstance(value, str | os.PathLike) and str(value):
        return absolute(value)
    if origin is Literal and any(value == option and type(value) is type(option) for option in args):
        return value
    if origin in _SEQUENCES and isinstance(value, list | tuple):
        return _coerce_items(value, origin, args, key)
    if origin in _MAPPINGS and isinstance(value, abc.Mapping):
        return {name: coerce(item, args[1] if args else Any, f"{key}.{name}") for name, item in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and hint is not Duration:
        if isinstance(value, abc.Mapping):
            return load(hint, value, key)
        if isinstance(value, hint):
            return value
    if hint is bool and isinstance(value, str) and value.lower() in YES_NO:
        return YES_NO[value.lower()]
    if hint in (int, float) and isinstance(value, str) and re.fullmatch(r"[-+]?0[0-9]{1,18}", value):
        return int(value)
    if hint is int and type(value) is float and value.is_integer():  # 1e3
        return int(value)
    if type(value) is hint or (hint is float and isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    if _type_name(hint) is None:
        return value
    raise _mismatch(value, hint, key)


def respelled(value: Any, checked: Any) -> Any:
    """Return `value` with each text that `coerce` took for a number or a boolean, such as `032`, replaced by it."""
    if isinstance(value, str) and isinstance(checked, int):
        return checked
    if isinstance(value, list) and isinstance(checked, list | tuple):
        return [respelled(item, checked_item) for item, checked_item in zip(value, checked, strict=True)]
    if isinstance(value, dict) and (isinstance(checked, dict) or dataclasses.is_dataclass(checked)):
        checked_items = checked if isinstance(checked, dict) else vars(checked)
        return {name: respelled(item, checked_items.get(name)) for name, item in value.items()}
    return value


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path, with `~` expanded."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111  (links stay as the user named them)


def _coerce_union(value: Any, hint: Any, key: str) -> Any:
    members = get_args(hint)
    if value is None and type(None) in members:
        return None
    # `Duration | str` and `Path | str` are how a signature says "this, or its spelling".
    if Duration in members or any((get_origin(member) or member) in (Path, os.PathLike) for member in members):
        if isinstance(value, str) and str in members and "://" in value:
            return value
        members = tuple(member for member in members if member is not str)
    expressible = [member for member in members if _type_name(member)]
    if type(value) is float:  # 1.0 stays a fraction where a count would do too
        expressible.sort(key=lambda member: _type_name(member) != _NAMES[float])
    nested_mismatches: list[_Mismatch] = []  # the value had the right form, and something inside it had not
    for member in expressible:
        try:
            return coerce(value, member, key)
        except _Mismatch as mismatch:
            if not str(mismatch).startswith(f"'{key}' "):
                nested_mismatches.append(mismatch)
    # A member that config cannot express, such as Tensor in `float | Tensor`, takes only what is not plain.
    # A group of keys is meant for a dataclass, if there is one, even where one of the keys is wrong.
    is_group = isinstance(value, abc.Mapping) and any(map(dataclasses.is_dataclass, expressible))
    plain = isinstance(value, str | int | float | None) or (is_group and bool(nested_mismatches))
    if len(expressible) < len(members) and not (plain and set(expressible) - {type(None)}):
        return value
    raise nested_mismatches[0] if nested_mismatches else _mismatch(value, hint, key)


def _coerce_items(items: abc.Sequence[Any], origin: Any, args: tuple[Any, ...], key: str) -> Any:
    if origin is tuple and args and args[-1] is not ...:
        if len(items) != len(args):
            raise InputError(f"'{key}' must have {len(args)} items, not {len(items)}.")
    else:
        args = (args[0] if args else Any,) * len(items)
    checked = [
        coerce(item, hint, f"{key}[{index}]") for index, (item, hint) in enumerate(zip(items, args, strict=True))
    ]
    return tuple(checked) if origin is tuple else checked


def _mismatch(value: Any, hint: Any, key: str) -> _Mismatch:
    words = _allowed_words(hint)
    close = suggest(value, words) if isinstance(value, str) and words else ""
    shown = "null" if value is None else repr(value)
    return _Mismatch(
        f"'{key}' must be {_type_name(hint)}, not {shown}. {close if close.startswith('Did') else ''}".strip()
    )


def _allowed_words(hint: Any) -> list[Any]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    if hint is bool:
        return ["true", "false"]
    return [word for member in get_args(hint) for word in _allowed_words(member)]


def _type_name(hint: Any) -> str | None:
    """Return what a message calls the type, or None for one that config cannot express."""
    origin = get_origin(hint) or hint
    args = get_args(hint)
    if origin is Annotated:
        return _type_name(args[0])
    if origin in (Union, types.UnionType):
        names = dict.fromkeys(_type_name(member) for member in args)
        return " or ".join(name for name in names if name) or None
    if origin is Literal:
        return " or ".join(str(option) for option in args)
    if hint is Duration:
        return "a duration such as 10ep"
    if origin in (Path, os.PathLike):
        return "a path"
    if origin in _SEQUENCES:
        return "a list"
    if origin in _MAPPINGS or dataclasses.is_dataclass(hint):
        return "a group of keys"
    return _NAMES.get(hint) if isinstance(hint, type) else None
