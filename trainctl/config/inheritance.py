"""The key `inherit`: taking settings, such as the base model, from the run that `load_weights` names."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainctl.config import interpolation
from trainctl.config.groups import TARGET, Config
from trainctl.storage.locate import find
from trainctl.storage.store import Store
from trainctl.utils.errors import InputError


def inherit(config: Config, typed: Collection[str]) -> list[str]:
    """Give the keys in `config["inherit"]` the stored run's values, in place, and return those that have changed.

    Only keys that both configs have are taken, and none from a part of another `_target_`, so the run names no code.
    A null there leaves the job's own value.
    """
    keys = config.get("inherit")
    stored = _stored_config(config.get("load_weights")) if keys and isinstance(keys, list) else None
    if not (keys and stored):
        return []
    project = Path(stored.get("project_dir") or ".")
    changed = []
    for key in map(str, keys):
        *parents, name = key.split(".")
        node: Any = config
        source: Any = stored
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
            source = source.get(parent) if isinstance(source, dict) else None
        if not isinstance(node, dict) or name not in node:
            continue
        if isinstance(source, dict):
            changed += _take(node, source, name, key, typed, project)
    return changed


def _take(node: Config, source: Config, name: str, key: str, typed: Collection[str], project: Path) -> list[str]:
    """Copy `source[name]` into `node`, and return the keys that have changed. `key` is the name in full."""
    own = node[name]
    value = source.get(name)
    if isinstance(own, dict) and isinstance(value, dict) and own.keys() >= value.keys():
        if own.get(TARGET) != value.get(TARGET):
            return []
        return [found for child in value for found in _take(own, value, child, f"{key}.{child}", typed, project)]
    if isinstance(value, str) and value and project != Path.cwd() and (project / value).exists():
        value = str(project / value)  # a path that was named relative to that run's project
    if value is None or value == own or key in typed or TARGET in repr(value):
        return []
    if isinstance(own, dict) and isinstance(value, dict):
        node[name] = interpolation.escape(value) | own
    else:
        node[name] = interpolation.escape(value)
    return [key]


def _stored_config(source: Any) -> Config | None:
    """Return the config of a run or a checkpoint. Any other source has none, and `load_weights` names its faults."""
    path = source.get("path") if isinstance(source, dict) else source
    if not isinstance(path, str):
        return None
    try:
        found = find(path)
        checkpoint = found.newest() if isinstance(found, Store) else found
    except InputError:
        return None
    return checkpoint.config if checkpoint else None
