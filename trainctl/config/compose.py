"""A job's config from the command line, or from a stored run and what the command line changes."""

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
    config: Config
    """Resolved, and not yet validated."""
    invented: list[str] = field(default_factory=list)
    """Keys that were typed without `+` and that no file has."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about how the config came about."""
    hydra: Config = field(default_factory=dict)
    """What files and `hydra.KEY=` set under `hydra`, for a sweep's launcher. It is no part of the job."""


def compose(arguments: list[str], library: Library | None = None, resolve: bool = True) -> Composed:
    library, typed, notes = library or Library(), [overrides.parse(argument) for argument in arguments], []  # type: ignore[var-annotated]
    chosen = [each for each in typed if _chooses(library, each)]
    config = library.job(hydra_choices(library, chosen), notes)
    recipes = [each.value for each in chosen if each.key == "recipe" and isinstance(each.value, str)]
    if recipes and config.get("name") is None:
        config["name"] = Path(recipes[-1]).stem
    config["name"] = config.get("name") or "quickstart"
    config["project_dir"] = config.get("project_dir") or str(Path.cwd())
    return _finish(library, config, [each for each in typed if each not in chosen], notes, resolve, stored=False)


def recompose(stored: Config, arguments: list[str]) -> Composed:
    """`stored` with overrides. Keys that it is too old to have take their defaults."""
    library, typed = Library(), [overrides.parse(argument) for argument in arguments]
    defaults = {key: value for key, value in library.job([], []).items() if key not in (*SINGLE_GROUPS, *LIST_GROUPS)}
    # A run from format 1 may hold secrets. One that has been typed since takes their place.
    config = merge(defaults, interpolation.escape(secrets.conceal(stored, replace=False)))
    for each in typed:
        if _chooses(library, each):
            if each.key not in SINGLE_GROUPS:
                raise InputError(f"'{each.text}' cannot be applied to an existing run. Set its keys one by one.")
            config |= library.option(each.key, _option_name(each))
    return _finish(
        library, config, [each for each in typed if not _chooses(library, each)], [], resolve=True, stored=True
    )


def hydra_choices(library: Library, typed: list[Override]) -> list[str]:
    """The overrides that pick files, spelled as Hydra wants them: recipes first, and `+` only where it is needed."""
    spelled = {}
    for each in sorted((each for each in typed if _chooses(library, each)), key=lambda each: each.key != "recipe"):
        if each.key == "recipe" and isinstance(each.value, list):
            spelled[each.key] = "+recipe=[" + ",".join(f"'{name}'" for name in each.value) + "]"
        elif each.prefix == "~" and each.key not in SINGLE_GROUPS:
            spelled[each.key] = each.text
        else:
            prefix = "+" if each.key == "recipe" else "" if each.key in SINGLE_GROUPS else each.prefix[:1]
            spelled[each.key] = f"{prefix}{each.key}='{_option_name(each)}'"
    return list(spelled.values())


def _chooses(library: Library, override: Override) -> bool:
    key = override.key
    if key in LIST_GROUPS or "." in key.partition("@")[0] or isinstance(override.value, dict):
        return False
    return key == "recipe" or library.is_group(key)


def _option_name(override: Override) -> str:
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
    library: Library, config: Config, typed: list[Override], notes: list[str], resolve: bool, stored: bool
) -> Composed:
    invented = []
    if not stored:
        config = secrets.conceal(config)

    def stage(each: Override) -> tuple[int, int]:
        # Entries are chosen before they are tuned, and a new _target_ clears a node before its keys are set.
        return (0, 0) if each.key in LIST_GROUPS else (1, each.key.count(".")) if each.key.endswith(TARGET) else (2, 0)

    for each in sorted(typed, key=stage):
        if each.key in LIST_GROUPS and not isinstance(each.value, dict):
            names = each.value if isinstance(each.value, list) else [each.value] if each.value else []
            if each.prefix == "~" and names:
                for name in names:
                    _delete(config, f"{each.key}.{name}")
            else:
                library.choose(config, each.key, names, replace="+" not in each.prefix)
        elif each.prefix == "~":
            _delete(config, each.key)
        elif not _set(config, each.key, secrets.conceal(each.value, each.key)) and not each.prefix:
            invented.append(each.key)
    for group in LIST_GROUPS:
        if isinstance(entries := config.get(group) or {}, dict):
            config[group] = {name: entry for name, entry in entries.items() if entry is not None}
    _yield_auto_microbatch(config, typed, notes)
    hydra = config.pop("hydra", None) or {}
    if resolve:
        config = interpolation.resolve(config)
        keys = {key for each in typed for key in (each.key, *flatten({each.key: each.value}))}
        refuse_idle_keys(config, keys, stored)
    return Composed(config, invented, notes, hydra)


def _yield_auto_microbatch(config: Config, typed: list[Override], notes: list[str]) -> None:
    """A recipe's `microbatch_size: auto` is a precaution, so it gives way to a typed choice that rules it out."""
    values = {each.key: each.value for each in typed}
    ruling_out = {"strategy": "fsdp", "distributed.sync_batchnorm": True}
    for key, value in ruling_out.items():
        if values.get(key) == value and "microbatch_size" not in values and config.get("microbatch_size") == "auto":
            config["microbatch_size"] = None
            notes.append(f"{key}={str(value).lower()} drops microbatch_size=auto. If memory runs out, give a number.")


def _set(config: Config, key: str, value: Any) -> bool:
    """Returns whether the key was there."""
    *parents, last = key.split(".")
    holder, name, node = {"": config}, "", config
    for part in parents:
        holder, name = node, _index(node, part, key)  # type: ignore[assignment]
        if isinstance(node, dict) and not isinstance(node.get(name), dict | list):
            if node.get(name) not in (None, "???") and last != TARGET:
                raise InputError(f"Unknown key '{key}': '{part}' is a single value, with no keys under it.")
            node[name] = {}
        node = node[name]
    index = _index(node, last, key)
    known = isinstance(node, list) or index in node
    if isinstance(node, list):
        node[index] = copy.deepcopy(value)
    elif last == TARGET and parents and node.get(TARGET) != value:
        holder[name] = {TARGET: value}
    else:
        merge(node, {index: value})
    return known or last == TARGET


def _delete(config: Config, key: str) -> None:
    *parents, last = key.split(".")
    node: Any = config
    for part in (*parents, last):
        index = _index(node, part, key)
        if not isinstance(node, list) and not (isinstance(node, dict) and index in node):
            raise InputError(
                f"Cannot remove '{key}', which is not set. {suggest(part, node if isinstance(node, dict) else ())}"
            )
        holder, node = node, node[index]
    del holder[index]


def _index(node: Any, part: str, key: str) -> Any:
    if not isinstance(node, list):
        return part
    if not part.isdigit() or int(part) >= len(node):
        raise InputError(f"'{key}': that is a list of {len(node)} items, so '{part}' must be an index from 0.")
    return int(part)
