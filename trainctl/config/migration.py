"""Refusing the keys of other trainers, with a hint for each from `migration_table`.

Importing this imports neither torch nor Hydra. No message repeats a user's value, which may hold a secret.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS
from trainctl.config.migration_table import TABLES, Hint
from trainctl.core.settings import Settings
from trainctl.utils.errors import InputError

_OWN_KEYS = {*(field.name for field in fields(Settings)), *SINGLE_GROUPS, *LIST_GROUPS, "recipe"}
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([\w.-]+)=(.*)", re.DOTALL)
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]+)\]\([^()]+\)")


def _rows_by_key() -> dict[str, list[tuple[str, Hint]]]:
    """Return each key's rows in the table's order, as pairs of a value and a hint."""
    rows: dict[str, list[tuple[str, Hint]]] = {}
    for table in TABLES.values():
        for settings, hint in table.items():
            for setting in settings.split():
                key, _, value = setting.partition("=")
                rows.setdefault(key, []).append((value, hint))
    return rows


_ROWS = _rows_by_key()


def find_hint(key: str, value: Any) -> Hint | None:
    """Return the hint for a setting, or None if it is trainctl's own or is unknown.

    Args:
        key: The key as the user wrote it, such as `max_epochs`, `--max-epochs` or `trainer.max_epochs`.
        value: Its value, which matters only where trainctl has a key of the same name.
    """
    name = key.lstrip("-").replace("-", "_").removeprefix("trainer.")
    rows = _ROWS.get(name, [])
    if name.partition(".")[0] not in _OWN_KEYS:
        return rows[0][1] if rows else None
    for pattern, hint in rows:
        if pattern and fnmatchcase(str(value).lower(), pattern):
            return hint
    return Hint(f"{name}=VALUE") if key.startswith(("-", "trainer.")) else None


def config_hints(config: Mapping[str, Any]) -> dict[str, Hint]:
    """Return the hints for a config's top-level keys and for those under `trainer`, by key.

    Lightning's CLI and many project templates keep their settings under `trainer`.
    """
    settings = {str(key): value for key, value in config.items()}
    if isinstance(config.get("trainer"), dict):
        settings |= {f"trainer.{key}": value for key, value in config["trainer"].items()}
    return _hints(settings)


def command_line_hints(arguments: list[str], candidates: Collection[str]) -> dict[str, Hint]:
    """Return the hints for a command line, such as `max_epochs=10` or `--max-epochs 10`, by key.

    Args:
        arguments: The command's arguments.
        candidates: The overrides and the unknown flags among them. Others are left alone, since a run's folder may
            well be named `lr=0.1`.
    """
    settings = {}
    for argument, following in pairwise([*arguments, ""]):
        if argument not in candidates:
            continue
        if flag := _FLAG.fullmatch(argument):
            settings[flag[1]] = following if flag[2] is None else flag[2]
        elif override := _OVERRIDE.fullmatch(argument):
            key, value = override.groups()
            is_project_group = Path("configs", key).is_dir()
            if not is_project_group:
                settings[key] = value
    return _hints(settings)


def refuse_foreign_keys(hints: Mapping[str, Hint], noun: str = "key", footer: str = "") -> None:
    """Raise one `InputError` for all of `hints`, if there are any, so that a pasted command is fixed in one go.

    Args:
        hints: The hints, by key as the user wrote it.
        noun: What the message calls a key.
        footer: Text for the end of the message.
    """
    if not hints:
        return
    if len(hints) == 1:
        ((key, hint),) = hints.items()
        if key in _OWN_KEYS and hint.example:
            problem = f"'{key}' does not take that value."
        else:
            problem = f"Unknown {'option' if key.startswith('-') else noun} '{key}'."
        lines = [f"{problem} {describe_hint(hint)}"]
    else:
        lines = [f"trainctl spells these {noun}s differently. The values are examples:"]
        for key, hint in hints.items():
            advice = "  # ".join(filter(None, [hint.example, _plain_note(hint)]))
            lines.append(f"  {key}  ->  {advice}")
    raise InputError("\n".join([*lines, footer]).strip())


def describe_hint(hint: Hint) -> str:
    """Return a hint as text for a message. The example ends its line, so that it can be copied."""
    lines = []
    if hint.example:
        lines.append(f"In trainctl, use for example: {hint.example}")
    if note := _plain_note(hint):
        lines.append(note if note.endswith((".", "?")) else f"{note}.")
    return "\n".join(lines)


def _hints(settings: Mapping[str, Any]) -> dict[str, Hint]:
    hints = {key: find_hint(key, value) for key, value in settings.items()}
    return {key: hint for key, hint in hints.items() if hint is not None}


def _plain_note(hint: Hint) -> str:
    return _MARKDOWN_LINK.sub(r"\1", hint.note)
