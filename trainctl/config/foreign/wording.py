"""Advice as an error message, in the shell's syntax or in Python's."""

import json
import re
import shlex
from typing import Any

import yaml

from trainctl.config.foreign.table import VALUES
from trainctl.config.foreign.translate import Advice
from trainctl.config.foreign.values import Spelling, Swept
from trainctl.config.groups import TARGET, bundled
from trainctl.utils.errors import InputError

_DEFAULT_OPTIONS = {"optimizer": "adamw", "scheduler": "cosine"}


def refuse(found: list[Advice], python: bool = False) -> None:
    """All in one message, so that a pasted command is mended in one go."""
    kind = "argument" if python else "key"
    if len(found) == 1:
        key, value = found[0].key, found[0].value
        unknown = f"Unknown {'option' if key.startswith('-') else kind} '{key}'."
        what = f"'{key}' does not take {value!r}." if key in VALUES else unknown
        raise InputError(f"{what} {sentence(found[0], python)}")
    if found:
        keys_by_remedy: dict[str, list[str]] = {}
        for advice in found:
            keys_by_remedy.setdefault(_remedy(advice, python), []).append(advice.key)
        lines = [f"  {', '.join(keys)}  ->  {remedy}" for remedy, keys in keys_by_remedy.items()]
        raise InputError("\n".join([f"trainctl spells these {kind}s differently:", *lines]))


def sentence(advice: Advice, python: bool = False) -> str:
    """The spelling ends its line, so that it can be copied."""
    if not advice.ours:
        return f"{'' if advice.ours is None else 'Leave it out.'} {advice.note}".strip()
    lead = "In trainctl that is" if advice.carried else "That value has no counterpart. An example"
    return f"{lead}: {spelled(advice.ours, python)}\n{advice.note}".strip()


def spelled(ours: Spelling, python: bool = False) -> str:
    if python:
        return ", ".join(f"{name}={code}" for name, code in _keywords(ours).items())
    return shlex.join(f"{key}={_typed(value)}" for key, value in ours.items())


def _remedy(advice: Advice, python: bool) -> str:
    if advice.ours is None:
        return advice.note
    notes = " ".join(filter(None, ["" if advice.carried else "An example: yours has no counterpart.", advice.note]))
    return (spelled(advice.ours, python) or "leave it out") + (f"  # {notes}" if notes else "")


def _typed(value: Any) -> str:
    if isinstance(value, Swept):
        return value.text or ",".join(map(_typed, value.values or ()))
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_typed(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    plain = re.fullmatch(r"[\w./:~ -]+", value) and value.lower() not in ("null", "true", "false")
    return value if plain else '"' + value.replace('"', r"\"") + '"'


def _keywords(ours: Spelling) -> dict[str, str]:
    """`Trainer` takes a group of keys as a dict, and the options of a config group as objects."""
    nested: dict[str, dict[str, Any]] = {}
    for key, value in ours.items():
        root, _, rest = key.lstrip("+").partition(".")
        nested.setdefault(root, {})[rest] = value
    keywords = {}
    for root, keys in nested.items():
        chosen = keys.pop("", None)
        if root == "optimizer":
            target = _target(root, chosen or _DEFAULT_OPTIONS[root])
            keywords[root] = f"functools.partial({target}, {_arguments(keys)})" if keys else target
        elif root == "scheduler":
            keywords[root] = f"{_target(root, chosen or _DEFAULT_OPTIONS[root])}({_arguments(keys)})"
        elif root in ("algorithm", "callback", "logger"):
            if root == "logger" and "+logger" in ours:  # the argument replaces the default ones
                chosen = list(dict.fromkeys(["csv", "tensorboard", *chosen]))
            own = {key.rpartition(".")[2]: value for key, value in keys.items()}
            keywords[f"{root}s"] = f"[{', '.join(f'{_target(root, name)}({_arguments(own)})' for name in chosen)}]"
        else:
            keywords[root] = _literal(keys or chosen)
    return keywords


def _target(group: str, option: str) -> str:
    return yaml.safe_load((bundled() / "configs" / group / f"{option}.yaml").read_bytes())[TARGET]


def _arguments(keys: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in keys.items())


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
