"""Foreign settings on a command line: `max_epochs=10`, `--max-epochs 10`, or several values for one key."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from trainctl.config.foreign.table import KEYS
from trainctl.config.foreign.translate import advise, own
from trainctl.config.foreign.values import PASSES, Swept
from trainctl.config.foreign.wording import refuse
from trainctl.utils.errors import InputError

_FLAG = re.compile(r"(--[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([\w.]+)=(.*)", re.DOTALL)
_BY_THE_BATCH = {*PASSES, "per_device_train_batch_size"}
_LISTED = 50  # values of a sweep; one with more gets an example


def refuse_typed(arguments: list[str], loose: Collection[str], sweeps: bool) -> None:
    """`loose` are the overrides and the unknown flags among `arguments`. A run's folder may well be named `lr=0.1`."""
    typed = [(given, _name(given), raw) for given, raw in _settings(arguments, loose)]
    foreign = {name: raw for _, name, raw in typed if name in KEYS}
    flags = any(given.startswith("-") for given, _, _ in typed)
    # Validation knows the recipe's batch size too, but flags and sweeps do not reach it as they were typed.
    better_later = foreign.keys() & _BY_THE_BATCH and not any(re.search("[,(]", raw) for raw in foreign.values())
    if not flags and (not foreign or better_later):
        return
    job = {name: _value(raw, sweeps) for _, name, raw in typed}
    found = {given: advise(name, job[name], job) for given, name, _ in typed}
    whole_batch = next((advice for advice in found.values() if advice and "batch_size" in (advice.ours or ())), None)
    for given, name, _ in typed:
        if given != name and not found[given]:
            # The answer to accumulation has taken their batch size into account.
            found[given] = whole_batch if whole_batch and name == "batch_size" else own(name, job[name])
    refuse([advice._replace(key=given) for given, advice in found.items() if advice])


def _settings(arguments: list[str], loose: Collection[str]) -> Iterator[tuple[str, str]]:
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if argument not in loose:
            continue
        if flag := _FLAG.fullmatch(argument):
            bare = re.match(r"-\D|~", following.replace("~/", "/", 1)) or _OVERRIDE.fullmatch(following)
            yield flag[1], flag[2] if flag[2] is not None else "true" if bare else following
        elif (override := _OVERRIDE.fullmatch(argument)) and not _is_own_group(override[1]):
            yield override[1], override[2]


def _is_own_group(key: str) -> bool:
    return key in KEYS and Path("configs", key).is_dir()


def _name(given: str) -> str:
    return given.lstrip("-").replace("-", "_").removeprefix("trainer.")


def _value(raw: str, sweeps: bool) -> Any:
    from trainctl.config.overrides import parse_value  # a command that is in order should not wait for Hydra here

    with suppress(InputError):
        if (parsed := parse_value(raw)) is not None:
            if not parsed.is_sweep_override():
                return parsed.value()
            values = list(islice(parsed.sweep_iterator(), _LISTED + 1)) if parsed.is_discrete_sweep() else []
            return Swept(raw, values if 0 < len(values) <= _LISTED else None) if sweeps or "(" in raw else values
    return raw
