"""Checking a whole config before any data is read."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, get_type_hints

from trainctl.config import targets
from trainctl.config.finetuning import Finetuning, check_finetuning
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, Config, flatten
from trainctl.config.migration import config_hints, refuse_foreign_keys
from trainctl.config.sweep import Sweeping
from trainctl.core import schema
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError, suggest

SECTIONS: tuple[type, ...] = (Settings, Finetuning, Sweeping)
"""Dataclasses whose fields are the top-level keys outside the groups."""

_SUPPLIED: dict[str, Collection[str] | None] = {"task": None, "model": None, "optimizer": ("params",)}
"""The arguments that trainctl passes to a part itself, or None where that depends on the data."""


def validate(config: Config, invented: Collection[str] = ()) -> Settings:
    """Check a whole config, make its paths absolute in place, and return its settings.

    What needs no torch is checked first, so most mistakes show at once. `invented` is `Composed.invented`.
    """
    settings = check_settings(config)
    for group in LIST_GROUPS:
        if not isinstance(config.setdefault(group, {}), dict):
            raise InputError(f"'{group}' must hold named entries. Choose them with '+{group}=[a,b]'.")
    parts = {group: config.get(group) for group in SINGLE_GROUPS}
    parts |= {f"{group}.{name}": entry for group in LIST_GROUPS for name, entry in config[group].items()}
    for key, node in parts.items():
        if not isinstance(node, dict) or TARGET not in node:
            raise _missing_target_error(config, key)
    for key, node in parts.items():
        targets.check(node, key, _SUPPLIED.get(key, ()), invented)  # type: ignore[arg-type]
    hook = settings.distributed.comm_hook
    if hook is not None:
        if not isinstance(hook, dict) or TARGET not in hook:
            raise InputError("'distributed.comm_hook' needs a _target_: a function of (state, bucket).")
        targets.check(config["distributed"]["comm_hook"], "distributed.comm_hook", None, invented)
    check_finetuning(config, invented)
    return settings


def check_settings(config: Config) -> Settings:
    """Check the top-level keys outside the groups, normalize them in place, and return the settings."""
    known = [*SINGLE_GROUPS, *LIST_GROUPS, *(key for section in SECTIONS for key in get_type_hints(section))]
    refuse_foreign_keys(config_hints(config))
    for key in config:
        if key == "trainer":
            raise _trainer_key_error(config[key], known)
        if key not in known:
            raise InputError(f"Unknown key '{key}'. {_suggest_key(str(key), known, config)}")
    sections = [section(cls, config) for cls in SECTIONS]
    for checked in sections:
        config |= schema.respelled(config, checked)
    settings = sections[0]
    for key in ("output_dir", "project_dir"):
        folder = getattr(settings, key)
        config[key] = None if folder is None else str(folder)
    if isinstance(settings.checkpoint.dir, Path):
        config["checkpoint"]["dir"] = str(settings.checkpoint.dir)
    return settings


def section(cls: Any, config: Config) -> Any:
    """Return an instance of one of `SECTIONS`, made from the top-level keys that are its fields."""
    return schema.load(cls, {key: config[key] for key in get_type_hints(cls) if key in config})


def _suggest_key(key: str, known: list[str], config: Config) -> str:
    """Return a suggestion for an unknown top-level key: `momentum` is most likely `optimizer.momentum`."""
    parent, _, child = key.partition(".")
    if child and parent in known:
        return f"In a file, a dot is written by nesting: '{child}' goes on an indented line under '{parent}:'."
    nested = [path for path in flatten(config) if path.endswith(f".{key}") and path.partition(".")[0] in known]
    if nested:
        return "Did you mean " + " or ".join(f"'{path}'" for path in nested[:3]) + "?"
    close = suggest(key, [*known, "recipe"])
    return close if close.startswith("Did") else "`trainctl fit --cfg job` shows every key."


def _trainer_key_error(node: Any, known: list[str]) -> InputError:
    """Return the error for a top-level `trainer` key."""
    name = next((str(name) for name in node if name != TARGET), "") if isinstance(node, dict) else ""
    close = suggest(name, known)
    return InputError(
        f"Unknown key '{'trainer.' + name if name else 'trainer'}'. The trainer's keys, such as max_duration and "
        f"devices, are at the top level. {close if close.startswith('Did') else ''}"
    )


def _missing_target_error(config: Config, key: str) -> InputError:
    """Return the error for a part that has no `_target_`."""
    if any(path.endswith(".python") for path in flatten(config)):
        return InputError(
            "This run was made in Python, with objects that its config cannot rebuild. To go on, run its script again "
            "with the same output_dir."
        )
    group, _, name = key.partition(".")
    if not name:
        return InputError(f"'{key}' has no {TARGET}. Choose one with {key}=NAME; see `trainctl list {key}`.")
    entries = [other for other, entry in config[group].items() if isinstance(entry, dict) and TARGET in entry]
    close = suggest(name, entries, f"{group}.")
    hint = close if close.startswith("Did") else f"Add it with '+{group}=[{name}]'; see `trainctl list {group}`."
    return InputError(f"Unknown key '{key}': the job has no such {group}. {hint}")
