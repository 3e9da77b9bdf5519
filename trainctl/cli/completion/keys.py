"""The overrides that can follow those typed so far. It reads YAML files, and imports nothing that they name."""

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
from trainctl.utils.errors import InputError


def groups() -> list[str]:
    return all_groups(Library())


def overrides(typed: list[str], word: str, run: str | None = None) -> list[str]:
    """Whole words, though not all of them start with `word`. After a `run`, the keys are those of its config."""
    library = Library()
    name, equals, value = word.partition("=")
    key = name.lstrip("+~")
    prefix = name.removesuffix(key)
    if equals and key and library.is_group(key):
        return [f"{name}={each}" for each in _options(library, key, value)]

    config = _stored(Path(run).expanduser()) if run else _job(library, typed)
    *parents, _ = key.split(".")
    if equals:
        earlier = value[: value.rfind(",") + 1]
        return [f"{name}={earlier}{each}" for each in _values(key, _at(config, key.split(".")))]
    node, start = _at(config, parents), prefix + "".join(f"{parent}." for parent in parents)
    found = (
        [f"{start}{child}{_ending(node[child], prefix, parents)}" for child in node] if isinstance(node, dict) else []
    )
    if parents or prefix == "~":
        return found
    if run:
        return found + [f"{prefix}{group}=" for group in (*SINGLE_GROUPS, *LIST_GROUPS)]
    choices = [group for group in all_groups(library) if group not in SINGLE_GROUPS]
    if prefix:  # `+` before a key that exists would do nothing
        return [f"+{group}=" for group in choices] + [each for each in found if each.endswith(".") and key]
    return [*found, *(f"{group}=" for group in (*SINGLE_GROUPS, *choices)), "hydra/launcher="]


def _options(library: Library, group: str, value: str) -> list[str]:
    """Also the next item of a list, or of a sweep."""
    options = library.options(group)
    earlier = re.sub(r"[^\[,]*$", "", value)
    if group == "model" and value != earlier:  # they would bury our own in the full list
        options += TorchvisionSource.names()
    closing = "]" if earlier.rfind("[") > earlier.rfind("]") else ""
    return [f"{earlier}{option}{closing}" for option in options if option not in re.split(r"[\[\],]", earlier)]


def _job(library: Library, typed: list[str]) -> Config:
    """A sweep stands for its first value. If the line has a mistake, the defaults are better than nothing."""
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


def _stored(run: Path) -> Config:
    config: Any = read_yaml(run / "config.yaml")[0] if (run / "config.yaml").is_file() else {}
    return config or _job(Library(), [])


def _at(node: Any, path: list[str]) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _ending(value: Any, prefix: str, parents: list[str]) -> str:
    if prefix == "~":
        return "." if isinstance(value, dict) and not parents else ""
    return "." if isinstance(value, dict) and (value or not parents) else "="


def _values(key: str, current: Any) -> list[str]:
    """The words that a setting's annotation allows. A part's annotations would need its module, and so torch."""
    hint: Any = None
    hints = {name: hint for section in SECTIONS for name, hint in get_type_hints(section).items()}
    for name in key.split("."):
        hint = hints.get(name)
        hints = get_type_hints(hint) if is_dataclass(hint) else {}
    return _words(bool if hint is None and isinstance(current, bool) else hint)


def _words(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [str(word) for word in get_args(hint)]
    return ["true", "false"] if hint is bool else [word for member in get_args(hint) for word in _words(member)]
