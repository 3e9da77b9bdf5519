"""Composing a job's config from the command line, or from a stored run and overrides."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config import interpolation, overrides
from trainctl.config.dependent_keys import refuse_idle_keys
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS, TARGET, Config, flatten
from trainctl.config.layers import Library, merge
from trainctl.config.overrides import Override
from trainctl.core.schema import absolute
from trainctl.utils import secrets
from trainctl.utils.errors import InputError, suggest


@dataclass
class Composed:
    """A composed config, with what validation and the caller need to know about it."""

    config: Config
    """Resolved, and not yet validated."""
    invented: list[str] = field(default_factory=list)
    """Keys that were typed without `+` and that no file has."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user, such as which of a recipe's keys were dropped."""
    hydra: Config = field(default_factory=dict)
    """What files and `hydra.KEY=` set under `hydra`, for a sweep's launcher. It is no part of the job."""


def compose(arguments: list[str], library: Library | None = None, resolve: bool = True) -> Composed:
    """Compose a new job's config.

    Args:
        arguments: The overrides, as typed.
        library: The configs to choose from. By default, those on the search path.
        resolve: Whether to resolve `${...}` and refuse keys that would have no effect.
    """
    library = library or Library()
    parsed = [overrides.parse(argument) for argument in arguments]
    choices = [override for override in parsed if _chooses_file(library, override)]
    edits = [override for override in parsed if override not in choices]
    notes: list[str] = []
    config = library.job(hydra_choices(library, choices), notes)
    recipes = [choice.value for choice in choices if choice.key == "recipe" and isinstance(choice.value, str)]
    if recipes and config.get("name") is None:
        config["name"] = Path(recipes[-1]).stem
    config["name"] = config.get("name") or "quickstart"
    config["project_dir"] = config.get("project_dir") or str(Path.cwd())
    return _finish(library, config, edits, notes, resolve, stored=False)


def recompose(stored: Config, arguments: list[str]) -> Composed:
    """Apply overrides to a run's stored config. Keys that it is too old to have take their defaults."""
    library = Library()
    parsed = [overrides.parse(argument) for argument in arguments]
    defaults = {key: value for key, value in library.job([], []).items() if key not in (*SINGLE_GROUPS, *LIST_GROUPS)}
    # A run from format 1 may hold secrets. One that has been typed since takes their place.
    config = merge(defaults, interpolation.escape(secrets.conceal(stored, replace=False)))
    edits = []
    for override in parsed:
        if not _chooses_file(library, override):
            edits.append(override)
        elif override.key in SINGLE_GROUPS:
            config |= library.option(override.key, _option_name(override))
        else:
            raise InputError(f"'{override.text}' cannot be applied to an existing run. Set its keys one by one.")
    return _finish(library, config, edits, [], resolve=True, stored=True)


def hydra_choices(library: Library, typed: list[Override]) -> list[str]:
    """Return the overrides that choose files, as Hydra wants them: recipes first, and `+` only where it is needed."""
    choices = [override for override in typed if _chooses_file(library, override)]
    choices.sort(key=lambda choice: choice.key != "recipe")
    last_by_key = {choice.key: _hydra_choice(choice) for choice in choices}
    return list(last_by_key.values())


def _hydra_choice(choice: Override) -> str:
    if choice.key == "recipe" and isinstance(choice.value, list):
        return "+recipe=[" + ",".join(f"'{name}'" for name in choice.value) + "]"
    if choice.prefix == "~" and choice.key not in SINGLE_GROUPS:
        return choice.text
    if choice.key == "recipe":
        prefix = "+"
    elif choice.key in SINGLE_GROUPS:
        prefix = ""
    else:
        prefix = choice.prefix[:1]
    return f"{prefix}{choice.key}='{_option_name(choice)}'"


def _chooses_file(library: Library, override: Override) -> bool:
    """Return whether an override chooses an option of a group for Hydra to load, rather than editing the config."""
    key = override.key
    if key in LIST_GROUPS or "." in key.partition("@")[0] or isinstance(override.value, dict):
        return False
    return key == "recipe" or library.is_group(key)


def _option_name(override: Override) -> str:
    """Return the option that an override chooses, without the suffix or folder that a file name has."""
    if not isinstance(override.value, str | int | float) or override.prefix == "~" or not str(override.value):
        hint = " For a fixed rate, use scheduler=constant." if override.key == "scheduler" else ""
        raise InputError(
            f"'{override.text}': {override.key} takes one option. See `trainctl list {override.key}`.{hint}"
        )
    name = str(override.value)
    if override.key == "recipe" and name.endswith((".yaml", ".yml")) and absolute(name).is_file():
        name = str(absolute(name)).removeprefix(f"{Path.cwd()}/recipes/")
    name = name.removesuffix(".yaml").removesuffix(".yml")
    return name.removeprefix("./").removeprefix("recipes/") if override.key == "recipe" else name


