"""Completing overrides, given those typed so far. This reads YAML files, and imports nothing that they name."""

import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from trainctl.cli.listing import all_groups
from trainctl.config.compose import compose
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, Config
from trainctl.config.layers import Library
from trainctl.config.overrides import parse
from trainctl.config.search import TorchvisionSource
from trainctl.config.validate import SECTIONS
from trainctl.config.yaml_file import read_yaml
from trainctl.runner.history import expand_last
from trainctl.utils.errors import InputError
from trainctl.utils.messages import only_warnings


def groups() -> list[str]:
    return all_groups(Library())


def overrides(typed: list[str], word: str, run: str | None = None) -> list[str]:
    """Return whole overrides that `word` may become. The caller drops those that do not start with it.

    Args:
        typed: The overrides before the cursor.
        word: The word at the cursor.
        run: The run that the command names, if any. The keys are then those of its config.
    """
    library = Library()
    name, equals, value = word.partition("=")
    key = name.lstrip("+~")
    prefix = name.removesuffix(key)
    if equals and key and library.is_group(key):
        return [f"{name}={option}" for option in _options(library, key, value)]

    config = _stored_config(run) if run else _job_config(library, typed)
    *parents, _ = key.split(".")
    if equals:
        earlier = value[: value.rfind(",") + 1]
        return [f"{name}={earlier}{choice}" for choice in _values(key, _node_at(config, key.split(".")))]
    node = _node_at(config, parents)
    start = prefix + "".join(f"{parent}." for parent in parents)
    keys = []
    if isinstance(node, dict):
        keys = [f"{start}{child}{_ending(node[child], prefix, parents)}" for child in node]
    if parents or prefix == "~":
        return keys
    if run:
        return keys + [f"{prefix}{group}=" for group in (*SINGLE_GROUPS, *LIST_GROUPS)]
    addable = [group for group in all_groups(library) if group not in SINGLE_GROUPS]
    if prefix:  # `+` before a key that exists would do nothing
        parent_keys = [candidate for candidate in keys if candidate.endswith(".")] if key else []
        return [f"+{group}=" for group in addable] + parent_keys
    return [*keys, *(f"{group}=" for group in (*SINGLE_GROUPS, *addable)), "hydra/launcher="]


def _options(library: Library, group: str, value: str) -> list[str]:
    """Return a group's options, also as the next item of a list or of a sweep."""
    options = library.options(group)
    earlier = re.sub(r"[^\[,]*$", "", value)
    if group == "model" and value != earlier:  # they would bury our own in the full list
        options += TorchvisionSource.names()
    closing = "]" if earlier.rfind("[") > earlier.rfind("]") else ""
    return [f"{earlier}{option}{closing}" for option in options if option not in re.split(r"[\[\],]", earlier)]


def _job_config(library: Library, typed: list[str]) -> Config:
    """Compose the job typed so far.

    A sweep stands for its first value. If the line has a mistake, the defaults are better than nothing.
    """
    single = []
    for argument in typed:
        for spelling in (argument, argument.partition(",")[0]):
            try:
                single.append(parse(spelling).text)
                break
            except InputError:
                continue
    try:
        return compose(single, library, resolve=False).config
    except InputError:
        return compose([], library, resolve=False).config


def _stored_config(run: str) -> Config:
    with only_warnings():
        path = Path(expand_last(run)).expanduser() / "config.yaml"
    config: Any = read_yaml(path)[0] if path.is_file() else {}
    return config or _job_config(Library(), [])


def _node_at(node: Any, path: list[str]) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _ending(value: Any, prefix: str, parents: list[str]) -> str:
    """Return what follows a completed key: `.` for a group of keys, and `=` for a value unless it is to be removed."""
    if prefix == "~":
        return "." if isinstance(value, dict) and not parents else ""
    return "." if isinstance(value, dict) and (value or not parents) else "="


def _values(key: str, current: Any) -> list[str]:
    """Return the words that a setting's annotation allows.

    A part's annotations are not read, since they would need its module, and so torch.
    """
    hint: Any = None
    hints = {name: hint for section in SECTIONS for name, hint in get_type_hints(section).items()}
    for name in key.split("."):
        hint = hints.get(name)
        hints = get_type_hints(hint) if is_dataclass(hint) else {}
    return _words(bool if hint is None and isinstance(current, bool) else hint)


def _words(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [str(word) for word in get_args(hint)]
    if hint is bool:
        return ["true", "false"]
    return [word for member in get_args(hint) for word in _words(member)]