def _finish(
    library: Library, config: Config, edits: list[Override], notes: list[str], resolve: bool, stored: bool
) -> Composed:
    """Apply the overrides that choose no file, and resolve the config if asked to."""
    invented = []
    if not stored:
        config = secrets.conceal(config)
    for edit in sorted(edits, key=_edit_order):
        if edit.key in LIST_GROUPS and not isinstance(edit.value, dict):
            _edit_list_group(library, config, edit)
        elif edit.key == "tags" and edit.prefix in ("+", "~") and isinstance(edit.value, list):
            _edit_tags(config, edit)
        elif edit.prefix == "~":
            _delete(config, edit.key)
        else:
            existed = _set(config, edit.key, secrets.conceal(edit.value, edit.key))
            if not existed and not edit.prefix:
                invented.append(edit.key)
    for group in LIST_GROUPS:
        entries = config.get(group) or {}
        if isinstance(entries, dict):
            config[group] = {name: entry for name, entry in entries.items() if entry is not None}
    _drop_auto_microbatch(config, edits, notes)
    hydra = config.pop("hydra", None) or {}
    if resolve:
        edited_keys = {key for edit in edits for key in (edit.key, *flatten({edit.key: edit.value}))}
        if not stored and config.get("inherit") and config.get("load_weights"):
            from trainctl.config.inheritance import inherit  # it imports the storage, which few commands need so early

            if inherited := inherit(config, edited_keys):
                notes.append(f"These are as in the run that load_weights names: {', '.join(inherited)}.")
        config = interpolation.resolve(config)
        refuse_idle_keys(config, edited_keys, stored)
    return Composed(config, invented, notes, hydra)


def _edit_order(edit: Override) -> tuple[int, int]:
    """Return a sort key: entries are chosen before they are tuned, and a new `_target_` precedes its node's keys."""
    if edit.key in LIST_GROUPS:
        return 0, 0
    if edit.key.endswith(TARGET):
        return 1, edit.key.count(".")
    return 2, 0


def _edit_list_group(library: Library, config: Config, edit: Override) -> None:
    """Add, replace or remove entries, as `+callback=[a]`, `callback=[a]` and `~callback=[a]` do."""
    if isinstance(edit.value, list):
        names = edit.value
    elif edit.value:
        names = [edit.value]
    else:
        names = []
    if edit.prefix == "~" and names:
        for name in names:
            _delete(config, f"{edit.key}.{name}")
    else:
        library.choose(config, edit.key, names, replace="+" not in edit.prefix)


def _edit_tags(config: Config, edit: Override) -> None:
    """Add tags to the config's or remove some, as `+tags=[a]` and `~tags=[a]` do."""
    tags = config.get("tags") or []
    if not isinstance(tags, list):  # validation names the mistake
        return
    named = secrets.conceal(edit.value, edit.key)
    if edit.prefix == "+":
        config["tags"] = [*tags, *(tag for tag in named if tag not in tags)]
    else:
        config["tags"] = [tag for tag in tags if tag not in named]


def _drop_auto_microbatch(config: Config, edits: list[Override], notes: list[str]) -> None:
    """Drop a recipe's `microbatch_size: auto` if an override rules it out, since it is only a precaution."""
    values = {edit.key: edit.value for edit in edits}
    incompatible = [("strategy", "fsdp"), ("strategy", "hsdp"), ("distributed.sync_batchnorm", True)]
    for key, value in incompatible:
        if values.get(key) == value and "microbatch_size" not in values and config.get("microbatch_size") == "auto":
            config["microbatch_size"] = None
            notes.append(f"{key}={str(value).lower()} drops microbatch_size=auto. If memory runs out, give a number.")


def _set(config: Config, key: str, value: Any) -> bool:
    """Set a dotted key, creating its parents, and return whether it existed. `_target_` counts as existing."""
    *parents, last = key.split(".")
    node: Any = config
    parent: Any = None
    name = None  # of `node` in `parent`
    for part in parents:
        parent = node
        name = _index(parent, part, key)
        if isinstance(parent, dict) and not isinstance(parent.get(name), dict | list):
            if parent.get(name) not in (None, "???") and last != TARGET:
                raise InputError(f"Unknown key '{key}': '{part}' is a single value, with no keys under it.")
            parent[name] = {}
        node = parent[name]
    index = _index(node, last, key)
    existed = isinstance(node, list) or index in node
    if isinstance(node, list):
        node[index] = copy.deepcopy(value)
    elif last == TARGET and parents and node.get(TARGET) != value:
        parent[name] = {TARGET: value}
    else:
        merge(node, {index: value})
    return existed or last == TARGET


def _delete(config: Config, key: str) -> None:
    """Remove a dotted key, which must exist."""
    node: Any = config
    for part in key.split("."):
        index = _index(node, part, key)
        if not isinstance(node, list) and not (isinstance(node, dict) and index in node):
            names = node if isinstance(node, dict) else ()
            raise InputError(f"Cannot remove '{key}', which is not set. {suggest(part, names)}")
        parent = node
        node = parent[index]
    del parent[index]


def _index(node: Any, part: str, key: str) -> Any:
    """Return one part of a dotted key as an index into `node`: a number for a list, else the name."""
    if not isinstance(node, list):
        return part
    if not part.isdigit() or int(part) >= len(node):
        raise InputError(f"'{key}': that is a list of {len(node)} items, so '{part}' must be an index from 0.")
    return int(part)
